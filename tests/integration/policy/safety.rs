use std::collections::HashSet;

use tower_reprise::testing::Step;
use tower_reprise::{PolicyBuilder, StopReason, Verdict};

use crate::support::rig::*;

const KEY: (&str, &str) = ("idempotency-key", "\"k1\"");
const IF_MATCH: (&str, &str) = ("if-match", "\"v1\"");

#[tokio::test(start_paused = true)]
async fn only_a_safe_request_is_repeated_once_it_may_have_been_applied() {
    type Case = (
        &'static str,
        &'static [(&'static str, &'static str)],
        PolicyBuilder,
        bool,
    );
    let mut cases: Vec<Case> = vec![
        ("POST", &[KEY], exact(), true),
        ("PATCH", &[KEY], exact(), true),
        ("POST", &[("idempotency-key", "")], exact(), false),
        ("POST", &[("idempotency-key", "\"\"")], exact(), false),
        ("POST", &[KEY], exact().trust_keys(false), false),
        ("POST", &[], exact().idempotent(true), true),
        ("GET", &[], exact().idempotent(false), false),
        ("GET", &[("if-none-match", "\"v1\"")], exact(), true),
        ("PUT", &[IF_MATCH], exact(), false),
        ("PUT", &[IF_MATCH, KEY], exact().idempotent(true), false),
        ("PUT", &[("if-none-match", "*")], exact(), false),
        (
            "DELETE",
            &[("if-unmodified-since", "Sun, 06 Nov 1994 08:49:37 GMT")],
            exact(),
            false,
        ),
    ];
    let safe = ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"];
    for method in safe
        .into_iter()
        .chain(["POST", "PATCH", "CONNECT", "PURGE"])
    {
        cases.push((method, &[], exact(), safe.contains(&method)));
    }
    let applied = [
        status(429),
        status(503),
        Step::error(std::io::ErrorKind::Other),
    ];
    for (method, headers, policy, repeats) in cases {
        let request = || {
            let bare = request(method, "http://host.test/", "");
            headers
                .iter()
                .fold(bare, |r, (name, value)| with_header(r, name, value))
        };
        for failure in applied.clone() {
            let (_, report, _) = play(policy.clone(), [failure, status(200)], request()).await;
            let expected = if repeats {
                StopReason::Succeeded
            } else {
                StopReason::Unsafe
            };
            assert_eq!(report.stop_reason(), expected, "{method} {headers:?}");
        }
        let (_, report, _) = play(policy, [Step::refuse(), status(200)], request()).await;
        assert_eq!(report.attempts(), 2, "{method} {headers:?} was never sent");
    }
}

