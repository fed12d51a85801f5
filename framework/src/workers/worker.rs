//! One task that makes handler calls, one after another.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use futures::FutureExt;
use futures::future::poll_immediate;
use tokio::sync::Semaphore;
use tokio::task::{coop, yield_now};
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use tracing::{Instrument, Span};

use super::inflate::Fitting;
use super::shared::{Shared, Signals};
use super::time_slice::TimeSlice;
use crate::flow::scheduler::Call;
use crate::handler::returns::Answer;
use crate::middleware::SpareVisit;
use crate::outcome::{Verdict, Verdicts};
use crate::{Message, Outcome, Reply, otel};

/// How often a call that waits to begin looks whether its queue has been paused or drained.
const PERMIT_CHECK: Duration = Duration::from_millis(100);
/// Waiting this long to begin is worth a warning.
const LONG_WAIT: Duration = Duration::from_secs(60);
const DONE: Verdicts = Verdicts::All(Verdict::Returned(Outcome::Done));
const NOT_CALLED: Verdicts = Verdicts::All(Verdict::Interrupted);

pub(super) struct Worker {
    pool: Arc<Shared>,
    /// Its place among the pool's.
    number: usize,
    signals: Arc<Signals>,
    call: Call,
    /// Those of `call`. They are kept here, since passing them on costs a quick call too much.
    verdicts: Verdicts,
    slice: TimeSlice,
    /// Kept between calls: moving a timer to a later time takes no lock.
    timer: Option<Pin<Box<Sleep>>>,
    spare: SpareVisit,
    /// Of the queues with news, to be woken outside the lock.
    wakers: Vec<Waker>,
}

enum Next {
    /// A `quick` call is expected not to wait, so no other worker may be awake.
    Call {
        started: Instant,
        quick: bool,
    },
    /// The other tasks of the runtime have their turn first.
    Yield,
    Idle,
    Exit,
}

impl Worker {
    pub fn new(pool: Arc<Shared>, number: usize, signals: Arc<Signals>) -> Self {
        Self {
            pool,
            number,
            signals,
            call: Call::default(),
            verdicts: NOT_CALLED,
            slice: TimeSlice::default(),
            timer: None,
            spare: SpareVisit::default(),
            wakers: Vec::new(),
        }
    }

    pub async fn run(mut self) {
        let (mut finished, mut now) = (None, Instant::now());
        loop {
            match self.exchange(finished.take(), now) {
                Next::Call { started, quick } => {
                    self.slice.call_starts(started);
                    let time = match &self.pool.handlers[self.call.handler].permits {
                        None if self.call.messages.iter().all(Message::is_plain_and_sound) => {
                            started..self.make_call(started, quick).await
                        }
                        // It is boxed, so that other calls do not pay for the size of its future.
                        permits => {
                            Box::pin(self.prepare_and_call(permits.clone(), started, quick)).await
                        }
                    };
                    now = time.end;
                    finished = Some(time);
                    // A paused clock never ends a slice, so there tokio's budget does. With none
                    // left, this would yield before the call is reported.
                    if now == started && coop::has_budget_remaining() {
                        coop::consume_budget().await;
                    }
                }
                Next::Yield => {
                    yield_now().await;
                    now = Instant::now();
                }
                Next::Idle => {
                    self.slice.end();
                    self.spare = SpareVisit::default();
                    self.signals.wake.notified().await;
                    now = Instant::now();
                }
                Next::Exit => return,
            }
        }
    }

    /// Reports the call that has finished, if any, and takes the next, under one lock.
    #[inline(always)]
    fn exchange(&mut self, finished: Option<Range<Instant>>, now: Instant) -> Next {
        let mut state = self.pool.state.lock();
        match finished {
            Some(time) => {
                if state.scheduler.finish(&mut self.call, &self.verdicts, time) {
                    self.pool.quieted.notify_waiters();
                }
            }
            None => (state.waking, state.waking_since) = (state.waking.saturating_sub(1), now),
        }
        let next = if state.closed {
            Next::Exit
        } else if self.slice.must_yield(&mut state.overruns, now) {
            if state.waking == 0 {
                state.waking_since = now;
            }
            state.waking += 1;
            Next::Yield
        } else if state.scheduler.start(&mut self.call, now) {
            Next::Call { started: now, quick: state.scheduler.wakeups.is_quick() }
        } else {
            state.idle.push(self.signals.clone());
            Next::Idle
        };
        state.calls[self.number] = matches!(next, Next::Call { .. }).then_some((
            self.call.handler,
            now,
            self.call.timeout,
        ));
        if !state.scheduler.wakers.is_empty() {
            self.wakers.append(&mut state.scheduler.wakers);
            drop(state);
            self.wakers.drain(..).for_each(Waker::wake);
        }
        self.verdicts = NOT_CALLED;
        next
    }

