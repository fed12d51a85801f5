//! What one queue has read and not finished: in memory with its [`Dispatch`], or left with the broker.
//!
//! A message that cannot run soon is dropped when memory is short. A [`Cursor`] then stands for it
//! and for all that follows it in its lane, and a second read brings them back when they can run.
//! The gaps that the last owner has left become cursors too.

mod dropping;
mod orders;
mod owed;
mod progress;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::SystemTime;

use tokio::time::Instant;

pub use self::dropping::Pressure;
use self::owed::Owed;
use super::dispatch::{Destination, Dispatch, Entry, LaneId, MESSAGE_OVERHEAD, Reply};
use super::memory::{Account, Charge};
use super::planner::MAX_DEPTH;
use super::scheduler::{EpochId, Scheduler};
use crate::Message;
use crate::config::{GroupPlan, Order};

const CURSOR_SIZE: usize = 96;
/// The most bytes that a second read keeps ready for one handler.
const READ_AHEAD: usize = 1 << 20;
/// So many lanes can have their part of that at once. Others have room for a short lane.
const LONG_LANES: usize = 16;
const SHORT_LANE: usize = 8;
/// So many messages are fetched ahead for a handler, however slow it is.
const LEAST_AHEAD: usize = 256;

/// A reply, and the offsets that it accounts for.
pub struct Received {
    pub read: Read,
    pub offsets: Range<u64>,
    /// Those outside the `offsets` are passed over.
    pub messages: Vec<Message>,
    pub charge: Charge,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Read {
    /// The reply begins at the frontier.
    First,
    /// The reply ends at or below the frontier.
    Second,
}

/// The unfinished messages of one lane that are not in memory. Without order, those of one handler.
struct Cursor {
    /// They are all that the lane has in this range.
    offsets: Range<u64>,
    /// Their class, if they are known to have the same.
    class: Option<usize>,
    /// What one of them has taken in memory.
    size: usize,
}

pub struct Backlog {
    pub dispatch: Dispatch,
    order: Order,
    account: Account,
    /// The classes that this topic's messages can have.
    classes: Vec<usize>,
    /// What lies below was finished, or passed over, before this backlog began.
    start: u64,
    /// The first read goes on here.
    frontier: u64,
    /// One past the last message that it has ever brought.
    received_until: u64,
    cursors: BTreeMap<LaneId, Cursor>,
    lowest_cursor: Option<u64>,
    _cursors_charge: Charge,
    /// Messages that are to be read again one by one.
    singles: BTreeSet<u64>,
    /// Only where code computes the order key.
    owed: Option<Owed>,
    /// The unreadable messages that have been taken, and that a second read may pass again.
    unreadable: BTreeSet<u64>,
    /// What `queue_limits` and `topic_limits` let the queue hold, in bytes.
    limit: usize,
    /// When the lowest unfinished message was stored, as far as is known.
    oldest: Option<SystemTime>,
    /// What long calls keep of their replies' finished messages, as last counted.
    pinned: usize,
    freed_at: Instant,
    /// The top when the gaps were last looked at, and that time.
    reviewed: (u64, Instant),
}

impl Backlog {
    /// Begins at `start`. `handlers` are those of the topic.
    pub fn new(
        plan: &GroupPlan,
        handlers: impl IntoIterator<Item = usize>,
        epoch: EpochId,
        account: Account,
        start: u64,
        now: Instant,
    ) -> Self {
        Self {
            dispatch: Dispatch::new(plan, epoch, account.clone()),
            order: plan.order,
            classes: handlers.into_iter().chain([plan.handlers.len()]).collect(),
            start,
            frontier: start,
            received_until: start,
            cursors: BTreeMap::new(),
            lowest_cursor: None,
            _cursors_charge: account.force(0),
            singles: BTreeSet::new(),
            owed: plan.key().filter(|key| key.property().is_none()).map(|_| Owed::default()),
            unreadable: BTreeSet::new(),
            limit: usize::MAX,
            oldest: None,
            pinned: 0,
            freed_at: now,
            reviewed: (0, now),
            account,
        }
    }

    pub fn frontier(&self) -> u64 {
        self.frontier
    }

    /// The first read must cover again what it has passed from `offset` on.
    pub fn go_back_to(&mut self, offset: u64) {
        self.frontier = self.frontier.min(offset);
    }

    /// Everything below is finished.
    pub fn lowest(&self) -> u64 {
        let unfinished = [self.dispatch.window().lowest(), self.lowest_dropped()];
        unfinished.into_iter().flatten().fold(self.frontier, u64::min)
    }

