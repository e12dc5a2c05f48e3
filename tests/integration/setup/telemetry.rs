use std::io;
use std::sync::{Arc, Mutex};

use tower::{Layer, Service, ServiceExt};
use tower_reprise::testing::Step;
use tower_reprise::{Budget, EventKind, Hedge, Match, Override, Policy, RequestBuilderExt};
use tower_reprise::{RetryLayer, Routes};
use tracing::Level;
use tracing_subscriber::layer::SubscriberExt;

use crate::support::rig::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What this crate logs at `level` while `work` runs.
async fn logged(level: Level, work: impl Future) -> String {
    // With a single subscriber, tracing lets other tests' threads cache "no interest" for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let log = Log::default();
    let writer = log.clone();
    let format = tracing_subscriber::fmt::layer()
        .without_time()
        .with_ansi(false);
    let subscriber = tracing_subscriber::registry()
        .with(format.with_writer(move || writer.clone()))
        .with(tracing_subscriber::filter::Targets::new().with_target("tower_reprise", level));
    let _guard = tracing::subscriber::set_default(subscriber);
    work.await;
    String::from_utf8(log.0.lock().unwrap().clone()).unwrap()
}

fn search(policy: tower_reprise::PolicyBuilder) -> RetryLayer {
    let routes = Routes::builder(Policy::never());
    let routes = routes.route(
        Match::path("/{*rest}").named("search"),
        policy.build().unwrap(),
    );
    RetryLayer::new(routes.build().unwrap())
}

/// Its second retry must wait for a token.
fn eventful() -> (RetryLayer, [Step; 3]) {
    let policy = exact().budget(Budget::default().tokens(1).per_answer(0.0).per_second(1.0));
    (search(policy), [status(503), Step::refuse(), status(200)])
}

#[tokio::test(start_paused = true)]
async fn the_observer_hears_each_event_once() {
    let events = Arc::new(Mutex::new(Vec::new()));
    let (sink, (layer, steps)) = (events.clone(), eventful());
    let layer = layer.with_observer(move |event| {
        assert_eq!(event.route, "search");
        sink.lock().unwrap().push(match event.kind {
            EventKind::AttemptEnded(attempt) => format!("ended {}", attempt.answer),
            EventKind::Retrying { delay, .. } => format!("backoff {delay:?}"),
            EventKind::Resent { attempt, cause } => format!("sent {} for {cause}", attempt.number),
            EventKind::Finished(report) => format!("{} {:?}", report.outcome(), event.host()),
            other => format!("{other:?}"),
        });
    });
    let take = || std::mem::take(&mut *events.lock().unwrap()).join(", ");
    send(&layer, &script([200]), get()).await.0.unwrap();
    assert_eq!(take(), "ended 200, success None");
    send(&layer, &script(steps), get()).await.0.unwrap();
    assert_eq!(
        take(),
        "ended 503, backoff 200ms, sent 2 for 503, ended connect, backoff 400ms, Queued, Dequeued, \
         sent 3 for connect, ended 200, success Some(\"host.test\")"
    );
    tokio::time::timeout(ms(700), send(&layer, &script([503]), get()))
        .await
        .unwrap_err();
    assert!(take().ends_with("Queued, Dequeued, Cancelled"));
    let hangs = script([status(503), Step::hang()]);
    tokio::time::timeout(secs(9), send(&layer, &hangs, get()))
        .await
        .unwrap_err();
    assert!(take().ends_with("sent 2 for 503, ended unanswered, Cancelled"));
}

