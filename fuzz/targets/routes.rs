//! Host and path patterns. The first line is a URI, and each further one a pattern.
#![no_main]

use tower_reprise::{Match, Policy, Routes};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lines = text.split('\n');
    let uri = lines.next().unwrap_or("");
    let add = |routes: tower_reprise::RoutesBuilder, line: &str| {
        let requests = match line.split_once(' ') {
            Some((host, path)) => Match::host(host).and_path(path),
            None => Match::path(line),
        };
        routes.route(requests, Policy::never())
    };
    let routes = match lines
        .clone()
        .fold(Routes::builder(Policy::never()), add)
        .build()
    {
        Ok(routes) => routes,
        Err(error) => return assert!(!error.to_string().contains('\n')),
    };
    for request in [
        http::Request::get(uri),
        http::Request::get("/").header("host", uri),
    ] {
        let Ok(request) = request.body(()) else {
            continue;
        };
        let path = request.uri().path();
        let listed = !path.contains(['{', '}']) && lines.clone().any(|line| line == path);
        assert!(routes.find(&request).0 != "default" || !listed);
    }
});