    /// The lowest offset that has to be read again.
    pub fn lowest_dropped(&self) -> Option<u64> {
        self.lowest_cursor.into_iter().chain(self.singles.first().copied()).min()
    }

    /// Nothing is finished from here on.
    pub fn top(&self) -> u64 {
        self.dispatch.classes.iter().map(|class| class.finished_until).max().unwrap_or_default()
    }

    /// Whether the first read could find something to run. In one lane, nothing can pass.
    pub fn may_read_ahead(&self) -> bool {
        let is_in_memory = || self.lowest_cursor.is_none_or(|it| it >= self.frontier);
        let wants_more = |handler: &usize| {
            !self.dispatch.classes[*handler].is_open()
                || (self.has_room_for_probes(*handler)
                    && (self.order == Order::Key || is_in_memory()))
        };
        (self.order != Order::Queue || is_in_memory())
            && (self.handlers().is_empty() || self.handlers().iter().any(wants_more))
    }

    /// How many more messages are worth fetching now. There is no limit while a handler has none
    /// waiting, or its breaker is open.
    ///
    /// A handler should have as many waiting as it has lately finished in a short while, and at
    /// least [`LEAST_AHEAD`]. More would only fill the memory.
    pub fn wanted_ahead(&self, plan: &GroupPlan) -> Option<usize> {
        // More than can be in flight would not bridge a longer wait for the broker.
        let most = MAX_DEPTH * plan.pull.batch_size as usize / self.handlers().len().max(1);
        let lack_of = |handler: &usize| {
            let class = &self.dispatch.classes[*handler];
            let (waiting, batch) = match self.order {
                // The next batch gets in line only when the running one has ended.
                Order::Queue => (
                    self.dispatch.window().len() - self.dispatch.in_flight(),
                    plan.handlers[*handler].batch.map_or(0, |batch| batch.size),
                ),
                _ => (class.waiting(), 0),
            };
            let wanted = class.pace().min(most).max(LEAST_AHEAD).max(batch);
            (waiting > 0 && !class.is_open()).then(|| wanted.saturating_sub(waiting))
        };
        self.handlers().iter().map(lack_of).reduce(|one, other| Some(one? + other?))?
    }

    /// Behind an open breaker, messages are read only for the probes to choose from.
    fn has_room_for_probes(&self, class: usize) -> bool {
        self.dispatch.is_within_reach(class) && self.account.used() < self.half_share()
    }

    fn half_share(&self) -> usize {
        self.account.share().min(self.limit) / 2
    }

    /// Whether anything is finished above the lowest unfinished offset.
    pub fn has_gaps(&self) -> bool {
        self.lowest() < self.top()
    }

    /// Whether a message below `ceiling` can have a call before the `deadline`.
    pub fn can_move_below(&self, ceiling: u64, deadline: Instant) -> bool {
        let has_next = self.dispatch.next_ready().unwrap_or(u64::MAX).min(self.frontier) < ceiling
            || self.wanted_again(0, ceiling).is_some()
            || self.dispatch.overdue() > 0
            || self.dispatch.needs_bodies()
            || self.dispatch.next_due().is_some_and(|due| due < deadline);
        has_next && self.lowest() < ceiling
    }

    /// Whether one of the topic's handlers has nothing of this queue waiting for it.
    pub fn lacks_work(&self, scheduler: &Scheduler) -> bool {
        self.handlers().iter().any(|handler| self.dispatch.has_nothing_for(*handler, scheduler))
    }

    /// Whether one of the topic's handlers could start a call for which nothing is in line.
    pub fn has_idle_slots(&self, scheduler: &Scheduler) -> bool {
        let is_idle =
            |it: &usize| !self.dispatch.classes[*it].is_open() && scheduler.idle_room(*it) > 0;
        self.handlers().iter().any(is_idle)
    }

    /// Whether the calls of all the topic's handlers are quick, and no breaker is open.
    pub fn takes_quick_calls(&self, scheduler: &Scheduler) -> bool {
        let is_quick =
            |it: &usize| scheduler.takes_quick_calls(*it) && !self.dispatch.classes[*it].is_open();
        self.handlers().iter().all(is_quick)
    }

    fn handlers(&self) -> &[usize] {
        &self.classes[..self.classes.len() - 1]
    }

