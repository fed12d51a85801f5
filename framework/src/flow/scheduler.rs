//! Which handler call of a group starts next.
//!
//! Queues push deliveries under an epoch, and workers take them as calls. A delivery starts only
//! while its epoch lives and has a permit, so nothing runs for a queue that was lost or reset.

use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use tokio::time::Instant;

use super::batcher::{BatchId, Batcher};
use crate::config::{BatchPlan, GroupPlan};
use crate::outcome::{Outcome, Verdict, Verdicts};
use crate::{Message, MessageQueue};

const SINGLE: BatchPlan = BatchPlan { size: 1, bytes: usize::MAX, wait: Duration::ZERO };

/// Taken as a handler's call time until one call has been measured.
pub const ASSUMED_CALL_TIME: Duration = Duration::from_secs(1);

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

#[derive(Debug)]
pub struct Completion {
    pub offset: u64,
    pub verdict: Verdict,
}

/// The messages of one handler call. A worker keeps one and has it refilled.
#[derive(Default)]
pub struct Call {
    pub handler: usize,
    pub messages: Vec<Message>,
    epochs: Vec<EpochId>,
}

struct Epoch {
    queue: MessageQueue,
    permit: Permit,
    ended: bool,
    running: usize,
    /// One past the highest offset that has been started.
    started_until: u64,
    /// Runnable messages for each handler, whether in line here or still in a lane.
    load: Vec<usize>,
    completions: Vec<Completion>,
    /// One of the completions is not a success.
    failed: bool,
    eager: bool,
    waker: Option<Waker>,
}

struct Line {
    batcher: Batcher<(EpochId, Message)>,
    running: usize,
    call_time: Option<Duration>,
    /// The sum of the epochs' loads, and how many of them have any.
    load: usize,
    loaded_epochs: usize,
}

pub struct Scheduler {
    lines: Vec<Line>,
    epochs: Slab<Epoch>,
    concurrency: usize,
    running: usize,
    /// How much work may be admitted, as the time to finish it: half of what a drain may take.
    horizon: Duration,
    /// The handler that was served last, so that equals take turns.
    last_served: usize,
    /// For the caller to wake once it has released its lock.
    pub wakers: Vec<Waker>,
}

impl Scheduler {
    pub fn new(plan: &GroupPlan) -> Self {
        let line = |batch: Option<BatchPlan>| Line {
            batcher: Batcher::new(batch.unwrap_or(SINGLE)),
            running: 0,
            call_time: None,
            load: 0,
            loaded_epochs: 0,
        };
        Self {
            lines: plan.handlers.iter().map(|handler| line(handler.batch)).collect(),
            epochs: Slab::new(),
            concurrency: plan.concurrency,
            running: 0,
            horizon: plan.drain_timeout / 2,
            last_served: 0,
            wakers: Vec::new(),
        }
    }
}

/// What a queue does with its epoch.
impl Scheduler {
    pub fn begin(&mut self, queue: MessageQueue, permit: Permit) -> EpochId {
        EpochId(self.epochs.insert(Epoch {
            queue,
            permit,
            ended: false,
            running: 0,
            started_until: 0,
            load: vec![0; self.lines.len()],
            completions: Vec::new(),
            failed: false,
            eager: false,
            waker: None,
        }))
    }

    pub fn set_permit(&mut self, epoch: EpochId, permit: Permit) {
        self.epochs[epoch.0].permit = permit;
    }

    /// Forgets the epoch's deliveries. True if it has calls running, which must now be cancelled.
    pub fn end(&mut self, epoch: EpochId) -> bool {
        self.withdraw(epoch, 0);
        for handler in 0..self.lines.len() {
            self.set_load(epoch, handler, 0);
        }
        let state = &mut self.epochs[epoch.0];
        state.ended = true;
        let running = state.running > 0;
        if !running {
            self.epochs.remove(epoch.0);
        }
        running
    }

    /// Whether every call of `queue`'s ended epochs is over.
    pub fn is_quiet(&self, queue: &MessageQueue) -> bool {
        !self.epochs.iter().any(|(_, epoch)| epoch.ended && epoch.queue == *queue)
    }

