//! Which handler call of a group starts next.
//!
//! Queues push deliveries under an epoch, and workers take them as calls. A delivery starts only
//! while its epoch lives and has a permit, so nothing runs for a queue that was lost or reset.

mod breakers;
mod completions;
mod direct;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, SystemTime};

use slab::Slab;
use tokio::time::Instant;

pub use self::breakers::{Offer, Probe};
pub use self::completions::{Completion, WakeAt};
pub use self::direct::{Replay, is_replay};
use super::batcher::BatchId;
use super::breaker::CallNumber;
use super::concurrency::{Governor, Sample};
use super::handler_queue::HandlerQueue;
use super::run::FirstOfRun;
use super::wakeups::Wakeups;
use crate::config::{GroupPlan, Order, Reader};
use crate::outcome::{Verdict, Verdicts};
use crate::{Message, MessageQueue};

/// Names a message within its epoch. For a queue it is the offset.
pub type Ticket = u64;

/// One unbroken spell of work on one queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EpochId(usize);

/// Whether an epoch's deliveries may start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Permit {
    Always,
    /// Until the queue's lock goes stale.
    Until(Instant),
    Suspended,
}

impl Permit {
    pub fn allows(self, now: Instant) -> bool {
        self == Self::Always || matches!(self, Self::Until(stale) if now < stale)
    }
}

/// A message that waits for a call.
struct Delivery {
    epoch: EpochId,
    ticket: Ticket,
    message: Message,
}

impl FirstOfRun for Delivery {
    #[inline(always)]
    fn after(&self, distance: u32) -> Self {
        let ticket = self.ticket + u64::from(distance);
        Self { epoch: self.epoch, ticket, message: self.message.after(distance) }
    }

    #[inline(always)]
    fn advance(&mut self, distance: u32) {
        self.ticket += u64::from(distance);
        self.message.advance(distance);
    }
}

/// The messages of one handler call. A worker keeps one and has it refilled.
#[derive(Default)]
pub struct Call {
    pub handler: usize,
    pub messages: Vec<Message>,
    /// The end of the batch, which did not fit into the call once the bodies were inflated.
    pub left_out: Vec<Message>,
    /// The limit on the bodies of a batch. The batcher knows only their compressed lengths.
    pub batch_bytes: usize,
    pub timeout: Duration,
    /// After a failure, each message's order key. Code may compute it, and must not hold the lock.
    pub keys: Vec<Option<String>>,
    /// The ticket of each message, and then of each that was left out.
    tickets: Vec<(EpochId, Ticket)>,
    number: CallNumber,
}

struct Epoch {
    queue: MessageQueue,
    permit: Permit,
    ended: bool,
    /// A lane is reserved for a direct call, and none of its own is running.
    has_free_lane: bool,
    running: usize,
    /// One past the queue's last message, as last heard.
    end: u64,
    /// How many of its deliveries wait in each handler's queue.
    in_line: Vec<usize>,
    /// What it has for a probe of each handler.
    offers: Vec<Option<Offer>>,
    completions: Vec<Completion>,
    /// How many deliveries those stand for.
    completed: usize,
    /// One of the completions is not a success.
    failed: bool,
    wake_at: WakeAt,
    waker: Option<Waker>,
}

pub struct Scheduler {
    queues: Vec<HandlerQueue<Delivery>>,
    epochs: Slab<Epoch>,
    /// In an ordered group with handlers, replays wait here and not for a worker.
    pub replays: VecDeque<Replay>,
    keeps_replays: bool,
    /// Each handler's latest probe, until it has ended.
    probes: Vec<Option<(EpochId, Ticket)>>,
    awaits_breaker: bool,
    /// The epochs that have successes enough, and are woken when a line gets short.
    awaiting_short_line: BTreeSet<usize>,
    governor: Governor,
    pub wakeups: Wakeups,
    running: usize,
    /// The handler that was served last, so that equals take turns.
    last_served: usize,
    /// A reading of both clocks, by which a message's age is told.
    clocks: Option<(Instant, SystemTime)>,
    /// For the caller to wake once it has released its lock.
    pub wakers: Vec<Waker>,
}

