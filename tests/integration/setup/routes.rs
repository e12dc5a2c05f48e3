use http::{Method, Request};
use proptest::collection::vec;
use proptest::prelude::*;
use tower::{Layer, Service};
use tower_reprise::{Match, Policy, RetryLayer, Routes, RoutesBuilder};

use crate::budget::tokens::still;
use crate::support::rig::*;

fn builder(matches: impl IntoIterator<Item = Match>) -> RoutesBuilder {
    let add = |routes: RoutesBuilder, requests| routes.route(requests, Policy::default());
    matches
        .into_iter()
        .fold(Routes::builder(Policy::default()), add)
}

fn route_of(routes: &Routes, line: &str) -> String {
    let (method, uri) = line.split_once(' ').unwrap();
    routes.find(&request(method, uri, "")).0.into()
}

#[test]
fn the_most_specific_route_wins_in_any_order() {
    let mut matches = vec![
        Match::host("API.example.com")
            .and_path("/v1/{*rest}")
            .named("exact host"),
        Match::host("*.example.com").named("wildcard"),
        Match::host("*.eu.example.com")
            .and_methods([Method::GET])
            .named("deeper wildcard"),
        Match::host("[::1]").named("address"),
        Match::path("/payments/{*rest}").named("rest"),
        Match::path("/payments/{id}")
            .and_methods([Method::GET, Method::HEAD])
            .named("get id"),
        Match::path("/payments/recent")
            .and_methods([Method::PUT])
            .named("put literal"),
        Match::path("/jobs/{id}").named("job"),
        Match::path("/jobs/{id}")
            .and_methods([Method::POST])
            .named("post job"),
        Match::path("/jobs/{id}:cancel").named("suffix"),
        Match::path("/jobs/v{n}").named("prefix"),
        Match::path("/{{x}}").named("braces"),
        Match::path("/").named("root"),
        Match::methods([Method::DELETE]).named("method"),
    ];
    for _ in 0..2 {
        matches.reverse();
        let routes = builder(matches.clone()).build().unwrap();
        for (line, name) in [
            ("GET http://api.EXAMPLE.com:8080/v1/x", "exact host"),
            ("GET http://me@api.example.com./v1", "exact host"),
            ("GET http://api.example.com/payments/1", "wildcard"),
            ("GET http://a.b.eu.example.com/", "deeper wildcard"),
            ("PUT http://a.eu.example.com/", "wildcard"),
            ("GET http://example.com/x", "default"),
            ("GET http://badexample.com/x", "default"),
            ("GET http://[::1]:80/x", "address"),
            ("POST /payments", "rest"),
            ("GET /payments/", "rest"),
            ("GET /payments/1/refunds?x=/", "rest"),
            ("POST /payments/1", "rest"),
            ("GET /payments/recent", "get id"),
            ("PUT /payments/recent", "put literal"),
            ("GET /paymentsx", "default"),
            ("DELETE /jobs/1", "job"),
            ("POST /jobs/1", "post job"),
            ("POST /jobs/1:cancel", "suffix"),
            ("GET /jobs/v2", "prefix"),
            ("GET /jobs/v", "job"),
            ("GET /jobs/", "default"),
            ("GET /{x}", "braces"),
            ("GET http://other.test", "root"),
            ("DELETE /other", "method"),
            ("OPTIONS *", "default"),
        ] {
            assert_eq!(route_of(&routes, line), name, "{line}");
        }
        for (host, name) in [("Www.Example.com:80", "wildcard"), ("[::1]", "address")] {
            let served = Request::get("/x").header("host", host).body(()).unwrap();
            assert_eq!(routes.find(&served).0, name);
        }
    }
}

