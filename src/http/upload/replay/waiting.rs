use std::sync::Arc;
use std::task::{Wake, Waker};

use crate::sync::{Mutex, lock};

/// The readers that wait for the source. A body that is always ready never allocates the list.
#[derive(Clone, Default)]
pub(crate) struct Waiting(Option<Arc<List>>);

#[derive(Default)]
pub(crate) struct List(Mutex<Vec<Waker>>);

impl Waiting {
    pub(crate) fn join(&mut self, waker: &Waker) -> &Arc<List> {
        let list = self.0.get_or_insert_default();
        let mut wakers = lock(&list.0);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        drop(wakers);
        list
    }

    pub(crate) fn wake_all(&self) {
        self.0.iter().for_each(Wake::wake_by_ref);
    }
}

impl List {
    /// A waker that wakes everyone on the list.
    pub(crate) fn fan_out(self: &Arc<Self>) -> Waker {
        self.clone().into()
    }
}

impl Wake for List {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}
