//! The clients that a layer builds, and how they follow a name's addresses.

mod caller;
mod default;
mod replaced;
mod reqwest;
mod spread;
