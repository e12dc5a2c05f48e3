//! A fallback gets a request whole, or not at all.

use std::sync::{Arc, Mutex};

use axum::response::{IntoResponse, Redirect};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tower::{Layer, ServiceExt};
use tower_reprise::{
    Body, Endpoint, Endpoints, EventKind, Reported, RequestBuilderExt, StopReason,
};

use crate::resume::clients::reqwest;
use crate::support::fleet::*;
use crate::support::rig::*;

fn mirror() -> Endpoint {
    Endpoint::new("http://a")
}

/// What the fallback gets of a request whose own host gives one 503, or else why it gets nothing.
async fn at_fallback(
    fallback: Endpoint,
    request: Request<Body>,
) -> Result<http::request::Parts, String> {
    let fleet = Fleet::default().with("host.test", [503, 200]);
    let report = fleet
        .send(&routed(exact(), Endpoints::fallbacks([fallback])), request)
        .await;
    assert_eq!(report.stop_reason(), StopReason::Succeeded);
    let seen = fleet.seen("a").pop().map(|seen| seen.head);
    assert_eq!(report.skipped().count(), usize::from(seen.is_none()));
    seen.ok_or_else(|| report.skipped().map(|(_, cause)| cause).collect())
}

fn get_with(query: &str) -> Request<Body> {
    request("DELETE", &format!("http://host.test/messages?{query}"), "")
}

