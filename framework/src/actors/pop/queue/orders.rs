//! Answers an operator's questions about the leased messages, and carries out orders.

use tokio::time::Instant;

use super::{PopProcessQueue, Stage};
use crate::actors::sightings::{MOST_FOUND, carry_out, is_waiting};
use crate::client::LeaseTransport;
use crate::flow::dispatch::Entry;
use crate::flow::fate::{Fate, Order, Query, Sighting, Wanted};
use crate::{Message, MessageQueue};

fn is_at(message: &Message, queue: &MessageQueue, offset: u64) -> bool {
    message.offset() == offset && message.queue() == queue
}

impl<T: LeaseTransport> PopProcessQueue<T> {
    /// Of a message that it does not hold, a member that pops knows nothing.
    pub(super) fn look_for(&mut self, query: &Query, now: Instant) -> Vec<Sighting> {
        self.collect(now);
        let Stage::Running(calls) = &self.stage else { return Vec::new() };
        let (group, dispatch) = (&self.group, &calls.dispatch);
        let is_wanted = |Entry { message, .. }: &Entry| {
            let has_key = |key: &str| group.router.key_of(message).as_deref() == Some(key);
            let matches =
                |it: &Wanted| it.matches(message) || matches!(it, Wanted::Key(key) if has_key(key));
            query.wanted.iter().any(matches)
                || query.places.iter().any(|place| is_at(message, &place.queue, place.offset))
        };
        let most = MOST_FOUND + query.places.len();
        let found = dispatch.window().iter().filter(|(_, entry)| is_wanted(entry)).take(most);
        let sightings = found.filter_map(|(ticket, entry)| {
            let message = &entry.message;
            let mut fate = group.pool.with(|scheduler| dispatch.fate(ticket, scheduler, now))?;
            if self.is_paused() && is_waiting(&fate) {
                fate.cause = Some(self.pause_reason());
            }
            let (queue, id) = (message.queue().clone(), message.id().to_owned());
            Some(Sighting { queue, offset: message.offset(), id, fate })
        });
        sightings.collect()
    }

    /// Gives the fate in which the order has found the message, if that is here.
    pub(super) fn obey(&mut self, order: &Order, now: Instant) -> Option<Fate> {
        self.collect(now);
        let Stage::Running(calls) = &mut self.stage else { return None };
        let (group, dispatch) = (&self.group, &mut calls.dispatch);
        let (ticket, _) = dispatch.window().iter().find(|(_, entry)| {
            is_at(&entry.message, &order.queue, order.offset) && entry.message.id() == order.id
        })?;
        let fate = group.pool.with(|scheduler| dispatch.fate(ticket, scheduler, now))?;
        if let Some(reason) = carry_out(group, dispatch, ticket, (order, &fate), now) {
            group.pool.feed(now, |scheduler| dispatch.skip(ticket, reason, scheduler));
        }
        Some(fate)
    }
}
