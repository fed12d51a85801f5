//! The ways in which a dispatch gives memory back. Its source decides when.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Dispatch, Entry, MESSAGE_OVERHEAD, Stage, Ticket};

impl Dispatch {
    /// Forgets the sorted `tickets`, which must be untouched and the last of their lanes.
    pub fn take_back(&mut self, tickets: &[Ticket]) {
        self.window.split_up_all(|_| !tickets.is_empty());
        let entries = tickets.iter().filter_map(|ticket| self.window.remove(*ticket));
        for lane in BTreeSet::from_iter(entries.map(|entry| entry.destination.lane)) {
            self.lanes.iter_mut().for_each(|lanes| lanes.remove(lane, tickets));
        }
        if let Some((_, next)) = &mut self.reserved {
            next.take_if(|ticket| tickets.binary_search(ticket).is_ok());
        }
        for class in &mut self.classes {
            class.ready.retain(|ticket| tickets.binary_search(ticket).is_err());
        }
    }

    /// Drops the bodies of the messages that wait for a retry, where that frees much.
    pub fn unload_delayed(&mut self) {
        let is_delayed = |entry: &Entry| matches!(entry.stage, Stage::Delayed(_));
        for entry in self.window.chosen_mut(is_delayed) {
            let copy = entry.message.has_body().then(|| entry.message.without_body());
            if let Some(copy) =
                copy.filter(|it| (it.footprint() + MESSAGE_OVERHEAD) * 2 < entry.size())
            {
                entry.detach(copy, &self.account);
            }
        }
    }

    /// The bytes of finished messages that stay, because a `chosen` one of their reply is elsewhere.
    pub fn pinned_bytes(&self, chosen: impl Fn(&Entry) -> bool) -> usize {
        let entries = || self.window.iter().map(|(_, entry)| entry);
        let pinning = entries().filter(|entry| entry.is_shared() && chosen(entry));
        let mut replies =
            BTreeMap::from_iter(pinning.map(|it| (Rc::as_ptr(&it.reply), it.reply.charge.bytes())));
        for entry in entries() {
            if let Some(bytes) = replies.get_mut(&Rc::as_ptr(&entry.reply)) {
                *bytes = bytes.saturating_sub(entry.size());
            }
        }
        replies.values().sum()
    }

    /// Frees spare slots, and copies messages out of their replies to free those. That is done where
    /// at least this `share` of a reply's messages is gone, and the reply is at least of this `age`.
    pub fn compact(&mut self, share: f32, age: Duration, now: Instant) {
        self.window.shrink();
        self.classes.iter_mut().for_each(|class| class.ready.shrink_to(2 * class.ready.len()));
        // A message that is elsewhere keeps its reply, so copies of the rest would only add to it.
        let mut replies = BTreeMap::<_, (usize, bool)>::new();
        for (_, entry, count) in self.window.runs().filter(|(_, entry, _)| entry.age(now) >= age) {
            let (here, is_pinned) = replies.entry(Rc::as_ptr(&entry.reply)).or_default();
            (*here, *is_pinned) = (*here + count as usize, *is_pinned || entry.is_shared());
        }
        let is_worth_it = |entry: &Entry| {
            replies.get(&Rc::as_ptr(&entry.reply)).is_some_and(|&(here, is_pinned)| {
                !is_pinned && here as f32 <= entry.reply.messages as f32 * (1.0 - share)
            })
        };
        for entry in self.window.chosen_mut(is_worth_it) {
            entry.detach(entry.message.detached(), &self.account);
        }
    }
}
