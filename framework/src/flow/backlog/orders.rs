//! An operator's view of one message, which need not be in memory.

use tokio::time::Instant;

use super::Backlog;
use crate::flow::dispatch::Destination;
use crate::flow::fate::{Fate, State};
use crate::flow::scheduler::Scheduler;

impl Backlog {
    /// The fate of the message at `offset`, which goes to `destination`.
    pub fn fate(
        &self,
        offset: u64,
        destination: &Destination,
        scheduler: &Scheduler,
        now: Instant,
    ) -> Fate {
        if let Some(fate) = self.dispatch.fate(offset, scheduler, now) {
            return fate;
        }
        let cursor = self.cursors.get(&self.cursor_id(destination));
        let is_dropped = match &self.owed {
            Some(owed) if (owed.known_until()..self.top()).contains(&offset) => {
                return State::Unknown.into();
            }
            Some(owed) => owed.contains(offset) || offset >= owed.known_until(),
            None => {
                self.singles.contains(&offset)
                    || cursor.is_some_and(|it| offset >= it.offsets.start)
            }
        };
        let class = &self.dispatch.classes[self.dispatch.class_of(destination)];
        if offset < self.start {
            Fate::passed()
        } else if is_dropped || offset >= self.frontier.max(class.finished_until) {
            // A computed key cannot be told without the body.
            let lane = self.owed.as_ref().map_or(Some(destination.lane), |it| it.lane_of(offset));
            let behind = lane.and_then(|lane| self.dispatch.leader(lane, offset));
            Fate { behind, ..State::NotReached.into() }
        } else {
            State::Done.into()
        }
    }

    /// See [`Dispatch::skip`](crate::flow::dispatch::Dispatch::skip).
    pub fn skip(&mut self, offset: u64, reason: String, scheduler: &mut Scheduler) {
        // A second read would otherwise bring it back.
        self.singles.remove(&offset);
        self.dispatch.skip(offset, reason, scheduler);
    }
}
