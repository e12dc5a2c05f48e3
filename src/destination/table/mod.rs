//! Stores the destinations that have been in trouble lately. The others take no room and no lock.

mod recent;
mod store;

pub(crate) use store::Destinations;
