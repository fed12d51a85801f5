//! One epoch of a queue: from pulls to handler calls to finished offsets.
//!
//! Dropping it cancels its calls and forgets their results.

use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::context::QueueContext;
use super::hand_backs::HandBacks;
use super::reads::{Reads, Scope};
use crate::Message;
use crate::actors::drive::earliest;
use crate::actors::failures::ShedCount;
use crate::filter::{Coverage, no_handler};
use crate::flow::backlog::{Backlog, Pressure};
use crate::flow::limits;
use crate::flow::position::QueuePosition;
use crate::flow::retry::Decision;
use crate::flow::scheduler::{EpochId, Permit, Scheduler, WakeAt};
use crate::telemetry::QueueMeters;

/// How soon finished calls are collected when nothing waits for them but the commit.
const BUSY_TICK: Duration = Duration::from_millis(25);
/// The same while calls are slow, and their results wake the actor anyway.
const WATCHED_TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_millis(500);

pub struct QueueEpoch {
    context: Rc<QueueContext>,
    pub id: EpochId,
    pub backlog: Backlog,
    pub reads: Reads,
    hand_backs: HandBacks,
    /// What the lock and the operator allow.
    permit: Permit,
    /// No call is made from this offset on. A drain lowers it.
    ceiling: u64,
    /// A member has been forgotten, so nobody may take a message that waits in a lane.
    may_hold_orphans: bool,
    /// While it is to go back: the buffer's length, and since when it has had that.
    shrank: Option<(usize, Instant)>,
    /// The lowest unfinished offset, as the position last gave it.
    offset: u64,
    /// That offset, and when it last moved or had no cause to.
    moved: (u64, Instant),
    shed: ShedCount,
    tick_at: Instant,
    /// Whether the calls of all its handlers were quick at the last step.
    takes_quick_calls: bool,
}

impl QueueEpoch {
    pub fn new(
        context: Rc<QueueContext>,
        position: &QueuePosition,
        permit: Permit,
        now: Instant,
    ) -> Self {
        let QueueContext { group, queue, account, topic_state, .. } = &*context;
        let id = group.pool.with(|scheduler| scheduler.begin(queue.clone(), permit));
        let (handlers, offset) = (group.router.handlers_of(context.filter()), position.offset());
        let mut backlog =
            Backlog::new(&context.plan(), handlers, id, account.clone(), position.finished(), now);
        position.gaps().into_iter().for_each(|gaps| backlog.inherit(gaps));
        topic_state.pulling.update(|queues| queues + 1);
        Self {
            id,
            backlog,
            reads: Reads::new(context.clone(), position.received()),
            hand_backs: HandBacks::default(),
            context,
            permit,
            ceiling: u64::MAX,
            may_hold_orphans: false,
            shrank: None,
            offset,
            moved: (offset, now),
            shed: ShedCount::new(now),
            tick_at: now,
            takes_quick_calls: false,
        }
    }

    pub fn lag(&self) -> u64 {
        self.context.group.client.count_messages(&self.context.queue, self.offset..self.end())
    }

    pub fn end(&self) -> u64 {
        self.reads.end.max(self.backlog.frontier()).max(self.offset)
    }

    /// The age of the oldest unfinished message, or of the last one received before it.
    pub fn lag_time(&self) -> Duration {
        let stored = self.backlog.oldest().or(self.reads.last_stored.filter(|_| self.lag() > 0));
        let age = |stored: SystemTime| {
            self.context.group.client.environment().now().duration_since(stored).ok()
        };
        stored.and_then(age).unwrap_or_default()
    }

    /// For how long the queue has been behind without moving.
    pub fn still_for(&self, now: Instant) -> Duration {
        let is_still = self.lag() > 0 && self.moved.0 == self.offset;
        if is_still { now - self.moved.1 } else { Duration::ZERO }
    }

    pub fn measure(&mut self, meters: &QueueMeters, paused: bool, now: Instant) {
        if paused || self.moved.0 != self.offset {
            self.moved = (self.offset, now);
        }
        meters.lag.set(self.lag() as f64);
        meters.lag_seconds.set(self.lag_time());
        meters.stalled_seconds.set(self.still_for(now));
        meters.in_flight.set(self.backlog.dispatch.in_flight() as f64);
    }

    /// How many messages are inside a handler.
    pub fn running(&self) -> usize {
        self.context.group.pool.with(|scheduler| scheduler.running(self.id))
    }

    /// How many hand-backs have not been refused, and have not succeeded yet.
    pub fn leaving(&self) -> usize {
        self.hand_backs.first_offers() + self.backlog.dispatch.unsent()
    }

