//! What the machine keeps of one request. `docs/design.md` draws the states of [`Next`].

use std::time::{Duration, Instant};

use super::attempts::Attempts;
use super::hosts::Hosts;
use super::message::{Facts, Hook};
use crate::destination::Destination;
use crate::policy::Policy;
use crate::report::{Attempt, Report, Role, StopReason, Sums, Verdict};

pub(crate) struct Machine {
    pub(super) policy: Policy,
    pub(super) began: Instant,
    /// Where the next attempt goes.
    pub(super) destination: Destination,
    pub(super) attempts: Attempts,
    pub(super) next: Next,
    /// Boxed, because most requests need none of it and may back off for long.
    pub(super) notes: Option<Box<Notes>>,
}

/// How far the next attempt has come. It is a hedge if others are running, and else a retry or,
/// after a cooldown, the first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// None is planned while the running attempts last.
    None,
    /// What was secured for it must be given back.
    CallOff,
    /// The round has failed, and the policy has yet to say whether there is a retry.
    Decide,
    /// It waits until then: for its delay as a hedge, or for a backoff, a hint or a cooldown.
    Wait(Instant),
    /// It waits for no time, but lets other tasks run.
    Yield,
    /// Its wait is over.
    Due,
    /// The hook is running, to say where it goes.
    Locate,
    Admit,
    /// It waits in its destination's line. If time runs out there, this is the reason.
    Queued(StopReason),
    /// It has been admitted, and the hook is running.
    Edit,
    Claim,
    /// It waits for the inner service to be ready.
    Send,
    Stop(StopReason),
}

#[derive(Default)]
pub(super) struct Notes {
    /// The request's deadline, if that is not its policy's.
    pub(super) deadline: Option<Duration>,
    pub(super) until: Option<Instant>,
    pub(super) hook: Hook,
    pub(super) hosts: Hosts,
    pub(super) last_hint: Option<Duration>,
    /// If the route has endpoints: the next attempt's, and whether that may do without a backoff.
    pub(super) endpoint: Option<usize>,
    pub(super) is_promising: bool,
    /// If the route has endpoints, a hedge that is refused asks again after this long.
    pub(super) hedge_after: Option<Duration>,
    /// How many attempts no longer count against the policy, because the body has made progress.
    pub(super) forgiven: u32,
    pub(super) sums: Sums,
    /// Since when the next attempt has waited for a token, and when it asks again at the latest.
    pub(super) queued_since: Option<Instant>,
    pub(super) queued_until: Option<Instant>,
    /// If nobody gets an answer, the next attempt waits until then.
    pub(super) saved_until: Option<Instant>,
    /// When the hook ran for the next attempt, and whether it may run once more.
    pub(super) edited: Option<(Instant, bool)>,
}

impl Machine {
    /// A request that `began` then, and has made no attempt.
    pub(crate) fn new(policy: Policy, to: Destination, facts: &Facts, began: Instant) -> Self {
        let (deadline, hook, endpoint) = (facts.deadline, facts.hook, facts.endpoint);
        let is_unusual = deadline != policy.settings().deadline
            || hook != Hook::None
            || endpoint.is_some()
            || facts.until.is_some();
        Self {
            notes: is_unusual.then(|| {
                Box::new(Notes {
                    deadline,
                    until: facts.until,
                    hook,
                    endpoint,
                    ..Notes::default()
                })
            }),
            policy,
            began,
            destination: to,
            attempts: Attempts::default(),
            next: Next::Admit,
        }
    }

    pub(crate) fn attempt(&self, number: u32) -> Option<&Attempt> {
        self.attempts.get(number)
    }

    /// The attempt that leads to the next: the slow one for a hedge, and the best for a retry.
    pub(crate) fn previous(&self) -> Option<&Attempt> {
        match self.attempts.next_role() {
            Role::Hedge => self.attempts.history.last(),
            _ => self.attempts.best(),
        }
    }

    /// Whether the result that is kept for the caller is one that no retry would follow.
    pub(crate) fn has_final_answer(&self) -> bool {
        (self.attempts.best()).is_some_and(|best| best.verdict == Some(Verdict::Permanent))
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.attempts.next().number
    }

    /// The report of a request that has stopped for this `reason`.
    pub(crate) fn report(&self, reason: StopReason) -> Report {
        let decisive = self.attempts.best().map_or(0, |best| best.number);
        let mut report = Report::new(self.attempts.history.clone(), decisive, reason);
        if let Some(notes) = &self.notes {
            (report.hint, report.sums) = (notes.last_hint, notes.sums);
        }
        report
    }

    pub(super) fn hook(&self) -> Hook {
        self.notes.as_ref().map_or(Hook::None, |notes| notes.hook)
    }

    pub(super) fn notes(&mut self) -> &mut Notes {
        self.notes.get_or_insert_default()
    }
}
