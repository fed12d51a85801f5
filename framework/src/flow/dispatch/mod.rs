//! From a received message to its end: done, or handed back for a retry or as a dead letter.
//!
//! It knows lanes, attempts and retries, and nothing of queues or offsets. The source of the
//! messages gives each a [`Ticket`]. Of those whose turn it is, the lowest ticket goes first, so
//! few lanes lag behind the highest that has finished.

mod entry;
mod freeing;
mod lanes;
mod orders;
mod probes;
mod retries;
mod runs;
mod surplus;
mod window;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

pub use self::entry::{Destination, Entry, MESSAGE_OVERHEAD, Reply, Stage};
pub use self::lanes::LaneId;
use self::lanes::{Lanes, Progress};
use self::probes::{GivingUp, Probes};
use self::window::Window;
use super::breaker::State;
use super::memory::{Account, Charge};
use super::retry::{Decision, RetryPolicy};
use super::scheduler::{Completion, EpochId, Scheduler, Ticket};
use crate::Message;
use crate::config::{GroupPlan, Model, Order};
use crate::outcome::{Outcome, Purpose, Verdict};

/// With this many hand-backs not begun, no more calls are made. A drain has to send them all.
const MOST_UNSENT: usize = 64;
/// The most quick calls in line. If they turn slow, all other queues wait behind them.
const QUICK_CALLS_IN_LINE: usize = 16 * 1024;
/// The most quick calls that an ordered group has in line. Each of their lanes can lag, and take
/// room in a record of gaps.
const QUICK_LANES_IN_LINE: usize = 512;
/// For how long the messages that are fetched ahead should keep a handler busy.
const LEAD: Duration = Duration::from_millis(250);

/// A message that is finished here once a broker has taken it.
pub struct HandBack {
    pub ticket: Ticket,
    pub message: Message,
    pub purpose: Purpose,
    /// For the reason of a dead letter.
    pub charge: Charge,
}

/// The messages of one handler, or those that no handler here takes.
#[derive(Default)]
pub struct Class {
    /// Those whose turn it is, in order.
    ready: VecDeque<Ticket>,
    /// Retries that are due, and wait for their share of the slots.
    overdue: VecDeque<Ticket>,
    /// How many have come from there, and have not had their call yet.
    retrying: usize,
    /// How many are with the scheduler.
    out: usize,
    /// As last seen.
    breaker: State,
    probes: Probes,
    /// One past the highest ticket that has finished.
    pub finished_until: Ticket,
    /// How many have finished in the present [`LEAD`], and in the one before it.
    finished_lately: [usize; 2],
}

impl Class {
    pub fn next(&self) -> Option<Ticket> {
        self.ready.front().copied()
    }

    pub fn waiting(&self) -> usize {
        self.ready.len()
    }

    /// About how many messages it finishes in one [`LEAD`].
    pub fn pace(&self) -> usize {
        self.finished_lately[0].max(self.finished_lately[1])
    }

    #[inline(always)]
    fn note_finished(&mut self, last: Ticket, count: u32) {
        self.finished_until = last.saturating_add(1).max(self.finished_until);
        self.finished_lately[0] += count as usize;
    }

    #[inline(always)]
    fn list(&mut self, ticket: Ticket) {
        match self.ready.back() {
            Some(last) if *last > ticket => {
                self.ready.insert(self.ready.partition_point(|it| *it < ticket), ticket);
            }
            _ => self.ready.push_back(ticket),
        }
    }
}

pub struct Dispatch {
    epoch: EpochId,
    account: Account,
    window: Window<Entry>,
    /// `None` where there is no order to keep.
    lanes: Option<Lanes>,
    /// Lanes that have got a message which may join their batch.
    grown: Vec<LaneId>,
    /// The lane that is kept free for a call from outside, and its message whose turn has come.
    reserved: Option<(LaneId, Option<Ticket>)>,
    /// One for each handler, and a last one for the messages without.
    pub classes: Vec<Class>,
    policies: Vec<RetryPolicy>,
    retries_here: bool,
    delayed: BTreeSet<(Instant, Ticket)>,
    unloaded: Vec<Ticket>,
    giving_up: Vec<GivingUp>,
    next_probe: Option<Instant>,
    unsent: VecDeque<HandBack>,
    leaving: usize,
    /// When the present [`LEAD`] ends.
    lead_ends: Option<Instant>,
    /// Other members' messages that hold their lanes, or are on their way to a broker.
    for_others: BTreeSet<Ticket>,
    skips: orders::Skips,
    /// Each call gets a copy of its message, so that a long one does not keep a whole reply.
    pub copies_for_calls: bool,
}

