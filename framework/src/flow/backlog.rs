//! The messages that one queue has received and not finished, and what each is waiting for.
//!
//! Messages are admitted to the scheduler in offset order, and only while the work admitted so far
//! would finish within half of `drain_timeout`. A hand-over has to finish everything below the
//! highest offset started, so a fast handler or key must not run further ahead of a slow one.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::lanes::{LaneId, Lanes, Progress, Step, Turn};
use super::memory::{Account, Charge};
use super::retry::{Decision, RetryPolicy};
use super::scheduler::{Completion, EpochId, Scheduler};
use super::window::Window;
use crate::Message;
use crate::config::{GroupPlan, Model, Order};
use crate::outcome::{Outcome, Purpose, Verdict};

/// What the bookkeeping of one buffered message takes, beside its bytes in the frame.
pub const MESSAGE_OVERHEAD: usize = 320;

/// Where a received message goes.
pub enum Destination {
    Handler {
        handler: usize,
        lane: LaneId,
    },
    /// To another member, since only that has a handler for it.
    Elsewhere {
        lane: LaneId,
    },
    /// To the dead-letter topic, for this reason.
    Nowhere(Box<str>),
}

/// The charge for one reply, held until the last of its messages is finished or copied out.
struct Reply {
    _charge: Charge,
    messages: usize,
    received: Instant,
}

pub struct Entry {
    pub message: Message,
    pub destination: Destination,
    pub stage: Stage,
    pub last_error: Option<Box<str>>,
    /// What remained of its delay when it arrived has passed, or is passing.
    has_waited: bool,
    reply: Rc<Reply>,
}

impl Entry {
    fn leave(&mut self, purpose: Purpose) -> SendBack {
        self.stage = Stage::Leaving;
        SendBack { message: self.message.clone(), purpose }
    }

    /// What remains of a delay that was too long for the broker.
    fn remaining_delay(&self) -> Option<Duration> {
        Some(self.message.wait().remaining).filter(|delay| !delay.is_zero() && !self.has_waited)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Not admitted yet, or behind others in its lane.
    Waiting,
    /// In line for a worker, or running.
    Out,
    /// To be retried here at this time.
    Delayed(Instant),
    /// Being handed to a broker.
    Leaving,
    /// It holds its lane until a member with a handler for it takes the queue.
    Held,
}

/// A message that is finished here once the broker has taken it.
pub struct SendBack {
    pub message: Message,
    pub purpose: Purpose,
}

pub struct Backlog {
    epoch: EpochId,
    window: Window<Entry>,
    /// Everything below has been admitted.
    admitted_until: u64,
    /// One past the highest offset that was sent back without a call.
    rejected_until: u64,
    order: Order,
    /// Empty where there is no order to keep.
    lanes: Lanes,
    /// Unordered messages that are due for another call.
    due: VecDeque<u64>,
    delayed: BTreeSet<(Instant, u64)>,
    /// Messages with the scheduler, for each handler.
    out: Vec<usize>,
    policies: Vec<RetryPolicy>,
    retries_here: bool,
    drain_timeout: Duration,
    send_backs: VecDeque<SendBack>,
    leaving: usize,
    /// The offsets of other members' messages that hold their lanes.
    held: BTreeSet<u64>,
    /// The offsets of other members' messages that are on their way to a broker.
    forwarding: BTreeSet<u64>,
    draining: bool,
    /// Admission stopped at a message that would put too much work before a drain.
    throttled: bool,
}

fn policies(plan: &GroupPlan) -> Vec<RetryPolicy> {
    let ordered = plan.order != Order::None;
    plan.handlers.iter().map(|handler| RetryPolicy::new(handler.retry, ordered)).collect()
}

impl Backlog {
    pub fn new(plan: &GroupPlan, epoch: EpochId, start: u64) -> Self {
        let ordered = plan.order != Order::None;
        Self {
            epoch,
            window: Window::new(start),
            admitted_until: start,
            rejected_until: 0,
            order: plan.order,
            lanes: Lanes::new(plan.handlers.len()),
            due: VecDeque::new(),
            delayed: BTreeSet::new(),
            out: vec![0; plan.handlers.len()],
            policies: policies(plan),
            retries_here: ordered || plan.model == Model::Broadcasting,
            drain_timeout: plan.drain_timeout,
            send_backs: VecDeque::new(),
            leaving: 0,
            held: BTreeSet::new(),
            forwarding: BTreeSet::new(),
            draining: false,
            throttled: false,
        }
    }

