//! The actor of one queue: it finds where to start, runs, commits, and drains when told to.
//!
//! A [`QueueEpoch`] pulls and dispatches. A reset replaces that and keeps the [`QueuePosition`], for which
//! the [`Verifier`] and the [`Committer`] make the requests.

mod committer;
mod context;
mod epoch;
mod hand_backs;
mod orders;
mod puller;
mod reads;
mod reread;
mod status;
mod verifier;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::committer::Committer;
use self::context::QueueContext;
pub use self::context::TopicState;
use self::epoch::QueueEpoch;
use self::reread::{Rereads, Widening};
use self::verifier::Verifier;
use super::command::{Refusal, Replies, Setup};
use super::drive::{Alarm, Driven, Driver, earliest};
use crate::ShortfallKind;
use crate::backoff::Backoff;
use crate::flow::backlog::Backlog;
use crate::flow::control::Controls;
use crate::flow::fate::{Fate, Order, Query, Sighting};
use crate::flow::health::Report;
use crate::flow::position::QueuePosition;
use crate::flow::resets::PendingResets;
use crate::flow::scheduler::Permit;
use crate::telemetry::QueueMeters;
use crate::{Message, MessageQueue};

/// The pauses between tries of a request that must succeed in the end.
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(3));

pub enum Command {
    Permit(Permit),
    /// Finish what has begun, commit, and stop.
    Drain,
    /// Obey these from now on.
    Apply(Arc<Controls>, Replies<()>),
    /// Take the queue's reset from the pending ones, then answer.
    Reset(Replies<()>),
    /// What the other members take may have changed.
    MembersChanged,
    /// The queue may have another master or another broker.
    ServersChanged,
    /// Store the progress so far, then answer.
    Commit(oneshot::Sender<()>),
    /// Answer with the status, and with what hangs.
    Report(Replies<Report>),
    /// Answer an operator's question about single messages.
    LookFor(Arc<Query>, Replies<Sighting>),
    /// Carry out an operator's order, with the message's body if that had to be read again.
    Obey(Box<Order>, Option<Message>, Replies<Result<Fate, Refusal>>),
}

impl actix::Message for Command {
    type Result = ();
}

