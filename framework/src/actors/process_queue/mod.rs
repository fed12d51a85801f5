//! The actor of one queue: it finds where to start, runs, commits, and drains when told to.
//!
//! While it runs, a [`Run`] pulls and dispatches. A reset replaces that and keeps the [`Committer`].

mod committer;
mod puller;
mod returns;
mod run;

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::Duration;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use metrics::{Gauge, gauge};
use tokio::time::{Instant, sleep};

use self::committer::Committer;
use self::run::{Interruption, Run};
use super::Group;
use super::drive::{Alarm, Driven, Driver, earliest};
use crate::MessageQueue;
use crate::filter::TopicFilter;
use crate::flow::backoff::Backoff;
use crate::flow::memory::Account;
use crate::flow::scheduler::Permit;
use crate::flow::trouble::Trouble;

/// The pauses between tries of a request that must succeed in the end.
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(3));

pub enum Command {
    Permit(Permit),
    /// Finish what has begun, commit, and stop.
    Drain,
    /// An operator has moved the offset.
    Reset(u64),
}

impl actix::Message for Command {
    type Result = ();
}

/// What the parts of the actor share.
struct Seat {
    group: Rc<Group>,
    queue: MessageQueue,
    /// The place of the queue's topic among the router's.
    topic: usize,
    account: Account,
    /// Of finding the start, and of handing messages back.
    trouble: RefCell<Trouble>,
}

impl Seat {
    fn filter(&self) -> &TopicFilter {
        &self.group.router.topics()[self.topic]
    }

    /// Makes `attempt` until it succeeds. It is told for how long the attempts have failed.
    async fn persist<T, E: std::fmt::Display>(
        &self,
        what: &str,
        offset: Option<u64>,
        attempt: impl AsyncFn(Duration) -> Result<T, E>,
    ) -> T {
        let (mut backoff, began) = (RETRY, Instant::now());
        loop {
            match attempt(began.elapsed()).await {
                Ok(value) => {
                    self.trouble.borrow_mut().clear(Instant::now());
                    return value;
                }
                Err(error) => {
                    let cause = format_args!("cannot {what}: {error}");
                    if let Some(reason) = self.trouble.borrow_mut().fail(cause, Instant::now()) {
                        queue_event!(
                            warn,
                            self.group,
                            self.queue,
                            offset,
                            reason,
                            "cannot {what}; trying again"
                        );
                    }
                }
            }
            sleep(backoff.fail()).await;
        }
    }
}

enum Stage {
    /// Reading the stored offset. A reset that comes meanwhile waits for that.
    Locating {
        stored: LocalBoxFuture<'static, Option<u64>>,
        reset: Option<u64>,
    },
    /// About to run from `offset`, once cancelled calls are over.
    Settling {
        offset: u64,
        quiet: LocalBoxFuture<'static, ()>,
    },
    Running(Box<Run>),
    /// Making the last commit.
    Closing {
        offset: u64,
        deadline: Instant,
    },
}

pub struct ProcessQueue {
    seat: Rc<Seat>,
    permit: Permit,
    stage: Stage,
    committer: Committer,
    drain_deadline: Option<Instant>,
    alarm: Alarm,
    lag: Gauge,
    buffered: Gauge,
}

