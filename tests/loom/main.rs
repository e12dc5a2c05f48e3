//! The budget's own source, compiled against loom's lock and atomics and run in every interleaving.

#[allow(dead_code, unused_imports)]
#[path = "../../src/budget/mod.rs"]
mod budget;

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

use budget::{Budget, Destination, Ledger, Take, Ticket};
use loom::sync::Notify;
use loom::thread::{JoinHandle, spawn};

/// One destination at one instant. Only a refund can free a token, so a missed wake-up is a
/// deadlock, which loom reports.
#[derive(Clone)]
struct Host {
    ledger: Arc<Ledger>,
    budget: Budget,
    now: Instant,
}

struct Signal(Notify);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

fn destination() -> Destination {
    Destination::authority("host.test")
}

impl Host {
    /// A host with this many tokens, of which `taken` are out.
    fn new(tokens: u32, taken: u32) -> Self {
        let host = Self {
            ledger: Arc::new(Ledger::new(2)),
            budget: Budget::default()
                .tokens(tokens)
                .per_answer(0.0)
                .per_second(0.0),
            now: Instant::now(),
        };
        // The census is made on first use by a lock of `std`, which loom cannot see into.
        host.ledger.cool(destination(), host.now, host.now);
        for _ in 0..taken {
            assert_eq!(host.ask(None, Waker::noop()), Take::Granted);
        }
        host
    }

    fn ask(&self, ticket: Option<Ticket>, waker: &Waker) -> Take {
        self.ledger
            .take(destination(), self.budget, ticket, false, waker, self.now)
    }

    fn wait_for_token(&self) {
        let signal = Arc::new(Signal(Notify::new()));
        let mut place = None;
        while let Take::Wait(ticket, _) = self.ask(place, &signal.clone().into()) {
            place = Some(ticket);
            signal.0.wait();
        }
    }

    fn succeed(&self) {
        self.ledger.credit(destination(), true, self.now);
    }

    fn spawn<T: 'static>(&self, work: fn(&Self) -> T) -> JoinHandle<T> {
        let host = self.clone();
        spawn(move || work(&host))
    }

    fn free_tokens(&self) -> usize {
        let granted = |take: &Take| *take == Take::Granted;
        std::iter::repeat_with(|| self.ask(None, Waker::noop()))
            .take_while(granted)
            .count()
    }
}

#[test]
fn the_last_token_goes_to_one_taker() {
    loom::model(|| {
        let host = Host::new(1, 0);
        let hedge = host.spawn(|host| host.ledger.take_spare(destination(), host.budget, host.now));
        let retry = host.spawn(|host| host.ask(None, Waker::noop()) == Take::Granted);
        let own = host.ask(None, Waker::noop()) == Take::Granted;
        let takers = [hedge.join().unwrap(), retry.join().unwrap(), own];
        assert_eq!(takers.iter().filter(|took| **took).count(), 1);
    });
}

#[test]
fn each_success_wakes_the_next_waiter() {
    loom::model(|| {
        let host = Host::new(1, 1);
        let retries = [(); 2].map(|()| {
            host.spawn(|host| {
                host.wait_for_token();
                host.succeed();
            })
        });
        host.succeed();
        retries.into_iter().for_each(|retry| retry.join().unwrap());
        assert!(!host.ledger.may_track(destination()));
        assert_eq!(host.free_tokens(), 1);
    });
}

#[test]
fn a_dropped_waiter_passes_on_a_token_that_it_was_just_granted() {
    loom::model(|| {
        let host = Host::new(1, 1);
        let dropped = host.spawn(|host| match host.ask(None, Waker::noop()) {
            Take::Wait(ticket, _) => host.ledger.leave(destination(), ticket, host.now),
            _ => host.ledger.refund(destination(), host.now),
        });
        let patient = host.spawn(Host::wait_for_token);
        host.ledger.refund(destination(), host.now);
        dropped.join().unwrap();
        patient.join().unwrap();
        assert_eq!(host.free_tokens(), 0);
    });
}

#[test]
fn a_waiter_that_gives_up_as_a_token_arrives_neither_loses_nor_doubles_it() {
    loom::model(|| {
        let mut host = Host::new(1, 1);
        let Take::Wait(ticket, _) = host.ask(None, Waker::noop()) else {
            panic!("the bucket is dry");
        };
        host.now += Duration::from_secs(5);
        let refund = host.spawn(Host::succeed);
        let granted = host.ask(Some(ticket), Waker::noop()) == Take::Granted;
        refund.join().unwrap();
        assert_eq!(host.free_tokens() + usize::from(granted), 1);
    });
}
