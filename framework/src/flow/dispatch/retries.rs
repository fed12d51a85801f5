//! When a retry in place gets its call.
//!
//! Failing messages have the lowest tickets, so they would take every slot from the others. Those
//! that keep failing therefore get only a share of the slots, and whatever stands idle.

use tokio::time::Instant;

use super::{Dispatch, Scheduler, Stage, Ticket};

/// One failure can be chance, and its key should not fall far behind for that.
const KEEPS_FAILING: u8 = 2;

impl Dispatch {
    /// Lets retries fall due. Gives those that need their bodies again, by [`Self::add`].
    pub fn tick(&mut self, now: Instant) -> impl Iterator<Item = Ticket> {
        self.begin_lead_if_due(now);
        while let Some(&(due, ticket)) = self.delayed.first().filter(|(due, _)| *due <= now) {
            self.delayed.remove(&(due, ticket));
            let failing = self.window.get(ticket).filter(|entry| entry.failures >= KEEPS_FAILING);
            match failing.and_then(|entry| entry.destination.handler) {
                Some(handler) => self.classes[handler].overdue.push_back(ticket),
                None => self.retry(ticket),
            }
        }
        self.unloaded.drain(..)
    }

    /// Whether the next [`Self::tick`] has bodies to ask for.
    pub fn needs_bodies(&self) -> bool {
        !self.unloaded.is_empty()
    }

    /// Retries that are due, and wait for their share of the slots.
    pub fn overdue(&self) -> usize {
        self.classes.iter().map(|class| class.overdue.len()).sum()
    }

    pub(super) fn admit_retries(&mut self, handler: usize, scheduler: &Scheduler, all: bool) {
        let class = &self.classes[handler];
        if class.overdue.is_empty() {
            return;
        }
        // Behind an open breaker they take no slot, and a probe may choose among them all.
        let all = all || class.is_open();
        let idle = scheduler.idle_room(handler).saturating_sub(class.ready.len());
        // Those that wait for their bodies will take some of the idle slots.
        let idle = idle.min((class.out + idle).saturating_sub(class.retrying));
        let share = scheduler.retry_share(handler).saturating_sub(class.retrying);
        for _ in 0..if all { usize::MAX } else { idle.max(share) } {
            let Some(ticket) = self.classes[handler].overdue.pop_front() else { return };
            if let Some(entry) = self.window.get_mut(ticket) {
                entry.is_retrying = true;
                self.classes[handler].retrying += 1;
                self.retry(ticket);
            }
        }
    }

    fn retry(&mut self, ticket: Ticket) {
        match self.window.get_mut(ticket) {
            Some(entry) if !entry.message.has_body() => {
                entry.stage = Stage::Unloaded;
                self.unloaded.push(ticket);
            }
            _ => self.resume(ticket),
        }
    }

    pub(super) fn end_retry(&mut self, ticket: Ticket) {
        if let Some(entry) = self.window.get_mut(ticket)
            && let Some(handler) = entry.destination.handler
        {
            self.classes[handler].retrying -= usize::from(std::mem::take(&mut entry.is_retrying));
        }
    }
}