impl ProcessQueue {
    /// The stored offset is read after `ready`.
    pub fn new(
        group: Rc<Group>,
        queue: MessageQueue,
        permit: Permit,
        ready: impl Future<Output = ()> + 'static,
    ) -> Self {
        let labels = [
            ("group", group.name().to_owned()),
            ("topic", queue.topic().to_owned()),
            ("broker", queue.broker().escape_debug().to_string()),
            ("queue", queue.id().to_string()),
        ];
        let topics = group.router.topics();
        let topic = topics.iter().position(|topic| topic.name() == queue.topic());
        let topic = topic.expect("only queues of the router's topics are allocated");
        let (account, trouble) = (group.budget.open(), RefCell::default());
        let seat = Rc::new(Seat { group, queue, topic, account, trouble });
        let committer = Committer::new(seat.clone());
        let locating = seat.clone();
        let locate = async move {
            let Seat { group, queue, .. } = &*locating;
            ready.await;
            locating
                .persist("read the stored offset", None, async |_| group.starts.locate(queue).await)
                .await
        };
        Self {
            seat,
            permit,
            stage: Stage::Locating { stored: locate.boxed_local(), reset: None },
            committer,
            drain_deadline: None,
            alarm: Alarm::default(),
            lag: gauge!("rocketmq_consumer_lag_messages", &labels),
            buffered: gauge!("rocketmq_consumer_buffered_bytes", &labels),
        }
    }

    /// The offset that is safe to commit.
    fn position(&self) -> Option<u64> {
        match &self.stage {
            Stage::Locating { .. } => None,
            Stage::Running(run) => Some(run.committable()),
            Stage::Settling { offset, .. } | Stage::Closing { offset, .. } => Some(*offset),
        }
    }

    /// Drops whatever is buffered or running, and goes on from `offset`.
    fn move_to(&mut self, offset: u64, now: Instant) {
        let seat = self.seat.clone();
        let quiet = async move {
            if seat.group.is_ordered() {
                seat.group.pool.quiet(&seat.queue).await;
            }
        };
        self.stage = Stage::Settling { offset, quiet: quiet.boxed_local() };
        if self.drain_deadline.is_some() {
            self.close(offset, now);
        }
    }

    fn reset(&mut self, offset: u64, now: Instant) {
        if let Stage::Locating { reset, .. } = &mut self.stage {
            *reset = Some(offset);
            return;
        }
        let Seat { group, queue, .. } = &*self.seat;
        queue_event!(
            warn,
            group,
            queue,
            offset,
            from = self.position(),
            "the offset was reset from outside"
        );
        self.committer.expect(offset, now);
        self.move_to(offset, now);
    }

    fn close(&mut self, offset: u64, now: Instant) {
        let deadline = now + self.seat.group.client.plan().request_timeout * 2;
        self.stage = Stage::Closing { offset, deadline };
        self.committer.hurry(now);
    }

    fn drain(&mut self, ctx: &mut Context<Self>, now: Instant) {
        self.drain_deadline.get_or_insert(now + self.seat.group.plan.drain_timeout);
        match &mut self.stage {
            Stage::Locating { .. } => ctx.stop(),
            &mut Stage::Settling { offset, .. } => self.close(offset, now),
            Stage::Running(run) => {
                run.drain();
                // A Java member that has just joined reads the offset without waiting for anyone.
                self.committer.hurry(now);
            }
            Stage::Closing { .. } => {}
        }
    }

