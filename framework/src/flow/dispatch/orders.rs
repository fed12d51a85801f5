//! What an operator does to one message: look at it, skip it, or make its retry due.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{Dispatch, Entry, LaneId, Scheduler, Stage, Ticket};
use crate::Message;
use crate::flow::fate::{Fate, State};
use crate::outcome::{Outcome, Purpose, Verdict};

/// So many finished skips are remembered, for the operator who waits to hear of them.
const REMEMBERED: usize = 256;

pub(super) type Skips = BTreeMap<Ticket, Skip>;

pub(super) struct Skip {
    reason: String,
    is_stored: bool,
}

impl Dispatch {
    /// `None` unless the message is in memory, or was lately skipped.
    pub fn fate(&self, ticket: Ticket, scheduler: &Scheduler, now: Instant) -> Option<Fate> {
        let skip = self.skips.get(&ticket);
        let Some(entry) = self.window.get(ticket) else {
            let error = Some(skip.filter(|it| it.is_stored)?.reason.clone());
            return Some(Fate { error, ..State::Dead.into() });
        };
        let behind = self.leader(entry.destination.lane, ticket);
        let is_in_line = |handler| scheduler.is_in_line(self.epoch, handler, ticket);
        let (state, due) = match entry.stage {
            Stage::Waiting if behind.is_some() => (State::NotReached, None),
            Stage::Waiting => (State::InLine, None),
            Stage::Out if entry.destination.handler.is_some_and(is_in_line) => {
                (State::InLine, None)
            }
            Stage::Out => (State::Running, None),
            Stage::Delayed(due) => (State::Waiting, Some(due)),
            Stage::Unloaded => (State::Waiting, Some(now)),
            Stage::GivingUp => (State::GivingUp, None),
            Stage::Leaving => (State::HandingBack, None),
            Stage::Held => (State::ForAnotherMember, None),
        };
        Some(Fate {
            retry: entry.message.attempt().saturating_sub(1),
            error: entry.last_error().or(entry.message.last_error()).map(str::to_owned),
            due_in_millis: due.map(|due| due.saturating_duration_since(now).as_millis() as u64),
            cause: (state == State::InLine
                && self.classes[self.class_of(&entry.destination)].is_open())
            .then(|| "its handler's breaker is open".to_owned()),
            behind,
            is_skipping: skip.is_some(),
            ..state.into()
        })
    }

    /// The id of the lane's first message in memory, if that comes before `ticket`.
    pub fn leader(&self, lane: LaneId, ticket: Ticket) -> Option<String> {
        self.lanes.as_ref()?;
        let mut earlier = self.window.iter().take_while(|(other, _)| *other < ticket);
        let (_, first) = earlier.find(|(_, entry)| entry.destination.lane == lane)?;
        Some(first.message.id().to_owned())
    }

    /// Ends the delay of a message that waits for a retry.
    pub fn make_due(&mut self, ticket: Ticket, now: Instant) {
        if let Some(entry) = self.window.get_mut(ticket)
            && let Stage::Delayed(due) = entry.stage
            && self.delayed.remove(&(due, ticket))
        {
            entry.stage = Stage::Delayed(due.min(now));
            self.delayed.insert((due.min(now), ticket));
        }
    }

    /// Gives a message its body back, from a copy that was read `again`.
    pub fn restore_body(&mut self, again: &Message) {
        let lacks_it = |it: &&mut Entry| !it.message.has_body() && it.message.id() == again.id();
        if let Some(entry) = self.window.get_mut(again.offset()).filter(lacks_it) {
            entry.detach(again.detached().with_attempts_of(&entry.message), &self.account);
        }
    }

    /// Dead-letters a message whose fate allows it, and that has its body.
    ///
    /// A call that has begun may succeed, so it ends first. See [`Self::overrule`].
    pub fn skip(&mut self, ticket: Ticket, reason: String, scheduler: &mut Scheduler) {
        let Some(entry) = self.window.get(ticket).filter(|it| it.stage != Stage::Leaving) else {
            return;
        };
        let (stage, lane) = (entry.stage, entry.destination.lane);
        let class = self.class_of(&entry.destination);
        if self.skips.len() >= REMEMBERED {
            self.skips.retain(|_, skip| !skip.is_stored);
        }
        self.skips.insert(ticket, Skip { reason: reason.clone(), is_stored: false });
        match stage {
            Stage::Out | Stage::Leaving => return scheduler.withdraw(self.epoch),
            Stage::Delayed(due) => {
                self.delayed.remove(&(due, ticket));
                self.classes[class].overdue.retain(|it| *it != ticket);
            }
            Stage::Unloaded => self.unloaded.retain(|it| *it != ticket),
            Stage::GivingUp => self.giving_up.retain(|it| it.ticket != ticket),
            Stage::Held => _ = self.for_others.remove(&ticket),
            Stage::Waiting => {
                self.classes[class].ready.retain(|it| *it != ticket);
                self.reserved.iter_mut().for_each(|(_, next)| _ = next.take_if(|it| *it == ticket));
                // In every other stage it holds its lane already.
                self.lanes.iter_mut().for_each(|lanes| lanes.hold(lane));
            }
        }
        self.lanes.iter_mut().for_each(|lanes| lanes.remove_first(lane));
        self.leave(ticket, Purpose::DeadLetter(reason));
    }

    /// The verdict that counts. A message that is to be skipped gets no further call.
    #[inline(always)]
    pub(super) fn overrule(&mut self, ticket: Ticket, verdict: Verdict) -> Verdict {
        match self.skips.get(&ticket) {
            None => verdict,
            Some(_) if verdict.is_done() => {
                self.skips.remove(&ticket);
                verdict
            }
            Some(skip) => Verdict::Returned(Outcome::DeadLetter(skip.reason.clone())),
        }
    }

    /// A broker has taken the message, which is its dead letter if it was skipped.
    pub(super) fn end_skip(&mut self, ticket: Ticket) {
        self.skips.entry(ticket).and_modify(|skip| skip.is_stored = true);
    }
}
