//! Order: the messages of one lane run one call at a time, and lanes run side by side.

use std::collections::{BTreeMap, VecDeque};

use super::Ticket;
use crate::flow::batcher::BatchId;

/// The hash of a key. Keys that collide share a lane, which costs speed but never order.
pub type LaneId = u64;

/// What a finished delivery means for its lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// The message comes again at once.
    Repeat,
    /// The message comes again after [`Lanes::resume`].
    Wait,
    /// The message leaves the lane, which goes on after [`Lanes::resume`].
    Leave,
}

#[derive(Default)]
struct Lane {
    tickets: VecDeque<Ticket>,
    /// How many of the first tickets are with the scheduler. They are all in `batch`.
    out: usize,
    /// The handler and the batch that have them.
    batch: Option<(usize, BatchId)>,
    /// An earlier message of the call that is being reported has to come again.
    failed: bool,
    /// Retry delays, dead letters and messages for other members that the lane waits for.
    holds: usize,
}

/// A method that returns a ticket says that it is that message's turn now.
#[derive(Default)]
pub struct Lanes(BTreeMap<LaneId, Lane>);

impl Lanes {
    pub fn len_of(&self, id: LaneId) -> usize {
        self.0.get(&id).map_or(0, |lane| lane.tickets.len())
    }

    /// Its length, where all that are in one batch count as one.
    pub fn len_with_batch_as_one(&self, id: LaneId) -> usize {
        self.0.get(&id).map_or(0, |lane| lane.tickets.len() - lane.out.saturating_sub(1))
    }

    pub fn first_of(&self, id: LaneId) -> Option<Ticket> {
        self.0.get(&id)?.tickets.front().copied()
    }

    pub fn is_held(&self, id: LaneId) -> bool {
        self.0.get(&id).is_some_and(|lane| lane.holds > 0)
    }

    /// Whether any of the lane's messages is with the scheduler.
    pub fn is_out(&self, id: LaneId) -> bool {
        self.0.get(&id).is_some_and(|lane| lane.out > 0)
    }

    /// Whether the lane's next report follows a failure in the same call, and so does not count.
    pub fn follows_failure(&self, id: LaneId) -> bool {
        self.0.get(&id).is_some_and(|lane| lane.failed)
    }

    pub fn push(&mut self, id: LaneId, ticket: Ticket) -> Option<Ticket> {
        let lane = self.0.entry(id).or_default();
        lane.tickets.push_back(ticket);
        (lane.tickets.len() == 1 && lane.holds == 0).then_some(ticket)
    }

    /// The handler and batch that have the lane's first messages, and the message after those.
    pub fn follower(&self, id: LaneId) -> Option<(usize, BatchId, Ticket)> {
        let lane = self.0.get(&id).filter(|lane| lane.out > 0 && lane.holds == 0)?;
        let (handler, batch) = lane.batch?;
        Some((handler, batch, *lane.tickets.get(lane.out)?))
    }

    /// The lane's next message has gone to the scheduler.
    pub fn start(&mut self, id: LaneId, handler: usize, batch: BatchId) {
        if let Some(lane) = self.0.get_mut(&id) {
            (lane.out, lane.batch) = (lane.out + 1, Some((handler, batch)));
        }
    }

    /// Reports the lane's first message that is out, or else the one whose turn it is.
    pub fn report(&mut self, id: LaneId, progress: Progress) -> Option<Ticket> {
        self.update(id, |lane| {
            if matches!(progress, Progress::Done | Progress::Leave) {
                lane.tickets.pop_front();
            }
            lane.out = lane.out.saturating_sub(1);
            lane.holds += usize::from(matches!(progress, Progress::Wait | Progress::Leave));
            lane.failed = lane.out > 0 && matches!(progress, Progress::Repeat | Progress::Wait);
        })
    }

    /// The lane waits for [`Lanes::resume`].
    pub fn hold(&mut self, id: LaneId) {
        self.update(id, |lane| lane.holds += 1);
    }

    pub fn resume(&mut self, id: LaneId) -> Option<Ticket> {
        self.update(id, |lane| lane.holds -= 1)
    }

    /// Takes out the message that holds the lane, which still waits for [`Lanes::resume`].
    pub fn remove_first(&mut self, id: LaneId) {
        self.update(id, |lane| _ = lane.tickets.pop_front());
    }

    /// Takes the sorted `tickets` out of the lane. None of them may be out.
    pub fn remove(&mut self, id: LaneId, tickets: &[Ticket]) {
        self.update(id, |lane| {
            lane.tickets.retain(|ticket| tickets.binary_search(ticket).is_err());
            lane.tickets.shrink_to_fit();
        });
    }

    fn update(&mut self, id: LaneId, change: impl FnOnce(&mut Lane)) -> Option<Ticket> {
        let lane = self.0.get_mut(&id)?;
        change(lane);
        if lane.holds > 0 || lane.out > 0 {
            return None;
        }
        let first = lane.tickets.front().copied();
        if first.is_none() {
            self.0.remove(&id);
        }
        first
    }
}
