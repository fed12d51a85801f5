//! A group's workers on the user's runtime, and the scheduler that they share with its queues.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::StreamReader;
use super::inflate::{BodyMemory, Fitting};
use super::meters::HandlerMeters;
use super::replies::Replies;
use super::shared::{Observer, PoolState, Shared, Signals};
use super::turn::Turn;
use super::worker::Worker;
use crate::client::Client;
use crate::config::GroupPlan;
use crate::flow::scheduler::{Call, EpochId, Replay, Scheduler};
use crate::middleware::Chain;
use crate::outcome::{Verdict, Verdicts};
use crate::status::rough;
use crate::telemetry::ByTopic;
use crate::{Handler, Message, MessageQueue};

/// A call that outlasts its timeout by this much, or a worker that is not run for this long, hangs.
const HUNG_AFTER: Duration = Duration::from_secs(30);

/// Dropping the pool ends its workers.
pub(crate) struct Pool(Arc<Shared>);

impl Pool {
    /// `handlers` are in the order of the plan's.
    pub fn new(plan: &GroupPlan, handlers: Vec<Arc<Chain>>, runtime: Handle) -> Self {
        let state = PoolState {
            scheduler: Scheduler::new(plan, runtime.metrics().num_workers()),
            workers: Vec::new(),
            idle: Vec::new(),
            waking: 0,
            waking_since: Instant::now(),
            calls: Vec::new(),
            reader: None,
            overruns: Default::default(),
            alarm: None,
            closed: false,
        };
        Self(Arc::new(Shared {
            group: plan.name.clone(),
            handlers,
            meters: plan
                .handlers
                .iter()
                .map(|it| HandlerMeters::by_topic(&plan.name, it))
                .collect(),
            observers: OnceLock::new(),
            body_memory: OnceLock::new(),
            replies: OnceLock::new(),
            state: Mutex::new(state),
            quieted: Notify::new(),
            has_replays: Notify::new(),
            closed: CancellationToken::new(),
            look_again: Notify::new(),
            runtime,
        }))
    }

    pub fn meters(&self, handler: usize) -> &ByTopic<HandlerMeters> {
        &self.0.meters[handler]
    }

    /// Takes over what a reload has changed.
    pub fn tune(&self, plan: &GroupPlan) {
        self.0.handlers.iter().for_each(|chain| chain.tune(plan));
        self.feed(Instant::now(), |scheduler| scheduler.tune(plan));
    }

    /// Gives the pool what the app has only once it runs.
    pub fn attach(&self, observers: Vec<Observer>, body_memory: BodyMemory, client: &Client) {
        self.0.replies.get_or_init(|| Replies::new(client.clone(), self.0.group.clone()));
        self.0.body_memory.get_or_init(|| body_memory);
        self.0.observers.get_or_init(|| observers);
    }

    /// The name of a handler that can return a reply.
    pub fn replying_handler(&self) -> Option<&str> {
        self.0.handlers.iter().map(|chain| chain.handler()).find(|it| it.replies).map(Handler::name)
    }

    pub fn has_inbox(&self, handler: usize) -> bool {
        self.0.handlers.get(handler).is_some_and(|chain| chain.permits.is_some())
    }

    /// The way for a stream to take the calls of a pool that has no handlers.
    pub fn stream_reader(&self) -> StreamReader {
        StreamReader::new(self.0.clone())
    }

    /// What hangs here, if anything.
    pub fn hang(&self, now: Instant) -> Option<String> {
        let state = self.0.state.lock();
        let mut deadlines = state
            .calls
            .iter()
            .flatten()
            .map(|(handler, since, timeout)| (handler, *since + *timeout));
        if let Some((handler, deadline)) =
            deadlines.find(|(_, deadline)| now > *deadline + HUNG_AFTER)
        {
            let (name, late) = (self.0.handlers[*handler].handler().name(), rough(now - deadline));
            return Some(format!("a call of {name:?} timed out {late} ago, and blocks its thread"));
        }
        let waited = now.saturating_duration_since(state.waking_since);
        (state.waking > 0 && !state.closed && waited > HUNG_AFTER)
            .then(|| format!("the handlers' runtime has run no new call for {}", rough(waited)))
    }

    /// A turn in `queue`, if that runs here and has no call running.
    pub fn try_take_turn(&self, queue: &MessageQueue) -> Option<Turn> {
        let scheduler = &mut self.0.state.lock().scheduler;
        scheduler.idle_epoch(queue).map(|epoch| Turn::new(&self.0, scheduler, epoch))
    }

    /// Waits for a replay. The turn is one of the retry queue that it was read from.
    pub async fn next_replay(&self) -> (Replay, Turn) {
        loop {
            let next = self.with(|scheduler| {
                let replay = scheduler.replays.pop_front()?;
                Some((Turn::new(&self.0, scheduler, replay.epoch), replay))
            });
            match next {
                Some((turn, replay)) => return (replay, turn),
                None => self.0.has_replays.notified().await,
            }
        }
    }

