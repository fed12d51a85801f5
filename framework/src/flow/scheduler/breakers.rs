//! Shows each handler's breaker its calls, and chooses the queue that makes the next probe.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::SystemTime;

use tokio::time::Instant;

use super::{Call, EpochId, Scheduler, Ticket};
use crate::flow::breaker::{Breaker, Failure, State};
use crate::outcome::{Verdict, Verdicts};

/// What a queue has for a probe.
#[derive(Debug, Clone, Copy)]
pub struct Offer {
    /// Its last probe has passed, so the messages beside that one are likely to be good.
    pub has_passed: bool,
    /// When its newest message that has never failed was stored, unless a probe has been that far.
    pub newest: Option<SystemTime>,
    /// The same for its oldest.
    pub oldest: Option<SystemTime>,
    pub probed_at: Option<Instant>,
}

/// The answer to an [`Offer`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    /// Try the newest message, which has most likely escaped a run of bad ones.
    Newest,
    /// Try the oldest, which may have been left behind when another queue ran into bad ones.
    Oldest,
    /// Try any message. The probe's number lets each choose another.
    Any(u32),
    /// The next probe is due then, or is another queue's.
    Later(Option<Instant>),
}

impl Scheduler {
    pub fn breaker(&self, handler: usize) -> &Breaker {
        &self.queues[handler].breaker
    }

    pub fn breaker_state(&mut self, handler: usize, now: Instant) -> State {
        if self.queues[handler].breaker.is_at_rest() {
            return State::Closed;
        }
        self.change_breaker(handler, |breaker| breaker.tick(now));
        let queue = &self.queues[handler];
        queue.breaker.state(queue.running + queue.batcher.len() > 0, now)
    }

    /// Every second probe goes to the newest message of any queue, and every fourth to the oldest.
    /// Without such a message, and in between, the queues take turns.
    ///
    /// If the answer is a probe, the queue must call [`Self::probe_begins`] or offer again.
    pub fn offer_probe(
        &mut self,
        epoch: EpochId,
        handler: usize,
        offer: Option<Offer>,
        now: Instant,
    ) -> Probe {
        self.epochs[epoch.0].offers[handler] = offer;
        let breaker = &mut self.queues[handler].breaker;
        let due = offer.and_then(|_| breaker.want_probe(now));
        let Some(opening) = breaker.opening().filter(|_| due.is_some_and(|due| due <= now)) else {
            return Probe::Later(due);
        };
        let ends = |offer: &Offer| {
            let newest = offer.newest.filter(|_| opening.probes % 2 == 0);
            (newest, offer.oldest.filter(|_| opening.probes % 4 == 1).map(Reverse))
        };
        let able = self.epochs.iter().filter(|(_, it)| !it.ended && it.permit.allows(now));
        let offers = able.filter_map(|(id, it)| Some((id, it.offers[handler]?)));
        let best = offers.max_by_key(|(_, it)| (it.has_passed, ends(it), Reverse(it.probed_at)));
        match best.filter(|(id, _)| *id == epoch.0).map(|(_, offer)| ends(&offer)) {
            Some((Some(_), _)) => Probe::Newest,
            Some((_, Some(_))) => Probe::Oldest,
            Some((None, None)) => Probe::Any(opening.probes),
            None => Probe::Later(None),
        }
    }

    /// The delivery that was just pushed is a probe.
    pub fn probe_begins(&mut self, epoch: EpochId, handler: usize, ticket: Ticket, now: Instant) {
        let queue = &mut self.queues[handler];
        queue.batcher.seal();
        queue.breaker.probe_begins(now);
        self.probes[handler] = Some((epoch, ticket));
    }