impl Scheduler {
    /// The handlers' runtime has so many `threads`.
    pub fn new(plan: &GroupPlan, threads: usize) -> Self {
        Self {
            queues: plan.handlers.iter().map(HandlerQueue::new).collect(),
            epochs: Slab::new(),
            replays: VecDeque::new(),
            keeps_replays: plan.order != Order::None
                && matches!(plan.reader, Reader::Handlers)
                && !plan.pops(),
            probes: vec![None; plan.handlers.len()],
            awaits_breaker: false,
            awaiting_short_line: BTreeSet::new(),
            governor: Governor::new(plan.concurrency),
            wakeups: Wakeups::new(threads),
            running: 0,
            last_served: 0,
            clocks: None,
            wakers: Vec::new(),
        }
    }

    /// Takes over the settings that can change while the group runs.
    pub fn tune(&mut self, plan: &GroupPlan) {
        for (handler, settings) in plan.handlers.iter().enumerate() {
            self.queues[handler].tune(settings);
            self.change_breaker(handler, |breaker| breaker.tune(settings.breaker));
        }
        self.governor.set_range(plan.concurrency);
    }

    /// The most calls at once, as it stands.
    pub fn concurrency(&self) -> usize {
        self.governor.limit()
    }
}

/// What a queue does with its epoch.
impl Scheduler {
    pub fn begin(&mut self, queue: MessageQueue, permit: Permit) -> EpochId {
        EpochId(self.epochs.insert(Epoch {
            queue,
            permit,
            ended: false,
            has_free_lane: false,
            running: 0,
            end: 0,
            in_line: vec![0; self.queues.len()],
            offers: vec![None; self.queues.len()],
            completions: Vec::new(),
            completed: 0,
            failed: false,
            wake_at: WakeAt::Successes(1),
            waker: None,
        }))
    }

    pub fn set_permit(&mut self, epoch: EpochId, permit: Permit) {
        self.epochs[epoch.0].permit = permit;
        if permit == Permit::Suspended {
            self.withdraw(epoch);
        }
    }

    /// Gives back the epoch's deliveries that have not started, as interrupted.
    pub fn withdraw(&mut self, epoch: EpochId) {
        self.withdraw_replays(epoch);
        self.epochs[epoch.0].offers.fill(None);
        for handler in 0..self.queues.len() {
            if self.in_line(epoch, handler) > 0 {
                self.withdraw_from(handler, |of| of == epoch);
            }
        }
    }

    fn withdraw_from(&mut self, handler: usize, is_chosen: impl Fn(EpochId) -> bool) {
        let batcher = &mut self.queues[handler].batcher;
        for (first, count) in batcher.iter().filter(|(first, _)| is_chosen(first.epoch)) {
            let epoch = &mut self.epochs[first.epoch.0];
            epoch.in_line[handler] -= count as usize;
            for ticket in (0..count).map(|distance| first.ticket + u64::from(distance)) {
                self.wakers.extend(epoch.complete(ticket, Verdict::Interrupted));
            }
        }
        batcher.withdraw(|delivery| is_chosen(delivery.epoch));
    }

    /// Tells where the epoch's queue ends and what time it is, which shedding goes by.
    pub fn set_present(&mut self, epoch: EpochId, end: u64, clocks: (Instant, SystemTime)) {
        (self.epochs[epoch.0].end, self.clocks) = (end, Some(clocks));
    }

    /// Forgets the epoch's deliveries. True if it has calls running, which must now be cancelled.
    pub fn end(&mut self, epoch: EpochId, now: Instant) -> bool {
        self.withdraw(epoch);
        self.epochs[epoch.0].ended = true;
        self.conclude_probes(epoch, now);
        let running = self.epochs[epoch.0].running > 0;
        if !running {
            self.epochs.remove(epoch.0);
        }
        running
    }

    /// Whether every call of `queue`'s ended epochs is over.
    pub fn is_quiet(&self, queue: &MessageQueue) -> bool {
        !self.epochs.iter().any(|(_, epoch)| epoch.ended && epoch.queue == *queue)
    }

