use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, StatusCode};

use super::grpc::UNAVAILABLE;
use super::{Libraries, Memory, Statuses};
use crate::engine::{Answer, Attempt, HookFuture, Judgement};
use crate::schedule::Verdict;

type HeadClassifier = dyn Fn(StatusCode, &HeaderMap) -> Option<Verdict> + Send + Sync;
type BodyClassifier = dyn Fn(StatusCode, &HeaderMap, &[u8]) -> Option<Verdict> + Send + Sync;
type ErrorClassifier = dyn Fn(&(dyn StdError + 'static)) -> Option<Verdict> + Send + Sync;
type Hook = dyn Fn(Parts, Attempt) -> HookFuture<Parts> + Send + Sync;

/// The part of a policy that says what failed, and what may be sent again.
#[derive(Clone, Default)]
pub struct Rules {
    pub statuses: Statuses,
    /// One bit for each gRPC status code that was listed.
    pub grpc_codes: u32,
    pub idempotent: Option<bool>,
    pub trust_keys: Option<bool>,
    pub generate_key: bool,
    pub sends_once: Option<bool>,
    pub replay_limit: usize,
    pub buffer_limit: Option<usize>,
    pub classify_head: Option<Arc<HeadClassifier>>,
    pub classify_body: Option<(usize, Arc<BodyClassifier>)>,
    pub classify_error: Option<Arc<ErrorClassifier>>,
    pub hook: Option<Arc<Hook>>,
}

impl Rules {
    pub fn classify_grpc(&self, code: u8) -> Judgement {
        let transient = match self.grpc_codes {
            0 => code == UNAVAILABLE,
            listed => listed
                .checked_shr(code.into())
                .is_some_and(|bits| bits & 1 == 1),
        };
        let verdict = match code {
            0 => Verdict::Success,
            _ if transient => Verdict::Transient,
            _ => Verdict::Permanent,
        };
        Judgement::answered(verdict, Answer::Grpc(code))
    }

    /// `judgement`, unless the user's classifier has a verdict on `error`.
    pub fn reclassify_error(
        &self,
        error: &(dyn StdError + 'static),
        mut judgement: Judgement,
    ) -> Judgement {
        let classifier = self.classify_error.as_ref();
        if let Some(verdict) = classifier.and_then(|classify| classify(error)) {
            judgement.verdict = verdict;
            judgement.healthy &= !verdict.is_transient();
        }
        judgement
    }

    /// Whether the user's code may declare any result not applied.
    pub fn has_classifier(&self) -> bool {
        self.classify_head.is_some()
            || self.classify_body.is_some()
            || self.classify_error.is_some()
    }

    #[inline]
    pub fn classify_status(&self, status: u16) -> Judgement {
        Judgement::answered(self.statuses.classify(status), Answer::Status(status))
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules")
            .field("statuses", &self.statuses)
            .field("grpc_codes", &format_args!("{:#b}", self.grpc_codes))
            .field("idempotent", &self.idempotent)
            .field("trust_keys", &self.trust_keys)
            .field("generate_key", &self.generate_key)
            .field("sends_once", &self.sends_once)
            .field("replay_limit", &self.replay_limit)
            .field("buffer_responses", &self.buffer_limit)
            .finish_non_exhaustive()
    }
}

/// What holds for all the routes of a layer, because of where it stands.
#[derive(Clone)]
pub struct Boundary {
    /// Whether keys count on routes that do not say.
    pub trust_keys: bool,
    pub mark_exhausted: bool,
    pub request_memory: Arc<Memory>,
    pub response_memory: Arc<Memory>,
    pub libraries: &'static Libraries,
}

/// A route's rules, in its layer.
pub struct BoundRules {
    pub policy: Rules,
    pub layer: Boundary,
}