    pub fn finish_replay(&self, replay: Replay, turn: Turn, verdict: Verdict, took: Duration) {
        let mut call = Call::default();
        (call.handler, call.messages) = (replay.handler, vec![replay.message]);
        if verdict != Verdict::Interrupted {
            self.0.record(&call, &Verdicts::All(verdict.clone()), took);
        }
        self.feed(Instant::now(), |it| it.finish_replay(replay.epoch, replay.ticket, verdict));
        drop(turn);
    }

    /// Calls a handler once, beside the scheduler and with no consequence.
    pub async fn call_directly(
        &self,
        handler: usize,
        message: Message,
        timeout: Duration,
        turn: Option<Turn>,
    ) -> Verdict {
        if self.0.handlers.is_empty() {
            return Verdict::Failed("a stream has no handler".to_owned());
        }
        let pool = self.0.clone();
        let call = async move {
            let permits = pool.handlers[handler].permits.as_ref();
            let _permit = OptionFuture::from(permits.map(|permits| permits.acquire())).await;
            let (mut messages, memory) = ([message], pool.body_memory());
            let mut fitting = match Fitting::inflate(&mut messages, usize::MAX, memory) {
                Ok(fitting) => fitting,
                Err(defect) => return Some(Verdict::Damaged(defect)),
            };
            if fitting.reservation.is_none() {
                fitting.reservation = Some(fitting.reserve(memory).await);
                fitting.inflate_reserved(&messages);
            }
            let (deadline, spare) = (Instant::now() + timeout, &mut Default::default());
            let answer =
                timeout_at(deadline, pool.handlers[handler].call(&messages, deadline, spare));
            Some(answer.await.map_or(Verdict::TimedOut(timeout), |it| it.into_parts().0.of(0)))
        };
        let call = self.0.runtime.spawn(async move {
            let Some(turn) = turn else { return call.await };
            tokio::select! {
                biased;
                () = turn.cancelled() => None,
                verdict = call => verdict,
            }
        });
        match AbortOnDropHandle::new(call).await.map_err(|error| error.try_into_panic()) {
            Ok(Some(verdict)) => verdict,
            Err(Ok(panic)) => Verdict::from_panic(&*panic),
            Ok(None) | Err(Err(_)) => Verdict::Interrupted,
        }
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
        let scheduler = &mut self.0.state.lock().scheduler;
        let result = action(scheduler);
        scheduler.wakers.drain(..).for_each(Waker::wake);
        result
    }

    /// Uses the scheduler, then finds a worker for each call that can start.
    ///
    /// Workers are woken from here and never by each other: tokio would put the woken task behind
    /// its waker, where a handler that blocks its thread holds it up.
    pub fn feed(&self, now: Instant, action: impl FnOnce(&mut Scheduler)) {
        let mut state = self.0.state.lock();
        action(&mut state.scheduler);
        state.scheduler.wakers.drain(..).for_each(Waker::wake);
        if !state.scheduler.replays.is_empty() {
            self.0.has_replays.notify_one();
        }
        if let Some(due) = state.scheduler.next_due(now)
            && state.alarm.is_none_or(|alarm| due < alarm)
        {
            state.alarm = Some(due);
            self.0.look_again.notify_one();
        }
        if state.closed {
            return;
        }
        if self.0.handlers.is_empty() {
            if state.scheduler.startable(now) > 0 {
                state.reader.take().into_iter().for_each(Waker::wake);
            }
            return;
        }
        let wanted = state.scheduler.workers_wanted(now).saturating_sub(state.waking);
        if wanted == 0 {
            return;
        }
        if state.waking == 0 {
            state.waking_since = now;
        }
        state.waking += wanted;
        let staying = state.idle.len().saturating_sub(wanted);
        let woken = state.idle.split_off(staying);
        let spawned: Vec<Arc<Signals>> = (woken.len()..wanted).map(|_| Arc::default()).collect();
        let first_spawned = state.workers.len();
        state.workers.extend(spawned.iter().cloned());
        state.calls.resize(first_spawned + spawned.len(), None);
        drop(state);
        woken.iter().rev().for_each(|signals| signals.wake.notify_one());
        for (number, signals) in (first_spawned..).zip(spawned) {
            self.0.runtime.spawn(Worker::new(self.0.clone(), number, signals).run());
        }
    }

    /// Ends `epoch` and cancels its calls.
    pub fn end(&self, epoch: EpochId) {
        let mut state = self.0.state.lock();
        if state.scheduler.end(epoch, Instant::now()) {
            state.workers.iter().for_each(|signals| signals.cancel.notify_one());
        }
        drop(state);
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

    /// Starts the calls that fall due by time alone, such as a batch that is not full, and those
    /// that wait behind a call that turned out not to be quick.
    pub async fn keep_time(&self) {
        self.0.state.lock().alarm = None;
        loop {
            self.feed(Instant::now(), |_| ());
            let (alarm, called) = (self.0.state.lock().alarm, self.0.look_again.notified());
            match alarm {
                Some(alarm) => {
                    if timeout_at(alarm, called).await.is_err() {
                        self.0.state.lock().alarm = None;
                    }
                }
                None => called.await,
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        state.reader.take().into_iter().for_each(Waker::wake);
        state.workers.iter().for_each(|signals| signals.wake.notify_one());
    }
}