#[tokio::test(start_paused = true)]
async fn a_part_that_no_list_names_keeps_the_request_from_the_fallback_and_is_named() {
    let parameters = "session_id $skiptoken syncToken resumptionToken key code appid pwd";
    let headers = "x-clickhouse-key fastly-key x-honeycomb-team x-goog-encryption-key x-forwarded-access-token referer";
    for name in parameters.split(' ').chain(headers.split(' ')) {
        let sent = || match headers.split(' ').any(|header| header == name) {
            true => with_header(get(), name, "VALUE"),
            false => get_with(&format!("{}=VALUE", name.replace('$', "%24"))),
        };
        let cause = at_fallback(mirror(), sent()).await.unwrap_err();
        assert!(
            cause.contains(&format!("`{name}`")) && !cause.contains("VALUE"),
            "{cause}"
        );
        for (fallback, gets_it) in [
            (mirror().forward([name]), true),
            (mirror().drop([name]), false),
        ] {
            let head = at_fallback(fallback, sent()).await.unwrap();
            assert_eq!(format!("{head:?}").contains("VALUE"), gets_it, "{name}");
        }
    }
    for query in ["SECRET", "SECRET=="] {
        assert!(
            !at_fallback(mirror(), get_with(query))
                .await
                .unwrap_err()
                .contains("SECRET")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn observers_are_warned_once_while_the_primary_is_well_and_a_failure_names_the_part() {
    let (fleet, warnings) = (Fleet::default(), Arc::new(Mutex::new(Vec::new())));
    let heard = warnings.clone();
    let layer = routed(exact(), fallbacks(&["a"])).with_observer(move |event| {
        if let EventKind::EndpointSkipped { endpoint, cause } = event.kind {
            heard.lock().unwrap().push(format!("{endpoint}: {cause}"));
        }
    });
    for page in 0..3 {
        fleet.send(&layer, get_with(&format!("page={page}"))).await;
    }
    let cause = "the query parameter `page` is in neither its `forward` nor its `drop`";
    assert_eq!(*warnings.lock().unwrap(), [format!("a: {cause}")]);

    // Not even first attempts go there while the primary is down.
    fleet.set("host.test", [503]);
    for _ in 0..5 {
        let report = fleet.send(&layer, get_with("page=1")).await;
        assert!(
            report
                .to_string()
                .ends_with(&format!("a was not used: {cause}")),
            "{report}"
        );
        assert_eq!(
            serde_json::to_value(&report).unwrap()["skipped"]["a"],
            cause
        );
    }
    assert_eq!(fleet.counts(["a"]), [0]);
    for name in 0..1000 {
        drop(fleet.send(&layer, get_with(&format!("n{name}=1"))));
    }
    assert_eq!(warnings.lock().unwrap().len(), 100);
}

#[tokio::test(start_paused = true)]
async fn what_the_hook_adds_is_held_to_the_same_rules() {
    let signs = exact().before_retry(async |mut head: http::request::Parts, _| {
        head.headers.insert("x-signature", 1.into());
        Ok(head)
    });
    let endpoints =
        Endpoints::fallbacks([mirror(), Endpoint::new("http://b").forward(["x-signature"])]);
    let fleet = Fleet::default().with("host.test", [503]);
    assert_eq!(
        way(&fleet.send(&routed(signs, endpoints), get()).await),
        "host.test b"
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_could_leave_an_endpoints_path_or_outgrow_its_uri_is_not_sent_there() {
    let long = format!("/{}", "x".repeat(65_514));
    let tenant = || Endpoint::new("http://a/v1/tenant-a").header("x-api-key", "own");
    for (path, cause) in [
        ("/../tenant-b/x", "`..`"),
        ("/%2e%2E/tenant-b/x", "`..`"),
        ("/x/..%2f..%2ftenant-b", "`..`"),
        ("/..;/tenant-b", "`..`"),
        ("/..%5ctenant-b", "`..`"),
        ("*", "`*`"),
        (&long, "too long"),
    ] {
        let sent = || {
            let uri = http::Uri::builder()
                .scheme("http")
                .authority("host.test")
                .path_and_query(path);
            Request::options(uri.build().unwrap())
                .body(Body::empty())
                .unwrap()
        };
        assert!(
            at_fallback(tenant(), sent())
                .await
                .unwrap_err()
                .contains(cause)
        );
        let (fleet, replicas) = (Fleet::default(), Endpoints::replicas([mirror(), tenant()]));
        let report = fleet
            .send(
                &routed(exact(), replicas.and_fallbacks(["http://b"])),
                sent(),
            )
            .await;
        assert_eq!(
            (report.stop_reason(), fleet.counts(["a", "b"])),
            (StopReason::Unsendable, [0, 0])
        );
        assert!(report.to_string().contains(cause), "{report}");
    }
    let dotted = at_fallback(tenant(), request("GET", "http://host.test/a..b/...", "")).await;
    assert_eq!(dotted.unwrap().uri, "http://a/v1/tenant-a/a..b/...");
}

type Log = Arc<Mutex<Vec<HeaderMap>>>;

/// A server that gives this answer, and the headers that it has seen.
async fn recording(answer: impl IntoResponse + Clone + Send + Sync + 'static) -> (String, Log) {
    let (log, app) = (Log::default(), axum::Router::new());
    let seen = log.clone();
    let handler = move |headers| async move { (seen.lock().unwrap().push(headers), answer).1 };
    (serve(app.fallback(handler)).await, log)
}

#[tokio::test]
async fn a_reqwest_clients_default_headers_are_parts_of_the_request() {
    let (primary, _) = recording(StatusCode::SERVICE_UNAVAILABLE).await;
    // The client's default, the fallback's `forward`, whether a middleware is in between, and the
    // values of `authorization` and `private-token` that the fallback gets.
    for (default, forward, hidden, expected) in [
        (None, None, false, Ok([None, None])),
        (Some("authorization"), None, false, Ok([Some(""), None])),
        (
            Some("authorization"),
            Some("authorization"),
            false,
            Ok([Some("a\\\"b\\"), None]),
        ),
        (Some("private-token"), None, false, Err("`private-token`")),
        (
            Some("private-token"),
            Some("*"),
            false,
            Ok([None, Some("a\\\"b\\")]),
        ),
        (
            Some("private-token"),
            Some("*"),
            true,
            Err("default_headers"),
        ),
        (None, Some("default_headers"), true, Ok([None, None])),
    ] {
        let (fallback, seen) = recording(StatusCode::OK).await;
        let endpoints = Endpoints::replicas([&primary])
            .and_fallbacks([Endpoint::new(fallback).forward(forward)]);
        let layer = routed(exact().max_attempts(2).base(ms(0)), endpoints);
        let defaults = default.map(|name| (name.parse().unwrap(), "a\\\"b\\".parse().unwrap()));
        let client = reqwest()
            .default_headers(HeaderMap::from_iter(defaults))
            .build()
            .unwrap();
        let response = match hidden {
            true => reqwest_middleware::ClientBuilder::new(client)
                .with(layer)
                .build()
                .get("http://host.test/")
                .send()
                .await
                .unwrap(),
            false => layer
                .layer(client.clone())
                .oneshot(client.get("http://host.test/").build().unwrap())
                .await
                .unwrap(),
        };
        let seen = seen.lock().unwrap().pop();
        match expected {
            Ok(values) => {
                let seen = seen.unwrap();
                assert_eq!(
                    ["authorization", "private-token"]
                        .map(|name| Some(seen.get(name)?.to_str().unwrap())),
                    values
                );
            }
            Err(cause) => assert!(seen.is_none() && response.report().to_string().contains(cause)),
        }
    }
}

#[tokio::test]
async fn an_endpoints_own_key_never_follows_a_redirect_to_another_origin() {
    let (elsewhere, leaked) = recording(StatusCode::OK).await;
    let (moved, _) = recording(Redirect::temporary(&elsewhere)).await;
    let layer = |name| {
        routed(
            exact(),
            Endpoints::replicas([Endpoint::new(&moved).header(name, "KEY")]),
        )
    };
    let send = |name, redirects| {
        reqwest()
            .redirect(redirects)
            .build()
            .unwrap()
            .get("http://host.test/")
            .send_with(&layer(name))
    };
    let refusal = send("x-api-key", Default::default())
        .await
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("`x-api-key`") && refusal.contains("no redirects"),
        "{refusal}"
    );
    assert_eq!(
        send("x-api-key", reqwest::redirect::Policy::none())
            .await
            .unwrap()
            .status(),
        307
    );
    assert_eq!(
        send("authorization", Default::default())
            .await
            .unwrap()
            .status(),
        200
    );
    let hyper = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
    let follows = layer("x-api-key").layer(tower_http::follow_redirect::FollowRedirect::new(
        hyper.build_http(),
    ));
    assert_eq!(
        follows
            .oneshot(get())
            .await
            .unwrap_err()
            .report()
            .stop_reason(),
        StopReason::Unsendable
    );
    assert!(!format!("{leaked:?}").contains("KEY"));
}

/// Names that are standard headers, credentials, and neither.
const NAMES: [&[&str]; 3] = [
    &["accept", "content-type", "if-match", "traceparent"],
    &["authorization", "cookie", "x-api-key"],
    &["page", "page-size", "x-tenant", "x-tenant-key", "key"],
];

fn patterns() -> impl Strategy<Value = Vec<&'static str>> {
    vec(
        select([NAMES.concat(), vec!["*", "*", "x-*", "x-tenant*", "page*"]].concat()),
        0..5,
    )
}

/// Whether a part goes along, by the table in `docs/endpoints.md`.
fn goes(
    name: &str,
    (is_header, is_marked): (bool, bool),
    forward: &[&str],
    drop: &[&str],
) -> Option<bool> {
    let strength = |list: &[&str]| {
        let of = |pattern: &&str| match pattern.strip_suffix('*') {
            Some(start) => name.starts_with(start).then_some(start.len()),
            None => (*pattern == name).then_some(usize::MAX),
        };
        list.iter().filter_map(of).max()
    };
    let (forward, drop) = (strength(forward), strength(drop));
    if is_marked || NAMES[1].contains(&name) {
        Some(forward == Some(usize::MAX))
    } else if is_header && NAMES[0].contains(&name) && forward.max(drop) <= Some(0) {
        Some(true)
    } else {
        forward.max(drop).map(|_| forward > drop)
    }
}

proptest! {
    #![proptest_config(cases())]

    #[test]
    fn a_fallback_gets_the_original_request_less_only_what_the_rules_remove(
        headers in proptest::collection::btree_map(select(NAMES.concat()), prop::bool::weighted(0.2), 0..5),
        parameters in vec((select(NAMES.concat()), "(=[a-z%=+]{0,4})?"), 0..4),
        (forward, mut drop) in (patterns(), patterns()),
        body in "[a-z]{0,9}",
    ) {
        drop.retain(|name| !forward.contains(name));
        let target = |pairs: Vec<String>| if pairs.is_empty() { "/p".into() } else { format!("/p?{}", pairs.join("&")) };
        let pairs = parameters.iter().map(|(name, value)| format!("{name}{value}"));
        let mut sent = request("GET", &format!("http://host.test{}", target(pairs.clone().collect())), body.clone());
        for (name, is_marked) in &headers {
            let mut value = HeaderValue::from_static(name);
            value.set_sensitive(*is_marked);
            sent.headers_mut().insert(*name, value);
        }
        let mut expected = sent.headers().clone();

        let fleet = Fleet::default().with("host.test", [503]);
        let endpoints = Endpoints::fallbacks([mirror().forward(forward.clone()).drop(drop.clone())]);
        paused(async { fleet.send(&routed(exact(), endpoints), sent).await });

        let of_headers = headers.iter().map(|(name, is_marked)| goes(name, (true, *is_marked), &forward, &drop));
        let of_pairs = parameters.iter().map(|(name, _)| goes(name, (false, false), &forward, &drop));
        let fates = Option::zip(of_headers.collect::<Option<Vec<_>>>(), of_pairs.collect::<Option<Vec<_>>>());
        prop_assert_eq!(fleet.seen("a").len(), usize::from(fates.is_some()));
        if let (Some((of_headers, of_pairs)), Some(seen)) = (fates, fleet.seen("a").pop()) {
            headers.keys().zip(of_headers).filter(|(_, goes)| !goes).for_each(|(name, _)| _ = expected.remove(*name));
            let kept = pairs.zip(of_pairs).filter_map(|(pair, goes)| goes.then_some(pair));
            prop_assert_eq!(seen.head.uri.to_string(), format!("http://a{}", target(kept.collect())));
            prop_assert_eq!((seen.head.method.as_str(), seen.head.headers, seen.body), ("GET", expected, Some(body.into())));
        }
    }
}