    /// How many more deliveries the epoch should put in line for `handler`.
    ///
    /// Two rounds of calls keep the workers busy, and no queue waits long behind another. Each
    /// epoch always gets its part of that. While calls are quick, up to `if_quick` may be in line.
    pub fn room_in_line(&self, epoch: EpochId, handler: usize, if_quick: usize) -> usize {
        let queue = &self.queues[handler];
        let mut wanted = queue.round(self.concurrency()).saturating_mul(2);
        let part = (wanted / self.epochs.len()).max(queue.batcher.size());
        if self.takes_quick_calls(handler) {
            wanted = wanted.max(if_quick.min(self.wakeups.quick_line(&queue.times)));
        }
        let own = self.in_line(epoch, handler);
        wanted.saturating_sub(queue.batcher.len()).max(part.saturating_sub(own))
    }

    /// Whether the calls of `handler` are quick, and may follow each other at once.
    pub fn takes_quick_calls(&self, handler: usize) -> bool {
        self.wakeups.is_mostly_quick()
            && self
                .queues
                .get(handler)
                .is_some_and(|it| it.times.are_mostly_quick() && !it.is_rate_limited())
    }

    /// How many messages that keep failing an epoch may have out. Together that is half the slots.
    pub fn retry_share(&self, handler: usize) -> usize {
        let queue = &self.queues[handler];
        (queue.round(self.concurrency()) / 2 / self.epochs.len()).max(queue.batcher.size())
    }

    /// How many more messages `handler` could start at once.
    pub fn idle_room(&self, handler: usize) -> usize {
        let queue = &self.queues[handler];
        let slots = queue.round(self.room_for(handler).saturating_add(queue.running));
        let taken = queue.running.saturating_mul(queue.batcher.size()) + queue.batcher.len();
        slots.saturating_sub(taken)
    }

    /// How many of the epoch's deliveries wait for a call of `handler`.
    pub fn in_line(&self, epoch: EpochId, handler: usize) -> usize {
        self.epochs[epoch.0].in_line[handler]
    }

    #[inline(always)]
    pub fn push(
        &mut self,
        epoch: EpochId,
        handler: usize,
        ticket: Ticket,
        message: Message,
        now: Instant,
    ) -> BatchId {
        if self.keeps_replays && is_replay(&message) {
            self.replays.push_back(Replay { epoch, ticket, handler, message });
            return BatchId::NONE;
        }
        self.epochs[epoch.0].in_line[handler] += 1;
        let batcher = &mut self.queues[handler].batcher;
        // By now the record has left the cache, and only a batch needs its length.
        let bytes = if batcher.size() > 1 { message.stored_len() } else { 0 };
        batcher.push(Delivery { epoch, ticket, message }, bytes, now)
    }

    /// Pushes the run of `count` messages that begins with this one. None of them is a replay.
    pub fn push_run(
        &mut self,
        epoch: EpochId,
        handler: usize,
        ticket: Ticket,
        message: Message,
        count: u32,
        now: Instant,
    ) {
        self.epochs[epoch.0].in_line[handler] += count as usize;
        let (first, batcher) =
            (Delivery { epoch, ticket, message }, &mut self.queues[handler].batcher);
        batcher.push_run(first, count, |delivery| delivery.message.stored_len(), now);
    }

    pub fn would_join(&self, handler: usize, batch: BatchId, message: &Message) -> bool {
        self.queues[handler].batcher.would_join(batch, message.stored_len())
            && !(self.keeps_replays && is_replay(message))
    }

    /// Lets the handler's partial batch start without waiting for more.
    pub fn flush(&mut self, handler: usize) {
        self.queues[handler].batcher.seal();
    }

    /// Whether the epoch's delivery still waits for a call of `handler`.
    pub fn is_in_line(&self, epoch: EpochId, handler: usize, ticket: Ticket) -> bool {
        let mut runs = self.queues[handler].batcher.iter();
        runs.any(|(first, count)| {
            first.epoch == epoch && ticket.wrapping_sub(first.ticket) < count.into()
        })
    }