    pub fn push(
        &mut self,
        epoch: EpochId,
        handler: usize,
        message: Message,
        now: Instant,
    ) -> BatchId {
        let bytes = message.body().len();
        self.lines[handler].batcher.push((epoch, message), bytes, now)
    }

    pub fn would_join(&self, handler: usize, batch: BatchId, message: &Message) -> bool {
        self.lines[handler].batcher.would_join(batch, message.body().len())
    }

    /// Lets the handler's partial batch start without waiting for more.
    pub fn flush(&mut self, handler: usize) {
        self.lines[handler].batcher.seal();
    }

    /// One past the highest offset that a drain must finish: those started, and the next batches.
    pub fn begun_until(&self, epoch: EpochId) -> u64 {
        let batches = self.lines.iter().filter(|line| line.batcher.size() > 1);
        let next = batches.flat_map(|line| line.batcher.first()).filter(|(of, _)| *of == epoch);
        next.map(|(_, message)| message.offset().saturating_add(1))
            .fold(self.epochs[epoch.0].started_until, u64::max)
    }

    /// Takes back the epoch's deliveries from `offset` on that have not started.
    pub fn withdraw(&mut self, epoch: EpochId, offset: u64) {
        for line in &mut self.lines {
            line.batcher.withdraw(|(of, message)| *of == epoch && message.offset() >= offset);
        }
    }

    /// The epoch's finished deliveries.
    pub fn collect(&mut self, epoch: EpochId) -> Vec<Completion> {
        let state = &mut self.epochs[epoch.0];
        state.failed = false;
        std::mem::take(&mut state.completions)
    }

    /// Has `waker` woken at the next failure, or if `eager` at any result. True if there is one now.
    pub fn watch(&mut self, epoch: EpochId, waker: &Waker, eager: bool) -> bool {
        let state = &mut self.epochs[epoch.0];
        state.eager = eager;
        state.waker.get_or_insert_with(|| waker.clone());
        state.has_news()
    }

    /// How many of the epoch's messages are inside a handler.
    pub fn running(&self, epoch: EpochId) -> usize {
        self.epochs[epoch.0].running
    }

    pub fn set_load(&mut self, epoch: EpochId, handler: usize, load: usize) {
        let before = std::mem::replace(&mut self.epochs[epoch.0].load[handler], load);
        let line = &mut self.lines[handler];
        line.load = line.load - before + load;
        line.loaded_epochs = line.loaded_epochs - usize::from(before > 0) + usize::from(load > 0);
    }

    /// How many runnable messages the epoch may have for `handler`, so that a drain ends in time.
    pub fn allowed_load(&self, epoch: EpochId, handler: usize) -> usize {
        let (line, own) = (&self.lines[handler], self.epochs[epoch.0].load[handler]);
        let time = self.horizon.div_f64(self.lines.len() as f64);
        let limit = line.finishes_within(time, Duration::ZERO).saturating_mul(self.concurrency);
        let share = limit.div_ceil(line.loaded_epochs + usize::from(own == 0));
        share.min(limit.saturating_sub(line.load - own))
    }

    /// Whether every count of load and of running calls is zero.
    #[cfg(test)]
    pub fn is_unloaded(&self) -> bool {
        let idle = |line: &Line| line.load + line.loaded_epochs + line.running == 0;
        self.running == 0 && self.lines.iter().all(idle)
    }

    /// How long a lane may grow, given how long its own last call took to come back.
    pub fn allowed_lane(&self, handler: usize, turnaround: Duration) -> usize {
        self.lines[handler].finishes_within(self.horizon, turnaround)
    }
}

impl Line {
    /// How many messages one call after another finishes in `time`, if each takes `at_least`.
    fn finishes_within(&self, time: Duration, at_least: Duration) -> usize {
        let call_time = self.call_time.unwrap_or(ASSUMED_CALL_TIME).max(at_least);
        let calls = time.as_nanos() / call_time.as_nanos().max(1);
        usize::try_from(calls).unwrap_or(usize::MAX).max(1).saturating_mul(self.batcher.size())
    }
}