enum Stage {
    /// Reading the stored offset.
    Locating(LocalBoxFuture<'static, QueuePosition>),
    /// About to epoch, once cancelled calls are over.
    Settling(LocalBoxFuture<'static, ()>),
    Running(Box<QueueEpoch>),
    /// Making the last commit, until this time.
    Closing(Instant),
}

pub struct ProcessQueue {
    context: Rc<QueueContext>,
    resets: Rc<RefCell<PendingResets>>,
    permit: Permit,
    stage: Stage,
    /// `None` while it is being located.
    position: Option<QueuePosition>,
    verifier: Verifier,
    committer: Committer,
    rereads: Rereads,
    drain_deadline: Option<Instant>,
    /// In a drain with gaps: whether the next owner can use a record of them.
    members_read_gaps: Option<LocalBoxFuture<'static, bool>>,
    alarm: Alarm,
    paused: bool,
    /// Each waits until the store holds its offset.
    awaited_commits: Vec<(u64, oneshot::Sender<()>)>,
    meters: QueueMeters,
}

impl ProcessQueue {
    /// The stored offset is read after `ready`.
    pub fn new(
        setup: Setup,
        topic: Rc<TopicState>,
        queue: MessageQueue,
        permit: Permit,
        ready: impl Future<Output = ()> + 'static,
    ) -> Self {
        let (group, resets) = (&setup.group, setup.resets.clone());
        group.client.pass_on_stored(group.name(), &queue);
        group.meters.queues.increment(1);
        group.meters.queues_gained.increment(1);
        let meters = QueueMeters::new(group.name(), &queue);
        let context = Rc::new(QueueContext::new(setup, topic, queue));
        let locating = context.clone();
        let locate = async move {
            ready.await;
            locating.prepare().await
        };
        Self {
            context,
            resets,
            permit,
            stage: Stage::Locating(locate.boxed_local()),
            position: None,
            verifier: Verifier::default(),
            committer: Committer::default(),
            rereads: Rereads::default(),
            drain_deadline: None,
            members_read_gaps: None,
            alarm: Alarm::default(),
            paused: false,
            awaited_commits: Vec::new(),
            meters,
        }
    }

    /// What the lock and the operator allow together.
    fn call_permit(&self) -> Permit {
        if self.paused { Permit::Suspended } else { self.permit }
    }

    fn refresh(&mut self, now: Instant) {
        let QueueContext { controls, queue, .. } = &*self.context;
        self.paused = controls.borrow().pauses.covers(queue)
            || (queue.is_logical() && self.context.is_paused_on_broker());
        let permit = self.call_permit();
        if let Stage::Running(epoch) = &mut self.stage {
            epoch.refresh(permit);
        }
        let Some(position) = &mut self.position else { return };
        position.tune(self.context.position_settings());
        let reset = self.resets.borrow_mut().take(&self.context.queue);
        if let Some(offset) = reset {
            self.reset(offset, now);
        }
    }

    /// Takes over the latest knowledge of what the other members take.
    fn follow_coverage(&mut self) {
        let latest = self.context.peers.coverage();
        let known = self.context.coverage.replace(latest.clone());
        if Rc::ptr_eq(&known, &latest) {
            return;
        }
        let has_narrowed = known.interests().any(|old| latest.interests().all(|new| new != old));
        if let (Stage::Running(epoch), Some(position)) = (&mut self.stage, &self.position) {
            epoch.follow_coverage(has_narrowed.then(|| known.clone()), position.received());
        }
        if latest.exceeds(&known, self.context.queue.topic())
            && let Some(thinned) = self.position.as_mut().and_then(QueuePosition::take_thinned)
        {
            self.rereads.add(thinned, Widening { known, latest });
        }
    }

    fn await_commit(&mut self, done: oneshot::Sender<()>, now: Instant) {
        let Some(position) = &mut self.position else { return done.send(()).unwrap_or_default() };
        if let Stage::Running(epoch) = &mut self.stage {
            epoch.collect(position, now);
        }
        self.awaited_commits.push((position.offset(), done));
        position.hurry(now);
    }

    /// Drops whatever is buffered or running, and goes on from the position.
    fn restart(&mut self, now: Instant) {
        let context = self.context.clone();
        let quiet = async move {
            if context.group.is_ordered() {
                context.group.pool.quiet(&context.queue).await;
            }
        };
        self.stage = Stage::Settling(quiet.boxed_local());
        if self.drain_deadline.is_some() {
            self.close(now);
        }
    }

    fn reset(&mut self, offset: u64, now: Instant) {
        let (QueueContext { group, queue, .. }, Some(position)) =
            (&*self.context, &mut self.position)
        else {
            return;
        };
        let from = position.offset();
        queue_event!(warn, group, queue, offset, from, "the offset was reset from outside");
        position.reset(offset, now);
        self.rereads = Rereads::default();
        self.restart(now);
    }

    fn close(&mut self, now: Instant) {
        self.stage = Stage::Closing(now + self.context.group.client.plan().request_timeout * 2);
        self.position.iter_mut().for_each(|position| position.close(now));
    }

    fn drain(&mut self, ctx: &mut Context<Self>, now: Instant) {
        self.drain_deadline.get_or_insert(now + self.context.plan().drain_timeout);
        match (&mut self.stage, &mut self.position) {
            (Stage::Locating(_), _) | (_, None) => ctx.stop(),
            (Stage::Settling(_), _) => self.close(now),
            (Stage::Running(epoch), Some(position)) => {
                epoch.drain(now);
                // A Java member that has just joined reads the offset without waiting for anyone.
                if !position.has_record() {
                    position.hurry(now);
                }
            }
            (Stage::Closing(_), _) => {}
        }
    }

    /// Moves the current stage on. True if anything happened.
    fn advance(
        &mut self,
        ctx: &mut Context<Self>,
        cx: &mut task::Context<'_>,
        now: Instant,
    ) -> bool {
        let (QueueContext { group, queue, .. }, permit) = (&*self.context, self.call_permit());
        match (&mut self.stage, &mut self.position) {
            (Stage::Locating(locate), _) => {
                let Poll::Ready(position) = locate.poll_unpin(cx) else { return false };
                queue_event!(
                    debug,
                    group,
                    queue,
                    offset = position.stored(),
                    "took over the queue"
                );
                self.position = Some(position);
                self.restart(now);
                self.refresh(now);
            }
            (_, None) => return false,
            (Stage::Settling(quiet), Some(position)) => {
                if quiet.poll_unpin(cx).is_pending() {
                    return false;
                }
                position.end_rewind();
                let mut epoch = QueueEpoch::new(self.context.clone(), position, permit, now);
                epoch.refresh(permit);
                self.stage = Stage::Running(Box::new(epoch));
            }
            (Stage::Running(epoch), Some(position)) => {
                let busy = match epoch.step(position, cx, permit.allows(now), self.paused, now) {
                    Ok(busy) => busy,
                    Err(reset) => {
                        self.reset(reset, now);
                        return true;
                    }
                };
                epoch.measure(&self.meters, self.paused, now);
                let Some(deadline) = self.drain_deadline else {
                    // What is buffered is finished first, since the broker may no longer have it.
                    if position.is_rewinding()
                        && let Some(leftovers) = epoch.leftovers(now)
                    {
                        self.rereads.rescue(&self.context, position.received(), leftovers);
                        self.restart(now);
                        return true;
                    }
                    return busy;
                };
                let is_recorded = |backlog: &Backlog, cx: &mut task::Context<'_>| {
                    let ask = || self.context.clone().members_read_gaps().boxed_local();
                    let answer = self.members_read_gaps.get_or_insert_with(ask).poll_unpin(cx);
                    answer.map(|all| {
                        all && backlog.knows_its_gaps() && position.can_record(&backlog.gaps())
                    })
                };
                let may_call = !self.paused && !position.is_rewinding();
                if !epoch.is_drained(is_recorded, may_call.then_some(deadline), cx, now) {
                    let is_hurried =
                        self.context.controls.borrow().is_hurried || group.pool.is_closed();
                    if now < deadline && !is_hurried {
                        return busy;
                    }
                    let (offset, repeats) = (position.offset(), epoch.running() + epoch.leaving());
                    if repeats > 0 {
                        let what = "the drain timed out; messages will repeat";
                        queue_event!(warn, group, queue, offset, repeats, "{what}");
                        group.fall_short(
                            ShortfallKind::TimedOut,
                            Some(queue),
                            format_args!("the drain timed out, and {repeats} messages will repeat"),
                        );
                    }
                }
                position.set_gaps(epoch.backlog.gaps());
                self.close(now);
            }
            (&mut Stage::Closing(deadline), Some(position)) => {
                let offset = position.offset();
                if position.is_stored() && self.rereads.is_idle() {
                    let repeats = position.unrecorded();
                    if repeats > 0 {
                        let cause = "the store has no record of what is finished beyond an unfinished message";
                        queue_event!(
                            warn,
                            group,
                            queue,
                            offset,
                            repeats,
                            "{cause}; messages will repeat"
                        );
                        group.fall_short(
                            ShortfallKind::NotStored,
                            Some(queue),
                            format_args!("{cause}, and up to {repeats} messages will repeat"),
                        );
                    }
                    queue_event!(debug, group, queue, offset, "handed over the queue");
                } else if now >= deadline {
                    let trouble = self.verifier.trouble.text().or(self.committer.trouble.text());
                    let reason = trouble.unwrap_or("the store has not answered");
                    queue_event!(
                        warn,
                        group,
                        queue,
                        offset,
                        reason,
                        "the last commit failed; messages will repeat"
                    );
                    group.fall_short(
                        ShortfallKind::NotStored,
                        Some(queue),
                        format_args!("offset {offset} was not committed: {reason}"),
                    );
                } else {
                    return false;
                }
                ctx.stop();
            }
        }
        true
    }

    /// True if anything happened that the rest of the actor has to act on.
    fn commit(&mut self, cx: &mut task::Context<'_>, now: Instant) -> bool {
        let Some(position) = &mut self.position else { return false };
        let has_reread = self.rereads.poll(&self.context, position, cx);
        loop {
            if self.permit.allows(now) {
                self.committer.start(&self.context, position, now);
            }
            let Poll::Ready(foreign) = self.committer.poll(&self.context, position, cx, now) else {
                return has_reread;
            };
            match foreign {
                // It is the next owner's or an operator's, and either must stand.
                Some(_) if self.drain_deadline.is_some() => position.stand_down(),
                Some(offset) => self.reset(offset, now),
                // A commit is several requests, and only its end is worth a whole step.
                None if position.is_committing() && position.may_pull() => continue,
                None => {}
            }
            return true;
        }
    }

    /// True if anything happened.
    fn verify(&mut self, cx: &mut task::Context<'_>, now: Instant) -> bool {
        let Some(position) = &mut self.position else { return false };
        let Poll::Ready(checked) = self.verifier.poll(&self.context, position, cx, now) else {
            return false;
        };
        // The check may have found a new member, and then it does not vouch for what was thinned.
        self.follow_coverage();
        let Some(position) = &mut self.position else { return true };
        if let Some(offset) = self.verifier.conclude(&self.context, position, checked, now) {
            self.reset(offset, now);
        }
        true
    }
}

impl Actor for ProcessQueue {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        #[cfg(all(test, feature = "testing"))]
        self.context.group.faults.register(crate::actors::faults::Level::ProcessQueue, ctx);
        self.refresh(Instant::now());
        ctx.spawn(Driver);
    }
}