    /// Whether all that is in line for `handler` waits for its batch to fill.
    pub fn is_filling_batch(&self, handler: usize, now: Instant) -> bool {
        let batcher = &self.queues[handler].batcher;
        batcher.len() > 0 && batcher.ripe(now) == 0
    }

    /// How many of the epoch's messages are inside a handler.
    pub fn running(&self, epoch: EpochId) -> usize {
        self.epochs[epoch.0].running
    }

    /// Whether every count of waiting and of running calls is zero.
    #[cfg(test)]
    pub fn is_unloaded(&self) -> bool {
        let waiting: usize = self.epochs.iter().flat_map(|(_, epoch)| &epoch.in_line).sum();
        self.running + waiting == 0 && self.queues.iter().all(|queue| queue.running == 0)
    }
}

/// What the workers do.
impl Scheduler {
    /// How many more calls of `handler` the group's concurrency has room for.
    fn room_for(&self, handler: usize) -> usize {
        // A slot is kept for each idle handler, so that a slow one cannot shut the others out.
        let others = self.queues.iter().enumerate().filter(|(other, _)| *other != handler);
        let can_spare = self.concurrency() >= 2 * self.queues.len();
        let kept = others.filter(|(_, queue)| can_spare && queue.running == 0).count();
        self.concurrency().saturating_sub(self.running + kept)
    }

    /// How many calls of `handler` could start now.
    #[inline(always)]
    fn startable_of(&self, handler: usize, now: Instant) -> usize {
        self.queues[handler].ready(now).min(self.room_for(handler))
    }

    /// How many calls could start now.
    pub fn startable(&self, now: Instant) -> usize {
        let wanted: usize =
            (0..self.queues.len()).map(|handler| self.startable_of(handler, now)).sum();
        wanted.min(self.concurrency().saturating_sub(self.running))
    }

    /// How many workers should look for a call now, beside those that have one.
    pub fn workers_wanted(&self, now: Instant) -> usize {
        let in_line = self.queues.iter().map(|queue| queue.batcher.ripe(now)).sum();
        self.startable(now).min(self.wakeups.wanted(in_line, self.running, now))
    }

