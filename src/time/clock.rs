use std::pin::Pin;
use std::time::{Duration, Instant, SystemTime};

/// A pending sleep, from [`Clock::sleep_until`].
pub type Sleep = Pin<Box<dyn Future<Output = ()> + Send>>;

/// What a sleep is for. Only clocks for tests need to care.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SleepKind {
    /// The request has nothing to do until then: a backoff, a cooldown, a wait for a token.
    Wait,
    /// It races work in flight: a timeout, a deadline, the delay before a hedge.
    Timeout,
    /// It frees a resource, and does not change when the request goes on.
    Cleanup,
}

/// The source of time. The default is [`TokioClock`]; tests use [`MockClock`](crate::MockClock).
pub trait Clock: Send + Sync + 'static {
    /// Monotonic time.
    fn now(&self) -> Instant;

    /// Wall time, used only to read a `Retry-After` date.
    fn wall(&self) -> SystemTime;

    /// A future that is ready once `due <= self.now()`.
    fn sleep_until(&self, due: Instant, kind: SleepKind) -> Sleep;
}

/// tokio's clock, paused time included. Its sleeps need a tokio runtime with the time driver on, and
/// panic without one. Implement [`Clock`] to use another runtime.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokioClock;

impl Clock for TokioClock {
    #[inline]
    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }

    fn wall(&self) -> SystemTime {
        SystemTime::now()
    }

    fn sleep_until(&self, due: Instant, _: SleepKind) -> Sleep {
        Box::pin(tokio::time::sleep_until(due.into()))
    }
}

/// The earlier of two times or limits, where `None` means never.
pub(crate) fn earlier<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}

/// `start + delay`, with the delay cut to thirty years, which every platform's `Instant` holds.
pub(crate) fn after(start: Instant, delay: Duration) -> Instant {
    const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);
    start.checked_add(delay.min(FOREVER)).unwrap_or(start)
}
