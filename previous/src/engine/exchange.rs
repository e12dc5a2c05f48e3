//! What the loop needs to know of a protocol.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use super::{Answer, Attempt, BoxError, Error, ErrorKind, Report, Role, Target};
use crate::schedule::{StopReason, Verdict};

/// The classification of one attempt.
#[derive(Clone, Copy, Debug)]
pub struct Judgement {
    pub verdict: Verdict,
    pub answer: Answer,
    /// Whether the destination answered properly, which earns its budget a gain.
    pub healthy: bool,
    /// What must still be looked at before the verdict stands.
    pub unread: Unread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unread {
    Nothing,
    Error,
    BodyPrefix,
    Body,
    /// Nothing, but it cannot be handed over as it is.
    Report,
}

impl Judgement {
    /// Whether it is a success, with nothing left to look at.
    #[inline]
    pub fn is_success(&self) -> bool {
        self.verdict == Verdict::Success && self.unread == Unread::Nothing
    }

    /// An error that says nothing good of the destination.
    pub const fn error(verdict: Verdict, kind: ErrorKind) -> Self {
        Self {
            verdict,
            answer: Answer::Error(kind),
            healthy: false,
            unread: Unread::Nothing,
        }
    }

    /// An error, which can be looked into only once it is boxed.
    pub const UNREAD_ERROR: Self = Self {
        unread: Unread::Error,
        ..Self::error(Verdict::Transient, ErrorKind::Other)
    };

    /// Something that the destination said.
    #[inline]
    pub const fn answered(verdict: Verdict, answer: Answer) -> Self {
        Self {
            verdict,
            answer,
            healthy: !verdict.is_transient(),
            unread: Unread::Nothing,
        }
    }
}

/// An attempt's result, while the loop holds it.
pub enum Reply<H> {
    Response(H),
    Error(BoxError),
    /// It timed out, or its response was let go to make room for a retry.
    Nothing,
}

impl<H> Reply<H> {
    pub fn of<X: Exchange<Held = H>, E: Into<BoxError>>(result: Result<X::Response, E>) -> Self {
        match result {
            Ok(response) => Self::Response(X::hold(response)),
            Err(error) => Self::Error(error.into()),
        }
    }
}

/// What a server said about trying again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Advice {
    pub wait: Duration,
    pub refused: bool,
}

/// Why the next attempt is off. A `cause` takes the place of the last result.
pub struct Halt {
    pub reason: StopReason,
    pub cause: Option<BoxError>,
}

impl From<StopReason> for Halt {
    fn from(reason: StopReason) -> Self {
        let cause = None;
        Self { reason, cause }
    }
}

impl Halt {
    pub fn by(reason: StopReason, cause: BoxError) -> Self {
        let cause = Some(cause);
        Self { reason, cause }
    }
}

/// The attempt that a request is being rebuilt for.
#[derive(Clone, Copy, Debug)]
pub struct Resend {
    pub number: u32,
    /// Time since the request began.
    pub elapsed: Duration,
    /// Whether no other attempt is running, and none can follow.
    pub is_final: bool,
}

pub type HookFuture<T> = Pin<Box<dyn Future<Output = Result<T, BoxError>> + Send>>;

/// One request's protocol state: how to judge its results, and how to send it again.
pub trait Exchange {
    /// The protocol's part of the policy.
    type Rules;
    /// What the inner service takes.
    type Request;
    /// What the inner service returns.
    type Response;
    /// A response in a form that can be read from while it is held.
    type Held;
    /// What must be secured for a further attempt before the last response is let go.
    type Claim;
    /// What the hook between attempts may change.
    type Edit;
    /// What the caller gets.
    type Ok;
    type Err;

    /// Whether first attempts are timed even when no limit calls for it.
    const ALWAYS_TIMED: bool;

    fn hold(response: Self::Response) -> Self::Held;

    /// Looks at what `judgement` leaves unread, if anything.
    fn poll_settle(
        &self,
        rules: &Self::Rules,
        number: u32,
        reply: &mut Reply<Self::Held>,
        judgement: &mut Judgement,
        cx: &mut Context<'_>,
    ) -> Poll<()>;

    /// Whether a possibly applied request may go again. `judged` is false when there is no result
    /// to go by: the attempt timed out, or is still running.
    fn is_repeatable(&self, rules: &Self::Rules, judged: bool) -> bool;

    fn is_hedgeable(&self, rules: &Self::Rules) -> bool {
        self.is_repeatable(rules, false)
    }

    /// Why the request can no longer be rebuilt, if so.
    fn obstacle(&self) -> Option<StopReason> {
        None
    }

    /// The request's deadline, given its policy's.
    fn deadline(&self, policy: Option<Duration>) -> Option<Duration> {
        policy
    }

    fn target(&self) -> Target<'_> {
        None
    }

    fn advice(&self, _held: &Self::Held, _wall: SystemTime) -> Advice {
        Advice::default()
    }

    /// The report that a layer further in attached.
    fn inner_report(_held: &Self::Held) -> Option<&Report> {
        None
    }

    /// Frees what a request that is about to wait can do without.
    fn shrink(&mut self) {}

    /// Reads what it can of a failed response. Ready once that holds no connection.
    fn poll_drain(&mut self, _: &Self::Rules, _: &mut Self::Held, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Drops what has not been read of a failed response.
    fn truncate(_held: &mut Self::Held) {}

    /// Notes that attempt `number` has failed. Its upload may still be running.
    fn failed(&mut self, _number: u32, _verdict: Verdict) {}

    /// Keeps later requests off the connection of attempt `number`, if it is known and `may`.
    fn retire_connection(&self, _number: u32, _may: impl FnOnce() -> bool) {}

    /// Where the request goes now, if that is what its bucket is chosen by.
    fn authority(&self) -> Option<&str> {
        None
    }

    /// Secures attempt `number`. Unless it is a hedge, earlier attempts lose their share.
    fn claim(&mut self, number: u32, role: Role) -> Result<Self::Claim, Halt>;

    /// A hook that runs before [`hook`](Self::hook), and cannot edit the request.
    fn notice(&self, _rules: &Self::Rules, _previous: Attempt) -> Option<HookFuture<()>> {
        None
    }

    fn hook(&self, rules: &Self::Rules, previous: Attempt) -> Option<HookFuture<Self::Edit>>;

    /// Makes the hook's result the request, for this attempt and the later ones.
    fn apply(&mut self, rules: &Self::Rules, edit: Self::Edit);

    fn build(
        &mut self,
        rules: &Self::Rules,
        claim: Self::Claim,
        resend: Resend,
    ) -> Option<Self::Request>;

    /// Hands over a first-try success.
    fn pass(&mut self, response: Self::Response) -> Self::Ok;

    /// Hands over the response of attempt `number`, with the report to attach to it.
    fn respond(
        &mut self,
        rules: &Self::Rules,
        number: u32,
        held: Self::Held,
        answer: Answer,
        report: Option<&Report>,
    ) -> Self::Ok;

    fn fail(&mut self, rules: &Self::Rules, error: Error) -> Result<Self::Ok, Self::Err>;
}

/// The first look at a result. Apart from [`Exchange`], so that no stored type names `E`.
pub trait Glance<E>: Exchange {
    fn glance(&self, rules: &Self::Rules, result: &Result<Self::Response, E>) -> Judgement;
}
