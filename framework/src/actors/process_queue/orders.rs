//! Answers an operator's questions about the queue's messages, and carries out orders.

use tokio::time::Instant;

use super::{ProcessQueue, QueueContext, Stage};
use crate::Message;
use crate::actors::command::Refusal;
use crate::actors::sightings::{MOST_FOUND, carry_out, is_waiting};
use crate::config::ShedPlan;
use crate::filter::lane_of;
use crate::flow::backlog::Backlog;
use crate::flow::dispatch::{Destination, Entry};
use crate::flow::fate::{Action, Fate, Order, Place, Query, Sighting, State, Wanted};
use crate::message;
use crate::protocol::properties::SHARDING_KEY;

impl ProcessQueue {
    /// A queue that is starting or stopping knows no more than the store, and says nothing.
    pub(super) fn look_for(&mut self, query: &Query, now: Instant) -> Vec<Sighting> {
        let (Stage::Running(epoch), Some(position)) = (&mut self.stage, &mut self.position) else {
            return Vec::new();
        };
        epoch.collect(position, now);
        let (context, backlog) = (&*self.context, &epoch.backlog);
        let queue = &context.queue;
        let is_wanted = |wanted: &Wanted, Entry { message, destination, .. }: &Entry| {
            // The lane stands for the order key, which a message without its body may not show.
            let has_key = |key: &str| {
                destination.lane == lane_of(key) || message.property(SHARDING_KEY) == Some(key)
            };
            wanted.matches(message) || matches!(wanted, Wanted::Key(key) if has_key(key))
        };
        let found = query.wanted.iter().flat_map(|wanted| {
            let entries = backlog.dispatch.window().iter();
            entries.filter(move |(_, entry)| is_wanted(wanted, entry)).take(MOST_FOUND)
        });
        let found = found.filter_map(|(offset, _)| in_memory(context, backlog, offset, now));
        let places = query.places.iter().filter(|place| place.queue == *queue);
        let placed = places.filter_map(|place| {
            in_memory(context, backlog, place.offset, now)
                .or_else(|| elsewhere(context, backlog, place, now))
        });
        let mut sightings = Vec::from_iter(found.chain(placed));
        let is_held = |it: &&mut Sighting| self.paused && is_waiting(&it.fate);
        sightings
            .iter_mut()
            .filter(is_held)
            .for_each(|it| it.fate.cause = Some(context.pause_reason()));
        sightings
    }

    /// Gives the fate in which the order has found the message. It may not allow the action.
    ///
    /// `again` is the message as it has been read again, for one whose body is not in memory.
    pub(super) fn obey(
        &mut self,
        order: &Order,
        again: Option<&Message>,
        now: Instant,
    ) -> Result<Fate, Refusal> {
        let is_owner = self.drain_deadline.is_none() && self.permit.allows(now);
        let (Stage::Running(epoch), Some(position), true) =
            (&mut self.stage, &mut self.position, is_owner)
        else {
            return Err(Refusal::NotRunning);
        };
        epoch.collect(position, now);
        let (group, backlog) = (&self.context.group, &mut epoch.backlog);
        let Order { offset, ref id, ref action, .. } = *order;
        again.into_iter().for_each(|again| backlog.dispatch.restore_body(again));
        let fate = group.pool.with(|scheduler| backlog.dispatch.fate(offset, scheduler, now));
        let entry = backlog.dispatch.window().get(offset).filter(|it| it.message.id() == id);
        let (entry, fate) = entry.zip(fate).ok_or(Refusal::NotInMemory)?;
        if matches!(action, Action::Skip(_)) && fate.allows(action) && !entry.message.has_body() {
            return Err(Refusal::NeedsBody);
        }
        if let Some(reason) = carry_out(group, &mut backlog.dispatch, offset, (order, &fate), now) {
            group.pool.feed(now, |scheduler| backlog.skip(offset, reason, scheduler));
        }
        Ok(fate)
    }
}

fn in_memory(
    QueueContext { group, queue, .. }: &QueueContext,
    backlog: &Backlog,
    offset: u64,
    now: Instant,
) -> Option<Sighting> {
    let fate = group.pool.with(|scheduler| backlog.dispatch.fate(offset, scheduler, now))?;
    let id = backlog.dispatch.window().get(offset).map(|entry| entry.message.id().to_owned());
    Some(Sighting { queue: queue.clone(), offset, id: id.unwrap_or_default(), fate })
}

/// A message that is finished, is not for this group, or is still to be read.
fn elsewhere(
    context: &QueueContext,
    backlog: &Backlog,
    Place { queue, offset, outline }: &Place,
    now: Instant,
) -> Option<Sighting> {
    let (group, (topic, properties)) = (&context.group, outline.as_ref()?);
    let message = message::outline(topic, properties).without_body();
    let handler = group.router.handler_for(&message);
    // A retry that nobody takes is not filtered out, but becomes a dead letter.
    let is_taken = handler.is_some()
        || context.filter().is_retry()
        || context.coverage.borrow().takes(&message);
    let mut fate = Fate::from(State::FilteredOut);
    if is_taken {
        let destination = Destination { handler, lane: group.router.lane(&message), defect: None };
        fate = group.pool.with(|scheduler| backlog.fate(*offset, &destination, scheduler, now));
    }
    if let Some(handler) = handler.filter(|_| fate.state == State::Done) {
        let sheds = context.plan().handlers[handler].shed != ShedPlan::default();
        let filters = group.router.has_filters(handler);
        fate.unless.extend(filters.then(|| "a filter in code dropped it".to_owned()));
        fate.unless.extend(sheds.then(|| "it was shed".to_owned()));
    }
    Some(Sighting { queue: queue.clone(), offset: *offset, id: message.id().to_owned(), fate })
}