    /// When time alone next makes a call startable.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.queues.iter().filter_map(|queue| queue.next_due(now)).min()
    }

    /// Fills the empty `call` with the next to start. False if there is none.
    pub fn start(&mut self, call: &mut Call, now: Instant) -> bool {
        while call.messages.is_empty() {
            let Some(handler) = self.next_handler(now) else { return false };
            (call.handler, self.last_served) = (handler, handler);
            self.fill(call, now);
        }
        let queue = &mut self.queues[call.handler];
        queue.begin_call(call.messages.len(), now);
        call.number = queue.breaker.call_begins();
        self.wakeups.call_started(now);
        call.batch_bytes = queue.batcher.bytes();
        (call.timeout, self.running) = (queue.timeout, self.running + 1);
        true
    }

    /// Of those that can start a call, the one with the fewest running. Equals take turns.
    #[inline(always)]
    fn next_handler(&self, now: Instant) -> Option<usize> {
        let mut next: Option<usize> = None;
        for handler in (self.last_served + 1..self.queues.len()).chain(0..=self.last_served) {
            let running = self.queues.get(handler)?.running;
            if next.is_none_or(|next| running < self.queues[next].running)
                && self.startable_of(handler, now) > 0
            {
                next = Some(handler);
            }
        }
        next
    }

    /// Moves the handler's next batch into `call`, less the messages that may not or need not run.
    #[inline(always)]
    fn fill(&mut self, call: &mut Call, now: Instant) {
        let queue = &mut self.queues[call.handler];
        let shed = &queue.shed;
        let oldest = shed.age.and_then(|age| {
            let (then, wall) = self.clocks?;
            (wall + now.saturating_duration_since(then)).checked_sub(age)
        });
        queue.batcher.take(
            #[inline(always)]
            |Delivery { epoch: id, ticket, message }| {
                let epoch = &mut self.epochs[id.0];
                epoch.in_line[call.handler] -= 1;
                if !epoch.permit.allows(now) {
                    return self.wakers.extend(epoch.complete(ticket, Verdict::Interrupted));
                }
                let lag = || epoch.end.saturating_sub(message.offset().saturating_add(1));
                let is_stale = shed.lag.is_some_and(|most| lag() > most)
                    || oldest.is_some_and(|oldest| message.stored_at() < oldest);
                // A lane's results must come in order, so none may overtake a message of this call.
                if is_stale && call.tickets.iter().all(|(of, _)| *of != id) {
                    self.wakers.extend(epoch.complete(ticket, Verdict::Shed));
                } else {
                    epoch.running += 1;
                    call.tickets.push((id, ticket));
                    call.messages.push(message);
                }
            },
        );
    }

    pub fn is_cancelled(&self, call: &Call) -> bool {
        call.tickets.iter().any(|(epoch, _)| self.epochs[epoch.0].ended)
    }

    /// Whether a call that has had to wait may still begin.
    pub fn may_begin(&self, call: &Call, now: Instant) -> bool {
        call.tickets
            .iter()
            .map(|(id, _)| &self.epochs[id.0])
            .all(|it| !it.ended && it.permit.allows(now))
    }

    /// Makes what was left out of `call` the next batch. If it could then overtake a message that
    /// comes again, it joins the call's messages instead, to be reported as interrupted.
    fn put_back(&mut self, call: &mut Call, verdicts: &Verdicts, now: Instant) {
        self.queues[call.handler].refund(call.left_out.len());
        if verdicts.as_slice().iter().any(Verdict::may_come_again) || !self.may_begin(call, now) {
            return call.messages.append(&mut call.left_out);
        }
        let tickets = call.tickets.split_off(call.messages.len());
        for (id, _) in &tickets {
            self.epochs[id.0].running -= 1;
            self.epochs[id.0].in_line[call.handler] += 1;
        }
        let items = tickets.into_iter().zip(call.left_out.drain(..));
        self.queues[call.handler]
            .batcher
            .put_back(items.map(|((epoch, ticket), message)| Delivery { epoch, ticket, message }));
    }

    /// Reports and empties `call`. True if that was the last call of an ended epoch.
    pub fn finish(&mut self, call: &mut Call, verdicts: &Verdicts, time: Range<Instant>) -> bool {
        let took = time.end - time.start;
        // The probes of an outage say nothing about the load that the handler can take.
        if !self.governor.is_fixed() && self.breaker(call.handler).opening().is_none() {
            let (success, contended) = (success(verdicts), self.room_for(call.handler) == 0);
            self.governor.observe(&Sample { started: time.start, took, success, contended });
        }
        self.running -= 1;
        self.wakeups.call_ended(took, self.running);
        self.queues[call.handler].running -= 1;
        self.queues[call.handler].times.note(took);

        let called = call.messages.len();
        let failures = (!Self::has_passed(verdicts)).then(|| self.failures(call, verdicts));
        if !call.left_out.is_empty() {
            self.put_back(call, verdicts, time.end);
        }
        let mut quieted = false;
        call.messages.clear();
        for (index, (id, ticket)) in call.tickets.drain(..).enumerate() {
            let verdict = if index < called { verdicts.of(index) } else { Verdict::Interrupted };
            let epoch = &mut self.epochs[id.0];
            epoch.running -= 1;
            if !epoch.ended {
                self.wakers.extend(epoch.complete(ticket, verdict));
                if epoch.waits_for_short_line() {
                    self.awaiting_short_line.insert(id.0);
                }
            } else if epoch.running == 0 {
                self.epochs.remove(id.0);
                quieted = true;
            }
        }
        self.wake_for_short_line(call.handler);
        // This comes last, since an opening gives back what follows these messages in their lanes.
        match failures {
            None => self.note_pass(call, time.end),
            Some(failures) => self.note_failure(call, &failures, verdicts, time.end),
        }
        quieted
    }
}

/// The share of a call's messages that did not fail in a way that load could cause.
fn success(verdicts: &Verdicts) -> f64 {
    let verdicts = verdicts.as_slice();
    let failures = verdicts.iter().filter(|verdict| verdict.asks_for_retry()).count();
    1.0 - failures as f64 / verdicts.len().max(1) as f64
}
