//! The budget's own source, compiled against loom's lock and atomics and model-checked.

#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../../src/destination/mod.rs"]
mod destination;
#[path = "../../src/policy/budget.rs"]
mod policy;

#[macro_use]
#[path = "../../src/macros.rs"]
mod macros;
#[path = "../../src/report/stop.rs"]
mod report;
#[path = "../../src/time/clock.rs"]
mod time;

/// Stands in for the crate's module of that name.
mod sync {
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicU32, Ordering};

    pub fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use destination::{
    Account, Admission, Ask, AskKind, Destinations, Ending, Gate, Harm, Key, Permit, Place, Sign,
    Waits, Witness,
};
use loom::sync::Notify;
use loom::thread::{JoinHandle, spawn};
use policy::Budget;

/// One destination at one instant. Only a refund can free a token, so a missed wake-up is a
/// deadlock, which loom reports.
#[derive(Clone)]
struct Host {
    gate: Arc<Gate>,
    to: (Account, Place),
    now: Instant,
}

/// A clock that stands still.
struct Stopped(Instant);

impl time::Clock for Stopped {
    fn now(&self) -> Instant {
        self.0
    }

    fn wall(&self) -> std::time::SystemTime {
        std::time::UNIX_EPOCH
    }

    fn sleep_until(&self, _: Instant, _: time::SleepKind) -> time::Sleep {
        Box::pin(std::future::pending())
    }
}

struct Signal(Notify);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

impl Host {
    /// A host with one token, and the permit that holds it.
    fn new(per_answer: f64) -> (Self, Permit) {
        let budget = Budget::default()
            .tokens(1)
            .per_answer(per_answer)
            .per_second(0.0);
        Self::with(budget)
    }

    fn with(budget: Budget) -> (Self, Permit) {
        let budget = budget.patience(Duration::from_secs(5));
        let now = Instant::now();
        let table = Arc::new(Destinations::new(4, Arc::new(Stopped(now))));
        let account = Account {
            origin: Key::default().and("host.test"),
            tenant: None,
        };
        let host = Self {
            gate: Arc::new(Gate::new(&table, Some(budget), false)),
            to: (account, Place::default()),
            now,
        };
        // This also makes the table's counts, under a lock of `std` that loom cannot see into.
        let token = host.take(host.retry()).unwrap();
        (host, token)
    }

    fn retry(&self) -> Ask {
        Ask {
            kind: AskKind::Retry,
            attempts: 1,
            failing_since: self.now,
            failed_at: self.now,
            ride_out: Duration::from_secs(15),
            saw_restart: false,
            saved_until: None,
            latest: None,
            shares_pace: false,
            waits: Waits::AsBudgeted,
        }
    }

    fn send(&self, mut permit: Permit) -> Permit {
        self.gate.send(self.to, &mut permit, true, self.now);
        permit
    }

    fn end(&self, permit: Permit, sign: Sign) {
        self.gate.record(
            self.to,
            permit,
            Ending::new(sign, None),
            self.now,
            Witness {
                name: &String::new,
                of_endpoint: &|_, _| {},
                of_destination: &|_, _| {},
            },
        );
    }

    /// A first attempt ends.
    fn end_first(&self, healthy: bool) {
        let failed = Sign::Failed {
            like_restart: true,
            harm: Harm::None,
        };
        self.end(
            Permit::default(),
            if healthy { Sign::Succeeded } else { failed },
        );
    }

    fn ask(&self, ask: Ask, permit: &mut Permit, waker: &Waker) -> Admission {
        self.gate.admit(self.to, ask, permit, waker, self.now)
    }

    /// A token, if one is free.
    fn take(&self, ask: Ask) -> Option<Permit> {
        let mut permit = Permit::default();
        let granted = self.ask(ask, &mut permit, Waker::noop()) == Admission::Granted;
        granted.then_some(permit)
    }

    fn wait_for_token(&self) -> Permit {
        let (signal, mut permit) = (Arc::new(Signal(Notify::new())), Permit::default());
        while let Admission::Queued(..) =
            self.ask(self.retry(), &mut permit, &signal.clone().into())
        {
            signal.0.wait();
        }
        permit
    }