    /// Moves the current stage on. True if anything happened.
    fn advance(
        &mut self,
        ctx: &mut Context<Self>,
        cx: &mut task::Context<'_>,
        now: Instant,
    ) -> bool {
        let Seat { group, queue, .. } = &*self.seat;
        match &mut self.stage {
            &mut Stage::Locating { ref mut stored, reset } => {
                let Poll::Ready(stored) = stored.poll_unpin(cx) else { return false };
                queue_event!(debug, group, queue, offset = stored, "took over the queue");
                self.committer.begin(stored);
                self.move_to(stored.unwrap_or_default(), now);
                if let Some(offset) = reset {
                    self.reset(offset, now);
                }
            }
            Stage::Settling { offset, quiet } => {
                if quiet.poll_unpin(cx).is_pending() {
                    return false;
                }
                self.stage = Stage::Running(Box::new(Run::new(
                    self.seat.clone(),
                    *offset,
                    self.permit,
                    now,
                )));
            }
            Stage::Running(run) => {
                let busy = match run.step(cx, self.permit.allows(now), now) {
                    Ok(busy) => busy,
                    Err(interruption) => {
                        self.interrupt(interruption, now);
                        return true;
                    }
                };
                self.lag.set(run.lag() as f64);
                let Some(deadline) = self.drain_deadline else { return busy };
                if !run.is_drained() {
                    if now < deadline && !group.is_hurried() {
                        return busy;
                    }
                    let (offset, repeats) = (run.committable(), run.repeats());
                    queue_event!(
                        warn,
                        group,
                        queue,
                        offset,
                        repeats,
                        "the drain timed out; messages will repeat"
                    );
                    group.fall_short(format_args!(
                        "{queue}: the drain timed out, and {repeats} messages will repeat"
                    ));
                }
                let offset = run.committable();
                self.close(offset, now);
            }
            &mut Stage::Closing { offset, deadline } => {
                if self.committer.has_stored(offset) {
                    queue_event!(debug, group, queue, offset, "handed over the queue");
                } else if now >= deadline {
                    let reason = self.committer.trouble().unwrap_or("the store has not answered");
                    queue_event!(
                        warn,
                        group,
                        queue,
                        offset,
                        reason,
                        "the last commit failed; messages will repeat"
                    );
                    group.fall_short(format_args!(
                        "{queue}: offset {offset} was not committed: {reason}"
                    ));
                } else {
                    return false;
                }
                ctx.stop();
            }
        }
        true
    }

    fn interrupt(&mut self, interruption: Interruption, now: Instant) {
        match interruption {
            Interruption::Reset(offset) => self.reset(offset, now),
            Interruption::PastTheEnd(offset) => {
                let Seat { group, queue, .. } = &*self.seat;
                let back = self.position().unwrap_or_default().saturating_sub(offset);
                queue_event!(
                    warn,
                    group,
                    queue,
                    offset,
                    back,
                    "the offset was past the queue's end, and moves back"
                );
                self.move_to(offset, now);
            }
        }
    }

    /// True if anything happened.
    fn commit(&mut self, cx: &mut task::Context<'_>, now: Instant) -> bool {
        let offset = self.position().filter(|_| self.permit.allows(now));
        let Poll::Ready(foreign) = self.committer.poll(offset, cx, now) else { return false };
        match foreign {
            // It is the next owner's or an operator's, and either must stand.
            Some(_) if self.drain_deadline.is_some() => self.committer.stand_down(),
            Some(offset) => self.reset(offset, now),
            None => {}
        }
        true
    }
}

impl Actor for ProcessQueue {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Driver);
    }
}

impl Handler<Command> for ProcessQueue {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Permit(permit) => {
                self.permit = permit;
                if let Stage::Running(run) = &self.stage {
                    run.set_permit(permit);
                }
            }
            Command::Drain => self.drain(ctx, Instant::now()),
            Command::Reset(offset) => self.reset(offset, Instant::now()),
        }
    }
}

impl Driven for ProcessQueue {
    fn step(&mut self, ctx: &mut Context<Self>, cx: &mut task::Context<'_>) -> bool {
        let now = Instant::now();
        let advanced = self.advance(ctx, cx, now);
        if ctx.state().stopping() {
            return false;
        }
        let committed = self.commit(cx, now);
        self.buffered.set(self.seat.account.used() as f64);
        let stage_due = match &self.stage {
            Stage::Running(run) => earliest([run.next_due(), self.drain_deadline]),
            Stage::Closing { deadline, .. } => Some(*deadline),
            Stage::Locating { .. } | Stage::Settling { .. } => None,
        };
        let commit_due = self
            .position()
            .filter(|_| self.permit.allows(now))
            .and_then(|at| self.committer.next_due(at));
        advanced || committed || self.alarm.poll(earliest([stage_due, commit_due]), cx)
    }
}

impl Drop for ProcessQueue {
    fn drop(&mut self) {
        self.lag.set(0);
        self.buffered.set(0);
    }
}
