//! What a queue does while a handler's breaker is open, or may be about to open.

use std::borrow::Cow;

use tokio::time::Instant;

use super::{Class, Destination, Dispatch, LaneId, Scheduler, Stage, Ticket};
use crate::Message;
use crate::flow::breaker::State;
use crate::flow::memory::Charge;
use crate::flow::retry::Decision;
use crate::flow::scheduler::{Completion, Offer, Probe};
use crate::outcome::{Purpose, Verdict};

/// A probe that passes leaves all before it as a gap, which a record must be able to hold.
const REACH_IN_MESSAGES: usize = 8000;
const REACH_IN_LANES: usize = 1500;
/// Multiples of 2³² over the golden ratio spread evenly, however many of them are taken.
const SPREAD: u32 = 0x9e37_79b9;

/// A message in [`Stage::GivingUp`].
pub(super) struct GivingUp {
    pub ticket: Ticket,
    pub reason: String,
    pub _charge: Charge,
}

/// Where one handler's probes have been in this queue.
#[derive(Default)]
pub(super) struct Probes {
    /// The latest, unless it has failed.
    pub latest: Option<Ticket>,
    began: Option<Instant>,
    /// The highest that was tried as the newest message.
    newest: Option<Ticket>,
    /// The number of the last opening in which the oldest message was tried.
    oldest_in: u64,
}

impl Class {
    /// Whether its handler's breaker is open.
    pub fn is_open(&self) -> bool {
        matches!(self.breaker, State::Open { .. })
    }
}

impl Dispatch {
    /// The finished deliveries, for [`Self::complete`].
    pub fn collect(&mut self, scheduler: &mut Scheduler, now: Instant) -> Vec<Completion> {
        let completions = scheduler.collect(self.epoch, now);
        self.follow_breakers(scheduler, now);
        completions
    }

    pub(super) fn follow_breakers(&mut self, scheduler: &mut Scheduler, now: Instant) {
        for (handler, policy) in self.policies.iter().enumerate() {
            self.classes[handler].breaker = match scheduler.breaker_state(handler, now) {
                // Probes could never clear a run of bad messages that is longer than their reach.
                State::Open { spends_attempts: true } if !policy.may_give_up() => State::Closed,
                state => state,
            };
        }
        self.next_probe = None;
    }

    /// When this queue may get its next probe.
    pub fn next_probe(&self) -> Option<Instant> {
        self.next_probe
    }

    /// Whether a probe of `class` could reach a message that is added now.
    pub fn is_within_reach(&self, class: usize) -> bool {
        self.classes[class].ready.len() < self.reach()
    }

    fn reach(&self) -> usize {
        if self.lanes.is_some() { REACH_IN_LANES } else { REACH_IN_MESSAGES }
    }

    /// Gives the scheduler one message of `handler`, if the next probe is this queue's.
    pub(super) fn probe(&mut self, handler: usize, scheduler: &mut Scheduler, now: Instant) {
        let Class { ready, probes, .. } = &self.classes[handler];
        let (reach, opening) = (ready.len().min(self.reach()), scheduler.breaker(handler).openings);
        let untried = |index: usize| {
            let entry = self.window.get(ready[index])?;
            (entry.failures == 0 && entry.message.attempt() == 1)
                .then(|| (index, entry.message.stored_at()))
        };
        let newest =
            (0..reach).rev().take_while(|it| Some(ready[*it]) > probes.newest).find_map(untried);
        let oldest = (0..reach).take_while(|_| probes.oldest_in != opening).find_map(untried);
        let offer = (reach > 0).then(|| Offer {
            has_passed: probes.latest.is_some(),
            newest: newest.map(|(_, stored)| stored),
            oldest: oldest.map(|(_, stored)| stored),
            probed_at: probes.began,
        });
        let answer = scheduler.offer_probe(self.epoch, handler, offer, now);
        let Class { ready, probes, .. } = &mut self.classes[handler];
        let index = match (answer, probes.latest) {
            (Probe::Later(due), _) => {
                self.next_probe = self.next_probe.into_iter().chain(due).min();
                return;
            }
            (_, Some(passed)) => ready.partition_point(|it| *it < passed).min(reach - 1),
            (Probe::Newest, None) => {
                probes.newest = newest.map(|(index, _)| ready[index]);
                newest.map_or(0, |(index, _)| index)
            }
            (Probe::Oldest, None) => {
                probes.oldest_in = opening;
                oldest.map_or(0, |(index, _)| index)
            }
            (Probe::Any(number), None) => {
                ((u64::from(number.wrapping_mul(SPREAD)) * reach as u64) >> u32::BITS) as usize
            }
        };
        let Some(ticket) = ready.remove(index) else { return };
        (probes.latest, probes.began) = (None, Some(now));
        if self.begin(ticket, scheduler, now).is_some() {
            self.classes[handler].probes.latest = Some(ticket);
            scheduler.probe_begins(self.epoch, handler, ticket, now);
        }
        // The offer named this message, and the next step makes a true one.
        scheduler.offer_probe(self.epoch, handler, None, now);
    }

    /// What the retry policy makes of a verdict, unless the breaker takes the blame for it.
    pub(super) fn decide(
        &self,
        verdict: Verdict,
        handler: usize,
        lane: LaneId,
        attempt: u32,
    ) -> Decision {
        let breaker = self.classes[handler].breaker;
        let error = if breaker == State::Closed { None } else { verdict.failure() };
        match (self.policies[handler].decide(verdict, attempt), error) {
            (_, Some(error)) if breaker == (State::Open { spends_attempts: false }) => {
                Decision::Spare { error }
            }
            (Decision::GiveUp { reason }, Some(error)) if self.is_in_doubt(handler, lane) => {
                Decision::Doubt { error, reason }
            }
            (decision, _) => decision,
        }
    }

    /// Whether the dead letter of a message that has failed should wait for the next results.
    fn is_in_doubt(&self, handler: usize, lane: LaneId) -> bool {
        let State::InDoubt { is_urgent } = self.classes[handler].breaker else { return false };
        is_urgent || self.lanes().is_none_or(|lanes| lanes.len_of(lane) <= 1)
    }

    /// Ends the wait of the dead letters whose breaker has decided, and shows `observe` each.
    pub fn conclude_giving_up(&mut self, mut observe: impl FnMut(usize, &Message, &Decision, u32)) {
        for waiting in std::mem::take(&mut self.giving_up) {
            let ticket = waiting.ticket;
            let entry = self.window.get(ticket).filter(|it| it.stage == Stage::GivingUp);
            let Some(entry) = entry.map(Cow::into_owned) else { continue };
            let Destination { handler: Some(handler), lane, .. } = entry.destination else {
                continue;
            };
            if self.classes[handler].is_open() {
                self.resume(ticket);
            } else if self.is_in_doubt(handler, lane) {
                self.giving_up.push(waiting);
            } else {
                let reason = waiting.reason;
                observe(handler, &entry.message, &Decision::GiveUp { reason: reason.clone() }, 1);
                self.lanes.iter_mut().for_each(|lanes| lanes.remove_first(lane));
                self.leave(ticket, Purpose::DeadLetter(reason));
            }
        }
    }

    /// Whether a dead letter waits for a breaker to decide.
    pub fn is_giving_up(&self) -> bool {
        !self.giving_up.is_empty()
    }
}