    /// Finds the epoch's probes among its results. Not every probe ends in a worker's call.
    pub(super) fn conclude_probes(&mut self, epoch: EpochId, now: Instant) {
        for handler in 0..self.probes.len() {
            let Some((_, ticket)) = self.probes[handler].filter(|(of, _)| *of == epoch) else {
                continue;
            };
            let state = &self.epochs[epoch.0];
            let result = state.completions.iter().find(|it| it.tickets().contains(&ticket));
            match result.map(|it| &it.verdict) {
                Some(Verdict::Returned(_)) => self.change_breaker(handler, Breaker::close),
                None if !state.ended => continue,
                _ => {
                    self.queues[handler].breaker.probe_ended(now);
                    self.wake_queues();
                }
            }
            self.probes[handler] = None;
        }
    }

    /// Whether the handler has returned an outcome for any message of the call.
    #[inline(always)]
    pub(super) fn has_passed(verdicts: &Verdicts) -> bool {
        verdicts.as_slice().iter().any(|verdict| matches!(verdict, Verdict::Returned(_)))
    }

    #[inline(always)]
    pub(super) fn note_pass(&mut self, call: &Call, now: Instant) {
        let queue = &mut self.queues[call.handler];
        queue.passed_at = Some(now);
        match queue.breaker.is_at_rest() {
            true => queue.breaker.call_passed(call.number),
            false => self.change_breaker(call.handler, |it| it.call_passed(call.number)),
        }
    }

    /// The failures of a call. An error can come from any one message of a
    /// batch, so it counts once. An undecodable body is its own message's.
    pub(super) fn failures(&self, call: &Call, verdicts: &Verdicts) -> Vec<Failure> {
        let queue = &self.queues[call.handler];
        let passed_at = self.clocks.zip(queue.passed_at).and_then(|((then, wall), passed)| {
            (wall + passed.saturating_duration_since(then)).checked_sub(then - passed.min(then))
        });
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let results = call.messages.iter().enumerate().zip(verdicts.as_slice().iter().cycle());
        let (undecodable, others): (Vec<_>, Vec<_>) = results
            .filter(|(_, verdict)| queue.breaker.is_on() && verdict.is_failure())
            .partition(|(_, verdict)| matches!(verdict, Verdict::Undecodable(_)));
        let least_tried = others.into_iter().min_by_key(|((_, message), _)| message.attempt());
        let failures = undecodable.into_iter().chain(least_tried).map(|((index, message), _)| {
            let origin = message.origin();
            let id = hasher.hash_one((&origin.queue, origin.offset));
            let key = call.keys.get(index).and_then(Option::as_ref);
            let is_old =
                message.attempt() > 1 && passed_at.is_none_or(|it| message.born_at() <= it);
            Failure { message: id, key: key.map_or(id, |key| hasher.hash_one(key)), is_old }
        });
        failures.collect()
    }

    pub(super) fn note_failure(
        &mut self,
        call: &Call,
        failures: &[Failure],
        verdicts: &Verdicts,
        now: Instant,
    ) {
        let error = verdicts.as_slice().iter().find_map(Verdict::failure);
        self.change_breaker(call.handler, |it| it.call_failed(call.number, failures, error, now));
    }

    /// Carries out what follows if `change` opens or closes the breaker, or ends its doubt.
    pub(super) fn change_breaker(&mut self, handler: usize, change: impl FnOnce(&mut Breaker)) {
        let breaker = &mut self.queues[handler].breaker;
        let was_open = breaker.opening().is_some();
        change(breaker);
        let (is_open, is_at_rest) = (breaker.opening().is_some(), breaker.is_at_rest());
        if is_open != was_open {
            self.probes[handler] = None;
            self.epochs.iter_mut().for_each(|(_, epoch)| epoch.offers[handler] = None);
        }
        if is_open && !was_open {
            self.withdraw_from(handler, |_| true);
        }
        if is_open != was_open || (is_at_rest && std::mem::take(&mut self.awaits_breaker)) {
            self.wake_queues();
        }
    }

    /// A dead letter waits for the end of a doubt, so that is worth a wake.
    pub fn await_breaker(&mut self) {
        self.awaits_breaker = true;
    }

    pub(super) fn wake_queues(&mut self) {
        self.wakers.extend(self.epochs.iter_mut().filter_map(|(_, epoch)| epoch.waker.take()));
    }
}
