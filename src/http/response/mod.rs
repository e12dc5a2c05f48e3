//! A response on its way to the caller: its body, its stalls and its report.

pub(super) mod body;
pub(super) mod error;
pub(super) mod idle;
pub(super) mod read_ahead;
pub(super) mod reported;