    /// Makes a call that needs a database connection, or has bodies that are not plain and sound.
    /// Waiting for a connection is no part of its time.
    async fn prepare_and_call(
        &mut self,
        permits: Option<Arc<Semaphore>>,
        mut started: Instant,
        quick: bool,
    ) -> Range<Instant> {
        let Some(permits) = permits else { return self.inflate_and_call(started, quick).await };
        let mut permit = permits.try_acquire().ok();
        if permit.is_none() {
            before_waiting(&self.pool, &mut self.slice, quick);
            let reason = "other calls hold all the connections that the database's pool can spare";
            permit =
                self.wait_for("a connection", reason, permits.acquire()).await.and_then(Result::ok);
            started = Instant::now();
            if permit.is_none() {
                return started..started;
            }
            self.slice.call_starts(started);
        }
        match self.call.messages.iter().all(Message::is_plain_and_sound) {
            true => started..self.make_call(started, quick).await,
            false => self.inflate_and_call(started, quick).await,
        }
    }

    /// Makes a call that has compressed or damaged bodies. They are inflated only while it runs.
    async fn inflate_and_call(&mut self, mut started: Instant, quick: bool) -> Range<Instant> {
        let Call { messages, left_out, batch_bytes, handler, .. } = &mut self.call;
        let fitting = Fitting::inflate(messages, *batch_bytes, self.pool.body_memory());
        left_out.extend(messages.drain(fitting.as_ref().map_or(1, Fitting::count)..));
        let mut fitting = match fitting {
            Ok(fitting) => fitting,
            Err(defect) => {
                let verdict = Verdict::Damaged(defect);
                self.pool.meters[*handler].of(&messages[0]).count_failure(&verdict);
                self.verdicts = Verdicts::All(verdict);
                return started..Instant::now();
            }
        };
        if fitting.reservation.is_none() {
            before_waiting(&self.pool, &mut self.slice, quick);
            let reason =
                "the decompressed bodies of running calls fill their part of `client.memory`";
            let reserving = fitting.reserve(self.pool.body_memory());
            fitting.reservation = self.wait_for("memory", reason, reserving).await;
            started = Instant::now();
            if fitting.reservation.is_none() {
                return started..started;
            }
            self.slice.call_starts(started);
            fitting.inflate_reserved(&self.call.messages);
        }
        let ended = self.make_call(Instant::now(), quick).await;
        self.call.messages.iter_mut().for_each(Message::deflate);
        self.spare = SpareVisit::default();
        drop(fitting);
        // The scheduler counts the inflating too, since that is work for more workers to share.
        started..ended
    }

    /// `None` if the call may no longer begin, for example because its queue was paused meanwhile.
    async fn wait_for<T>(
        &self,
        what: &str,
        reason: &str,
        need: impl Future<Output = T>,
    ) -> Option<T> {
        // The wait is no part of the call, so it must not look like a call that hangs.
        self.pool.state.lock().calls[self.number] = None;
        let is_withdrawn = async {
            let mut warn_at = Some(Instant::now() + LONG_WAIT);
            while self.pool.state.lock().scheduler.may_begin(&self.call, Instant::now()) {
                if warn_at.take_if(|time| *time <= Instant::now()).is_some() {
                    tracing::warn!(group = self.pool.group, reason, "a call waits for {what}");
                }
                sleep(PERMIT_CHECK).await;
            }
        };
        let gained = tokio::select! {
            biased;
            () = is_withdrawn => return None,
            gained = need => gained,
        };
        let (mut state, now) = (self.pool.state.lock(), Instant::now());
        state.calls[self.number] = Some((self.call.handler, now, self.call.timeout));
        state.scheduler.may_begin(&self.call, now).then_some(gained)
    }

