//! The budget, hints and cooldown follow the host that a hook sends an attempt to.

use std::time::Duration;

use tower_reprise::{Budget, PolicyBuilder, StopReason};

use crate::rig::*;

/// Sends each retry to the host that the request's `next` header names.
fn moving() -> PolicyBuilder {
    exact().before_retry(|mut head, _| async move {
        head.uri = format!("http://{}/", head.headers["next"].to_str()?).parse()?;
        Ok(head)
    })
}

fn from_to(first: &str, next: &str) -> http::Request<tower_reprise::Body> {
    with_header(
        request("GET", &format!("http://{first}/"), ""),
        "next",
        next,
    )
}

#[tokio::test(start_paused = true)]
async fn a_retry_draws_on_the_budget_of_the_host_that_it_goes_to() {
    let budget = Budget::default().tokens(2).per_second(0.0);
    let layer = layer(moving().budget(budget.patience(Duration::ZERO)));
    let attempts = async |first, next| {
        let (_, report) = send(&layer, &script([503]), from_to(first, next)).await;
        assert_eq!(report.stop_reason(), StopReason::BudgetEmpty);
        report.attempts()
    };
    assert_eq!(attempts("dead", "dead").await, 3);
    assert_eq!(attempts("dead", "spare").await, 3);
    assert_eq!(attempts("other", "dead").await, 1);
    assert_eq!(attempts("other", "other").await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_hint_or_a_refusal_binds_only_the_host_that_gave_it() {
    for (name, value, next, times) in [
        ("retry-after", "3", "a", &[0, 3000][..]),
        ("retry-after", "3", "b", &[0, 200]),
        ("retry-after", "3600", "a", &[0]),
        ("retry-after", "3600", "b", &[0, 200]),
        ("x-should-retry", "false", "a", &[0]),
        ("x-should-retry", "false", "b", &[0, 200]),
    ] {
        let steps = [status(503).header(name, value).body("page"), status(200)];
        let (outcome, _, script) = play(moving(), steps, from_to("a", next)).await;
        let times: Vec<_> = times.iter().copied().map(ms).collect();
        assert_eq!(script.times(), times, "{name}: {value}, to {next}");
        let page = if times.len() == 1 { "page" } else { "" };
        assert_eq!(read(outcome.unwrap()).await, page);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_out_the_cooldown_of_the_host_that_it_goes_to() {
    let layer = layer(moving().cooldown(true));
    let script = script([
        status(429).header("retry-after", "3"),
        status(503),
        status(200),
    ]);
    let (cools, arrives) = (from_to("a", "b"), from_to("c", "a"));
    let _ = tokio::join!(send(&layer, &script, cools), send(&layer, &script, arrives));
    let seen = script.seen();
    let retries: Vec<_> = seen[2..]
        .iter()
        .map(|s| (s.head.uri.host(), s.at))
        .collect();
    assert_eq!(retries, [(Some("b"), ms(200)), (Some("a"), secs(3))]);
}

#[tokio::test(start_paused = true)]
async fn a_signature_is_fresh_after_a_long_hint_and_is_made_from_the_same_head() {
    let began = tokio::time::Instant::now();
    let signs = exact().before_retry(move |mut head, _| async move {
        head.headers
            .append("signed-at", began.elapsed().as_secs().into());
        Ok(head)
    });
    let steps = [status(503).header("retry-after", "20"), status(200)];
    let (_, _, script) = play(signs, steps, get()).await;
    let headers = &script.seen()[1].head.headers;
    assert_eq!(Vec::from_iter(headers.get_all("signed-at")), ["20"]);
}
