//! The serialized form of a report. Times are in seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::attempt::{Answer, Attempt};
use super::request::Report;
use super::status::DestinationStatus;
use super::stop::Outcome;
use super::verdict::Verdict;

fn seconds(duration: Duration) -> f64 {
    duration.as_secs_f64()
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let delays: Vec<_> = self.delays().into_iter().map(seconds).collect();
        let skipped: BTreeMap<_, _> = self.skipped().collect();
        let mut out =
            serializer.serialize_struct("Report", 10 + usize::from(!skipped.is_empty()))?;
        out.serialize_field("attempts", &self.attempts())?;
        out.serialize_field("resumes", &self.resumes())?;
        out.serialize_field("delays", &delays)?;
        out.serialize_field("total_wait", &seconds(self.total_wait()))?;
        out.serialize_field("outcome", &self.outcome())?;
        out.serialize_field("stop_reason", self.stop_reason().as_str())?;
        out.serialize_field(
            "message",
            &format!("{}{}", self.stop_reason(), self.advice()),
        )?;
        out.serialize_field("earlier_possibly_applied", &self.earlier_possibly_applied())?;
        out.serialize_field("hint", &self.hint().map(seconds))?;
        let history = self
            .history()
            .iter()
            .map(|attempt| NamedAttempt(attempt, self.endpoint(attempt)));
        out.serialize_field("history", &history.collect::<Vec<_>>())?;
        if !skipped.is_empty() {
            out.serialize_field("skipped", &skipped)?;
        }
        out.end()
    }
}

impl Serialize for Attempt {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        NamedAttempt(self, None).serialize(serializer)
    }
}

/// An attempt, and the name of its endpoint.
struct NamedAttempt<'a>(&'a Attempt, Option<&'a str>);

impl Serialize for NamedAttempt<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(attempt, endpoint) = self;
        let mut out =
            serializer.serialize_struct("Attempt", 6 + usize::from(endpoint.is_some()))?;
        out.serialize_field("number", &attempt.number)?;
        out.serialize_field("role", attempt.role.as_str())?;
        endpoint.map_or(Ok(()), |endpoint| out.serialize_field("endpoint", endpoint))?;
        match attempt.answer {
            Answer::Status(status) => out.serialize_field("status", &status)?,
            Answer::Grpc(code) => out.serialize_field("grpc_status", &code)?,
            Answer::Error(kind) => out.serialize_field("error", kind.as_str())?,
            Answer::Value | Answer::Unanswered => out.serialize_field("status", &None::<u16>)?,
        }
        out.serialize_field("verdict", &attempt.verdict.map(Verdict::as_str))?;
        out.serialize_field("duration", &attempt.duration.map(seconds))?;
        out.serialize_field("wait", &attempt.wait.map(seconds))?;
        out.end()
    }
}

impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// `since` is in seconds since 1970.
impl Serialize for DestinationStatus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let since = self.since.duration_since(std::time::UNIX_EPOCH);
        let mut out = serializer.serialize_struct("DestinationStatus", 7)?;
        out.serialize_field("name", &self.name)?;
        out.serialize_field("has_budget_key", &self.has_budget_key)?;
        out.serialize_field("state", self.state.as_str())?;
        out.serialize_field("since", &seconds(since.unwrap_or_default()))?;
        out.serialize_field("tokens", &self.tokens)?;
        out.serialize_field("pace", &self.pace)?;
        out.serialize_field("waiters", &self.waiters)?;
        out.end()
    }
}
