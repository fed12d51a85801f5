//! How many workers to wake, and how long their line may be.
//!
//! A call is quick if it never waits and is soon over. A wake costs about as much as such a call, so
//! while all calls are quick, a worker is woken only for a good amount of work. A call that waits
//! ends that, as do a few slow ones.

use std::time::Duration;

use tokio::time::Instant;

const QUICK_CALL: Duration = Duration::from_micros(100);
/// With this much credit, quick calls are taken as the rule. Each earns 1, up to twice this.
const ENOUGH: u32 = 64;
/// An interrupt makes any call slow now and then, so one does not cost all the credit.
const SLOW_CALL_COST: u32 = 16;
/// No call takes less, although a paused clock says so.
const SHORTEST_CALL_NANOS: u32 = 250;
/// Each worker is woken for this much work in line.
const WORK_FOR_A_WORKER_NANOS: u32 = 1_000_000;
/// The line holds so many times that for each thread, since filling it costs the queues a wake.
const ROUNDS_IN_LINE: usize = 4;
/// A call that has been out for this long may be blocking its thread.
const LINGERING: Duration = Duration::from_millis(10);

/// How long the recent calls of a group, or of one handler, have taken.
#[derive(Default)]
pub struct CallTimes {
    credit: u32,
    /// A moving average of the quick calls.
    usual_nanos: u32,
}

impl CallTimes {
    #[inline]
    pub fn note(&mut self, took: Duration) {
        if took < QUICK_CALL {
            self.credit = (self.credit + 1).min(2 * ENOUGH);
            self.usual_nanos = (15 * self.usual_nanos + took.subsec_nanos()) / 16;
        } else {
            self.credit = self.credit.saturating_sub(SLOW_CALL_COST);
        }
    }

    /// Whether they have been quick, though an interrupt may have slowed some.
    pub fn are_mostly_quick(&self) -> bool {
        self.credit >= SLOW_CALL_COST
    }

    fn calls_for_a_worker(&self) -> usize {
        (WORK_FOR_A_WORKER_NANOS / self.usual_nanos.max(SHORTEST_CALL_NANOS)) as usize
    }
}

pub struct Wakeups {
    /// How many the handlers' runtime has. Calls that never wait can use no more workers.
    threads: usize,
    times: CallTimes,
    /// Set only while nothing runs, so every running call knows that it must report a wait.
    is_quick: bool,
    last_start: Option<Instant>,
}

impl Wakeups {
    pub fn new(threads: usize) -> Self {
        Self { threads, times: CallTimes::default(), is_quick: false, last_start: None }
    }

    pub fn is_quick(&self) -> bool {
        self.is_quick
    }

    pub fn is_mostly_quick(&self) -> bool {
        self.times.are_mostly_quick()
    }

    /// How many calls may be in line for a handler with these quick `times`.
    pub fn quick_line(&self, times: &CallTimes) -> usize {
        times.calls_for_a_worker() * ROUNDS_IN_LINE * self.threads
    }

    pub fn call_started(&mut self, now: Instant) {
        self.last_start = Some(now);
    }

    pub fn call_waits(&mut self) {
        (self.times.credit, self.is_quick) = (0, false);
    }

    #[inline]
    pub fn call_ended(&mut self, took: Duration, still_running: usize) {
        self.times.note(took);
        self.is_quick = self.times.credit >= ENOUGH && (self.is_quick || still_running == 0);
    }

    /// How many more workers are worth a wake.
    pub fn wanted(&self, in_line: usize, running: usize, now: Instant) -> usize {
        let lingers = running > 0 && self.last_start.is_some_and(|start| now > start + LINGERING);
        if !self.is_quick || lingers {
            return usize::MAX;
        }
        in_line.div_ceil(self.times.calls_for_a_worker()).min(self.threads).saturating_sub(running)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: usize = usize::MAX;

    #[test]
    fn quick_calls_share_a_worker_until_one_waits_or_lingers() {
        let (mut wakeups, now) = (Wakeups::new(8), Instant::now());
        (0..ENOUGH).for_each(|_| wakeups.call_ended(Duration::ZERO, 1));
        assert_eq!(wakeups.wanted(32, 1, now), ALL, "the running call may be waiting");
        wakeups.call_ended(Duration::ZERO, 0);
        wakeups.call_started(now);
        assert_eq!([0, 1].map(|running| wakeups.wanted(32, running, now)), [1, 0]);
        assert_eq!(wakeups.wanted(16_000, 1, now), 3);
        assert_eq!(wakeups.wanted(32, 1, now + LINGERING * 2), ALL);
        wakeups.call_waits();
        assert_eq!(wakeups.wanted(32, 1, now), ALL);
    }

    #[test]
    fn longer_calls_get_more_workers_and_a_shorter_line() {
        let (mut wakeups, now) = (Wakeups::new(8), Instant::now());
        (0..200).for_each(|_| wakeups.call_ended(Duration::from_micros(50), 0));
        assert_eq!([10, 70, 4000].map(|line| wakeups.wanted(line, 0, now)), [1, 4, 8]);
        assert_eq!(wakeups.quick_line(&wakeups.times), 640);
    }
}