#[test]
fn a_bad_route_is_named_with_its_cause() {
    let get = || [Method::GET];
    for (matches, parts) in [
        (
            vec![Match::path("payments")],
            ["route 1", "must start with /"],
        ),
        (
            vec![Match::path("/a/:id").named("n")],
            ["route \"n\": path = \"/a/:id\"", "{name}"],
        ),
        (vec![Match::path("/a/*")], ["\"/a/*\"", "{*rest}"]),
        (vec![Match::path("/a/{id")], ["path", "brace"]),
        (vec![Match::path("/a/id}")], ["path", "brace"]),
        (vec![Match::path("/a/{}")], ["path", "needs a name"]),
        (vec![Match::path("/{a}{b}")], ["path", "only one parameter"]),
        (vec![Match::path("/{*a}/b")], ["path", "last segment"]),
        (vec![Match::path("/x{*a}")], ["path", "whole segment"]),
        (vec![Match::path("/a?b=1")], ["path", "query"]),
        (vec![Match::path("/a".repeat(65))], ["path", "at most 64"]),
        (
            vec![Match::host("a.test:80")],
            ["host = \"a.test:80\"", "port"],
        ),
        (vec![Match::host("https://a.test")], ["host", "scheme"]),
        (vec![Match::host("")], ["host", "host name"]),
        (vec![Match::host("api-*.test")], ["host", "*.example.com"]),
        (vec![Match::methods([])], ["methods = []", "leave it out"]),
        (
            vec![Match::path("/").named("a\nb")],
            ["name = \"a\\nb\"", "one line"],
        ),
        (
            vec![Match::path("/{a}").named("one"), Match::path("/{b}")],
            ["route 2", "ties with route \"one\""],
        ),
        (
            vec![Match::host("A.test"), Match::host("a.test.")],
            ["route 2", "ties with route 1"],
        ),
        (
            vec![
                Match::methods(get()),
                Match::methods([Method::PUT, Method::GET]),
            ],
            ["route 2", "ties"],
        ),
    ] {
        let message = builder(matches).build().unwrap_err().to_string();
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

proptest! {
    #![proptest_config(cases())]

    /// On the patterns that axum's router accepts, and the paths that it matches.
    #[test]
    fn paths_match_as_in_axum(
        patterns in vec("(/(a|b|\\{p\\})){1,3}(/|/\\{\\*r\\})?", 1..8),
        paths in vec("(/[abc]){1,4}/?", 20),
    ) {
        let mut theirs = matchit::Router::new();
        let accepted = patterns.iter().filter(|p| theirs.insert(*p, *p).is_ok());
        let ours = builder(accepted.map(|p| Match::path(p).named(p))).build().unwrap();
        for path in paths {
            let found = route_of(&ours, &format!("GET {path}"));
            // Ours also lets a catch-all match nothing.
            let depth = |text: &str| text.trim_end_matches('/').matches('/').count();
            if !(found.ends_with("{*r}") && depth(&found) > depth(&path)) {
                prop_assert_eq!(found, theirs.at(&path).map_or("default", |found| found.value));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_swap_reaches_old_services_spares_requests_in_flight_and_keeps_the_budget() {
    let routes = |attempts| {
        let policy = exact()
            .max_attempts(attempts)
            .budget(still(6))
            .build()
            .unwrap();
        Routes::builder(Policy::never())
            .route(Match::path("/a"), policy)
            .build()
            .unwrap()
    };
    let layer = RetryLayer::new(routes(3));
    let handle = layer.handle();
    let mut client = layer.with_seed(1).layer(script([503]));
    let mut call = |path| client.call(request("GET", path, "")).with_report();

    let in_flight = call("/a");
    handle.replace(routes(2));
    assert_eq!(
        (in_flight.await.1.attempts(), call("/a").await.1.attempts()),
        (3, 2)
    );
    handle.replace(routes(9));
    assert_eq!(
        (call("/a").await.1.attempts(), call("/b").await.1.attempts()),
        (4, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_setting_on_a_clone_leaves_the_original_alone() {
    let original = layer(exact());
    let _marking = original.clone().mark_exhausted();
    assert!(
        send(&original, &script([503]), get())
            .await
            .0
            .unwrap()
            .headers()
            .is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn a_handle_reaches_every_layer_that_came_from_the_same_one() {
    let original = layer(exact());
    let early = original.handle();
    let derived = original.clone().with_seed(1);
    for (handle, attempts) in [(early, 2), (derived.handle(), 3)] {
        handle.replace(exact().max_attempts(attempts).budget(None).build().unwrap());
        for layer in [&original, &derived, &derived.clone().mark_exhausted()] {
            let (_, report) = send(layer, &script([503]), get()).await;
            assert_eq!(report.attempts(), attempts);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_nested_router_a_pattern_may_name_the_whole_path_or_its_rest() {
    use tower::ServiceExt;
    use tower_reprise::Reported;
    // The first pattern must win over the second.
    for (never, other) in [
        ("/api/pay/{id}", "/other"),
        ("/pay/{id}", "/other"),
        ("/api/pay/{id}", "/{*rest}"),
        ("/{tenant}/pay/{id}", "/{*rest}"),
        ("/api/{*rest}", "/{*rest}"),
        ("/pay/{id}", "/{*rest}"),
        ("/pay/{id}", "/api/{*rest}"),
        ("/pay/7", "/api/pay/{id}"),
        ("/api/pay/{id}", "/pay/{id}"),
    ] {
        let routes = builder([Match::path(other)]).route(Match::path(never), Policy::never());
        let fails = axum::routing::put(async || http::StatusCode::SERVICE_UNAVAILABLE);
        let api = axum::Router::new().route("/pay/{id}", fails);
        let api = api.layer(RetryLayer::server(routes.build().unwrap()));
        let app = axum::Router::new().nest("/api", api);
        let response = app.oneshot(request("PUT", "/api/pay/7", "")).await.unwrap();
        let found = (response.status().as_u16(), response.report().attempts());
        assert_eq!(found, (503, 1), "{never} {other}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_ignores_the_path_that_a_forwarded_request_came_in_with() {
    let routes = builder([]).route(Match::path("/incoming"), Policy::never());
    let mut forwarded = get();
    let original = axum::extract::OriginalUri("/incoming".parse().unwrap());
    forwarded.extensions_mut().insert(original);
    let layer = RetryLayer::new(routes.build().unwrap());
    assert_eq!(
        send(&layer, &script([503]), forwarded).await.1.attempts(),
        5
    );
}
