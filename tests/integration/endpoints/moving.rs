//! A hook runs just before the send, and may edit the URI. The budget and hints stay the request's own.

use std::time::Duration;

use tower_reprise::{Budget, PolicyBuilder, StopReason};

use crate::support::rig::*;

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
async fn a_retry_draws_on_the_budget_of_its_requests_own_host() {
    let budget = Budget::default().tokens(2).per_second(0.0);
    let layer = layer(
        moving()
            .budget(budget.patience(Duration::ZERO))
            .ride_out(Duration::ZERO),
    );
    for (first, next, attempts) in [
        ("dead", "spare", 3),
        ("dead", "other", 1),
        ("spare", "dead", 3),
    ] {
        let (_, report) = send(&layer, &script([503]), from_to(first, next)).await;
        assert_eq!(
            (report.attempts(), report.stop_reason()),
            (attempts, StopReason::BudgetEmpty)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_where_the_hook_says_once_the_hint_has_passed() {
    let steps = [status(503).header("retry-after", "3"), status(200)];
    let (_, _, script) = play(moving(), steps, from_to("a", "b")).await;
    let retry = script.seen().remove(1);
    assert_eq!((retry.head.uri.host(), retry.at), (Some("b"), secs(3)));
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
