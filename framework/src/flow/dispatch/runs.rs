//! The short way of messages that keep no order and succeed: they pass as [runs](crate::flow::run).
//!
//! Each step here does for a run what the dispatch otherwise does for one message. Where a step
//! does not apply, that other way is taken, which splits the run up.

use tokio::time::Instant;

use super::{Destination, Dispatch, Entry, Scheduler, Stage, Ticket};
use crate::Message;
use crate::flow::retry::Decision;

impl Dispatch {
    /// Takes a message without an entry of its own, if it can join the last run.
    #[inline(always)]
    pub fn extend_run(&mut self, ticket: Ticket, message: &Message, to: &Destination) -> bool {
        let (Some(handler), None, None) = (to.handler, &to.defect, &self.lanes) else {
            return false;
        };
        let fits = |first: &Entry, length| {
            message.follows(&first.message, length)
                && first.destination == *to
                && first.stage == Stage::Waiting
                && !first.has_waited
        };
        let is_added = self.window.extend_run(ticket, fits);
        if is_added {
            self.classes[handler].list(ticket);
        }
        is_added
    }

    /// Gives the scheduler the run that is next for `handler`, if it is no longer than `longest`
    /// and lies below `ceiling`. Gives its length.
    pub(super) fn begin_run(
        &mut self,
        handler: usize,
        longest: usize,
        ceiling: Ticket,
        scheduler: &mut Scheduler,
        now: Instant,
    ) -> Option<usize> {
        let class = &mut self.classes[handler];
        let first = class.next().filter(|_| self.lanes.is_none() && !self.copies_for_calls)?;
        let (entry, count) = self.window.run_mut(first)?;
        let (length, last) = (count as usize, first + u64::from(count - 1));
        if length > longest || last >= ceiling || class.ready.get(length - 1) != Some(&last) {
            return None;
        }
        class.ready.drain(..length);
        (entry.stage, class.out) = (Stage::Out, class.out + length);
        scheduler.push_run(self.epoch, handler, first, entry.message.clone(), count, now);
        Some(length)
    }

    /// Finishes at most `count` messages that have succeeded, if a run begins with `first`. Gives
    /// how many.
    #[inline(always)]
    pub(super) fn finish_run(
        &mut self,
        first: Ticket,
        count: u32,
        observe: &mut impl FnMut(usize, &Message, &Decision, u32),
    ) -> Option<u32> {
        if self.lanes.is_some() || !self.skips.is_empty() {
            return None;
        }
        let (entry, length) = self.window.run_mut(first)?;
        let (handler, count) = (entry.destination.handler?, count.min(length));
        observe(handler, &entry.message, &Decision::Done, count);
        self.window.shorten_run(first, count);
        let class = &mut self.classes[handler];
        class.out -= count as usize;
        class.note_finished(first + u64::from(count - 1), count);
        Some(count)
    }
}