impl Handler<Command> for ProcessQueue {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        let now = Instant::now();
        match command {
            Command::Permit(permit) => {
                self.permit = permit;
                self.refresh(now);
            }
            Command::Apply(controls, _done) => {
                self.context.controls.replace(controls);
                self.refresh(now);
            }
            Command::Reset(done) => {
                self.refresh(now);
                done.send([()]);
            }
            // Every step follows the coverage, and mail causes a step.
            Command::MembersChanged => {}
            Command::ServersChanged => {
                if self.context.follow_master() {
                    self.position.iter_mut().for_each(|position| position.forget_failures(now));
                    self.refresh(now);
                }
            }
            Command::Commit(done) => self.await_commit(done, now),
            Command::Report(replies) => {
                let (status, hang) = self.report(now);
                replies.send([Report::Queue(status)].into_iter().chain(hang.map(Report::Hang)));
            }
            Command::LookFor(query, replies) => replies.send(self.look_for(&query, now)),
            Command::Obey(order, again, replies) => {
                replies.send([self.obey(&order, again.as_ref(), now)]);
            }
            Command::Drain => self.drain(ctx, now),
        }
    }
}

impl Driven for ProcessQueue {
    fn step(&mut self, ctx: &mut Context<Self>, cx: &mut task::Context<'_>) -> bool {
        #[cfg(all(test, feature = "testing"))]
        if self.context.group.faults.is_hung(crate::actors::faults::Level::ProcessQueue) {
            return false;
        }
        let now = Instant::now();
        if let Some(position) = &mut self.position {
            position.observe_connection(self.context.connection(), now);
        }
        self.follow_coverage();
        let advanced = self.advance(ctx, cx, now);
        if ctx.state().stopping() {
            return false;
        }
        let busy = advanced | self.commit(cx, now) | self.verify(cx, now);
        self.meters.buffered.set(self.context.account.used() as f64);
        let stored = self.position.as_ref().and_then(QueuePosition::surely_stored);
        let is_over = |(offset, done): &mut (u64, oneshot::Sender<()>)| {
            Some(*offset) <= stored || done.is_closed()
        };
        for (_, done) in self.awaited_commits.extract_if(.., is_over) {
            let _ = done.send(());
        }
        let stage_due = match &self.stage {
            Stage::Running(epoch) => earliest([epoch.next_due(), self.drain_deadline]),
            Stage::Closing(deadline) => Some(*deadline),
            Stage::Locating(_) | Stage::Settling(_) => None,
        };
        let position_due =
            self.position.as_ref().and_then(|position| position.next_due(self.permit.allows(now)));
        busy || self.alarm.poll(earliest([stage_due, position_due]), cx)
    }
}

impl Drop for ProcessQueue {
    fn drop(&mut self) {
        let QueueContext { group, queue, .. } = &*self.context;
        if let Some(offset) = self.position.as_ref().and_then(QueuePosition::unstored_reset) {
            self.resets.borrow_mut().give_back(queue, offset);
        }
        group.client.forget_stored(group.name(), queue);
        group.meters.queues.decrement(1);
    }
}