#[tokio::test(start_paused = true)]
async fn a_generated_key_is_one_for_each_request() {
    let layer = layer(exact().generate_key(true)).distrust_keys();
    let mut keys = HashSet::new();
    for _ in 0..2 {
        let script = script([503, 503, 200]);
        assert_eq!(send(&layer, &script, post()).await.1.attempts(), 3);
        keys.extend(
            script
                .seen()
                .iter()
                .map(|seen| seen.head.headers[KEY.0].clone()),
        );
    }
    assert_eq!(keys.len(), 2);
    let quoted = |key: &str| key.len() == 38 && key.starts_with('"') && key.ends_with('"');
    assert!(keys.iter().all(|key| quoted(key.to_str().unwrap())));

    let script = script([503]);
    send(&layer, &script, with_header(post(), KEY.0, KEY.1))
        .await
        .0
        .unwrap();
    send(&layer, &script, get()).await.0.unwrap();
    let seen = script.seen();
    assert_eq!(seen[0].head.headers[KEY.0], KEY.1);
    assert!(seen[1].head.method == "GET" && seen[1].head.headers.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_gateway_trusts_a_callers_key_only_where_the_route_says() {
    for (policy, attempts) in [(exact(), 1), (exact().trust_keys(true), 2)] {
        let (layer, script) = (layer(policy).distrust_keys(), script([502, 200]));
        let (_, report) = send(&layer, &script, with_header(post(), KEY.0, KEY.1)).await;
        assert_eq!(report.attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn the_users_classifiers_come_first_and_may_defer() {
    let policy = || {
        exact()
            .classify_response(|_, headers| headers.get("x-unapplied").map(|_| Verdict::NotApplied))
            .classify_error(|error| {
                let kind = error.downcast_ref::<std::io::Error>()?.kind();
                (kind == std::io::ErrorKind::ConnectionRefused).then_some(Verdict::Permanent)
            })
    };
    for (first, request, reason) in [
        (
            status(429).header("x-unapplied", "1"),
            post(),
            StopReason::Succeeded,
        ),
        (status(429), post(), StopReason::Unsafe),
        (Step::refuse(), get(), StopReason::Permanent),
        (
            Step::error(std::io::ErrorKind::TimedOut),
            get(),
            StopReason::Succeeded,
        ),
    ] {
        assert_eq!(
            play(policy(), [first, status(200)], request)
                .await
                .1
                .stop_reason(),
            reason
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_409_is_retried_only_if_another_attempt_with_the_same_key_may_still_be_running() {
    use StopReason::{Permanent, Succeeded};
    let lost = || Step::error(std::io::ErrorKind::ConnectionReset);
    let keyed = || with_header(post(), KEY.0, KEY.1);
    let hedged = exact().hedge(tower_reprise::Hedge::After(ms(10)));
    let overtaken = vec![status(409).after(ms(15)), lost().after(ms(9))];
    for (policy, request, steps, expected) in [
        (
            exact(),
            keyed(),
            vec![lost(), status(409), status(409)],
            (4, Succeeded),
        ),
        (
            exact().generate_key(true),
            post(),
            vec![lost(), status(409)],
            (3, Succeeded),
        ),
        (hedged, keyed(), overtaken, (3, Succeeded)),
        (exact(), keyed(), vec![status(409)], (1, Permanent)),
        (
            exact(),
            keyed(),
            vec![Step::refuse(), status(409)],
            (2, Permanent),
        ),
        (
            exact(),
            keyed(),
            vec![status(429), status(409)],
            (2, Permanent),
        ),
        (
            exact(),
            keyed(),
            vec![status(504), status(409)],
            (3, Succeeded),
        ),
        (exact(), put(""), vec![lost(), status(409)], (2, Permanent)),
    ] {
        let (_, report, _) = play(policy, steps.into_iter().chain([status(200)]), request).await;
        assert_eq!((report.attempts(), report.stop_reason()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_an_earlier_attempt_may_have_caused_says_so() {
    for (first, says) in [(status(502), true), (Step::refuse(), false)] {
        let delete = request("DELETE", "http://host.test/", "");
        let (_, report, _) = play(exact(), [first, status(404)], delete).await;
        let text = report.to_string();
        assert_eq!(text.contains("another attempt may have taken effect"), says);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_removes_the_key_cannot_repeat_what_may_have_run() {
    let strips = exact().before_retry(|mut head, _| async {
        head.headers.remove(KEY.0);
        Ok(head)
    });
    let hedged = strips.clone().hedge(tower_reprise::Hedge::After(ms(50)));
    for (policy, first, attempts) in [
        (strips.clone(), status(503), 1),
        (hedged, status(200).after(secs(1)), 1),
        (strips, Step::refuse(), 2),
    ] {
        for method in ["POST", "LOCK"] {
            let keyed = with_header(request(method, "http://host.test/", "x"), KEY.0, KEY.1);
            let (_, report, _) = play(policy.clone(), [first.clone(), status(503)], keyed).await;
            assert_eq!(report.attempts(), attempts);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_report_remembers_a_possible_effect_of_an_attempt_that_it_no_longer_lists() {
    for (unlisted, says) in [(status(503), true), (Step::refuse(), false)] {
        let mut steps = vec![Step::refuse(); 1100];
        (steps[600], steps[1099]) = (unlisted, status(404));
        let policy = exact().max_attempts(2000).constant(ms(1)).budget(None);
        let (_, report, _) = play(policy, steps, request("DELETE", "http://host.test/", "")).await;
        assert_eq!((report.attempts(), report.history().len()), (1100, 850));
        assert_eq!(report.to_string().contains("may have taken effect"), says);
    }
}
