//! The serialized form of a report. Times are in seconds.

use std::time::Duration;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::attempt::{Answer, Attempt};
use super::request::Report;
use super::stop::Outcome;
use super::verdict::Verdict;

fn seconds(duration: Duration) -> f64 {
    duration.as_secs_f64()
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let delays: Vec<_> = self.delays().into_iter().map(seconds).collect();
        let mut out = serializer.serialize_struct("Report", 10)?;
        out.serialize_field("attempts", &self.attempts())?;
        out.serialize_field("resumes", &self.resumes())?;
        out.serialize_field("delays", &delays)?;
        out.serialize_field("total_wait", &seconds(self.total_wait()))?;
        out.serialize_field("outcome", &self.outcome())?;
        out.serialize_field("stop_reason", self.stop_reason().as_str())?;
        out.serialize_field("message", &self.stop_reason().to_string())?;
        out.serialize_field("earlier_possibly_applied", &self.earlier_possibly_applied())?;
        out.serialize_field("hint", &self.hint().map(seconds))?;
        out.serialize_field("history", self.history())?;
        out.end()
    }
}

impl Serialize for Attempt {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut out = serializer.serialize_struct("Attempt", 6)?;
        out.serialize_field("number", &self.number)?;
        out.serialize_field("role", self.role.as_str())?;
        match self.answer {
            Answer::Status(status) => out.serialize_field("status", &status)?,
            Answer::Grpc(code) => out.serialize_field("grpc_status", &code)?,
            Answer::Error(kind) => out.serialize_field("error", kind.as_str())?,
            Answer::Value | Answer::Unanswered => out.serialize_field("status", &None::<u16>)?,
        }
        out.serialize_field("verdict", &self.verdict.map(Verdict::as_str))?;
        out.serialize_field("duration", &self.duration.map(seconds))?;
        out.serialize_field("wait", &self.wait.map(seconds))?;
        out.end()
    }
}

impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}
