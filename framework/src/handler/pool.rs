//! A group's workers on the user's runtime, and the scheduler that they share with its queues.

use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::meters::HandlerMeters;
use super::worker::{Signals, Worker};
use super::{Handler, States};
use crate::MessageQueue;
use crate::config::{GroupPlan, Order};
use crate::flow::scheduler::{EpochId, Scheduler};
use crate::middleware::{Chain, Layers};

/// Dropping the pool ends its workers.
pub(crate) struct Pool(Arc<Shared>);

pub(super) struct Shared {
    pub group: String,
    pub ordered: bool,
    pub handlers: Vec<Bound>,
    pub states: States,
    pub floor: Mutex<Floor>,
    /// The last call of an ended epoch is over.
    pub quieted: Notify,
    /// The runtime has shut down.
    pub closed: CancellationToken,
    alarm_moved: Notify,
    runtime: Handle,
}

/// A handler as one group runs it.
pub(super) struct Bound {
    pub handler: Handler,
    /// `None` without middleware.
    pub chain: Option<Arc<Chain>>,
    pub meters: HandlerMeters,
}

pub(super) struct Floor {
    pub scheduler: Scheduler,
    workers: Vec<Arc<Signals>>,
    /// The last to fall idle is the first to be woken: its memory is still in the cache.
    pub idle: Vec<Arc<Signals>>,
    /// Workers that were woken or spawned and have not looked for a call yet.
    pub waking: usize,
    alarm: Option<Instant>,
    /// The pool was dropped, or the runtime has shut down.
    pub closed: bool,
}

impl Pool {
    /// `handlers` are in the order of the plan's.
    pub fn new(
        plan: &GroupPlan,
        handlers: Vec<Handler>,
        layers: &Layers,
        states: States,
        runtime: Handle,
    ) -> Self {
        let bound = handlers.into_iter().zip(&plan.handlers).map(|(handler, settings)| Bound {
            chain: layers.chain(plan, handler.name()),
            handler,
            meters: HandlerMeters::new(&plan.name, settings),
        });
        let floor = Floor {
            scheduler: Scheduler::new(plan),
            workers: Vec::new(),
            idle: Vec::new(),
            waking: 0,
            alarm: None,
            closed: false,
        };
        Self(Arc::new(Shared {
            group: plan.name.clone(),
            ordered: plan.order != Order::None,
            handlers: bound.collect(),
            states,
            floor: Mutex::new(floor),
            quieted: Notify::new(),
            closed: CancellationToken::new(),
            alarm_moved: Notify::new(),
            runtime,
        }))
    }

    pub fn meters(&self, handler: usize) -> &HandlerMeters {
        &self.0.handlers[handler].meters
    }

    /// Whether the handlers' runtime has shut down, so that no call will ever finish.
    pub fn is_closed(&self) -> bool {
        self.0.closed.is_cancelled()
    }

    pub async fn closed(&self) {
        self.0.closed.cancelled().await;
    }

    /// Uses the scheduler for something that makes no call startable.
    pub fn with<T>(&self, action: impl FnOnce(&mut Scheduler) -> T) -> T {
        action(&mut self.0.floor.lock().scheduler)
    }

    /// Uses the scheduler, then finds a worker for each call that can start.
    ///
    /// Workers are woken from here and never by each other: tokio would put the woken task behind
    /// its waker, where a handler that blocks its thread holds it up.
    pub fn feed(&self, now: Instant, action: impl FnOnce(&mut Scheduler)) {
        let mut floor = self.0.floor.lock();
        action(&mut floor.scheduler);
        if let Some(due) = floor.scheduler.next_due(now)
            && floor.alarm.is_none_or(|alarm| due < alarm)
        {
            floor.alarm = Some(due);
            self.0.alarm_moved.notify_one();
        }
        let wanted = floor.scheduler.startable(now).saturating_sub(floor.waking);
        if wanted == 0 || floor.closed {
            return;
        }
        floor.waking += wanted;
        let staying = floor.idle.len().saturating_sub(wanted);
        let woken = floor.idle.split_off(staying);
        let hired: Vec<Arc<Signals>> = (woken.len()..wanted).map(|_| Arc::default()).collect();
        floor.workers.extend(hired.iter().cloned());
        drop(floor);
        woken.iter().rev().for_each(|signals| signals.wake.notify_one());
        for signals in hired {
            self.0.runtime.spawn(Worker::new(self.0.clone(), signals).run());
        }
    }

    /// Ends `epoch` and cancels its calls.
    pub fn end(&self, epoch: EpochId) {
        let mut floor = self.0.floor.lock();
        if floor.scheduler.end(epoch) {
            floor.workers.iter().for_each(|signals| signals.cancel.notify_one());
        }
        drop(floor);
        // Withdrawing from a batch seals it, with other queues' messages inside.
        self.feed(Instant::now(), |_| ());
    }

    /// Waits until every cancelled call of `queue` has been dropped.
    pub async fn quiet(&self, queue: &MessageQueue) {
        loop {
            let quieted = pin!(self.0.quieted.notified());
            if self.with(|scheduler| scheduler.is_quiet(queue)) {
                return;
            }
            quieted.await;
        }
    }

    /// Starts the calls that fall due by time alone, such as a batch that is not full.
    pub async fn keep_time(&self) {
        loop {
            self.0.floor.lock().alarm = None;
            self.feed(Instant::now(), |_| ());
            loop {
                let (alarm, moved) = (self.0.floor.lock().alarm, self.0.alarm_moved.notified());
                match alarm {
                    Some(alarm) => {
                        if timeout_at(alarm, moved).await.is_err() {
                            break;
                        }
                    }
                    None => moved.await,
                }
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut floor = self.0.floor.lock();
        floor.closed = true;
        floor.workers.iter().for_each(|signals| signals.wake.notify_one());
    }
}

impl Floor {
    /// Moves the wakers of queues with news into `wakers`, to be woken outside the lock.
    pub fn take_wakers(&mut self, wakers: &mut Vec<Waker>) {
        wakers.append(&mut self.scheduler.wakers);
    }
}