    /// Takes over the group's latest settings, and what may run now.
    pub fn refresh(&mut self, permit: Permit) {
        self.backlog.dispatch.tune(&self.context.plan());
        self.permit = permit;
        let reserved = self.context.controls.borrow().reserved.clone();
        let reserved = reserved.filter(|(queue, _)| *queue == self.context.queue);
        self.backlog.dispatch.reserve(reserved.map(|(_, lane)| lane));
        self.set_ceiling(self.ceiling, Instant::now());
    }

    fn set_ceiling(&mut self, ceiling: u64, now: Instant) {
        self.ceiling = ceiling;
        let permit = if ceiling == 0 { Permit::Suspended } else { self.permit };
        self.context.group.pool.feed(now, |scheduler| {
            scheduler.set_permit(self.id, permit);
            // The next step says whether it still is.
            scheduler.set_has_free_lane(self.id, false);
        });
    }

    /// Starts no more calls.
    pub fn drain(&mut self, now: Instant) {
        if self.ceiling == u64::MAX {
            self.set_ceiling(0, now);
            self.hand_backs.close(now);
        }
    }

    /// Whether a drain has nothing more to wait for. Where no record will tell the next owner of
    /// the gaps, it first closes those that it can.
    pub fn is_drained(
        &mut self,
        is_recorded: impl FnOnce(&Backlog, &mut Context<'_>) -> Poll<bool>,
        may_call_until: Option<Instant>,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> bool {
        let dispatch = &self.backlog.dispatch;
        if dispatch.in_flight() + dispatch.unsent() + self.running() > 0
            || !self.hand_backs.is_at_rest(now)
        {
            return false;
        }
        if self.ceiling == 0 && self.backlog.has_gaps() {
            let Poll::Ready(is_recorded) = is_recorded(&self.backlog, cx) else { return false };
            if is_recorded || may_call_until.is_none() {
                return true;
            }
            self.set_ceiling(self.backlog.top(), now);
            cx.waker().wake_by_ref();
        }
        may_call_until.is_none_or(|deadline| !self.backlog.can_move_below(self.ceiling, deadline))
    }

    /// Pulls anew with the members' latest subscriptions.
    pub fn follow_coverage(&mut self, narrowed_from: Option<Rc<Coverage>>, received: u64) {
        self.reads.restart();
        self.may_hold_orphans |= narrowed_from.is_some();
        self.reads.former_coverages.extend(narrowed_from.map(|former| (received, former)));
    }

    /// Gives up the held messages that nobody takes any more. True if there were any.
    fn give_up_orphans(&mut self) -> bool {
        let coverage = self.context.coverage.borrow();
        self.backlog.dispatch.give_up_held(|message| {
            let reason = (!coverage.takes(message)).then(|| no_handler(message))?;
            self.context.unroutable.increment(1);
            Some(reason)
        })
    }

    /// For a queue that is to go back: `None` while its buffer is still being finished, and then
    /// the messages that are left because they are stuck.
    pub fn leftovers(&mut self, now: Instant) -> Option<Vec<Message>> {
        let window = self.backlog.dispatch.window();
        let last = self.shrank.filter(|(length, _)| *length == window.len());
        let (_, since) = *self.shrank.insert(last.unwrap_or((window.len(), now)));
        let is_over = window.len() == 0 || now - since >= self.context.plan().drain_timeout;
        is_over.then(|| window.iter().map(|(_, entry)| entry.message.clone()).collect())
    }

    pub fn next_due(&self) -> Option<Instant> {
        let has_work = self.backlog.dispatch.window().len() > 0
            || self.backlog.lowest_dropped().is_some()
            || self.backlog.has_gaps();
        earliest([
            self.reads.next_due(),
            has_work.then_some(self.tick_at),
            self.shed.due(),
            self.backlog.dispatch.next_due(),
            self.backlog.dispatch.next_probe(),
        ])
    }

    /// Does what can be done now, and dispatches if `permitted`. True if anything happened.
    ///
    /// It fails with the offset of a reset that a pull has run into.
    pub fn step(
        &mut self,
        position: &mut QueuePosition,
        cx: &mut Context<'_>,
        permitted: bool,
        paused: bool,
        now: Instant,
    ) -> Result<bool, u64> {
        if self.lag() == 0 {
            self.moved = (self.offset, now);
        }
        // A message is not stuck while no call may be made.
        self.shrank = self.shrank.filter(|_| permitted);
        self.collect(position, now);
        if self.shed.due().is_some_and(|due| due <= now) {
            self.report_shed(now);
        }
        self.backlog.tick(now);
        let scope = Scope { until: self.ceiling, paused, is_quick: self.takes_quick_calls };
        let mut busy = self.reads.step(&mut self.backlog, position, scope, cx, now)?;

        let QueueContext { group, account, topic_state, .. } = &*self.context;
        let (wall, is_starved) =
            (group.client.environment().now(), self.reads.obstacle().is_some());
        let mut pressure =
            Pressure { paused, others_wait: account.keeps_others_waiting(), ..Pressure::default() };
        let mut busy_tick = BUSY_TICK;
        let is_urgent = group.is_ordered() || self.ceiling < u64::MAX;
        group.pool.feed(now, |scheduler| {
            let dispatch = &mut self.backlog.dispatch;
            scheduler.set_present(self.id, self.reads.end, (now, wall));
            let had_ready = dispatch.next_ready().is_some();
            if permitted {
                dispatch.hand_out(scheduler, self.ceiling, now);
            }
            let is_free = self.ceiling == u64::MAX && dispatch.is_reserved_lane_free();
            scheduler.set_has_free_lane(self.id, is_free);
            let dispatch = &self.backlog.dispatch;
            let wake_at = wake_at(&self.backlog, scheduler, is_urgent, is_starved);
            if wake_at != WakeAt::Never && !scheduler.wakeups.is_mostly_quick() {
                busy_tick = WATCHED_TICK;
            }
            // The second read may have waited for those that were ready.
            busy |= had_ready
                && dispatch.next_ready().is_none()
                && self.backlog.lowest_dropped().is_some();
            busy |= scheduler.watch(self.id, cx.waker(), wake_at);
            self.takes_quick_calls = self.backlog.takes_quick_calls(scheduler);
            pressure.lacks_work = is_starved && permitted && self.backlog.lacks_work(scheduler);
            pressure.calls_may_last = !scheduler.wakeups.is_mostly_quick()
                || (scheduler.running(self.id) > 0 && !scheduler.wakeups.is_quick());
            pressure.keeps_slots_idle = pressure.others_wait
                && account.used() > account.share()
                && self.backlog.has_idle_slots(scheduler);
        });
        // What has gone to the scheduler may have made another pull worth while.
        busy |= self.reads.wants_more(&self.backlog);
        // What the broker has lost cannot be read again.
        if !position.is_rewinding() {
            let limit = || limits::bytes(&self.context.plan(), topic_state.pulling.get());
            let held = |it: &Backlog| (account.used(), it.dispatch.window().len(), it.frontier());
            let before = held(&self.backlog);
            if self.backlog.free_memory(pressure, limit, now) {
                self.reads.drop_spare(now);
                busy |= held(&self.backlog) != before;
            }
        }
        // A message is held only when its turn comes, which may be after its member was forgotten.
        busy |= self.may_hold_orphans && self.give_up_orphans();
        busy |= self.backlog.dispatch.needs_bodies();
        busy |= self.hand_backs.step(&self.context, &mut self.backlog.dispatch, position, cx);
        self.report_to(position);
        if let Some(gaps) = self.backlog.lasting_gaps(now) {
            position.set_gaps(gaps);
        }

        let dispatch = &self.backlog.dispatch;
        let tick = match () {
            () if dispatch.is_giving_up() => BUSY_TICK,
            () if dispatch.in_flight() > 0 => busy_tick,
            () => IDLE_TICK,
        };
        if self.tick_at <= now || self.tick_at > now + tick {
            self.tick_at = self.context.group.grid().next(tick, now);
        }
        Ok(busy)
    }

    pub fn collect(&mut self, position: &mut QueuePosition, now: Instant) {
        let (group, dispatch) = (&self.context.group, &mut self.backlog.dispatch);
        let mut observe = |handler, message: &Message, decision: &Decision, count| {
            group.note_decision(handler, message, decision, count, &mut self.shed);
        };
        for completion in group.pool.with(|scheduler| dispatch.collect(scheduler, now)) {
            dispatch.complete(completion, now, &mut observe);
        }
        dispatch.conclude_giving_up(observe);
        self.report_to(position);
    }

    fn report_to(&mut self, position: &mut QueuePosition) {
        position.set_finished(self.backlog.lowest());
        self.offset = position.offset();
    }

    fn report_shed(&mut self, now: Instant) {
        self.shed.report(&self.context.group, &self.context.queue, Some(self.offset), now);
    }
}

/// Waking this thread costs more than a call, so a success does only if work waits for it.
fn wake_at(backlog: &Backlog, scheduler: &Scheduler, is_urgent: bool, is_starved: bool) -> WakeAt {
    let quarter = backlog.dispatch.in_flight() / 4;
    match backlog.dispatch.next_ready() {
        _ if is_urgent || backlog.dispatch.overdue() > 0 => WakeAt::Successes(1),
        None if !is_starved => WakeAt::Never,
        Some(_) if !scheduler.wakeups.is_mostly_quick() && !backlog.lacks_work(scheduler) => {
            WakeAt::SuccessesAndShortLine(quarter)
        }
        _ => WakeAt::Successes(quarter),
    }
}

impl Drop for QueueEpoch {
    fn drop(&mut self) {
        self.report_shed(Instant::now());
        self.context.topic_state.pulling.update(|queues| queues - 1);
        self.context.group.pool.end(self.id);
    }
}
