//! Where one request's attempts go, and what each endpoint is sent.

use std::sync::{Arc, Mutex};

use http::{HeaderValue, Request};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, Service};
use tower_reprise::testing::Step;
use tower_reprise::{
    Budget, Endpoint, Endpoints, Hedge, MockClock, Override, Policy, Report, Reported,
};
use tower_reprise::{RequestBuilderExt, RetryLayer, StopReason};

use crate::support::fleet::*;
use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn a_retry_goes_to_an_untried_endpoint_at_once_and_each_has_its_own_backoff() {
    let fleet = Fleet::default()
        .with("host.test", [500])
        .with("a", [500])
        .with("b", [500]);
    let report = fleet
        .send(
            &routed(exact().max_attempts(7), fallbacks(&["a", "b"])),
            get(),
        )
        .await;
    assert_eq!(
        way(&report),
        "host.test a b 200 host.test 200 a 200 b 400 host.test"
    );
    assert!(format!("{report:#}").contains("\n  at a, attempt 2: 500"));
    assert_eq!(
        serde_json::to_value(&report).unwrap()["history"][1]["endpoint"],
        "a"
    );
}

#[tokio::test(start_paused = true)]
async fn a_hint_or_a_refusal_binds_only_its_endpoint() {
    let hint = |seconds| status(429).header("retry-after", seconds);
    let refusal = || status(503).header("x-should-retry", "false");
    for (own, spare, expected, reason) in [
        (
            vec![hint("60")],
            vec![status(200)],
            "host.test a",
            StopReason::Succeeded,
        ),
        (
            vec![refusal()],
            vec![status(500), status(200)],
            "host.test a 200 a",
            StopReason::Succeeded,
        ),
        (
            vec![hint("3"), status(200)],
            vec![hint("60")],
            "host.test a 3000 host.test",
            StopReason::Succeeded,
        ),
        (
            vec![hint("60")],
            vec![refusal()],
            "host.test a",
            StopReason::HintTooLong,
        ),
        (
            vec![refusal()],
            vec![refusal()],
            "host.test a",
            StopReason::ServerRefused,
        ),
        (
            vec![status(404)],
            vec![status(200)],
            "host.test",
            StopReason::Permanent,
        ),
    ] {
        let fleet = Fleet::default().with("host.test", own).with("a", spare);
        let report = fleet.send(&routed(exact(), fallbacks(&["a"])), get()).await;
        assert_eq!((&*way(&report), report.stop_reason()), (expected, reason));
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_endpoints_empty_budget_leaves_the_others_theirs() {
    let budget = Budget::default()
        .tokens(1)
        .per_second(0.0)
        .per_answer(0.0)
        .patience(secs(0));
    let layer = routed(exact().budget(budget), fallbacks(&["a", "b"]));
    let fleet = Fleet::default().with("host.test", [503]).with("a", [503]);
    assert_eq!(way(&fleet.send(&layer, get()).await), "host.test a b");
    assert_eq!(way(&fleet.send(&layer, get()).await), "host.test b");
}

#[tokio::test(start_paused = true)]
async fn another_host_never_makes_a_repeat_safe_and_a_key_counts_only_within_one_service() {
    let keyed = || with_header(post(), "idempotency-key", "k");
    let all = || replicas(&["a", "b"]).and_fallbacks(["http://c", "http://d"]);
    for (first, request, counts) in [
        (status(503), post(), [1, 0, 0]),
        (status(503), keyed(), [5, 0, 0]),
        (Step::refuse(), post(), [2, 1, 0]),
        (Step::refuse(), keyed(), [2, 3, 0]),
        (
            status(503),
            with_header(get(), "idempotency-key", "k"),
            [3, 1, 1],
        ),
    ] {
        let fleet = Fleet::default()
            .with("a", [first.clone()])
            .with("b", [first])
            .with("c", [503])
            .with("d", [503]);
        fleet.send(&routed(exact(), all()), request).await;
        let [a, b, c, d] = fleet.counts(["a", "b", "c", "d"]);
        assert_eq!([a + b, c, d], counts);
    }
}

#[tokio::test(start_paused = true)]
async fn each_endpoint_gets_its_own_path_host_and_credentials() {
    let keyed = |url| {
        Endpoint::new(url)
            .header("Authorization", "own")
            .header("x-extra", "1")
    };
    let lists = |fallback: Endpoint| fallback.forward(["q", "pageToken"]).drop(["*"]);
    let endpoints = Endpoints::replicas(["http://a:81/one/"])
        .and_fallbacks([keyed("https://b/two"), "http://c".into()].map(lists));
    let fleet = Fleet::default().with("a", [503]).with("b", [503]);
    let mut request = request(
        "GET",
        "http://user:pass@host.test/p?q=1&api_key=k&pageToken=r&client_secret=s",
        "",
    );
    for name in [
        "host",
        "authorization",
        "cookie",
        "x-api-key",
        "x-authtoken",
        "x-custom",
        "accept",
    ] {
        let mut value = HeaderValue::from_static("caller");
        value.set_sensitive(name == "x-custom");
        request.headers_mut().insert(name, value);
    }
    fleet.send(&routed(exact(), endpoints), request).await;
    let sent = |host| {
        let head = fleet.seen(host).remove(0).head;
        let mut lines: Vec<_> = head
            .headers
            .iter()
            .map(|(n, v)| format!("{n}={}", v.to_str().unwrap()))
            .collect();
        lines.sort();
        format!("{} {}", head.uri, lines.join(" "))
    };
    assert_eq!(
        sent("a"),
        "http://a:81/one/p?q=1&api_key=k&pageToken=r&client_secret=s accept=caller authorization=caller cookie=caller host=a:81 x-api-key=caller x-authtoken=caller x-custom=caller"
    );
    assert_eq!(
        sent("b"),
        "https://b/two/p?q=1&pageToken=r accept=caller authorization=own host=b x-extra=1"
    );
    assert_eq!(sent("c"), "http://c/p?q=1&pageToken=r accept=caller host=c");
    assert!(fleet.seen("b")[0].head.headers["x-extra"].is_sensitive());
}

#[tokio::test(start_paused = true)]
async fn a_hook_edits_the_original_request_and_cannot_move_it() {
    let hook = |uri: &'static str| {
        exact().before_retry(move |mut head: http::request::Parts, _| async move {
            assert!(head.uri == "http://host.test/" && !head.headers.contains_key("x-own"));
            head.headers.insert("authorization", "fresh".parse()?);
            head.uri = uri.parse()?;
            Ok(head)
        })
    };
    let endpoints = || {
        Endpoints::replicas([Endpoint::new("http://a").header("x-own", "1")])
            .and_fallbacks(["http://b"])
    };
    let fleet = Fleet::default().with("a", [503]);
    assert_eq!(
        way(&fleet
            .send(&routed(hook("http://host.test/"), endpoints()), get())
            .await),
        "a b"
    );
    assert!(fleet.seen("b")[0].head.headers.is_empty());
    let report = fleet
        .send(&routed(hook("http://other/"), endpoints()), get())
        .await;
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (1, StopReason::HookFailed)
    );
}

