//! A stream's place in the pool: each message that it yields is a call, open until it is settled.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::time::Instant;

use super::shared::Shared;
use crate::flow::scheduler::Call;
use crate::outcome::{Verdict, Verdicts};
use crate::{Message, MessageQueue};

pub(crate) struct StreamReader {
    pool: Arc<Shared>,
    open: VecDeque<(Call, Instant)>,
}

impl StreamReader {
    pub(super) fn new(pool: Arc<Shared>) -> Self {
        Self { pool, open: VecDeque::new() }
    }

    /// The next message, or `None` once the group has ended.
    pub fn poll_next(&mut self, cx: &Context<'_>) -> Poll<Option<Message>> {
        loop {
            let now = Instant::now();
            let Some(call) = ready!(self.poll_call(cx, now)) else { return Poll::Ready(None) };
            // Only the reader's clone is inflated, so the reader decides how long that body lives.
            let message = call.messages[0].clone();
            if let Err(defect) = message.inflate() {
                let verdict = Verdict::Damaged(defect.to_owned());
                self.end(call, now..now, &verdict);
                continue;
            }
            self.open.push_back((call, now));
            return Poll::Ready(Some(message));
        }
    }

    fn poll_call(&self, cx: &Context<'_>, now: Instant) -> Poll<Option<Call>> {
        let (mut call, mut state) = (Call::default(), self.pool.state.lock());
        if state.closed {
            return Poll::Ready(None);
        }
        let started = state.scheduler.start(&mut call, now);
        state.scheduler.wakers.drain(..).for_each(Waker::wake);
        if !started {
            state.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Some(call))
    }

    /// The queues of the open calls that a hand-over or a seek has cancelled.
    pub fn cancelled(&self) -> BTreeSet<MessageQueue> {
        let state = self.pool.state.lock();
        let calls = self.open.iter().filter(|(call, _)| state.scheduler.is_cancelled(call));
        calls.flat_map(|(call, _)| &call.messages).map(|message| message.queue().clone()).collect()
    }

    /// Ends every open call with `verdict`.
    pub fn settle(&mut self, verdict: &Verdict) {
        let now = Instant::now();
        while let Some((call, started)) = self.open.pop_front() {
            self.end(call, started..now, verdict);
        }
    }

    /// Ends the call that yielded `message`, if it is still open.
    pub fn settle_one(&mut self, message: &Message, verdict: &Verdict) {
        // After a seek an offset can be open twice. Only clones of one delivery share their queue.
        let is_it = |own: &Message| {
            own.offset() == message.offset() && std::ptr::eq(own.queue(), message.queue())
        };
        let place = self.open.iter().position(|(call, _)| call.messages.iter().any(is_it));
        if let Some((call, started)) = place.and_then(|place| self.open.remove(place)) {
            self.end(call, started..Instant::now(), verdict);
        }
    }

    fn end(&self, mut call: Call, time: Range<Instant>, verdict: &Verdict) {
        let verdicts = Verdicts::All(verdict.clone());
        self.pool.record(&call, &verdicts, time.end - time.start);
        let scheduler = &mut self.pool.state.lock().scheduler;
        if scheduler.finish(&mut call, &verdicts, time) {
            self.pool.quieted.notify_waiters();
        }
        scheduler.wakers.drain(..).for_each(Waker::wake);
    }
}

impl Drop for StreamReader {
    fn drop(&mut self) {
        self.settle(&Verdict::Interrupted);
    }
}
