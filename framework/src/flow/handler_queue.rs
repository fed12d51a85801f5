//! One handler's part of the scheduler: its waiting deliveries, its limits and its breaker.

use std::time::Duration;

use tokio::time::Instant;

use super::batcher::Batcher;
use super::breaker::Breaker;
use super::pace::Pace;
use super::run::FirstOfRun;
use super::wakeups::CallTimes;
use crate::config::{BatchPlan, HandlerPlan, ShedPlan};

const SINGLE: BatchPlan = BatchPlan { size: 1, bytes: usize::MAX, wait: Duration::ZERO };

pub struct HandlerQueue<T> {
    pub batcher: Batcher<T>,
    pub timeout: Duration,
    pub shed: ShedPlan,
    pub running: usize,
    pub breaker: Breaker,
    pub times: CallTimes,
    /// When a call last passed, or else when the first began.
    pub passed_at: Option<Instant>,
    cap: usize,
    pace: Pace,
}

impl<T: FirstOfRun> HandlerQueue<T> {
    pub fn new(plan: &HandlerPlan) -> Self {
        let (timeout, shed, running, breaker, passed_at, cap, pace) = Default::default();
        let mut queue = Self {
            batcher: Batcher::new(SINGLE),
            timeout,
            shed,
            running,
            breaker,
            times: CallTimes::default(),
            passed_at,
            cap,
            pace,
        };
        queue.tune(plan);
        queue.breaker.tune(plan.breaker);
        queue
    }

    pub fn tune(&mut self, plan: &HandlerPlan) {
        self.batcher.set_limits(plan.batch.unwrap_or(SINGLE));
        self.pace.set(plan.spacing);
        (self.timeout, self.shed) = (plan.timeout, plan.shed);
        self.cap = plan.concurrency.unwrap_or(usize::MAX);
    }

    /// How many calls could start now, as far as this handler's own limits go.
    pub fn ready(&self, now: Instant) -> usize {
        self.batcher.ripe(now).min(self.cap.saturating_sub(self.running)).min(self.pace.allows(now))
    }

    /// When time alone next makes a call ready.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let filling = self.batcher.due().filter(|due| *due > now);
        let paced = self.pace.due(now).filter(|_| self.batcher.ripe(now) > 0);
        filling.into_iter().chain(paced).min()
    }

    pub fn begin_call(&mut self, messages: usize, now: Instant) {
        self.running += 1;
        self.passed_at.get_or_insert(now);
        self.pace.spend(messages, now);
    }

    /// These many messages of a call that has begun were left out of it.
    pub fn refund(&mut self, messages: usize) {
        self.pace.refund(messages);
    }

    /// How many messages the handler can be running at once, in a group of this `concurrency`.
    pub fn round(&self, concurrency: usize) -> usize {
        concurrency.min(self.cap).saturating_mul(self.batcher.size())
    }

    pub fn is_rate_limited(&self) -> bool {
        self.pace.is_set()
    }
}