    /// Takes over the settings that can change while the group runs.
    pub fn tune(&mut self, plan: &GroupPlan) {
        (self.policies, self.drain_timeout) = (policies(plan), plan.drain_timeout);
    }

    /// Messages that wait here for a retry.
    pub fn delayed(&self) -> usize {
        self.delayed.len()
    }

    /// Messages that only another member can handle, and that are held or being forwarded.
    pub fn awaiting_others(&self) -> usize {
        self.held.len() + self.forwarding.len()
    }

    /// Dead-letters the held messages for which there is a reason, and lets their lanes go on.
    ///
    /// A later message of such a lane is held in its own turn, and needs another call.
    pub fn give_up_held(&mut self, reason_for: impl Fn(&Message) -> Option<String>) {
        self.held.retain(|&offset| {
            let Some(entry) = self.window.get_mut(offset) else { return false };
            let Destination::Elsewhere { lane } = entry.destination else { return false };
            let Some(reason) = reason_for(&entry.message) else { return true };
            self.lanes.remove_held(lane);
            self.send_backs.push_back(entry.leave(Purpose::DeadLetter(reason)));
            self.leaving += 1;
            self.rejected_until = self.rejected_until.max(offset.saturating_add(1));
            false
        });
    }

    /// Whether no message is with a handler or on its way to the broker.
    pub fn is_at_rest(&self) -> bool {
        self.in_flight() == 0 && self.leaving == 0
    }

    pub fn window(&self) -> &Window<Entry> {
        &self.window
    }

    pub fn is_throttled(&self) -> bool {
        self.throttled
    }

    /// Messages in line for a worker or running.
    pub fn in_flight(&self) -> usize {
        self.out.iter().sum()
    }

    /// When the next retry here is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.delayed.first().map(|(due, _)| *due)
    }

    /// Takes the wanted messages of a reply that has `count` in all.
    pub fn receive(
        &mut self,
        messages: impl Iterator<Item = (Message, Destination)>,
        count: usize,
        charge: Charge,
        now: Instant,
    ) {
        let reply = Rc::new(Reply { _charge: charge, messages: count, received: now });
        for (message, destination) in messages {
            let (offset, stage, reply) = (message.offset(), Stage::Waiting, reply.clone());
            let entry =
                Entry { message, destination, stage, last_error: None, has_waited: false, reply };
            self.window.insert(offset, entry);
        }
    }

    /// Passes everything that may run now to the scheduler.
    pub fn dispatch(&mut self, scheduler: &mut Scheduler, now: Instant) {
        // Repeats go first, so that a queue without order still starts its messages in order.
        self.hand_out(scheduler, now);
        self.admit(scheduler, now);
        self.hand_out(scheduler, now);
        for (handler, out) in self.out.iter().enumerate() {
            // However long a lane has grown, it takes only one call at a time from other queues.
            let most =
                scheduler.allowed_lane(handler, Duration::ZERO).saturating_mul(self.lanes.len());
            scheduler.set_load(self.epoch, handler, self.lanes.load(handler).min(most).max(*out));
            if self.draining && *out > 0 {
                scheduler.flush(handler);
            }
        }
    }

    fn hand_out(&mut self, scheduler: &mut Scheduler, now: Instant) {
        let (epoch, window, out) = (self.epoch, &mut self.window, &mut self.out);
        let mut send = |offset, joining: Option<_>| {
            let Some(entry) = window.get_mut(offset) else { return Turn::Later };
            let Destination::Handler { handler, .. } = entry.destination else {
                entry.stage = Stage::Held;
                self.held.insert(offset);
                return Turn::Hold;
            };
            let delay = entry.remaining_delay();
            if let Some(batch) = joining
                && (delay.is_some() || !scheduler.would_join(handler, batch, &entry.message))
            {
                return Turn::Later;
            }
            if let Some(delay) = delay {
                (entry.stage, entry.has_waited) = (Stage::Delayed(now + delay), true);
                self.delayed.insert((now + delay, offset));
                return Turn::Hold;
            }
            entry.stage = Stage::Out;
            out[handler] += 1;
            Turn::Taken(scheduler.push(epoch, handler, entry.message.clone(), now))
        };
        for offset in self.due.drain(..) {
            send(offset, None);
        }
        self.lanes.hand_out(now, |step, joining| send(step.offset, joining));
    }

