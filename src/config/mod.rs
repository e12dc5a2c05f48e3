//! A config file's values, turned into validated policies and routes.

mod endpoints;
mod file;
mod policy;
mod value;

pub use file::Config;