fn policies(plan: &GroupPlan) -> Vec<RetryPolicy> {
    let ordered = plan.order != Order::None;
    plan.handlers
        .iter()
        .map(|it| RetryPolicy::new(it.retry, it.retries_undecodable(plan.order), ordered))
        .collect()
}

impl Dispatch {
    pub fn new(plan: &GroupPlan, epoch: EpochId, account: Account) -> Self {
        let ordered = plan.order != Order::None;
        Self {
            epoch,
            account,
            window: Window::new(),
            lanes: ordered.then(Lanes::default),
            grown: Vec::new(),
            reserved: None,
            classes: (0..=plan.handlers.len()).map(|_| Class::default()).collect(),
            policies: policies(plan),
            retries_here: ordered || plan.model == Model::Broadcasting,
            delayed: BTreeSet::new(),
            unloaded: Vec::new(),
            giving_up: Vec::new(),
            next_probe: None,
            unsent: VecDeque::new(),
            leaving: 0,
            lead_ends: None,
            for_others: BTreeSet::new(),
            skips: orders::Skips::new(),
            copies_for_calls: false,
        }
    }

    /// Takes over the settings that can change while the group runs.
    pub fn tune(&mut self, plan: &GroupPlan) {
        self.policies = policies(plan);
    }

    pub fn window(&self) -> &Window<Entry> {
        &self.window
    }

    pub fn class_of(&self, destination: &Destination) -> usize {
        destination.handler.unwrap_or(self.policies.len())
    }

    pub fn lanes(&self) -> Option<&Lanes> {
        self.lanes.as_ref()
    }

    /// Messages that wait here for a retry.
    pub fn delayed(&self) -> usize {
        self.delayed.len() + self.overdue()
    }

