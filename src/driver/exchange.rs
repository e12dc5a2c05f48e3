//! What the driver needs of a protocol.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::route::Route;
use crate::destination::{Account, Key};
use crate::machine::{Classified, Facts, Sending};
use crate::report::{Attempt, BoxError, Error, Report, Role, StopReason, Target};

/// One request in some protocol, whose inner service gives a `Result<Res, E>`.
pub(crate) trait Exchange<Res, E> {
    /// What the inner service takes.
    type Request;
    /// A response in a form that can be read from while the driver holds it.
    type Held;

    /// Whether first attempts are timed even when no limit calls for it.
    const ALWAYS_TIMED: bool = false;

    /// Whether a caller who asks for the report also wants that of a first-try success.
    const REPORTS_SUCCESS: bool = true;

    fn route(&self) -> &Arc<Route>;

    fn facts(&self) -> Facts;

    fn target(&self) -> Target<'_> {
        Target::default()
    }

    /// The `host:port` that it is addressed to, if that is its destination.
    fn origin(&self) -> Option<String> {
        None
    }

    /// The endpoints that cannot take the request, each with its index and the cause.
    fn unfit(&self) -> &[(usize, String)] {
        &[]
    }

    /// Takes over a change of the request's replicas or addresses, if there is one, and gives its
    /// number. Its route may then be another, in which the endpoints that it `has_tried` keep their indices.
    fn follow(&mut self, _has_tried: &dyn Fn(usize) -> bool) -> Option<u64> {
        None
    }

    /// Notes that an attempt's future is pending.
    fn note_pending(&mut self) {}

    /// Ready when attempt `number`, whose future is pending, has stalled.
    fn poll_stalled(&mut self, _number: u32, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    /// The first look at a result, which is all that most successes need.
    fn classify(&self, result: &Result<Res, E>) -> (Classified, Unread);

    fn hold(response: Res) -> Self::Held;

    /// Completes the classification of attempt `number`.
    fn poll_examine(
        &mut self,
        number: u32,
        _: &mut Received<Self::Held>,
        _: &mut Context<'_>,
    ) -> Poll<()>;

    /// Notes that attempt `number` has failed, and corrects `result` if it knows better.
    fn fail(&mut self, _number: u32, _result: &mut Classified, _to: Key) {}

    /// Frees what the failed attempts hold while the request waits, and is ready when that is done.
    /// `kept` is the response that the caller may yet get. With `force`, it does not wait for them.
    fn poll_drain(
        &mut self,
        _kept: Option<&mut Self::Held>,
        _force: bool,
        _: &mut Context<'_>,
    ) -> Poll<()> {
        Poll::Ready(())
    }

    /// Runs the user's hook, if there is one.
    fn poll_edit(&mut self, previous: Attempt, _: &mut Context<'_>) -> Poll<Result<(), BoxError>>;

    /// Secures the body for an attempt.
    fn claim(&mut self, _number: u32, _role: Role) -> Result<(), Abort> {
        Ok(())
    }

    /// The request for the next attempt, or `None` if the hook has made it invalid.
    fn build(&mut self, sending: &Sending) -> Option<Self::Request>;

    /// Drops what was prepared for the next attempt, such as a hook that is still running.
    fn call_off(&mut self);
}

/// How an exchange ends. `S` is the inner service, and `T` a response as the driver holds it.
pub(crate) trait Handover<S, Res, T> {
    /// The response that the caller gets.
    type Response;

    /// Hands over a first-try success that has nothing unread.
    fn pass(&mut self, response: Res, rest: Leftovers<'_, S>) -> Self::Response;

    /// Hands over any other result.
    fn finish(
        &mut self,
        result: Result<T, Error>,
        report: &Report,
        rest: Leftovers<'_, S>,
    ) -> Result<Self::Response, Error>;
}

/// What a request needs beside its exchange, if it is to go on after its response was handed over.
pub(crate) struct Leftovers<'a, S> {
    pub service: &'a mut Option<S>,
    pub account: Account,
    /// When a first-try success began.
    pub began: Option<Instant>,
}

/// Why the next attempt cannot be made, and the error that then takes the last result's place.
pub(crate) type Abort = (StopReason, Option<BoxError>);

/// An attempt's result, while it is being classified.
pub(crate) struct Received<T> {
    pub result: Result<T, BoxError>,
    pub classified: Classified,
    pub unread: Unread,
}

impl<T> Received<T> {
    pub(super) fn new<Res, E: Into<BoxError>>(
        (classified, unread): (Classified, Unread),
        result: Result<Res, E>,
        hold: fn(Res) -> T,
    ) -> Self {
        Self {
            result: result.map(hold).map_err(Into::into),
            classified,
            unread,
        }
    }
}

/// The next part of a result that may change its verdict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unread {
    Nothing,
    /// The head of a response, or an error.
    Head,
    BodyPrefix,
    Body,
}
