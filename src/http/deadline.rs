use std::time::{Duration, Instant};

use http::{Extensions, HeaderMap};

use super::grpc;
use crate::driver::Route;
use crate::time::{after, earlier};

/// When a handler's time runs out. [`RetryLayer::server`](crate::RetryLayer::server) puts it in the
/// request's extensions if its policy has a timeout or the caller sent a `grpc-timeout`.
///
/// Give it to [`Override::until`](crate::Override::until), so that the handler's own calls end by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline(Instant);

impl From<Deadline> for Instant {
    fn from(deadline: Deadline) -> Self {
        deadline.0
    }
}

/// The time that a gRPC call has left, by its headers.
pub(super) fn carried(headers: &HeaderMap, is_grpc: bool) -> Option<Duration> {
    is_grpc.then(|| grpc::time_left(headers)).flatten()
}

/// Gives a handler the deadline of an attempt that starts now, `elapsed` into its request.
#[cold]
pub(super) fn attach(
    route: &Route,
    elapsed: Duration,
    carried: Option<Duration>,
    to: &mut Extensions,
) {
    let (settings, now) = (route.settings(), route.now());
    let total = settings
        .total_timeout
        .map(|total| total.saturating_sub(elapsed));
    let left = earlier(earlier(settings.attempt_timeout, total), carried);
    let outer = to.get::<Deadline>().map(|outer| outer.0);
    let limit = earlier(
        earlier(left.map(|left| after(now, left)), route.until),
        outer,
    );
    limit.map(|limit| to.insert(Deadline(limit)));
}
