//! Order within a queue: the messages of one lane run one call at a time, lanes side by side.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::batcher::BatchId;
use super::line::ASSUMED_CALL_TIME;

/// The hash of a key. Keys that collide share a lane, which costs speed but never order.
pub type LaneId = u64;

/// For how long a lane's first call is taken to be slow. Beyond that it is more likely stuck, and
/// the other keys should not wait for it.
const FIRST_CALL_DOUBT: Duration = ASSUMED_CALL_TIME.saturating_mul(2);

#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub offset: u64,
    /// `None` for a message that only another member can handle.
    pub handler: Option<usize>,
}

/// What became of a step that a lane has offered.
pub enum Turn {
    /// This batch has taken it.
    Taken(BatchId),
    /// It cannot join the steps that are out.
    Later,
    /// It stays first in its lane, which waits for [`Lanes::resume`].
    Hold,
}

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
    steps: VecDeque<Step>,
    /// How many of the first steps are with the scheduler. They are all in `batch`.
    out: usize,
    /// The handler and batch of the steps that are out, and since when they are.
    batch: Option<(Option<usize>, BatchId, Instant)>,
    /// An earlier message of the call that is being reported has to come again.
    failed: bool,
    /// Retry delays, dead letters and messages for other members that the lane waits for.
    holds: usize,
    /// Its call has run for so long that no drain could wait for the lane.
    hung: bool,
    listed: bool,
    /// How long its last call took to come back, once one has.
    turnaround: Option<Duration>,
}

impl Lane {
    fn is_runnable(&self) -> bool {
        self.holds == 0 && !self.hung
    }

    /// The handler's mean says little about a new lane: fast keys report long before a slow one.
    fn expected_turnaround(&self, now: Instant) -> Duration {
        let stuck = self.batch.is_some_and(|(.., since)| now - since > FIRST_CALL_DOUBT);
        self.turnaround.unwrap_or(if stuck { Duration::ZERO } else { ASSUMED_CALL_TIME })
    }
}

pub struct Lanes {
    lanes: BTreeMap<LaneId, Lane>,
    /// Lanes that may have something to hand out.
    ready: VecDeque<LaneId>,
    /// Messages in runnable lanes, for each handler.
    load: Vec<usize>,
}

impl Lanes {
    pub fn new(handlers: usize) -> Self {
        Self { lanes: BTreeMap::new(), ready: VecDeque::new(), load: vec![0; handlers] }
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn len(&self) -> usize {
        self.lanes.len()
    }

    pub fn load(&self, handler: usize) -> usize {
        self.load[handler]
    }

    /// The lane's length and turnaround, or `None` if it is blocked and so costs a drain nothing.
    pub fn pace(&self, id: LaneId, now: Instant) -> Option<(usize, Duration)> {
        match self.lanes.get(&id) {
            Some(lane) => {
                lane.is_runnable().then_some((lane.steps.len(), lane.expected_turnaround(now)))
            }
            None => Some((0, Duration::ZERO)),
        }
    }

    pub fn push(&mut self, id: LaneId, step: Step) {
        let lane = self.lanes.entry(id).or_default();
        lane.steps.push_back(step);
        if let Some(handler) = step.handler {
            self.load[handler] += usize::from(lane.is_runnable());
        }
        self.update(id, |_| ());
    }

    /// Applies `change`, which must leave the steps alone, and keeps the books.
    fn update(&mut self, id: LaneId, change: impl FnOnce(&mut Lane)) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let was_runnable = lane.is_runnable();
        change(lane);
        if lane.is_runnable() != was_runnable {
            for handler in lane.steps.iter().filter_map(|step| step.handler) {
                let load = &mut self.load[handler];
                *load = if was_runnable { *load - 1 } else { *load + 1 };
            }
        }
        if lane.holds > 0 {
            return;
        }
        if lane.steps.is_empty() {
            self.lanes.remove(&id);
        } else if lane.out < lane.steps.len() && !std::mem::replace(&mut lane.listed, true) {
            self.ready.push_back(id);
        }
    }

    /// Offers each ready lane's next steps to `send`.
    ///
    /// A lane with steps out passes their batch too. `send` must then refuse a step that would not
    /// join it, since two batches may run at once.
    pub fn hand_out(&mut self, now: Instant, mut send: impl FnMut(Step, Option<BatchId>) -> Turn) {
        while let Some(id) = self.ready.pop_front() {
            let Some(lane) = self.lanes.get_mut(&id) else { continue };
            lane.listed = false;
            while let Some(step) = lane.steps.get(lane.out).filter(|_| lane.holds == 0) {
                let joining = lane.batch.filter(|_| lane.out > 0);
                if joining.is_some_and(|(handler, ..)| handler != step.handler) {
                    break;
                }
                let batch = match send(*step, joining.map(|(_, batch, _)| batch)) {
                    Turn::Taken(batch) => batch,
                    Turn::Later => break,
                    Turn::Hold => {
                        self.update(id, |lane| lane.holds += 1);
                        break;
                    }
                };
                lane.batch = joining.or(Some((step.handler, batch, now)));
                lane.out += 1;
            }
        }
    }

    /// Whether the lane's next report follows a failure in the same call, and so does not count.
    pub fn follows_failure(&self, id: LaneId) -> bool {
        self.lanes.get(&id).is_some_and(|lane| lane.failed)
    }

    /// Reports the first of the lane's steps that are out.
    pub fn report(&mut self, id: LaneId, progress: Progress, now: Instant) {
        if let Some(lane) = self.lanes.get_mut(&id)
            && matches!(progress, Progress::Done | Progress::Leave)
            && let Some(Step { handler: Some(handler), .. }) = lane.steps.pop_front()
        {
            self.load[handler] -= usize::from(lane.is_runnable());
        }
        self.update(id, |lane| {
            lane.out -= 1;
            lane.hung = false;
            lane.holds += usize::from(matches!(progress, Progress::Wait | Progress::Leave));
            lane.failed = lane.out > 0 && matches!(progress, Progress::Repeat | Progress::Wait);
            lane.turnaround = lane.batch.map(|(.., since)| now - since);
        });
    }

    /// Takes out the step that holds the lane, which still waits for [`Lanes::resume`].
    pub fn remove_held(&mut self, id: LaneId) {
        if let Some(lane) = self.lanes.get_mut(&id) {
            lane.steps.pop_front();
        }
    }

    pub fn resume(&mut self, id: LaneId) {
        self.update(id, |lane| lane.holds -= 1);
    }

    /// Stops counting as runnable the lanes whose call has been out for longer than `patience`.
    pub fn write_off_hung(&mut self, patience: Duration, now: Instant) {
        let overdue = |lane: &Lane| lane.batch.is_some_and(|(.., since)| now - since > patience);
        let hung =
            self.lanes.iter().filter(|(_, lane)| lane.out > 0 && !lane.hung && overdue(lane));
        for id in hung.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.update(id, |lane| lane.hung = true);
        }
    }

    /// Forgets the steps from `offset` on. None of them may have started.
    pub fn truncate(&mut self, offset: u64) {
        self.lanes.retain(|_, lane| {
            while let Some(step) = lane.steps.pop_back_if(|step| step.offset >= offset) {
                if let Some(handler) = step.handler {
                    self.load[handler] -= usize::from(lane.is_runnable());
                }
            }
            lane.out = lane.out.min(lane.steps.len());
            lane.holds > 0 || !lane.steps.is_empty()
        });
    }
}
