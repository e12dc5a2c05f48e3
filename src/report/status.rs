//! What a layer knows of a destination that is in trouble.

use std::time::SystemTime;

/// One line of a [snapshot](crate::RoutesHandle::snapshot). With the `serde` feature it serializes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DestinationStatus {
    /// Its `host:port`, or its route's name if the requests name no host.
    pub name: String,
    /// Whether this line is that of one [budget key](crate::Override::budget_key), which is not shown.
    pub has_budget_key: bool,
    /// The worst that is true of it.
    pub state: DestinationState,
    /// When that began.
    pub since: SystemTime,
    /// The tokens in its budget. A replica has none of its own.
    pub tokens: Option<f64>,
    /// How many attempts a second its line sends, if a rate limit has set a pace.
    pub pace: Option<f64>,
    /// How many attempts wait in its line. Those that are still backing off have not joined it.
    pub waiters: usize,
}

named_enum! {
    /// The kind of trouble that a destination is in.
    DestinationState {
        /// It has failed for a second or more, and has answered nobody since.
        Down = "down",
        /// It is a replica that first attempts avoid.
        Avoided = "avoided",
        /// Its latest attempts have failed, or its budget is empty.
        Failing = "failing",
        /// A rate limit has given its line a pace.
        Paced = "paced",
    }
}
