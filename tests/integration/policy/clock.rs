use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tower_reprise::testing::{Script, Step};
use tower_reprise::{Clock, MockClock, SleepKind};

use crate::support::rig::*;

#[test]
fn a_sleep_is_ready_at_its_tick_and_not_before() {
    let clock = MockClock::new();
    let mut sleep = clock.sleep(secs(3));
    clock.advance(secs(2));
    assert!(poll_once(sleep.as_mut()).is_pending());
    clock.advance(secs(1));
    assert!(poll_once(sleep.as_mut()).is_ready());
    assert!(poll_once(clock.sleep(Duration::ZERO).as_mut()).is_ready());
}

#[test]
fn sleeps_wake_earliest_first_and_equal_ones_in_the_order_made() {
    struct Note(usize, Arc<Mutex<Vec<usize>>>);
    impl Wake for Note {
        fn wake(self: Arc<Self>) {
            self.1.lock().unwrap().push(self.0);
        }
    }
    let (clock, woken) = (MockClock::new(), Arc::default());
    let mut sleeps = [3, 1, 3, 9, 3].map(|seconds| clock.sleep(secs(seconds)));
    for (index, sleep) in sleeps.iter_mut().enumerate().rev() {
        let waker = Waker::from(Arc::new(Note(index, Arc::clone(&woken))));
        assert!(
            sleep
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
    }
    clock.advance(secs(5));
    assert_eq!(*woken.lock().unwrap(), [1, 0, 2, 4]);
    assert_eq!(clock.pending(), [secs(4)]);
    drop(sleeps);
    assert_eq!(clock.advance_to_next(), None);
}

#[test]
fn the_layer_runs_on_it_with_no_runtime() {
    let clock = MockClock::new();
    let script = Script::new(clock.clone(), [503, 503, 200]);
    let layer = layer(exact().base(secs(2))).with_clock(clock.clone());
    let mut sent = pin!(send(&layer, &script, get()));
    for wait in [2, 4] {
        assert!(poll_once(sent.as_mut()).is_pending());
        assert_eq!(clock.advance_to_next(), Some(secs(wait)));
    }
    assert!(poll_once(sent).is_ready());
    assert_eq!(script.times(), [0, 2, 6].map(secs));
}

#[test]
fn in_auto_mode_waits_pass_and_timeouts_wait_for_the_test() {
    let clock = MockClock::auto();
    let mut timeout = clock.sleep_until(clock.now() + ms(1), SleepKind::Timeout);
    let script = Script::new(clock.clone(), [status(503), Step::hang(), status(200)]);
    let layer = layer(exact().attempt_timeout(secs(1))).with_clock(clock.clone());
    let mut sent = pin!(send(&layer, &script, get()));
    assert!(poll_once(sent.as_mut()).is_pending());
    assert!(poll_once(timeout.as_mut()).is_pending());
    clock.advance(secs(1));
    assert!(poll_once(timeout.as_mut()).is_ready() && poll_once(sent).is_ready());
    assert_eq!(clock.waits(), [ms(200), ms(400)]);
}
