//! What a source of leases asks of a dispatch: how much more it can use, and what it cannot.

use std::borrow::Cow;
use std::time::Duration;

use tokio::time::Instant;

use super::{Dispatch, Entry, Scheduler, Ticket};
use crate::flow::leases::demand::Room;

/// While calls are quick, this many may be in line, so that pops overlap with them.
const QUICK_CALLS_IN_LINE: usize = 512;
/// With this many messages waiting for busy handlers, no more are leased for an idle one.
const MOST_WAITING: usize = 256;
/// An open breaker has this many untried messages to choose its probes from.
const PROBE_CHOICE: usize = 8;

impl Dispatch {
    fn room_of(&self, handler: usize, scheduler: &Scheduler) -> Room {
        let class = &self.classes[handler];
        if class.is_open() {
            let is_untried = |it: &Cow<'_, Entry>| it.failures == 0;
            let untried =
                class.ready.iter().filter_map(|it| self.window.get(*it)).filter(is_untried);
            return Room {
                messages: PROBE_CHOICE - untried.take(PROBE_CHOICE).count(),
                is_running_low: true,
            };
        }
        let room = scheduler.room_in_line(self.epoch, handler, QUICK_CALLS_IN_LINE);
        let messages = room.saturating_sub(class.ready.len());
        let waiting = class.ready.len() + scheduler.in_line(self.epoch, handler);
        Room { messages, is_running_low: waiting <= messages }
    }

    fn waiting(&self) -> usize {
        self.classes.iter().map(|class| class.ready.len()).sum()
    }

    fn most_room(&self, handlers: &[usize], scheduler: &Scheduler) -> Room {
        let rooms = handlers.iter().map(|handler| self.room_of(*handler, scheduler));
        rooms.max_by_key(|room| room.messages).unwrap_or_default()
    }

    /// Nobody knows beforehand which of the `handlers` a message is for, so the hungriest counts.
    pub fn room(&self, handlers: &[usize], scheduler: &Scheduler) -> Room {
        match self.waiting() < MOST_WAITING {
            true => self.most_room(handlers, scheduler),
            false => Room::default(),
        }
    }

    /// The messages that keep one of the `handlers` from getting its own, in order. They wait behind
    /// an open breaker, or have waited for longer than `patience`.
    pub fn surplus(
        &self,
        handlers: &[usize],
        scheduler: &Scheduler,
        patience: Duration,
        now: Instant,
    ) -> Vec<Ticket> {
        if self.waiting() < MOST_WAITING || self.most_room(handlers, scheduler).messages == 0 {
            return Vec::new();
        }
        let mut surplus = Vec::new();
        for class in &self.classes {
            let oldest = class.next().and_then(|ticket| self.window.get(ticket));
            if class.is_open() || oldest.is_some_and(|entry| entry.age(now) >= patience) {
                surplus.extend(class.ready.iter().rev().skip(PROBE_CHOICE));
            }
        }
        surplus.sort_unstable();
        surplus
    }

    /// The messages that wait only for room with the scheduler, in order.
    pub fn ready(&self) -> Vec<Ticket> {
        let mut ready = Vec::from_iter(self.classes.iter().flat_map(|it| &it.ready).copied());
        ready.sort_unstable();
        ready
    }
}
