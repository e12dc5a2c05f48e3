//! What a response, its headers or an error says about another try.

pub(super) mod error;
pub(super) mod error_text;
pub(super) mod hint;
pub(super) mod response;