    /// When the lowest unfinished message was stored, as far as is known.
    pub fn oldest(&self) -> Option<SystemTime> {
        let (window, lowest) = (self.dispatch.window(), self.lowest());
        let first = window.first().map(|entry| entry.message.stored_at());
        let is_dropped = window.lowest() != Some(lowest) && lowest < self.received_until;
        self.oldest.filter(|_| is_dropped).or(first)
    }

    /// Lets retries fall due.
    pub fn tick(&mut self, now: Instant) {
        self.oldest = self.oldest();
        self.singles.extend(self.dispatch.tick(now));
    }

    fn cursor_id(&self, destination: &Destination) -> LaneId {
        match self.order {
            Order::None => self.dispatch.class_of(destination) as LaneId,
            _ => destination.lane,
        }
    }

    fn note_cursors(&mut self) {
        self.lowest_cursor = self.cursors.values().map(|cursor| cursor.offsets.start).min();
        self.owed.iter_mut().for_each(|owed| owed.forget_below(self.lowest_cursor));
        let owed = self.owed.as_ref().map_or(0, Owed::bytes);
        self._cursors_charge = self.account.force(self.cursors.len() * CURSOR_SIZE + owed);
    }

    /// The bytes that one handler's waiting messages may keep when memory is short.
    fn allowance(&self) -> usize {
        (self.half_share() / self.classes.len()).min(READ_AHEAD)
    }

    /// Whether no further lane may begin, apart from these `bytes` of the budget.
    ///
    /// More failing messages could take the memory that their own retries need.
    fn is_crowded(&self, bytes: usize) -> bool {
        (self.dispatch.delayed() > 0 || !self.singles.is_empty())
            && self.account.is_budget_full(bytes)
    }

    /// How many of the lane's messages are in memory. `None` if the lane cannot move.
    ///
    /// A batch counts as one, or a large one would wait for messages that nobody reads.
    fn loaded(&self, id: LaneId, is_crowded: bool) -> Option<usize> {
        let loaded = match self.dispatch.lanes() {
            None => Some(self.dispatch.classes[id as usize].waiting()),
            Some(lanes) => (!lanes.is_held(id)).then(|| lanes.len_with_batch_as_one(id)),
        };
        loaded.filter(|loaded| *loaded > 0 || !is_crowded)
    }

    /// Whether a lane with this many messages `loaded` takes more from a reply that passes its cursor.
    ///
    /// This is generous, because a lane that is left behind needs a read of its own.
    fn has_room(&self, loaded: usize, cursor: &Cursor, allowance: usize) -> bool {
        let sharers = if loaded < SHORT_LANE { 1 } else { self.cursors.len().min(LONG_LANES) };
        loaded <= 1 || loaded * cursor.size <= allowance / sharers
    }

    /// The offsets that the second read should cover now, beginning below `ceiling`.
    ///
    /// It goes on where it is `at` if that is of use, and else at the next place in a circle.
    pub fn wanted_again(&self, at: u64, ceiling: u64) -> Option<Range<u64>> {
        self.lowest_dropped()?;
        let (allowance, is_crowded) = (self.allowance(), self.is_crowded(0));
        let is_wanted = |(id, cursor): &(&LaneId, &Cursor)| {
            // A lane's messages are of no use while lower ones wait for the same handler.
            let is_next = |class: &usize| {
                let of = &self.dispatch.classes[*class];
                of.next().is_none_or(|it| cursor.offsets.start < it)
                    || (of.is_open()
                        && self.loaded(**id, is_crowded) == Some(0)
                        && self.has_room_for_probes(*class))
            };
            let runs_low = |loaded| loaded * cursor.size <= allowance / self.cursors.len() / 2;
            let is_next = match cursor.class {
                _ if self.order == Order::None => true,
                Some(class) => is_next(&class),
                None => self.handlers().iter().any(is_next),
            };
            let goes_on =
                |loaded| cursor.offsets.start == at && self.has_room(loaded, cursor, allowance);
            is_next && self.loaded(**id, is_crowded).is_some_and(|it| goes_on(it) || runs_low(it))
        };
        let cursors = self.cursors.iter().filter(is_wanted).map(|(_, it)| it.offsets.clone());
        let single = self.singles.range(at..).next().into_iter().chain(self.singles.first());
        let wanted = cursors.chain(single.map(|offset| *offset..offset + 1));
        let wanted = wanted.filter(|offsets| offsets.start < self.frontier.min(ceiling));
        let first = wanted.min_by_key(|it| (it.start.wrapping_sub(at), !it.end))?;
        Some(first.start..first.end.min(self.frontier))
    }

