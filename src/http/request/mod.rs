//! A request's head: how it is kept and built again, whether it is safe to repeat, and proof that it was not sent.

pub(super) mod first_attempt;
pub(super) mod head;
pub(super) mod kept;
pub(super) mod options;
pub(super) mod packed_headers;
pub(super) mod proof;
pub(super) mod safety;