    /// Sets the call's verdicts and records it. Gives the time at which it ended.
    async fn make_call(&mut self, started: Instant, quick: bool) -> Instant {
        // The panic is caught outside the timeout, which also catches one in a `Drop`.
        let span = otel::may_trace_calls().then(|| self.span());
        let answer = {
            let invoking = pin!(self.invoke(started, quick, span.as_ref()));
            AssertUnwindSafe(invoking).catch_unwind().await
        };
        let mut answer = answer.unwrap_or_else(|panic| Verdict::from_panic(&*panic).into());
        if answer.is_done() {
            self.verdicts = DONE;
        } else {
            let span = span.unwrap_or_else(Span::none);
            match answer.take_reply() {
                Some(reply) => {
                    Box::pin(self.send_reply(reply, quick).instrument(span)).await;
                    self.verdicts = answer.into_parts().0;
                }
                None => self.take_verdicts(answer.into_parts().0, &span),
            }
        }
        let ended = Instant::now();
        self.pool.record(&self.call, &self.verdicts, ended - started);
        ended
    }

    fn take_verdicts(&mut self, verdicts: Verdicts, span: &Span) {
        otel::finish(span, &verdicts);
        if verdicts.as_slice().iter().any(Verdict::is_failure) {
            let chain = &self.pool.handlers[self.call.handler];
            let keys = self.call.messages.iter().map(|it| chain.key_of(it).map(String::from));
            self.call.keys = keys.collect();
        }
        self.verdicts = verdicts;
    }

    /// It runs outside the call's timeout, so that a slow broker does not make the work repeat.
    async fn send_reply(&mut self, reply: Reply, quick: bool) {
        before_waiting(&self.pool, &mut self.slice, quick);
        let (Some(replies), [request]) = (self.pool.replies.get(), &*self.call.messages) else {
            return;
        };
        let handler = self.pool.handlers[self.call.handler].handler().name();
        tokio::select! {
            biased;
            () = replies.send(handler, request, reply) => {}
            () = cancelled(&self.pool, &self.signals, &self.call) => {}
        }
    }

    async fn invoke(&mut self, started: Instant, quick: bool, span: Option<&Span>) -> Answer {
        let timeout = self.call.timeout;
        let (chain, deadline) = (&self.pool.handlers[self.call.handler], started + timeout);
        let entered = span.map(Span::enter);
        let mut running = chain.call(&self.call.messages, deadline, &mut self.spare);
        // This never waits, so the span is left before any other task runs.
        if let Some(answer) = poll_immediate(&mut running).await {
            return answer;
        }
        drop(entered);
        let running = running.instrument(span.cloned().unwrap_or_else(Span::none));
        before_waiting(&self.pool, &mut self.slice, quick);
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        timer.as_mut().reset(deadline);
        tokio::select! {
            biased;
            () = cancelled(&self.pool, &self.signals, &self.call) => Verdict::Interrupted.into(),
            answer = running => answer,
            // A handler that uses up the task's budget at every poll must time out all the same.
            () = coop::unconstrained(timer) => Verdict::TimedOut(timeout).into(),
        }
    }

    fn span(&self) -> Span {
        let handler = self.pool.handlers[self.call.handler].handler().name();
        otel::process(&self.pool.group, handler, &self.call.messages)
    }
}

/// Tells the other workers what they need to know when a call is about to wait.
fn before_waiting(pool: &Shared, slice: &mut TimeSlice, quick: bool) {
    if quick {
        pool.wake_more_workers();
    }
    if slice.is_used_up(Instant::now()) {
        slice.end_late(&mut pool.state.lock().overruns);
    } else {
        slice.end();
    }
}

/// Ends when one of the call's epochs has ended.
async fn cancelled(pool: &Shared, signals: &Signals, call: &Call) {
    loop {
        signals.cancel.notified().await;
        if pool.state.lock().scheduler.is_cancelled(call) {
            return;
        }
    }
}

impl Drop for Worker {
    /// While the pool lives, only the shutdown of its runtime drops a worker.
    fn drop(&mut self) {
        self.pool.state.lock().closed = true;
        self.pool.closed.cancel();
        if !self.call.messages.is_empty() {
            let now = Instant::now();
            self.exchange(Some(now..now), now);
        }
    }
}