#[tokio::test(start_paused = true)]
async fn a_report_prints_and_serializes_each_attempt() {
    let steps = [
        Step::refuse(),
        status(503).header("retry-after", "2").after(ms(30)),
    ];
    let (_, report, _) = play(exact(), steps, post()).await;
    let text = format!("{report:#}");
    let lines: Vec<_> = text.lines().collect();
    assert!(
        lines[0].starts_with("failed after 2 attempts (503) and 200.0ms of waiting: "),
        "{text}"
    );
    assert!(
        ["may have taken effect", "`idempotent`", "asked for 2s"]
            .iter()
            .all(|part| lines[0].contains(part))
    );
    assert_eq!(
        lines[1..],
        [
            "  attempt 1: connect, not_applied, took 0.0ns, then waited 200.0ms",
            "  attempt 2: 503, transient, took 30.0ms",
        ]
    );
    let message = lines[0]
        .split_once(": ")
        .unwrap()
        .1
        .split(" (the server")
        .next();
    let expected = serde_json::json!({
        "attempts": 2, "resumes": 0, "delays": [0.2], "total_wait": 0.2, "outcome": "failed",
        "stop_reason": "unsafe", "message": message,
        "earlier_possibly_applied": false, "hint": 2.0,
        "history": [
            {"number": 1, "role": "first", "error": "connect", "verdict": "not_applied", "duration": 0.0, "wait": 0.2},
            {"number": 2, "role": "retry", "status": 503, "verdict": "transient", "duration": 0.03, "wait": null},
        ],
    });
    assert_eq!(serde_json::to_value(report).unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn a_first_try_success_logs_nothing_above_trace() {
    for policy in [
        exact(),
        exact().buffer_responses(9).hedge(Hedge::After(secs(1))),
    ] {
        let work = || play(policy.clone(), [status(200).after(ms(1))], get());
        assert_eq!(logged(Level::DEBUG, work()).await, "");
        assert!(
            logged(Level::TRACE, work())
                .await
                .contains("success after 1 attempt")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_retry_has_a_span_and_each_decision_an_event() {
    let inner = tower::util::MapResult::new(script([503, 502]), |result| {
        tracing::info!(target: "tower_reprise", "inside");
        result
    });
    let request = request("PURGE", "http://host.test:81/", "");
    let client = search(exact().max_attempts(2).idempotent(true)).layer(inner);
    let log = logged(Level::INFO, client.oneshot(request)).await;
    let common = "http.request.method=\"_OTHER\" server.address=\"host.test\"";
    let lines: Vec<_> = log.lines().map(str::trim).collect();
    assert_eq!(
        lines[..3],
        [
            "INFO tower_reprise: inside".into(),
            format!(
                "INFO tower_reprise: retrying route=\"search\" {common} http.response.status_code=503 error.type=503 delay=0.2"
            ),
            format!(
                "INFO retry{{route=\"search\" role=\"retry\" {common} http.request.resend_count=1}}: tower_reprise: inside"
            ),
        ]
    );
    assert!(
        lines[3].starts_with("WARN tower_reprise: exhausted after 2 attempts (502)"),
        "{log}"
    );
    assert!(
        lines[3].ends_with("error.type=502 attempts=2 stop_reason=\"attempts_used\"")
            && lines.len() == 4
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_of_ours_shows_a_query_a_credential_a_header_or_a_body() {
    let secret_request = || {
        let uri = "http://SECRET:SECRET@host.test/SECRET?token=SECRET";
        let mut request = with_header(request("PUT", uri, "SECRET"), "authorization", "SECRET");
        request
            .extensions_mut()
            .insert(Override::new().idempotent(true));
        request
    };
    let answer = status(503)
        .header("retry-after", "SECRET")
        .header("x", "SECRET")
        .body("SECRET");
    let forging = tower::service_fn(|_: http::Request<tower_reprise::Body>| async {
        Err::<http::Response<String>, _>("SECRET\nERROR a forged line")
    });
    let mut shown = String::new();
    let work = async {
        let (layer, script) = (search(exact().budget(None)), script([answer]));
        let mut client = layer.layer(script.clone());
        let request = secret_request();
        shown += &format!(
            "{layer:?} {client:?} {:?} {:?}",
            request.body(),
            request.extensions().get::<Override>()
        );
        let sent = tower::Service::call(&mut client, request).with_report();
        shown += &format!("{sent:?}");
        let (response, report) = sent.await;
        let json = serde_json::to_string(&report).unwrap();
        shown += &format!(
            "{report:#} {report:?} {json} {:?} {script:?}",
            response.unwrap().body()
        );

        let error = layer
            .layer(forging)
            .oneshot(secret_request())
            .await
            .unwrap_err();
        shown += &format!("{error} {error:#} {error:?} {error:#?}");
        let reqwest = reqwest::Client::new().get("ftp://127.0.0.1/?token=SECRET");
        let error = reqwest.send_with(&layer).await.unwrap_err();
        assert!(
            error
                .downcast_ref::<reqwest::Error>()
                .unwrap()
                .to_string()
                .contains("SECRET")
        );
        shown += &format!("{error} {error:?}");
    };
    let log = logged(Level::TRACE, work).await;
    assert!(
        log.matches("retrying").count() == 8
            && log.lines().all(|line| line.contains("tower_reprise: "))
    );
    assert!(
        !log.contains("SECRET") && !shown.contains("SECRET"),
        "{log}{shown}"
    );
}

#[cfg(feature = "metrics")]
#[test]
fn metrics_count_by_route_name() {
    let builder = metrics_exporter_prometheus::PrometheusBuilder::new();
    let recorder = builder.with_recommended_naming(true).build_recorder();
    let lines = || recorder.handle().render().replace("tower_reprise_", "");
    let work = async {
        let (layer, steps) = eventful();
        let secret = request("GET", "http://host.test/SECRET?SECRET", "");
        let sent = tokio::spawn(send(&layer, &script(steps), secret));
        tokio::time::sleep(ms(900)).await;
        assert!(lines().contains("waiters{route=\"search\"} 1\n"));
        sent.await.unwrap().0.unwrap();
        send(&layer, &script([503]), post()).await.0.unwrap();
        let hedged = search(exact().hedge(Hedge::After(secs(1))));
        send(
            &hedged,
            &script([Step::hang(), Step::hang(), status(200)]),
            get(),
        )
        .await
        .0
        .unwrap();
    };
    metrics::with_local_recorder(&recorder, || paused(work));
    let text = lines();
    for line in [
        "attempts_total{route=\"search\"} 7",
        "retries_total{route=\"search\",cause=\"503\"} 1",
        "retries_total{route=\"search\",cause=\"connect\"} 1",
        "stops_total{route=\"search\",reason=\"succeeded\"} 2",
        "stops_total{route=\"search\",reason=\"unsafe\"} 1",
        "wait_seconds_sum{route=\"search\"} 1.2",
        "waiters{route=\"search\"} 0",
        "hedges_started_total{route=\"search\"} 2",
        "hedges_won_total{route=\"search\"} 1",
    ] {
        assert!(
            text.lines().any(|found| found == line),
            "no {line} in {text}"
        );
    }
    assert!(!text.contains("SECRET") && !text.contains("host.test"));
}

#[tokio::test(start_paused = true)]
async fn a_first_try_success_is_observed_and_traced_when_nobody_asks_for_its_report() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let sink = heard.clone();
    let observed = layer(exact()).with_observer(move |event| {
        if let EventKind::AttemptEnded(attempt) = event.kind {
            sink.lock().unwrap().push(attempt.to_string());
        }
    });
    let call = |layer: RetryLayer| {
        layer
            .layer(script([status(200).after(ms(3))]))
            .oneshot(get())
    };
    call(observed).await.unwrap();
    assert_eq!(
        *heard.lock().unwrap(),
        ["attempt 1: 200, success, took 3.0ms"]
    );
    assert!(
        logged(Level::TRACE, call(layer(exact())))
            .await
            .contains("success after 1 attempt")
    );
}

#[tokio::test(start_paused = true)]
async fn an_observer_that_panics_takes_only_its_task_down() {
    for code in [200, 404, 503] {
        let layer = layer(exact()).with_observer(|_| panic!("in the observer"));
        let task = tokio::spawn(async move { send(&layer, &script([code]), get()).await.1 });
        assert!(task.await.unwrap_err().is_panic());
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_code_is_logged_by_its_name() {
    let call = with_header(post(), "content-type", "application/grpc");
    let steps = [status(200).header("grpc-status", "14")];
    let log = logged(Level::INFO, play(exact(), steps, call)).await;
    assert!(
        log.contains("rpc.response.status_code=\"UNAVAILABLE\"")
            && log.contains("error.type=UNAVAILABLE"),
        "{log}"
    );
}

#[cfg(feature = "metrics")]
#[test]
fn a_resume_and_a_failed_body_are_logged_and_counted() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let work = async {
        let file = Step::file("SECRET text").break_after(3);
        let script = script([file.clone(), file.break_after(6), Step::file("other")]);
        let response = search(exact()).resuming().layer(script).call(get());
        read_all(response.await.unwrap().body_mut()).await;
    };
    let log = metrics::with_local_recorder(&recorder, || paused(logged(Level::INFO, work)));
    assert!(
        log.contains("resumed the body") && log.contains("delivered=3"),
        "{log}"
    );
    assert!(
        log.contains("the body failed") && log.contains("stop_reason=\"changed\""),
        "{log}"
    );
    let text = recorder.handle().render();
    for line in [
        "_resumes{route=\"search\"} 1",
        "_body_failures{route=\"search\",reason=\"changed\"} 1",
        "_stops{route=\"search\",reason=\"succeeded\"} 1",
    ] {
        assert!(text.contains(line), "no {line} in {text}");
    }
}

#[cfg(feature = "metrics")]
#[test]
fn logs_and_metrics_name_an_endpoint_and_show_neither_its_path_nor_its_headers() {
    use crate::support::fleet::{Fleet, routed};
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let work = async {
        let own = tower_reprise::Endpoint::new("http://a:81/SECRET").header("x-key", "SECRET");
        let layer = routed(
            exact(),
            tower_reprise::Endpoints::replicas([own]).and_fallbacks(["http://b"]),
        );
        let fleet = Fleet::default().with("a", [503, 503, 503, 200]);
        for _ in 0..4 {
            fleet.send(&layer, get()).await;
            tokio::time::sleep(secs(1)).await;
        }
    };
    let log = metrics::with_local_recorder(&recorder, || paused(logged(Level::TRACE, work)));
    let text = log + &recorder.handle().render();
    for part in [
        "avoiding an endpoint route=\"route_1\" endpoint=\"a:81\"",
        "an endpoint is back route=\"route_1\" endpoint=\"a:81\"",
        "endpoint=\"b\" http.request.resend_count=1",
        "_endpoint_attempts{route=\"route_1\",endpoint=\"a:81\",verdict=\"transient\"} 3",
        "_endpoint_attempts{route=\"route_1\",endpoint=\"a:81\",verdict=\"success\"} 1",
        "_endpoint_changes{route=\"route_1\",endpoint=\"a:81\",state=\"back\"} 1",
    ] {
        assert!(
            text.contains(part) && !text.contains("SECRET"),
            "no {part} in {text}"
        );
    }
}
