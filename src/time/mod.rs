//! Time and chance, both of which tests can replace. Only generated idempotency keys take their
//! randomness from elsewhere: the operating system, so that a seed cannot make two of them equal.

mod clock;
mod due;
mod mock;
mod random;
mod timer;

pub use clock::{Clock, Sleep, SleepKind, TokioClock};
pub(crate) use clock::{after, earlier};
pub use due::{InvalidDue, due_jobs};
pub use mock::MockClock;
pub(crate) use random::{Random, seeded};
pub(crate) use timer::Timer;