    fn succeed(&self, permit: Permit) {
        self.end(self.send(permit), Sign::Succeeded);
    }

    fn spawn<T: 'static>(&self, work: impl FnOnce(&Self) -> T + 'static) -> JoinHandle<T> {
        let host = self.clone();
        spawn(move || work(&host))
    }

    fn free_tokens(&self) -> usize {
        let tokens: Vec<_> = std::iter::from_fn(|| self.take(self.retry())).collect();
        tokens.len()
    }
}

/// Runs `test` in every interleaving that has at most three preemptions.
fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

#[test]
fn the_last_token_goes_to_one_taker() {
    model(|| {
        let (host, token) = Host::new(0.0);
        drop(token);
        let hedge = host.spawn(|host| {
            host.take(Ask {
                kind: AskKind::Hedge,
                ..host.retry()
            })
        });
        let retry = host.spawn(|host| host.take(host.retry()));
        let takers = [
            host.take(host.retry()),
            hedge.join().unwrap(),
            retry.join().unwrap(),
        ];
        assert_eq!(takers.iter().flatten().count(), 1);
    });
}

#[test]
fn each_success_wakes_the_next_waiter() {
    model(|| {
        let (host, token) = Host::new(0.0);
        let retries = [(); 2].map(|()| host.spawn(|host| host.succeed(host.wait_for_token())));
        host.succeed(token);
        retries.into_iter().for_each(|retry| retry.join().unwrap());
        assert!(!host.gate.watches(host.to.0, host.to.1));
        assert_eq!(host.free_tokens(), 1);
    });
}

#[test]
fn a_dropped_waiter_passes_on_a_token_that_it_was_just_granted() {
    model(|| {
        let (host, token) = Host::new(0.0);
        let dropped = host.spawn(|host| drop(host.take(host.retry())));
        let patient = host.spawn(Host::wait_for_token);
        drop(token);
        dropped.join().unwrap();
        let _held = patient.join().unwrap();
        assert_eq!(host.free_tokens(), 0);
    });
}

#[test]
fn a_waiter_that_gives_up_as_a_token_arrives_neither_loses_nor_doubles_it() {
    model(|| {
        let ((mut host, token), mut place) = (Host::new(1.0), Permit::default());
        drop(host.send(token));
        let retry = host.retry();
        let asked = host.ask(retry, &mut place, Waker::noop());
        assert!(matches!(asked, Admission::Queued(..)));
        host.now += Duration::from_secs(5);
        let refund = host.spawn(|host| host.succeed(Permit::default()));
        let granted = host.ask(retry, &mut place, Waker::noop()) == Admission::Granted;
        refund.join().unwrap();
        assert_eq!(host.free_tokens() + usize::from(granted), 1);
    });
}

#[test]
fn an_answer_wakes_the_retries_that_an_outage_holds_back() {
    model(|| {
        let (host, token) = Host::new(0.0);
        drop(token);
        (0..4).for_each(|_| host.end_first(false));
        assert_eq!(host.free_tokens(), 0);
        let retries = [(); 2].map(|()| host.spawn(|host| host.succeed(host.wait_for_token())));
        host.end_first(true);
        retries.into_iter().for_each(|retry| retry.join().unwrap());
        assert_eq!(host.free_tokens(), 1);
    });
}

#[test]
fn a_slow_retry_gives_back_its_token_once_however_that_races_with_its_end() {
    model(|| {
        let (mut host, token) = Host::new(0.0);
        let slow = host.send(token);
        host.now += Duration::from_secs(1);
        let next = host.spawn(|host| host.succeed(host.wait_for_token()));
        host.end(slow, Sign::Succeeded);
        next.join().unwrap();
        assert_eq!(host.free_tokens(), 1);
    });
}

#[test]
fn answers_that_race_are_each_counted_once() {
    model(|| {
        let (host, token) = Host::with(Budget::default().per_answer(1.0).per_second(0.0));
        host.end_first(false);
        let other = host.spawn(|host| host.end_first(true));
        host.succeed(token);
        other.join().unwrap();
        assert_eq!(host.free_tokens(), 7);
    });
}
