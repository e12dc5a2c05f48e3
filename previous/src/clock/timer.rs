use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::{Clock, Sleep, SleepKind};

/// At most one sleep, made when it is first polled and again whenever its due time changes.
#[derive(Default)]
pub struct Timer(Option<(Instant, Sleep)>);

impl Timer {
    /// Ready at `due`, or never without one.
    pub fn poll(
        &mut self,
        clock: &dyn Clock,
        due: Option<Instant>,
        kind: SleepKind,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        self.0.take_if(|(set, _)| Some(*set) != due);
        let Some(due) = due else { return Poll::Pending };
        let (_, sleep) = self
            .0
            .get_or_insert_with(|| (due, clock.sleep_until(due, kind)));
        ready!(sleep.as_mut().poll(cx));
        self.clear();
        Poll::Ready(())
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }
}
