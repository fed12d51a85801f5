//! Keeps handlers that never await from starving the other tasks of the user's runtime.
//!
//! It is not enough for a worker to yield after a long call. Tokio runs dozens of ready tasks
//! before it looks at timers and signals, and each of those may be another worker. So once one
//! worker has used up its slice, every worker of the pool on that thread yields before it takes a
//! call. The first that comes back goes on, because by then the runtime has had its turn.

use std::thread::{self, ThreadId};
use std::time::Duration;

use tokio::task::coop;
use tokio::time::Instant;

/// How long a worker may go from call to call without yielding.
const LENGTH: Duration = Duration::from_millis(4);

/// A slice that was used up on a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Overrun {
    thread: ThreadId,
    number: u64,
}

/// A pool's overruns after which the runtime has not had a turn yet. A thread has at most one.
#[derive(Default)]
pub(super) struct Overruns {
    open: Vec<Overrun>,
    count: u64,
}

impl Overruns {
    fn add(&mut self) -> Overrun {
        self.count += 1;
        let overrun = Overrun { thread: thread::current().id(), number: self.count };
        self.open.retain(|earlier| earlier.thread != overrun.thread);
        self.open.push(overrun);
        overrun
    }
}

/// One worker's time since it last gave up its thread.
#[derive(Default)]
pub(super) struct TimeSlice {
    /// `None` until the first call of the slice.
    ends: Option<Instant>,
    /// What the worker has last given up its thread for.
    yielded_for: Option<Overrun>,
}

impl TimeSlice {
    pub fn call_starts(&mut self, now: Instant) {
        self.ends.get_or_insert_with(|| now + LENGTH);
    }

    /// Tokio's budget counts too, since a paused clock never ends a slice.
    pub fn is_used_up(&self, now: Instant) -> bool {
        self.ends.is_some_and(|ends| now >= ends) || !coop::has_budget_remaining()
    }

    /// The worker is about to wait for something, within its slice.
    pub fn end(&mut self) {
        self.ends = None;
    }

    /// The worker is about to wait for something, and has used up its slice.
    pub fn end_late(&mut self, overruns: &mut Overruns) {
        (self.ends, self.yielded_for) = (None, Some(overruns.add()));
    }

    /// Whether the worker has to yield before it takes a call. If so, its slice ends.
    #[inline]
    pub fn must_yield(&mut self, overruns: &mut Overruns, now: Instant) -> bool {
        if let Some(served) = self.yielded_for.take() {
            overruns.open.retain(|overrun| *overrun != served);
        }
        if self.is_used_up(now) {
            self.end_late(overruns);
        } else if !overruns.open.is_empty() {
            let thread = thread::current().id();
            self.yielded_for = overruns.open.iter().find(|it| it.thread == thread).copied();
            self.ends = self.ends.filter(|_| self.yielded_for.is_none());
        }
        self.yielded_for.is_some()
    }
}