/// What the workers do.
impl Scheduler {
    /// How many calls of `handler` could start now.
    fn startable_of(&self, handler: usize, now: Instant) -> usize {
        // A slot is kept for each idle handler, so that a slow one cannot shut the others out.
        let kept = if self.concurrency >= 2 * self.lines.len() {
            let others = self.lines.iter().enumerate().filter(|(other, _)| *other != handler);
            others.filter(|(_, line)| line.running == 0).count()
        } else {
            0
        };
        self.lines[handler]
            .batcher
            .ripe(now)
            .min(self.concurrency.saturating_sub(self.running + kept))
    }

    /// How many calls could start now.
    pub fn startable(&self, now: Instant) -> usize {
        let wanted: usize = (0..self.lines.len()).map(|line| self.startable_of(line, now)).sum();
        wanted.min(self.concurrency.saturating_sub(self.running))
    }

    /// When time alone next makes a call startable.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.lines.iter().filter_map(|line| line.batcher.due()).filter(|due| *due > now).min()
    }

    /// Fills the empty `call` with the next to start. False if there is none.
    pub fn start(&mut self, call: &mut Call, now: Instant) -> bool {
        while call.messages.is_empty() {
            let count = self.lines.len();
            let in_turn = (1..=count).map(|step| (self.last_served + step) % count);
            let Some(handler) = in_turn
                .filter(|handler| self.startable_of(*handler, now) > 0)
                .min_by_key(|handler| self.lines[*handler].running)
            else {
                return false;
            };
            (call.handler, self.last_served) = (handler, handler);
            for (id, message) in self.lines[handler].batcher.take() {
                let epoch = &mut self.epochs[id.0];
                if epoch.permit.allows(now) {
                    epoch.running += 1;
                    epoch.started_until =
                        epoch.started_until.max(message.offset().saturating_add(1));
                    call.epochs.push(id);
                    call.messages.push(message);
                } else {
                    self.wakers.extend(epoch.complete(&message, Verdict::Interrupted));
                }
            }
        }
        self.running += 1;
        self.lines[call.handler].running += 1;
        true
    }

    pub fn is_cancelled(&self, call: &Call) -> bool {
        call.epochs.iter().any(|epoch| self.epochs[epoch.0].ended)
    }

    /// Reports and empties `call`. True if that was the last call of an ended epoch.
    pub fn finish(&mut self, call: &mut Call, verdicts: Verdicts, took: Duration) -> bool {
        self.running -= 1;
        let line = &mut self.lines[call.handler];
        line.running -= 1;
        // One call that hung until its timeout should not throttle the handler for long.
        let sample = took.min(self.horizon * 2);
        line.call_time = Some(line.call_time.map_or(sample, |mean| (mean * 7 + sample) / 8));

        let (each, rest) = match verdicts {
            Verdicts::All(verdict) => (Vec::new(), verdict),
            Verdicts::Each(each) => (each, Verdict::Interrupted),
        };
        let verdicts = each.into_iter().chain(std::iter::repeat_n(rest, call.messages.len()));
        let mut quieted = false;
        for ((id, message), verdict) in
            call.epochs.drain(..).zip(call.messages.drain(..)).zip(verdicts)
        {
            let epoch = &mut self.epochs[id.0];
            epoch.running -= 1;
            if !epoch.ended {
                self.wakers.extend(epoch.complete(&message, verdict));
            } else if epoch.running == 0 {
                self.epochs.remove(id.0);
                quieted = true;
            }
        }
        quieted
    }
}

impl Epoch {
    fn complete(&mut self, message: &Message, verdict: Verdict) -> Option<Waker> {
        self.failed |= !matches!(verdict, Verdict::Returned(Outcome::Done));
        self.completions.push(Completion { offset: message.offset(), verdict });
        if self.has_news() { self.waker.take() } else { None }
    }

    fn has_news(&self) -> bool {
        self.failed || (self.eager && !self.completions.is_empty())
    }
}