#[tokio::test(start_paused = true)]
async fn a_host_header_chooses_no_endpoint() {
    let (fleet, layer) = (Fleet::default(), routed(exact(), replicas(&["a"])));
    for uri in ["/", "http://other/"] {
        fleet
            .send(
                &layer,
                with_header(request("GET", uri, ""), "host", "host.test"),
            )
            .await;
    }
    assert_eq!(fleet.counts(["none", "other", "a"]), [1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_policy_of_one_attempt_or_of_the_requests_own_still_uses_the_endpoints() {
    let fleet = Fleet::default();
    let mut overridden = get();
    overridden
        .extensions_mut()
        .insert(Override::new().policy(Policy::never()));
    for (policy, request) in [(exact().max_attempts(1), get()), (exact(), overridden)] {
        let response = routed(policy, replicas(&["a"]))
            .layer(fleet.client())
            .call(request);
        assert_eq!(way(&response.await.unwrap().report()), "a");
    }
}

#[tokio::test]
async fn a_layer_that_cannot_choose_a_host_says_so() {
    let (handler, routes) = (script([200]), routes(exact(), replicas(&["a"])));
    let mut server = RetryLayer::server(routes.clone()).layer(infallible(handler.clone()));
    let response = server
        .call(with_header(request("GET", "/", ""), "host", "host.test"))
        .await
        .unwrap();
    assert_eq!((response.status().as_u16(), handler.seen().len()), (500, 0));
    assert!(
        read(response)
            .await
            .starts_with(b"this request's route has `replicas`")
    );

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let channel = tonic::transport::Channel::from_shared(format!(
        "http://{}",
        listener.local_addr().unwrap()
    ));
    let client = RetryLayer::new(routes).layer(channel.unwrap().connect_lazy());
    let mut client = HealthClient::with_origin(client, "http://host.test".parse().unwrap());
    let status = client
        .check(HealthCheckRequest::default())
        .await
        .unwrap_err();
    assert_eq!(
        Report::find(&status).unwrap().stop_reason(),
        StopReason::EndpointsUnusable
    );
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_elsewhere_unless_its_key_holds_it() {
    let fleet = Fleet::default().with("host.test", [status(200).after(secs(5))]);
    let layer = || {
        routed(
            exact().max_attempts(2).hedge(Hedge::After(secs(1))),
            fallbacks(&["a"]),
        )
    };
    assert_eq!(way(&fleet.send(&layer(), get()).await), "host.test a");
    let keyed = with_header(post(), "idempotency-key", "k");
    assert_eq!(
        way(&fleet.send(&layer(), keyed).await),
        "host.test host.test"
    );
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_wants_a_login_does_not_end_a_request_that_its_own_host_can_serve() {
    for (refusal, expected) in [
        (401, "host.test a 200 host.test"),
        (403, "host.test a 200 host.test"),
        (404, "host.test a 200 host.test"),
    ] {
        let fleet = Fleet::default()
            .with("host.test", [503, 200])
            .with("a", [refusal]);
        assert_eq!(
            way(&fleet.send(&routed(exact(), fallbacks(&["a"])), get()).await),
            expected
        );
    }
    let fleet = Fleet::default().with("a", [401]).with("b", [401]);
    assert_eq!(
        fleet
            .send(&routed(exact(), replicas(&["a", "b"])), get())
            .await
            .attempts(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_lone_request_rides_out_the_restart_of_all_its_replicas() {
    for hosts in [&["a", "b"][..], &["a", "b", "c"], &["a", "b", "c", "d"]] {
        let fleet = hosts.iter().fold(Fleet::default(), |fleet, host| {
            fleet.with(host, [Step::refuse()])
        });
        let sent = tokio::spawn(fleet.send(&routed(Policy::builder(), replicas(hosts)), post()));
        tokio::time::sleep(secs(12)).await;
        hosts.iter().for_each(|host| fleet.set(host, [200]));
        let report = sent.await.unwrap();
        assert_eq!(report.stop_reason(), StopReason::Succeeded, "{report:#}");
    }
}

#[tokio::test]
async fn reqwests_default_credentials_stay_behind_too() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = |status: u16| {
        let seen = seen.clone();
        axum::Router::new().fallback(async move |request: Request<axum::body::Body>| {
            seen.lock().unwrap().push(format!(
                "{} {:?}",
                request.uri(),
                request.headers()["authorization"]
            ));
            http::StatusCode::from_u16(status).unwrap()
        })
    };
    let (replica, fallback) = (serve(record(503)).await, serve(record(200)).await);
    let layer = routed(
        exact(),
        Endpoints::replicas([replica])
            .and_fallbacks([Endpoint::new(format!("{fallback}/v2")).forward(["b"])]),
    );
    let defaults = [("authorization".parse().unwrap(), "secret".parse().unwrap())];
    let client = reqwest::Client::builder()
        .no_proxy()
        .default_headers(defaults.into_iter().collect());
    let response = client
        .build()
        .unwrap()
        .get("http://host.test/a?b")
        .send_with(&layer)
        .await
        .unwrap();
    assert_eq!(response.url().as_str(), format!("{fallback}/v2/a?b"));
    assert_eq!(*seen.lock().unwrap(), ["/a?b \"secret\"", "/v2/a?b \"\""]);
}

#[tokio::test]
async fn grpc_over_hyper_leaves_a_replica_that_is_down_or_fails_its_handshake() {
    let health = tonic::service::Routes::new(tonic_health::server::health_reporter().1);
    let (up, plain) = (
        serve(health.into_axum_router()).await,
        serve(axum::Router::new()).await,
    );
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let down = [
        format!("http://{}", closed.local_addr().unwrap()),
        plain.replace("http", "https"),
    ];
    let layer = routed(exact(), Endpoints::replicas(down).and_fallbacks([up]))
        .with_clock(MockClock::auto());
    #[allow(deprecated)]
    let tls = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    );
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty());
    let connector =
        hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
    let hyper = Client::builder(TokioExecutor::new())
        .http2_only(true)
        .build(connector.https_or_http().enable_http2().build());
    let mut client =
        HealthClient::with_origin(layer.layer(hyper), "http://host.test".parse().unwrap());
    let reply = client.check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(reply.extensions().get::<Report>().unwrap().attempts(), 3);
}
