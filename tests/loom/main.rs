//! The budget's own source, compiled against loom's lock and atomics and run in every interleaving.

#![allow(dead_code, unused_imports)]

#[path = "../../src/destination/mod.rs"]
mod destination;
#[path = "../../src/policy/budget.rs"]
mod policy;

/// Stands in for the crate's module of that name.
mod sync {
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicU16, Ordering};

    pub fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use destination::{Admission, Ask, Destination, Ending, Ledger, Permit, Table};
use loom::sync::Notify;
use loom::thread::{JoinHandle, spawn};
use policy::Budget;

/// One destination at one instant. Only a refund can free a token, so a missed wake-up is a
/// deadlock, which loom reports.
#[derive(Clone)]
struct Host {
    ledger: Arc<Ledger>,
    now: Instant,
}

struct Signal(Notify);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

impl Host {
    /// A host with one token, and the permit that holds it.
    fn new() -> (Self, Permit) {
        let budget = Budget::default().tokens(1).per_answer(0.0).per_second(0.0);
        let host = Self {
            ledger: Arc::new(Ledger::new(&Arc::new(Table::new(2)), Some(budget), false)),
            now: Instant::now(),
        };
        // This also makes the table's counts, under a lock of `std` that loom cannot see into.
        let token = host.take(Ask::Retry).unwrap();
        (host, token)
    }

    fn to(&self) -> Destination {
        Destination::authority("host.test")
    }

    fn ask(&self, ask: Ask, permit: &mut Permit, waker: &Waker) -> Admission {
        self.ledger.admit(self.to(), ask, permit, waker, self.now)
    }

    /// A token, if one is free.
    fn take(&self, ask: Ask) -> Option<Permit> {
        let mut permit = Permit::default();
        let granted = self.ask(ask, &mut permit, Waker::noop()) == Admission::Granted;
        granted.then_some(permit)
    }

    fn wait_for_token(&self) -> Permit {
        let (signal, mut permit) = (Arc::new(Signal(Notify::new())), Permit::default());
        while let Admission::Queued(_) = self.ask(Ask::Retry, &mut permit, &signal.clone().into()) {
            signal.0.wait();
        }
        permit
    }

    fn succeed(&self, permit: Permit) {
        let healthy = Ending {
            healthy: true,
            cool_until: None,
        };
        (self.ledger).record(self.to(), permit.spent(), healthy, self.now);
    }

    fn spawn<T: 'static>(&self, work: impl FnOnce(&Self) -> T + 'static) -> JoinHandle<T> {
        let host = self.clone();
        spawn(move || work(&host))
    }

    fn free_tokens(&self) -> usize {
        let tokens: Vec<_> = std::iter::from_fn(|| self.take(Ask::Retry)).collect();
        tokens.len()
    }
}

#[test]
fn the_last_token_goes_to_one_taker() {
    loom::model(|| {
        let (host, token) = Host::new();
        drop(token);
        let hedge = host.spawn(|host| host.take(Ask::Hedge));
        let retry = host.spawn(|host| host.take(Ask::Retry));
        let takers = [
            host.take(Ask::Retry),
            hedge.join().unwrap(),
            retry.join().unwrap(),
        ];
        assert_eq!(takers.iter().flatten().count(), 1);
    });
}

#[test]
fn each_success_wakes_the_next_waiter() {
    loom::model(|| {
        let (host, token) = Host::new();
        let retries = [(); 2].map(|()| host.spawn(|host| host.succeed(host.wait_for_token())));
        host.succeed(token);
        retries.into_iter().for_each(|retry| retry.join().unwrap());
        assert!(!host.ledger.may_track(host.to()));
        assert_eq!(host.free_tokens(), 1);
    });
}

#[test]
fn a_dropped_waiter_passes_on_a_token_that_it_was_just_granted() {
    loom::model(|| {
        let (host, token) = Host::new();
        let dropped = host.spawn(|host| drop(host.take(Ask::Retry)));
        let patient = host.spawn(Host::wait_for_token);
        drop(token);
        dropped.join().unwrap();
        let _held = patient.join().unwrap();
        assert_eq!(host.free_tokens(), 0);
    });
}

#[test]
fn a_waiter_that_gives_up_as_a_token_arrives_neither_loses_nor_doubles_it() {
    loom::model(|| {
        let ((mut host, token), mut place) = (Host::new(), Permit::default());
        let asked = host.ask(Ask::Retry, &mut place, Waker::noop());
        assert!(matches!(asked, Admission::Queued(_)));
        host.now += Duration::from_secs(5);
        let refund = host.spawn(|host| host.succeed(token));
        let granted = host.ask(Ask::Retry, &mut place, Waker::noop()) == Admission::Granted;
        refund.join().unwrap();
        assert_eq!(host.free_tokens() + usize::from(granted), 1);
    });
}