    fn admit(&mut self, scheduler: &mut Scheduler, now: Instant) {
        self.throttled = false;
        let mut allowed = Vec::new();
        for (offset, entry) in self.window.iter_from(self.admitted_until) {
            let mut leave = |entry: &mut Entry, purpose| {
                self.send_backs.push_back(entry.leave(purpose));
                self.leaving += 1;
                self.rejected_until = offset.saturating_add(1);
            };
            match entry.destination {
                // Sent ahead of its turn, it would oblige a drain to finish the lane before it.
                Destination::Nowhere(_) if self.order == Order::Queue && !self.lanes.is_empty() => {
                    return;
                }
                Destination::Nowhere(ref reason) => {
                    let purpose = Purpose::DeadLetter(reason.to_string());
                    leave(entry, purpose);
                }
                Destination::Elsewhere { lane } if self.retries_here => {
                    self.lanes.push(lane, Step { offset, handler: None });
                }
                Destination::Elsewhere { .. } => {
                    leave(entry, Purpose::Forward);
                    self.forwarding.insert(offset);
                }
                Destination::Handler { .. }
                    if !self.retries_here
                        && let Some(delay) = entry.remaining_delay() =>
                {
                    entry.has_waited = true;
                    leave(entry, Purpose::Postpone(delay));
                }
                Destination::Handler { handler, lane } => {
                    if allowed.is_empty() {
                        let handlers = 0..self.out.len();
                        allowed.extend(handlers.map(|of| scheduler.allowed_load(self.epoch, of)));
                    }
                    // A queue may always have one message, but nothing passes one that is too many.
                    let load = |of| match self.order {
                        Order::None => self.out[of],
                        _ => self.lanes.load(of),
                    };
                    let full = load(handler) >= allowed[handler].max(1)
                        || (0..allowed.len()).any(|of| allowed[of] == 0 && load(of) > 0);
                    self.throttled = match self.order {
                        Order::None => full,
                        // One lane: nothing can run ahead.
                        Order::Queue => false,
                        Order::Key => {
                            self.lanes.pace(lane, now).is_some_and(|(length, turnaround)| {
                                full || length >= scheduler.allowed_lane(handler, turnaround)
                            })
                        }
                    };
                    if self.throttled {
                        return;
                    }
                    if self.order == Order::None {
                        entry.stage = Stage::Out;
                        self.out[handler] += 1;
                        scheduler.push(self.epoch, handler, entry.message.clone(), now);
                    } else {
                        self.lanes.push(lane, Step { offset, handler: Some(handler) });
                    }
                }
            }
            self.admitted_until = offset.saturating_add(1);
        }
    }

    /// Takes in a finished delivery, and shows `observe` its handler, message and consequence.
    pub fn complete(
        &mut self,
        Completion { offset, verdict }: Completion,
        now: Instant,
        observe: impl FnOnce(usize, &Message, &Decision),
    ) {
        let Some(entry) = self.window.get_mut(offset) else { return };
        let Destination::Handler { handler, lane } = entry.destination else { return };
        self.out[handler] -= 1;
        let mut decision = match verdict {
            // By now the message has left the cache, and reading its attempt would fetch it.
            Verdict::Returned(Outcome::Done) => Decision::Done,
            _ => self.policies[handler].decide(verdict, entry.message.attempt()),
        };
        if self.lanes.follows_failure(lane) {
            if matches!(decision, Decision::Retry { .. }) {
                entry.message = entry.message.redelivered();
            }
            decision = Decision::Repeat;
        }
        observe(handler, &entry.message, &decision);

        let mut send_back = |entry: &mut Entry, purpose, reason: String| {
            entry.last_error = Some(reason.into());
            self.leaving += 1;
            self.send_backs.push_back(entry.leave(purpose));
            Progress::Leave
        };
        let progress = match decision {
            Decision::Done | Decision::Shed => {
                self.window.finish(offset);
                Progress::Done
            }
            Decision::Repeat => {
                entry.stage = Stage::Waiting;
                Progress::Repeat
            }
            Decision::Retry { delay, reason } if self.retries_here => {
                entry.message = entry.message.redelivered();
                (entry.stage, entry.last_error) =
                    (Stage::Delayed(now + delay), Some(reason.into()));
                self.delayed.insert((now + delay, offset));
                Progress::Wait
            }
            Decision::Retry { delay, reason } => {
                let progress = send_back(entry, Purpose::Retry(delay), reason);
                // In case that no broker takes it.
                entry.message = entry.message.redelivered();
                progress
            }
            Decision::GiveUp { reason } => {
                send_back(entry, Purpose::DeadLetter(reason.clone()), reason)
            }
        };
        if self.order != Order::None {
            self.lanes.report(lane, progress, now);
        } else if progress == Progress::Repeat {
            self.due.push_back(offset);
        }
    }

