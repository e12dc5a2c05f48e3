//! A streamed request body, recorded as it flows so that later attempts can read it again.
//!
//! The shared frames own the source. Each attempt has a [`Reader`], which replays the recorded
//! frames and then pulls from the source itself; nothing is read ahead. The request's [`Recording`]
//! decides which readers are live. A reader that is not ends in an error, never in a clean short
//! end. Once recording stops, at most one reader is live, and frames are freed as it passes them.

mod frames;
mod recording;
mod waiting;

pub(crate) use frames::Source;
pub(crate) use recording::{Reader, Recording};
