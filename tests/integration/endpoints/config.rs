//! `replicas` and `fallbacks` in a config file.

use tower_reprise::{BuildError, Config, RetryLayer, Routes};

use crate::support::fleet::*;
use crate::support::rig::*;

fn load(text: &str) -> Result<Routes, BuildError> {
    toml::from_str::<Config>(text).unwrap().build()
}

#[tokio::test(start_paused = true)]
async fn a_file_of_the_second_format_means_what_it_did() {
    let routes = load(include_str!("../../data/config-v2.toml")).unwrap();
    let policy = |uri| format!("{:?}", routes.find(&request("GET", uri, "")).1);
    for (uri, settings) in [
        (
            "http://search.internal/",
            ["ride_out: 20s", "idle_timeout: Some(45s)", "resume: false"],
        ),
        (
            "http://api.first.example/",
            [
                "inner_layer_decides: false",
                "idle_timeout: None",
                "resume: true",
            ],
        ),
    ] {
        assert!(
            settings.iter().all(|setting| policy(uri).contains(setting)),
            "{}",
            policy(uri)
        );
    }
    let layer = RetryLayer::new(routes);
    let fleet = Fleet::default()
        .with("10.0.0.1", [503])
        .with("10.0.0.2", [503])
        .with("api.first.example", [503])
        .with("mirror.example", [503]);
    assert!(
        way(&fleet
            .send(&layer, request("GET", "http://search.internal/", ""))
            .await)
        .contains("10.0.0.2:9200")
    );
    let report = fleet
        .send(&layer, request("GET", "https://api.first.example/chat", ""))
        .await;
    assert_eq!(
        way(&report),
        "api.first.example mirror.example api.second.example"
    );
    assert_eq!(
        fleet.seen("mirror.example")[0].head.uri,
        "https://mirror.example/v2/chat"
    );
    assert_eq!(
        fleet.seen("api.second.example")[0].head.headers["authorization"],
        "Bearer second"
    );
    assert!(!format!("{layer:?} {report:?}").contains("Bearer"));
}

#[test]
fn a_bad_endpoint_is_named_with_its_route_and_no_secret_is_shown() {
    let many = format!(
        "replicas = {:?}",
        Vec::from_iter((0..1001).map(|n| format!("http://r{n}")))
    );
    for (line, expected) in [
        ("replicas = []", "replicas = []: the list is empty"),
        (
            "replicas = 'http://a'",
            "replicas = \"http://a\": expected a list",
        ),
        (
            "replicas = ['10.0.0.1:9200']",
            "replicas = \"10.0.0.1:9200\": expected an ASCII URL",
        ),
        (
            "replicas = ['ftp://a']",
            "\"ftp://a\": expected an ASCII URL",
        ),
        (
            "replicas = ['http://:80']",
            "\"http://:80\": expected an ASCII URL",
        ),
        ("replicas = ['http://a:99999']", "\"http://a:99999\": "),
        ("replicas = ['http://a:']", "the port must be"),
        (
            "replicas = ['http://me:SECRET@a']",
            "\"…@a\": a login is not sent",
        ),
        (
            "replicas = ['http://a/?key=SECRET']",
            "\"http://a/…\": the URL cannot have a query",
        ),
        (
            "replicas = ['http://a:0/v3/SECRET']",
            "\"http://a:0/…\": the port",
        ),
        ("replicas = ['http://a#b']", "a query or a fragment"),
        (
            "replicas = ['http://a']\nfallbacks = [' HTTP://A:80/ ']",
            "fallbacks = \"HTTP://A:80/\": this endpoint is listed twice",
        ),
        (&many, "at most 1000 endpoints"),
        (
            "fallbacks = [{ headers = { a = 'SECRET' } }]",
            "fallbacks = {\"headers\"}: write each as",
        ),
        (
            "fallbacks = { url = 'http://a', headers = { a = 'SECRET' } }",
            "expected a list",
        ),
        (
            "fallback = [{ url = 'http://a', headers = { a = 'SECRET' } }]",
            "unknown key",
        ),
        (
            "fallbacks = [{ url = 'http://a', key = 'SECRET' }]",
            "fallbacks.key = …: unknown key",
        ),
        (
            "fallbacks = [{ url = 'http://a', headers = 'a: SECRET' }]",
            "fallbacks.headers = …: expected a table",
        ),
        (
            "fallbacks = [{ url = 'http://a', headers = { a = ['SECRET'] } }]",
            "fallbacks.headers.a = …: expected text",
        ),
        (
            "fallbacks = [{ url = 'http://a', headers = { a = \"SECRET\\nb\" } }]",
            "\"http://a\": the value of its header a",
        ),
        (
            "fallbacks = [{ url = 'http://a', headers = { 'a: SECRET' = '' } }]",
            "its header number 1 has no valid name",
        ),
        (
            "replicas = [{ url = 'http://a', drop = ['x'] }]",
            "are for fallbacks",
        ),
        (
            "fallbacks = [{ url = 'http://a', forward = 'page' }]",
            "fallbacks.forward = …: expected a list",
        ),
        (
            "fallbacks = [{ url = 'http://a', forward = ['a: SECRET'] }]",
            "must be one name",
        ),
        (
            "fallbacks = [{ url = 'http://a', drop = ['*-key'] }]",
            "only its end may be `*`",
        ),
        (
            "fallbacks = [{ url = 'http://a', forward = ['Page'], drop = ['page'] }]",
            "\"page\" is in both",
        ),
        ("token = 'SECRET'", "token = …: unknown key"),
        ("headers = ['a: SECRET']", "headers = …: unknown key"),
        ("Authorization = 'SECRET'", "Authorization = …: unknown key"),
    ] {
        let text = format!("[[route]]\nname = 'r'\nhost = 'h'\n{line}");
        let error = load(&text).unwrap_err().to_string();
        assert!(
            error.starts_with("route \"r\": ")
                && error.contains(expected)
                && !error.contains("SECRET"),
            "{error}"
        );
        assert!(!format!("{:?}", toml::from_str::<Config>(&text).unwrap()).contains("SECRET"));
    }
    for host in ["", "host = '*'", "host = '*.example.com'"] {
        let error = load(&format!(
            "[[route]]\nname = 'r'\n{host}\nreplicas = ['http://a']"
        ))
        .unwrap_err();
        assert_eq!(
            error.to_string(),
            "route \"r\": replicas = \"http://a\": endpoints need a route with an exact `host`"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_region_gets_everything_and_the_callers_login() {
    let text = "[[route]]\nhost = 'host.test'\nfallbacks = [{ url = 'http://a', forward = ['*', 'Authorization'], drop = ['x-sdk-*'] }]";
    let fleet = Fleet::default().with("host.test", [503]);
    let sent = ["authorization", "cookie", "x-sdk-os", "x-tenant"].into_iter();
    let sent = sent.fold(
        request("GET", "http://host.test/?key=1", ""),
        |sent, name| with_header(sent, name, "1"),
    );
    fleet
        .send(&RetryLayer::new(load(text).unwrap()), sent)
        .await;
    let head = fleet.seen("a").remove(0).head;
    let mut names = Vec::from_iter(head.headers.keys().map(|name| name.as_str()));
    names.sort();
    assert_eq!(
        (head.uri.query(), names),
        (Some("key=1"), vec!["authorization", "x-tenant"])
    );
}
