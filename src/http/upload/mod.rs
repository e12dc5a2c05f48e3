//! A request's body, and how it is kept for a later attempt.

pub(super) mod body;
pub(super) mod body_fn;
pub(super) mod boxed;
pub(super) mod kept;
pub(super) mod replay;
