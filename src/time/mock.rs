use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use super::clock::{Clock, Sleep, SleepKind, after};
use super::due::due_jobs;
use crate::sync::{Mutex, lock};

/// A clock that moves only when told. It needs no runtime and works beside real sockets.
///
/// Clones share one time. Wall time starts at the Unix epoch.
///
/// ```
/// use std::time::Duration;
/// use tower_reprise::MockClock;
///
/// let clock = MockClock::new();
/// let _sleep = clock.sleep(Duration::from_secs(3));
/// clock.advance(Duration::from_secs(2));
/// assert_eq!(clock.pending(), [Duration::from_secs(1)]);
/// assert_eq!(clock.advance_to_next(), Some(Duration::from_secs(1)));
/// assert_eq!(clock.elapsed(), Duration::from_secs(3));
/// ```
#[derive(Clone)]
pub struct MockClock(Arc<Mutex<MockTime>>);

struct MockTime {
    origin: Instant,
    now: Instant,
    auto: bool,
    /// The sleeps that have not fired, by the order they were made in.
    sleeps: BTreeMap<u64, Pending>,
    made: u64,
    waits: Vec<Duration>,
    /// Tasks in [`MockClock::until_sleeping`].
    watchers: Vec<Waker>,
}

struct Pending {
    due: Instant,
    kind: SleepKind,
    waker: Option<Waker>,
}

impl MockTime {
    /// The sleeps that a test steps through.
    fn listed(&self) -> impl Iterator<Item = &Pending> {
        (self.sleeps.values()).filter(|sleep| sleep.kind != SleepKind::Cleanup)
    }
}

impl MockClock {
    /// A clock that stands still until [`advance`](Self::advance) or
    /// [`advance_to_next`](Self::advance_to_next).
    pub fn new() -> Self {
        let origin = Instant::now();
        Self(Arc::new(Mutex::new(MockTime {
            origin,
            now: origin,
            auto: false,
            sleeps: BTreeMap::new(),
            made: 0,
            waits: Vec::new(),
            watchers: Vec::new(),
        })))
    }

    /// A clock on which every wait passes at once, moving time forward by its length. Timeouts and
    /// hedges still fire only when the test advances the clock.
    ///
    /// Concurrent requests share that time, so each one's waits count against the others' deadlines.
    pub fn auto() -> Self {
        let clock = Self::new();
        lock(&clock.0).auto = true;
        clock
    }

    /// The time that has passed since the clock was made.
    pub fn elapsed(&self) -> Duration {
        let state = lock(&self.0);
        state.now - state.origin
    }

    /// Moves time forward and wakes the sleeps that are due: earliest first, ties in the order made.
    pub fn advance(&self, by: Duration) {
        let mut state = lock(&self.0);
        state.now = after(state.now, by);
        let origin = state.origin;
        let sleeps = state.sleeps.iter().map(|(id, s)| (*id, s.due - origin));
        let due = due_jobs(sleeps, state.now - origin).unwrap_or_default();
        let wakers = due.iter().filter_map(|id| state.sleeps.remove(id)?.waker);
        let wakers: Vec<_> = wakers.collect();
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Moves time to the earliest pending sleep, and returns how far that was.
    pub fn advance_to_next(&self) -> Option<Duration> {
        let step = *self.pending().first()?;
        self.advance(step);
        Some(step)
    }

    /// The time left on each pending sleep, shortest first. A [`Cleanup`](SleepKind::Cleanup) is
    /// not counted as pending, and fires when time passes it.
    pub fn pending(&self) -> Vec<Duration> {
        let state = lock(&self.0);
        let left = |sleep: &Pending| sleep.due.saturating_duration_since(state.now);
        let mut pending: Vec<_> = state.listed().map(left).collect();
        pending.sort();
        pending
    }

    /// The length of every wait begun so far, in order. Timeouts are left out.
    pub fn waits(&self) -> Vec<Duration> {
        lock(&self.0).waits.clone()
    }

    /// Resolves once a sleep is pending, so that a test can let real I/O finish before it advances.
    pub async fn until_sleeping(&self) {
        std::future::poll_fn(|cx| {
            let mut state = lock(&self.0);
            if state.listed().next().is_some() {
                return Poll::Ready(());
            }
            if !state.watchers.iter().any(|w| w.will_wake(cx.waker())) {
                state.watchers.push(cx.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }

    /// A wait of this length on this clock.
    pub fn sleep(&self, duration: Duration) -> Sleep {
        self.sleep_until(after(self.now(), duration), SleepKind::Wait)
    }
}

impl Clock for MockClock {
    fn now(&self) -> Instant {
        lock(&self.0).now
    }

    fn wall(&self) -> SystemTime {
        let epoch = SystemTime::UNIX_EPOCH;
        epoch.checked_add(self.elapsed()).unwrap_or(epoch)
    }

    fn sleep_until(&self, due: Instant, kind: SleepKind) -> Sleep {
        let mut state = lock(&self.0);
        if kind == SleepKind::Wait {
            let wait = due.saturating_duration_since(state.now);
            state.waits.push(wait);
            if state.auto {
                state.now += wait;
            }
        }
        if due <= state.now {
            return Box::pin(std::future::ready(()));
        }
        state.made += 1;
        let id = state.made;
        let waker = None;
        state.sleeps.insert(id, Pending { due, kind, waker });
        let watchers = std::mem::take(&mut state.watchers);
        drop(state);
        watchers.into_iter().for_each(Waker::wake);
        let clock = self.clone();
        Box::pin(MockSleep { clock, id })
    }
}

impl Default for MockClock {
    fn default() -> Self {
        Self::new()
    }
}

partial_debug!(MockClock, |clock| elapsed: clock.elapsed(), pending: clock.pending());

struct MockSleep {
    clock: MockClock,
    id: u64,
}

impl Future for MockSleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        // Bound, so that it is dropped after the lock: a waker may own a task that owns a sleep.
        let _replaced = match lock(&self.clock.0).sleeps.get_mut(&self.id) {
            Some(sleep) => sleep.waker.replace(cx.waker().clone()),
            None => return Poll::Ready(()),
        };
        Poll::Pending
    }
}

impl Drop for MockSleep {
    fn drop(&mut self) {
        let _removed = lock(&self.clock.0).sleeps.remove(&self.id);
    }
}