    pub fn next_send_back(&mut self) -> Option<SendBack> {
        self.send_backs.pop_front()
    }

    /// The broker has taken the message at `offset`.
    pub fn sent_back(&mut self, offset: u64) {
        self.leaving -= 1;
        self.forwarding.remove(&offset);
        if let Some(Destination::Handler { lane, .. } | Destination::Elsewhere { lane }) =
            self.window.finish(offset).map(|entry| entry.destination)
        {
            self.lanes.resume(lane);
        }
    }

    /// No broker has taken the retry at `offset`, so it is delivered here at `due`.
    pub fn keep(&mut self, offset: u64, due: Instant) {
        self.leaving -= 1;
        if let Some(entry) = self.window.get_mut(offset) {
            entry.stage = Stage::Delayed(due);
            self.delayed.insert((due, offset));
        }
    }

    /// Lets time pass: retries fall due, and hung lanes stop holding the others back.
    pub fn tick(&mut self, now: Instant) {
        while let Some(&(due, offset)) = self.delayed.first().filter(|(due, _)| *due <= now) {
            self.delayed.remove(&(due, offset));
            let Some(entry) = self.window.get_mut(offset) else { continue };
            entry.stage = Stage::Waiting;
            match entry.destination {
                Destination::Handler { lane, .. } if self.order != Order::None => {
                    self.lanes.resume(lane);
                }
                _ => self.due.push_back(offset),
            }
        }
        if self.throttled {
            self.lanes.write_off_hung(self.drain_timeout, now);
        }
    }

    /// Frees memory: spare slots, and replies that only a few messages older than `age` still pin.
    pub fn compact(&mut self, account: &Account, age: Duration, now: Instant) {
        self.window.shrink();
        let is_old = |entry: &Entry| now - entry.reply.received >= age;
        // A message that is elsewhere keeps its reply, so copies of the rest would only add to it.
        let pinned: BTreeSet<_> = (self.window.entries().take_while(|entry| is_old(entry)))
            .filter(|entry| !matches!(entry.stage, Stage::Waiting | Stage::Delayed(_)))
            .map(|entry| Rc::as_ptr(&entry.reply))
            .collect();
        for (_, entry) in self.window.iter_from(0).take_while(|(_, entry)| is_old(entry)) {
            let sparse = Rc::strong_count(&entry.reply) * 2 <= entry.reply.messages;
            if sparse && !pinned.contains(&Rc::as_ptr(&entry.reply)) {
                entry.message = entry.message.detached();
                let charge = account.force(entry.message.footprint() + MESSAGE_OVERHEAD);
                let received = entry.reply.received;
                entry.reply = Rc::new(Reply { _charge: charge, messages: 1, received });
            }
        }
    }

    /// Keeps only what a hand-over must finish: everything up to the highest offset started.
    pub fn drain(&mut self, scheduler: &mut Scheduler, now: Instant) {
        let cut = scheduler.begun_until(self.epoch, now).max(self.rejected_until);
        scheduler.withdraw(self.epoch, cut);
        for (_, entry) in self.window.iter_from(cut) {
            if let (Stage::Out, Destination::Handler { handler, .. }) =
                (entry.stage, &entry.destination)
            {
                self.out[*handler] -= 1;
            }
        }
        self.window.truncate(cut);
        self.lanes.truncate(cut);
        self.held.split_off(&cut);
        self.draining = true;
    }

    /// Whether stopping now would repeat nothing. A message that only waits for its retry may stay.
    ///
    /// Behind a message for another member the offset cannot move, so waiting would save nothing.
    /// That includes those at the `refused` offsets, which no broker takes for that member.
    pub fn is_drained(&self, refused: &BTreeSet<u64>) -> bool {
        let is_held = self.window.first().is_some_and(|first| {
            first.stage == Stage::Held || refused.contains(&first.message.offset())
        });
        let is_at_rest = self.in_flight() == 0 && self.leaving == refused.len();
        is_at_rest && (is_held || self.window.repeats() == 0)
    }
}
