//! What a destination's record costs when two threads share it.

use std::time::Duration;

use tower::{Layer, service_fn};
use tower_reprise::{Policy, RetryLayer};

use crate::first_try::two_threads;
use crate::peers::*;
use crate::race::*;

pub fn run() {
    let table = Table::new(
        "Added to a request from two threads",
        &["failing", "healthy"],
    );
    table.race("a destination where one request in fifty fails", || {
        // A failure is not retried, so that only the keeping of the record is timed.
        let policy = || {
            Policy::builder()
                .deadline(Duration::from_millis(1))
                .build()
                .unwrap()
        };
        let server = |share: f32| {
            service_fn(move |request: Request| {
                later::<Response>(request, if fastrand::f32() < share { 503 } else { 200 })
            })
        };
        vec![
            ("bare", two_threads(server(0.0))),
            (
                "failing",
                two_threads(RetryLayer::new(policy()).layer(server(0.02))),
            ),
            (
                "healthy",
                two_threads(RetryLayer::new(policy()).layer(server(0.0))),
            ),
        ]
    });
}
