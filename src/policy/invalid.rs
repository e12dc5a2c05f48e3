use std::fmt;

/// A setting that was refused. Its message names the route, the field, the value and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}{field} = {value}: {problem}")]
pub struct BuildError {
    /// Empty, or a prefix such as `route "search": `.
    place: String,
    field: String,
    value: String,
    problem: String,
}

impl BuildError {
    pub(crate) fn new(field: &str, value: impl fmt::Debug, problem: impl fmt::Display) -> Self {
        Self {
            place: String::new(),
            field: field.escape_debug().to_string(),
            value: format!("{value:?}"),
            problem: problem.to_string(),
        }
    }

    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        let place = format!("{place}: ");
        Self { place, ..self }
    }

    /// The setting, as a config file spells it: `max_attempts`, `backoff.factor`.
    pub fn field(&self) -> &str {
        &self.field
    }
}
