//! How finished deliveries go back to their queue, and when that is worth a wake.

use std::ops::RangeInclusive;
use std::task::Waker;

use tokio::time::Instant;

use super::{Epoch, EpochId, Scheduler, Ticket};
use crate::outcome::Verdict;

#[derive(Debug)]
pub struct Completion {
    pub first: Ticket,
    /// Only successes come as several tickets in a row.
    pub count: u32,
    pub verdict: Verdict,
}

impl Completion {
    pub fn tickets(&self) -> RangeInclusive<Ticket> {
        self.first..=self.first + u64::from(self.count - 1)
    }
}

/// Which successes a queue wants to be woken for. A failure always wakes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WakeAt {
    Never,
    Successes(usize),
    /// So many, but not while the line still holds a round of calls. Queues then fill it together.
    SuccessesAndShortLine(usize),
}

impl Scheduler {
    /// The epoch's finished deliveries.
    pub fn collect(&mut self, epoch: EpochId, now: Instant) -> Vec<Completion> {
        self.conclude_probes(epoch, now);
        let state = &mut self.epochs[epoch.0];
        (state.failed, state.completed) = (false, 0);
        // The workers would otherwise grow it step by step, under the lock.
        let to_come = state.running + state.in_line.iter().sum::<usize>();
        let room = (2 * state.completions.len()).min(to_come);
        match state.completions.is_empty() && to_come > 0 {
            true => Vec::new(),
            false => std::mem::replace(&mut state.completions, Vec::with_capacity(room)),
        }
    }

    /// Has `waker` woken at the next failure, or as `wake_at` says. True if there is such news.
    pub fn watch(&mut self, epoch: EpochId, waker: &Waker, wake_at: WakeAt) -> bool {
        let state = &mut self.epochs[epoch.0];
        state.wake_at = wake_at;
        state.waker.get_or_insert_with(|| waker.clone());
        state.has_news() || state.waits_for_short_line()
    }

    /// Wakes the queues that have waited for a short line, if that of `handler` is.
    #[inline(always)]
    pub(super) fn wake_for_short_line(&mut self, handler: usize) {
        let queue = &self.queues[handler];
        if !self.awaiting_short_line.is_empty()
            && queue.batcher.len() <= queue.round(self.concurrency())
        {
            for id in std::mem::take(&mut self.awaiting_short_line) {
                self.wakers.extend(self.epochs.get_mut(id).and_then(|epoch| epoch.waker.take()));
            }
        }
    }
}

impl Epoch {
    #[inline(always)]
    pub(super) fn complete(&mut self, ticket: Ticket, verdict: Verdict) -> Option<Waker> {
        self.failed |= !verdict.is_done();
        self.completed += 1;
        match self.completions.last_mut() {
            Some(last)
                if verdict.is_done()
                    && last.verdict.is_done()
                    && ticket.checked_sub(last.first) == Some(last.count.into()) =>
            {
                last.count += 1;
                // A success owns nothing, and its drop would be a call.
                std::mem::forget(verdict);
            }
            _ => self.completions.push(Completion { first: ticket, count: 1, verdict }),
        }
        if self.has_news() { self.waker.take() } else { None }
    }

    #[inline(always)]
    fn has_news(&self) -> bool {
        self.failed
            || matches!(self.wake_at, WakeAt::Successes(count) if self.completed >= count.max(1))
    }

    #[inline(always)]
    pub(super) fn waits_for_short_line(&self) -> bool {
        matches!(self.wake_at, WakeAt::SuccessesAndShortLine(count) if self.completed >= count.max(1))
    }
}
