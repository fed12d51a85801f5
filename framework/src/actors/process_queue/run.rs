//! One epoch of a queue: from pulls to handler calls to finished offsets.
//!
//! Dropping it cancels its calls and forgets their results.

use std::ops::Range;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::Instant;

use super::puller::{Delivery, Puller, Surprise};
use super::returns::Returns;
use super::{Landmark, Seat};
use crate::actors::drive::earliest;
use crate::flow::backlog::{Backlog, Destination};
use crate::flow::retry::Decision;
use crate::flow::scheduler::{EpochId, Permit};
use crate::telemetry::QueueMeters;

/// How soon finished calls are collected when nothing waits for them but the commit.
const BUSY_TICK: Duration = Duration::from_millis(25);
const IDLE_TICK: Duration = Duration::from_millis(500);
/// A message that has waited this long is copied out of its reply, so that the rest can be freed.
const UNPIN_AFTER: Duration = Duration::from_secs(2);
const SHED_REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// Why a run cannot go on.
pub enum Interruption {
    Reset(u64),
    /// The broker has lost messages that were pulled, and the queue goes on from here.
    PastTheEnd(u64),
}

enum Source {
    Pulling(Box<Puller>),
    /// The queue has shrunk. What is buffered is finished first, since the broker may not have it.
    Rewinding(LocalBoxFuture<'static, u64>),
    Rewound(u64),
    Draining,
}

pub struct Run {
    seat: Rc<Seat>,
    epoch: EpochId,
    backlog: Backlog,
    source: Source,
    returns: Returns,
    end: u64,
    /// Messages that were shed and are not in the log yet, and when they may be.
    shed: u64,
    report_shed_at: Instant,
    tick_at: Instant,
    unpin_at: Instant,
    /// The committable offset, and when it last moved or had no cause to.
    moved: (u64, Instant),
}

impl Run {
    pub fn new(seat: Rc<Seat>, offset: u64, permit: Permit, now: Instant) -> Self {
        let epoch = seat.group.pool.with(|scheduler| scheduler.begin(seat.queue.clone(), permit));
        Self {
            epoch,
            backlog: Backlog::new(&seat.group.plan(), epoch, offset),
            source: Source::Pulling(Box::new(Puller::new(seat.clone(), offset, now))),
            seat,
            returns: Returns::default(),
            end: offset,
            shed: 0,
            report_shed_at: now,
            tick_at: now,
            moved: (offset, now),
            unpin_at: now + UNPIN_AFTER,
        }
    }

    pub fn committable(&self) -> u64 {
        self.backlog.window().committable()
    }

    pub fn lag(&self) -> u64 {
        self.end().saturating_sub(self.committable())
    }

    fn last_stored(&self) -> Option<SystemTime> {
        self.seat.landmark.get().map(|landmark| landmark.stored_at)
    }

    pub fn end(&self) -> u64 {
        self.end.max(self.backlog.window().next())
    }

    /// The age of the oldest unfinished message, or of the last one received before it.
    pub fn lag_time(&self) -> Duration {
        let oldest = self.backlog.window().first().map(|entry| entry.message.stored_at());
        let stored = oldest.or(self.last_stored().filter(|_| self.lag() > 0));
        let age = |stored| self.seat.group.client.environment().now().duration_since(stored).ok();
        stored.and_then(age).unwrap_or_default()
    }

    /// For how long the queue has been behind without moving.
    pub fn still_for(&self, now: Instant) -> Duration {
        let is_still = self.lag() > 0 && self.moved.0 == self.committable();
        if is_still { now - self.moved.1 } else { Duration::ZERO }
    }