    /// Takes the messages of a reply that have a `route`. Those that are still owed a call are shown
    /// to `admits`, with their handler.
    ///
    /// Gives the messages that waited for a retry without their bodies, and are gone.
    pub fn receive(
        &mut self,
        reply: Received,
        mut route: impl FnMut(&Message) -> Option<Destination>,
        admits: impl Fn(usize, &Message) -> bool,
        now: Instant,
    ) -> Vec<Message> {
        let Received { read, offsets, messages, charge } = reply;
        let is_first_read = read == Read::First;
        // The lanes that take their messages from this reply, because it goes on at their cursors.
        let mut served = BTreeSet::new();
        if !is_first_read || offsets.start < self.top() {
            let (allowance, is_crowded) = (self.allowance(), self.is_crowded(charge.bytes()));
            let is_served = |(id, cursor): &(&LaneId, &Cursor)| {
                offsets.contains(&cursor.offsets.start)
                    && self
                        .loaded(**id, is_crowded)
                        .is_some_and(|it| self.has_room(it, cursor, allowance))
            };
            served.extend(self.cursors.iter().filter(is_served).map(|(id, _)| *id));
        }
        let reply = Reply::new(charge, messages.len(), now);
        for message in messages {
            if !offsets.contains(&message.offset()) {
                continue;
            }
            let Some(mut destination) = route(&message) else { continue };
            // A message keeps its lane, even if the user's function gives another key this time.
            if let Some(owed) = &self.owed {
                let held =
                    self.dispatch.window().get(message.offset()).map(|it| it.destination.lane);
                destination.lane =
                    owed.lane_of(message.offset()).or(held).unwrap_or(destination.lane);
            }
            let (offset, id) = (message.offset(), self.cursor_id(&destination));
            let class = self.dispatch.class_of(&destination);
            let is_passed = offset < self.dispatch.classes[class].finished_until;
            let is_owed = self.owed.as_ref().is_some_and(|owed| owed.contains(offset));
            let is_known = self.owed.as_ref().is_some_and(|owed| offset < owed.known_until());
            let is_unfinished = match self.cursors.get_mut(&id) {
                // Nobody can tell whose an unreadable message is, so a cursor may stand for it.
                _ if !message.is_readable() => self.unreadable.insert(offset),
                _ if self.singles.contains(&offset) => true,
                _ if (is_passed || !is_first_read) && is_known && !is_owed => false,
                Some(cursor) if offset >= cursor.offsets.start => {
                    self.owed.iter_mut().for_each(|owed| owed.note_dropped(offset, id));
                    cursor.extend(offset, class, Entry::size_of(&message));
                    self.received_until = self.received_until.max(offset.saturating_add(1));
                    self.oldest.get_or_insert_with(|| message.stored_at());
                    served.contains(&id)
                }
                _ => is_first_read && (is_owed || !is_passed),
            };
            if let Some(owed) = self.owed.as_mut().filter(|_| is_unfinished) {
                owed.note_taken(offset);
            }
            let handler = destination.handler.filter(|_| destination.defect.is_none());
            if !is_unfinished || handler.is_some_and(|handler| !admits(handler, &message)) {
                continue;
            }
            self.received_until = self.received_until.max(offset.saturating_add(1));
            if !self.dispatch.extend_run(offset, &message, &destination) {
                let mut entry = Entry::new(message, destination, reply.clone());
                // Most of a second reply is finished, and must not stay for the rest.
                if !is_first_read {
                    entry.detach(entry.message.detached(), &self.account);
                }
                self.dispatch.add(offset, entry);
            }
        }
        if is_first_read {
            self.frontier = offsets.end;
            self.owed.iter_mut().for_each(|owed| owed.note_first_read(offsets.end));
        }
        // One that is still without its body has expired, or a filter drops it now.
        let mut gone = Vec::new();
        while let Some(&offset) = self.singles.range(offsets.clone()).next() {
            self.singles.remove(&offset);
            gone.extend(self.dispatch.discard(offset));
        }
        if !served.is_empty() {
            self.cursors.retain(|id, cursor| {
                if served.contains(id) {
                    cursor.offsets.start = offsets.end;
                }
                !cursor.offsets.is_empty()
            });
            self.note_cursors();
        }
        gone
    }
}

impl Cursor {
    fn extend(&mut self, offset: u64, class: usize, size: usize) {
        self.offsets.end = self.offsets.end.max(offset.saturating_add(1));
        self.class = self.class.filter(|known| *known == class);
        self.size = size.max(MESSAGE_OVERHEAD);
    }
}