    /// When the next retry here is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.delayed.first().map(|(due, _)| *due)
    }

    /// Messages that only another member can handle, and that are held or being forwarded.
    pub fn awaiting_others(&self) -> usize {
        self.for_others.len()
    }

    /// Messages in line for a worker or running.
    pub fn in_flight(&self) -> usize {
        self.classes.iter().map(|class| class.out).sum()
    }

    /// The lowest ticket that waits only for room with the scheduler.
    pub fn next_ready(&self) -> Option<Ticket> {
        self.classes.iter().filter(|class| !class.is_open()).filter_map(Class::next).min()
    }

    /// Whether nothing but retries waits for a call of `handler`, here or with the scheduler.
    pub fn has_nothing_for(&self, handler: usize, scheduler: &Scheduler) -> bool {
        let class = &self.classes[handler];
        class.ready.len() + scheduler.in_line(self.epoch, handler) <= class.retrying
    }

    /// Whether nothing here will finish unless more is added.
    pub fn is_idle(&self) -> bool {
        self.in_flight() == 0 && self.next_ready().is_none()
    }

    fn begin_lead_if_due(&mut self, now: Instant) {
        if self.lead_ends.is_none_or(|ends| ends <= now) {
            let is_next = self.lead_ends.replace(now + LEAD).is_some_and(|ends| now < ends + LEAD);
            for Class { finished_lately, .. } in &mut self.classes {
                *finished_lately = [0, if is_next { finished_lately[0] } else { 0 }];
            }
        }
    }

    /// Hand-backs that [`Self::next_hand_back`] has yet to give.
    pub fn unsent(&self) -> usize {
        self.unsent.len()
    }

    /// Takes a message. A lane's messages must come in order.
    ///
    /// A ticket that is here already counts only if its body was asked for.
    #[inline(always)]
    pub fn add(&mut self, ticket: Ticket, entry: Entry) {
        let Destination { handler, lane, .. } = entry.destination;
        match self.window.get_mut(ticket) {
            None => {}
            Some(known) if known.stage != Stage::Unloaded => return,
            Some(known)
                if (known.destination.handler, known.destination.lane) == (handler, lane) =>
            {
                known.message = entry.message.with_attempts_of(&known.message);
                (known.destination, known.reply) = (entry.destination, entry.reply);
                return self.resume(ticket);
            }
            Some(_) => drop(self.discard(ticket)),
        }
        let class = self.class_of(&entry.destination);
        self.window.insert(ticket, entry);
        match self.lanes.as_mut().map_or(Some(ticket), |lanes| lanes.push(lane, ticket)) {
            Some(_) => self.classes[class].list(ticket),
            None if self.classes[class].out > 0 => self.grown.push(lane),
            None => {}
        }
    }

    /// Keeps this lane, and no other, from starting more calls.
    pub fn reserve(&mut self, lane: Option<LaneId>) {
        if self.reserved.map(|(lane, _)| lane) != lane {
            let before = std::mem::replace(&mut self.reserved, lane.map(|lane| (lane, None)));
            self.list(before.and_then(|(_, next)| next));
        }
    }

    /// Whether a lane is reserved, and its own calls have ended.
    pub fn is_reserved_lane_free(&self) -> bool {
        self.reserved.zip(self.lanes()).is_some_and(|((lane, _), lanes)| !lanes.is_out(lane))
    }

    fn list(&mut self, ticket: Option<Ticket>) {
        let class_of = |ticket| Some(self.class_of(&self.window.get(ticket)?.destination));
        if let Some((ticket, class)) = ticket.zip(ticket.and_then(class_of)) {
            self.classes[class].list(ticket);
        }
    }

    /// Gives the scheduler as many of the tickets below `ceiling` as it has room for.
    pub fn hand_out(&mut self, scheduler: &mut Scheduler, ceiling: Ticket, now: Instant) {
        self.follow_breakers(scheduler, now);
        if self.is_giving_up() {
            scheduler.await_breaker();
        }
        while let Some(lane) = self.grown.pop() {
            self.extend_batch(lane, scheduler, ceiling, now);
        }
        let is_ending = ceiling < Ticket::MAX;
        // A reason takes memory, so none is added to those that wait while the budget is full.
        let most_unsent = if self.account.is_budget_full(0) { 1 } else { MOST_UNSENT };
        let if_quick = match self.lanes {
            None if self.leaving == 0 => QUICK_CALLS_IN_LINE,
            Some(_) if self.leaving + self.delayed() == 0 => QUICK_LANES_IN_LINE,
            _ => 0,
        };
        for class in 0..self.classes.len() {
            self.admit_retries(class, scheduler, is_ending);
            if self.classes[class].is_open() && !is_ending {
                self.probe(class, scheduler, now);
            }
            if self.classes[class].is_open() || self.classes[class].ready.is_empty() {
                continue;
            }
            let (mut room, ceiling) = match class < self.policies.len() {
                true => (scheduler.room_in_line(self.epoch, class, if_quick), ceiling),
                // The next owner may be the other member, which would repeat what was sent ahead.
                false if self.lanes.is_none() => {
                    let handlers = self.classes[..class].iter().filter_map(Class::next);
                    (usize::MAX, handlers.fold(ceiling, Ticket::min))
                }
                false => (usize::MAX, ceiling),
            };
            // A batch does not reach so far along a lane that all other lanes fall behind.
            let reach = self.classes[class].ready.get(room).map_or(ceiling, |it| ceiling.min(*it));
            // Splitting a run costs more than its calls while those are quick.
            let is_quick = if_quick > 0 && scheduler.takes_quick_calls(class);
            while room > 0 && self.unsent.len() < most_unsent {
                let longest = if is_quick { usize::MAX } else { room };
                if let Some(length) = self.begin_run(class, longest, ceiling, scheduler, now) {
                    room = room.saturating_sub(length);
                    continue;
                }
                let ready = &mut self.classes[class].ready;
                let Some(ticket) = ready.pop_front_if(|it| *it < ceiling) else { break };
                if let Some(lane) = self.begin(ticket, scheduler, now) {
                    room = room.saturating_sub(1 + self.extend_batch(lane, scheduler, reach, now));
                }
            }
            // No more is coming, so a batch need not wait to fill.
            if is_ending && self.classes[class].out > 0 {
                scheduler.flush(class);
            }
        }
    }

    /// Acts on a message whose turn has come. Gives its lane if it went to the scheduler.
    fn begin(&mut self, ticket: Ticket, scheduler: &mut Scheduler, now: Instant) -> Option<LaneId> {
        let entry = self.window.get_mut(ticket)?;
        let Destination { handler, lane, ref defect } = entry.destination;
        if let Some((_, next)) = self.reserved.as_mut().filter(|(reserved, _)| *reserved == lane) {
            *next = Some(ticket);
            return None;
        }
        let class = &mut self.classes[handler.unwrap_or(self.policies.len())];
        let progress = match (defect, handler, entry.remaining_delay()) {
            (None, Some(handler), None) => {
                (entry.stage, class.out) = (Stage::Out, class.out + 1);
                if self.copies_for_calls {
                    entry.detach_if_room(&self.account);
                }
                let batch = scheduler.push(self.epoch, handler, ticket, entry.message.clone(), now);
                self.lanes.iter_mut().for_each(|lanes| lanes.start(lane, handler, batch));
                return Some(lane);
            }
            (Some(reason), ..) => {
                let purpose = Purpose::DeadLetter(reason.to_string());
                self.leave(ticket, purpose)
            }
            (None, None, _) if self.retries_here => {
                entry.stage = Stage::Held;
                self.for_others.insert(ticket);
                Progress::Wait
            }
            (None, None, _) => {
                self.for_others.insert(ticket);
                self.leave(ticket, Purpose::Forward)
            }
            (None, _, Some(delay)) if self.retries_here => self.delay(ticket, now + delay),
            (None, _, Some(delay)) => self.leave(ticket, Purpose::Postpone(delay)),
        };
        self.report(ticket, lane, progress);
        None
    }

    /// Adds the lane's next messages below `reach` to the batch that has its first. Gives how many.
    fn extend_batch(
        &mut self,
        lane: LaneId,
        scheduler: &mut Scheduler,
        reach: Ticket,
        now: Instant,
    ) -> usize {
        let mut added = 0;
        while let Some((handler, batch, ticket)) = self.lanes().and_then(|it| it.follower(lane))
            && ticket < reach
            && !self.classes[handler].is_open()
            && self.reserved.is_none_or(|(reserved, _)| reserved != lane)
            && let Some(entry) = self.window.get(ticket)
            && scheduler.would_join(handler, batch, &entry.message)
            && (entry.destination.handler, &entry.destination.defect) == (Some(handler), &None)
            && entry.remaining_delay().is_none()
        {
            self.begin(ticket, scheduler, now);
            added += 1;
        }
        added
    }

    fn leave(&mut self, ticket: Ticket, purpose: Purpose) -> Progress {
        self.end_retry(ticket);
        if let Some(entry) = self.window.get_mut(ticket) {
            (entry.stage, self.leaving) = (Stage::Leaving, self.leaving + 1);
            let reason = if let Purpose::DeadLetter(it) = &purpose { it.capacity() } else { 0 };
            let (message, charge) = (entry.message.clone(), self.account.force(reason));
            self.unsent.push_back(HandBack { ticket, message, purpose, charge });
        }
        Progress::Leave
    }

    fn delay(&mut self, ticket: Ticket, due: Instant) -> Progress {
        self.end_retry(ticket);
        if let Some(entry) = self.window.get_mut(ticket) {
            (entry.stage, entry.has_waited) = (Stage::Delayed(due), true);
            self.delayed.insert((due, ticket));
        }
        Progress::Wait
    }

    fn report(&mut self, ticket: Ticket, lane: LaneId, progress: Progress) {
        let next = match &mut self.lanes {
            Some(lanes) => lanes.report(lane, progress),
            None => (progress == Progress::Repeat).then_some(ticket),
        };
        self.list(next);
    }

    /// The message has waited long enough.
    fn resume(&mut self, ticket: Ticket) {
        let Some(entry) = self.window.get_mut(ticket) else { return };
        entry.stage = Stage::Waiting;
        let lane = entry.destination.lane;
        let next = self.lanes.as_mut().map_or(Some(ticket), |lanes| lanes.resume(lane));
        self.list(next);
    }

    #[inline(always)]
    fn finish(&mut self, ticket: Ticket) -> Option<LaneId> {
        let Entry { destination, is_retrying, .. } = self.window.remove(ticket)?;
        let class = self.class_of(&destination);
        self.classes[class].retrying -= usize::from(is_retrying);
        self.classes[class].note_finished(ticket, 1);
        Some(destination.lane)
    }

    /// Takes in finished deliveries. `observe` is shown their handler, the first message, the
    /// consequence, and for how many messages that stands.
    pub fn complete(
        &mut self,
        Completion { mut first, mut count, verdict }: Completion,
        now: Instant,
        mut observe: impl FnMut(usize, &Message, &Decision, u32),
    ) {
        if !verdict.is_done() {
            return self.complete_one(first, verdict, now, observe);
        }
        while count > 0 {
            let finished = self.finish_run(first, count, &mut observe).unwrap_or_else(|| {
                self.complete_one(first, Verdict::Returned(Outcome::Done), now, &mut observe);
                1
            });
            (first, count) = (first.wrapping_add(finished.into()), count - finished);
        }
    }

    fn complete_one(
        &mut self,
        ticket: Ticket,
        verdict: Verdict,
        now: Instant,
        observe: impl FnOnce(usize, &Message, &Decision, u32),
    ) {
        let verdict = self.overrule(ticket, verdict);
        let Some(entry) = self.window.get_mut(ticket) else { return };
        let Destination { handler: Some(handler), lane, .. } = entry.destination else { return };
        // By now the message has left the cache, and reading its attempt would fetch it.
        let mut decision = match (!verdict.is_done()).then(|| entry.message.attempt()) {
            None => Decision::Done,
            Some(attempt) => self.decide(verdict, handler, lane, attempt),
        };
        let Some(entry) = self.window.get_mut(ticket) else { return };
        self.classes[handler].out -= 1;
        if !matches!(decision, Decision::Done) {
            self.classes[handler].probes.latest.take_if(|probe| *probe == ticket);
        }
        let is_retry = matches!(decision, Decision::Retry { .. });
        if self.lanes.as_ref().is_some_and(|lanes| lanes.follows_failure(lane)) {
            decision = Decision::Repeat;
        }
        observe(handler, &entry.message, &decision, 1);

        let progress = match decision {
            Decision::Done | Decision::Shed => {
                self.finish(ticket);
                Progress::Done
            }
            Decision::Repeat => {
                entry.stage = Stage::Waiting;
                Progress::Repeat
            }
            Decision::Retry { delay, reason } => {
                entry.note_failure(reason, true, &self.account);
                match self.retries_here {
                    true => self.delay(ticket, now + delay),
                    false => self.leave(ticket, Purpose::Retry(delay)),
                }
            }
            Decision::GiveUp { reason } => self.leave(ticket, Purpose::DeadLetter(reason)),
            Decision::Spare { error } => {
                entry.note_failure(error, false, &self.account);
                entry.stage = Stage::Waiting;
                self.end_retry(ticket);
                Progress::Repeat
            }
            Decision::Doubt { error, reason } => {
                entry.note_failure(error, false, &self.account);
                entry.stage = Stage::GivingUp;
                self.end_retry(ticket);
                let _charge = self.account.force(reason.capacity());
                self.giving_up.push(GivingUp { ticket, reason, _charge });
                Progress::Wait
            }
        };
        // This also counts for one that is handed back, in case that no broker takes it.
        if is_retry && let Some(entry) = self.window.get_mut(ticket) {
            entry.message = entry.message.redelivered();
        }
        self.report(ticket, lane, progress);
    }

    pub fn next_hand_back(&mut self) -> Option<HandBack> {
        self.unsent.pop_front()
    }

    /// A broker has taken the message.
    pub fn handed_back(&mut self, ticket: Ticket) {
        self.leaving -= 1;
        self.for_others.remove(&ticket);
        self.end_skip(ticket);
        let next = self.finish(ticket).and_then(|lane| self.lanes.as_mut()?.resume(lane));
        self.list(next);
    }

    /// No broker has taken the retry, so it is delivered here at `due`.
    pub fn keep(&mut self, ticket: Ticket, due: Instant) {
        self.leaving -= 1;
        self.delay(ticket, due);
    }

    /// Dead-letters the held messages for which there is a reason. True if there were any.
    ///
    /// A later message of such a lane is held in its own turn, and needs another call.
    pub fn give_up_held(&mut self, reason_for: impl Fn(&Message) -> Option<String>) -> bool {
        let before = self.leaving;
        for ticket in self.for_others.clone() {
            if let Some(entry) = self.window.get(ticket).filter(|it| it.stage == Stage::Held)
                && let Some(reason) = reason_for(&entry.message)
            {
                self.lanes.iter_mut().for_each(|lanes| lanes.remove_first(entry.destination.lane));
                self.for_others.remove(&ticket);
                self.leave(ticket, Purpose::DeadLetter(reason));
            }
        }
        self.leaving > before
    }

    /// The source no longer has the body that was asked for, so the message's lane goes on.
    pub fn discard(&mut self, ticket: Ticket) -> Option<Message> {
        let message =
            self.window.get(ticket).filter(|it| it.stage == Stage::Unloaded)?.message.clone();
        let lane = self.finish(ticket)?;
        let next = self.lanes.as_mut().and_then(|lanes| {
            lanes.remove_first(lane);
            lanes.resume(lane)
        });
        self.list(next);
        Some(message)
    }
}
