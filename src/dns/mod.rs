//! The addresses of names, for the clients that a layer builds. `docs/clients.md` has the rules.
//!
//! A connection pool knows only a scheme and an authority, so an address is chosen by choosing a
//! client. The lookups themselves are the HTTP library's.

#![cfg_attr(not(feature = "hyper"), allow(dead_code, unused_imports))]

mod given;
mod name;
mod names;

pub(crate) use given::GivenAddresses;
pub(crate) use name::Dial;
pub(crate) use names::{Lane, LookUp, Names, Urgency, Visit};
