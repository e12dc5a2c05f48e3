//! Config files, with their durations, sizes and status patterns. An input that is not TOML is
//! tried as the value of each key that has a syntax of its own.
#![no_main]

use std::time::Duration;

use tower_reprise::{Config, Decision, Verdict};

fn check(config: Config) {
    let routes = match config.build() {
        Ok(routes) => routes,
        Err(error) => return assert!(!error.to_string().contains('\n')),
    };
    let (_, policy) = routes.find(&http::Request::new(()));
    for attempt in [1, 2, 1000] {
        let delay = |draw| match policy.decide(attempt, Verdict::Transient, Duration::ZERO, draw) {
            Decision::Retry(delay) => delay,
            _ => Duration::MAX,
        };
        assert!(delay(0.3) <= delay(1.0));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(config) = toml::from_str(text) {
        return check(config);
    }
    let value = toml::Value::from(text);
    for setting in [
        format!("backoff.base = {value}"),
        format!("hedge.after = {value}"),
        format!("replay_limit = {value}"),
        format!("statuses = [{value}]"),
        format!("grpc_codes = [{value}]"),
    ] {
        check(toml::from_str(&format!("[default]\n{setting}")).unwrap());
    }
});
