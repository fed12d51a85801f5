//! Answers an operator's questions about the queue's messages, and carries out orders.

use tokio::time::Instant;

use super::{ProcessQueue, QueueContext, Stage};
use crate::Message;
use crate::actors::command::Refusal;
use crate::config::ShedPlan;
use crate::filter::lane_of;
use crate::flow::backlog::Backlog;
use crate::flow::dispatch::{Destination, Entry, Stage as Wait};
use crate::flow::fate::{Action, Fate, Order, Place, Query, Sighting, State, Wanted};
use crate::flow::retry::Decision;
use crate::message;
use crate::protocol::properties::SHARDING_KEY;

/// The most messages that a queue names for one key.
const MOST_FOUND: usize = 32;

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
        let is_held = |it: &&mut Sighting| {
            self.paused
                && matches!(it.fate.state, State::NotReached | State::InLine | State::Waiting)
        };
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
        let (QueueContext { group, queue, .. }, backlog) = (&*self.context, &mut epoch.backlog);
        let Order { offset, ref id, ref action, .. } = *order;
        again.into_iter().for_each(|again| backlog.dispatch.restore_body(again));
        let fate = group.pool.with(|scheduler| backlog.dispatch.fate(offset, scheduler, now));
        let entry = backlog.dispatch.window().get(offset).filter(|it| it.message.id() == id);
        let (entry, fate) = entry.zip(fate).ok_or(Refusal::NotInMemory)?;
        match action {
            _ if !fate.allows(action) => {}
            Action::Reset => {}
            Action::Retry => {
                queue_event!(info, group, queue, offset, id, "an operator has made a retry due");
                backlog.dispatch.make_due(offset, now);
            }
            Action::Skip(_) if !entry.message.has_body() => return Err(Refusal::NeedsBody),
            Action::Skip(reason) => {
                // One that is with the scheduler is counted when it comes back.
                if let Some(handler) =
                    entry.destination.handler.filter(|_| entry.stage != Wait::Out)
                {
                    let decision = Decision::GiveUp { reason: reason.clone() };
                    group.pool.meters(handler).of(&entry.message).count_decision(&decision);
                }
                group.pool.feed(now, |scheduler| backlog.skip(offset, reason.clone(), scheduler));
            }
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
    let id = backlog.dispatch.window().get(offset).map_or("", |entry| entry.message.id());
    Some(Sighting { queue: queue.clone(), offset, id: id.to_owned(), fate })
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