    pub fn measure(&mut self, meters: &QueueMeters, paused: bool, now: Instant) {
        if paused || self.moved.0 != self.committable() {
            self.moved = (self.committable(), now);
        }
        meters.lag.set(self.lag() as f64);
        meters.lag_seconds.set(self.lag_time());
        meters.stalled_seconds.set(self.still_for(now));
        meters.in_flight.set(self.backlog.in_flight() as f64);
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn puller(&self) -> Option<&Puller> {
        if let Source::Pulling(puller) = &self.source { Some(puller) } else { None }
    }

    /// How many messages are inside a handler.
    pub fn running(&self) -> usize {
        self.seat.group.pool.with(|scheduler| scheduler.running(self.epoch))
    }

    pub fn is_in_line(&self, handler: usize, offset: u64) -> bool {
        self.seat.group.pool.with(|scheduler| scheduler.is_in_line(self.epoch, handler, offset))
    }

    pub fn is_at_rest(&self) -> bool {
        self.backlog.is_at_rest()
    }

    /// How many messages would be delivered a second time if the run ended now.
    pub fn repeats(&self) -> u64 {
        self.backlog.window().repeats() + self.running() as u64
    }

    pub fn is_drained(&self) -> bool {
        self.backlog.is_drained()
    }

    /// Takes over the group's latest settings, and what may run now.
    pub fn refresh(&mut self, permit: Permit) {
        self.backlog.tune(&self.seat.group.plan());
        self.seat
            .group
            .pool
            .feed(Instant::now(), |scheduler| scheduler.set_permit(self.epoch, permit));
    }

    /// Stops pulling, and keeps only what must finish so that nothing repeats.
    pub fn drain(&mut self) {
        if !matches!(std::mem::replace(&mut self.source, Source::Draining), Source::Draining) {
            let now = Instant::now();
            self.seat.group.pool.feed(now, |scheduler| self.backlog.drain(scheduler, now));
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        let pull = self.puller().and_then(Puller::next_due);
        let tick = (self.backlog.window().len() > 0).then_some(self.tick_at);
        earliest([
            pull,
            tick,
            (self.shed > 0).then_some(self.report_shed_at),
            self.backlog.next_due(),
        ])
    }

    /// Does what can be done now, and dispatches if `permitted`. True if anything happened.
    pub fn step(
        &mut self,
        cx: &mut Context<'_>,
        permitted: bool,
        paused: bool,
        now: Instant,
    ) -> Result<bool, Interruption> {
        if self.lag() == 0 {
            self.moved = (self.committable(), now);
        }
        self.collect(now);
        if now >= self.report_shed_at {
            self.report_shed(now);
        }
        let mut busy = self.pull(paused, cx, now)?;
        self.backlog.tick(now);
        if now >= self.unpin_at {
            self.backlog.compact(&self.seat.account, UNPIN_AFTER, now);
            self.unpin_at = now + UNPIN_AFTER;
        }

        let group = &self.seat.group;
        let short_of_work = matches!(&self.source, Source::Pulling(puller) if !puller.is_starved());
        let wall = group.client.environment().now();
        group.pool.feed(now, |scheduler| {
            scheduler.set_present(self.epoch, self.end, (now, wall));
            if permitted {
                self.backlog.dispatch(scheduler, now);
            }
            // Waking this thread costs more than a call, so a success does only if work waits.
            let eager = group.is_ordered() || self.backlog.is_throttled() || !short_of_work;
            busy |= scheduler.watch(self.epoch, cx.waker(), eager);
        });
        busy |= self.returns.step(&self.seat, &mut self.backlog, cx);

        let tick = if self.backlog.in_flight() > 0 { BUSY_TICK } else { IDLE_TICK };
        if self.tick_at <= now || self.tick_at > now + tick {
            self.tick_at = now + tick;
        }
        Ok(busy)
    }

    pub fn collect(&mut self, now: Instant) {
        let Seat { group, queue, .. } = &*self.seat;
        for completion in group.pool.with(|scheduler| scheduler.collect(self.epoch)) {
            self.backlog.complete(completion, now, |handler, message, decision| {
                group.pool.meters(handler).count_decision(decision);
                self.shed += u64::from(*decision == Decision::Shed);
                if let Decision::Retry { delay, reason } = decision {
                    let (offset, attempt, reason) =
                        (message.offset(), message.attempt(), reason.as_str());
                    let plan = group.plan();
                    let handler = plan.handlers[handler].name.as_str();
                    queue_event!(
                        warn,
                        group,
                        queue,
                        offset,
                        handler,
                        attempt,
                        ?delay,
                        reason,
                        "a message failed and will be retried"
                    );
                }
            });
        }
    }

    fn report_shed(&mut self, now: Instant) {
        let skipped = std::mem::take(&mut self.shed);
        if skipped > 0 {
            let (Seat { group, queue, .. }, offset) = (&*self.seat, self.committable());
            queue_event!(
                warn,
                group,
                queue,
                offset,
                skipped,
                "shed messages without handling them"
            );
            self.report_shed_at = now + SHED_REPORT_INTERVAL;
        }
    }

    fn pull(
        &mut self,
        paused: bool,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Result<bool, Interruption> {
        match &mut self.source {
            Source::Pulling(puller) => {
                let again = puller.send(self.backlog.window(), paused, cx, now);
                let received = puller.receive(cx, now);
                self.end = puller.end();
                while let Source::Pulling(puller) = &mut self.source
                    && let Some((offsets, delivery)) = puller.release()
                {
                    self.accept(offsets, delivery, now);
                }
                match received {
                    Ok(received) => Ok(received || again),
                    Err(Surprise::Reset(offset)) => Err(Interruption::Reset(offset)),
                    Err(Surprise::EndsAt(end)) => {
                        self.source = Source::Rewinding(
                            rewind(self.seat.clone(), end, self.last_stored()).boxed_local(),
                        );
                        Ok(true)
                    }
                }
            }
            Source::Rewinding(rewind) => {
                let Poll::Ready(offset) = rewind.poll_unpin(cx) else { return Ok(false) };
                self.source = Source::Rewound(offset);
                Ok(true)
            }
            Source::Rewound(offset) if self.backlog.window().len() == 0 => {
                self.seat.landmark.take();
                Err(Interruption::PastTheEnd(*offset))
            }
            Source::Rewound(_) | Source::Draining => Ok(false),
        }
    }

    fn accept(&mut self, offsets: Range<u64>, delivery: Option<Delivery>, now: Instant) {
        let Some(Delivery { messages, charge }) = delivery else {
            return self.backlog.pass(offsets.end);
        };
        if let Some(last) = messages.last() {
            // Only a check against the master moves the count on.
            let first = || self.seat.group.client.connection_changes(self.seat.queue.broker());
            let connections = self.seat.landmark.get().map_or_else(first, |it| it.connections);
            self.seat.landmark.set(Some(Landmark {
                offset: last.offset(),
                stored_at: last.stored_at(),
                connections,
            }));
        }
        let (seat, count) = (&*self.seat, messages.len());
        let fresh = messages.into_iter().filter(|message| offsets.contains(&message.offset()));
        let routed = fresh.filter_map(|message| {
            let destination = seat.group.router.route(seat.filter(), &message)?;
            if let Destination::Nowhere(_) = destination {
                seat.unroutable.increment(1);
            }
            Some((message, destination))
        });
        self.backlog.receive(routed, count, charge, offsets.end, now);
        seat.group.router.note_passed(seat.filter(), offsets.end.saturating_sub(offsets.start));
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.report_shed(Instant::now());
        self.seat.group.pool.end(self.epoch);
    }
}

/// Where to go on in a queue that now ends at `end`.
///
/// New messages may already have taken the offsets of the lost ones, and time tells them apart.
async fn rewind(seat: Rc<Seat>, end: u64, last_stored: Option<SystemTime>) -> u64 {
    let Some(time) = last_stored else { return end };
    let search = async |_| seat.group.client.search_offset(&seat.queue, time).await;
    seat.persist("find where the queue goes on", Some(end), search).await.min(end)
}
