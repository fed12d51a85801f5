//! Tells the log, the metrics and the status of a group's failing handlers and their breakers.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::context::GroupContext;
use crate::error_text::quoted;
use crate::flow::breaker::State;
use crate::flow::failure_log::{INTERVAL, Summary};
use crate::flow::retry::Decision;
use crate::status::{OpenBreaker, rough};
use crate::{Message, MessageQueue};

/// How often a breaker that is open or in doubt is looked at.
const LOOK: Duration = Duration::from_millis(250);
const SHED_REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// What the log has said of one breaker.
#[derive(Clone, Default)]
struct Logged {
    /// As it was last logged, if that was as open.
    open: Option<OpenBreaker>,
    /// A run of bad messages opens and closes a breaker many times, and one line tells of them all.
    quiet_until: Option<Instant>,
}

/// Messages that were shed and are not in the log yet.
pub struct ShedCount {
    skipped: u64,
    quiet_until: Instant,
}

impl ShedCount {
    pub fn new(now: Instant) -> Self {
        Self { skipped: 0, quiet_until: now }
    }

    /// When they may be logged.
    pub fn due(&self) -> Option<Instant> {
        (self.skipped > 0).then_some(self.quiet_until)
    }

    pub fn report(
        &mut self,
        group: &GroupContext,
        queue: &MessageQueue,
        offset: Option<u64>,
        now: Instant,
    ) {
        let skipped = std::mem::take(&mut self.skipped);
        if skipped > 0 {
            queue_event!(
                warn,
                group,
                queue,
                offset,
                skipped,
                "shed messages without handling them"
            );
            self.quiet_until = now + SHED_REPORT_INTERVAL;
        }
    }
}

impl GroupContext {
    /// The queue goes on at `offset`, since retention has removed the messages before that.
    pub(super) fn note_expired(&self, queue: &MessageQueue, offset: Option<u64>, skipped: u64) {
        let what = "the broker has deleted messages that were not consumed";
        self.meters.expired.increment(skipped);
        queue_event!(warn, self, queue, offset, skipped, "{what}");
    }

    /// Counts and logs what follows a delivery.
    #[inline(always)]
    pub(super) fn note_decision(
        &self,
        handler: usize,
        message: &Message,
        decision: &Decision,
        count: u32,
        shed: &mut ShedCount,
    ) {
        self.pool.meters(handler).of(message).count_decision(decision, count);
        match decision {
            Decision::Shed => shed.skipped += 1,
            Decision::Retry { delay, reason } => {
                self.note_failed_call(handler, message, reason, Some(*delay));
            }
            Decision::Spare { error } | Decision::Doubt { error, .. } => {
                self.note_failed_call(handler, message, error, None);
            }
            Decision::Done | Decision::Repeat | Decision::GiveUp { .. } => {}
        }
    }

    /// Logs a failed call, unless the next summary will count it. `delay` is that of its retry.
    fn note_failed_call(
        &self,
        handler: usize,
        message: &Message,
        reason: &str,
        delay: Option<Duration>,
    ) {
        let (queue, offset, id) = (message.queue(), message.offset(), message.id());
        let is_first = self.failure_log.borrow_mut().note(handler, id, reason, Instant::now());
        self.call_failed.notify_one();
        let (handler, attempt) = (self.handler_name(handler), message.attempt());
        let (keys, delay) = (message.property("KEYS"), delay.map(tracing::field::debug));
        let what = match delay {
            Some(_) => "a message failed and will be retried",
            None => "a message failed, and waits for its handler's breaker",
        };
        macro_rules! log {
            ($level:ident) => {
                queue_event!(
                    $level, self, queue, offset, id, keys, handler, attempt, delay, reason,
                    "{what}"
                )
            };
        }
        if is_first { log!(warn) } else { log!(debug) }
    }

    /// Logs a stored dead letter, unless the next summary will count it.
    pub(super) fn note_dead_letter(&self, message: &Message, reason: &str, reduced: Option<&str>) {
        let (queue, offset, id) = (message.queue(), message.offset(), message.id());
        let is_first = self.dead_letter_log.borrow_mut().note(0, id, reason, Instant::now());
        self.call_failed.notify_one();
        let (keys, what) = (message.property("KEYS"), "moved a message to the dead-letter topic");
        match is_first || reduced.is_some() {
            true => queue_event!(error, self, queue, offset, id, keys, reason, reduced, "{what}"),
            false => queue_event!(debug, self, queue, offset, id, keys, reason, "{what}"),
        }
    }

    pub(super) fn open_breaker(&self, handler: usize, now: Instant) -> Option<OpenBreaker> {
        let (state, opening) = self.pool.with(|scheduler| {
            let state = scheduler.breaker_state(handler, now);
            (state, scheduler.breaker(handler).opening().map(|it| (it.since, quoted(&it.error))))
        });
        let (State::Open { spends_attempts }, Some((since, error))) = (state, opening) else {
            return None;
        };
        let (name, open) = (self.handler_name(handler), now.saturating_duration_since(since));
        let effect = match spends_attempts {
            true => "its patience is over, so messages spend attempts again",
            false => "messages wait, and spend no attempts",
        };
        let reason = format!(
            "the breaker of {name:?} has been open for {}: calls fail with {error}; {effect}",
            rough(open)
        );
        let (handler, open_seconds) = (name.to_owned(), open.as_secs_f64());
        Some(OpenBreaker { handler, open_seconds, spends_attempts, reason })
    }

    /// Sums up repeated failures, and reports the breakers' changes. It never ends.
    pub async fn report_failures(&self) {
        let (group, mut logged) = (self.name(), vec![Logged::default(); self.handler_count()]);
        loop {
            let now = Instant::now();
            for Summary { handler, count, id, reason } in
                self.failure_log.borrow_mut().take_due(now)
            {
                let (handler, id, reason) =
                    (self.handler_name(handler), id.as_str(), reason.as_str());
                let what = "more calls have failed like this";
                tracing::warn!(group, handler, count, within = ?INTERVAL, id, reason, "{what}");
            }
            for Summary { count, id, reason, .. } in self.dead_letter_log.borrow_mut().take_due(now)
            {
                let (id, reason) = (id.as_str(), reason.as_str());
                let what = "more messages have become dead letters like this";
                tracing::error!(group, count, within = ?INTERVAL, id, reason, "{what}");
            }
            let mut is_watching = false;
            for (handler, logged) in logged.iter_mut().enumerate() {
                is_watching |= self.report_breaker(handler, logged, now);
            }
            let summaries =
                [&self.failure_log, &self.dead_letter_log].map(|it| it.borrow().next_due());
            let noted = self.call_failed.notified();
            match summaries.into_iter().flatten().chain(is_watching.then(|| now + LOOK)).min() {
                Some(due) => _ = timeout_at(due, noted).await,
                None => noted.await,
            }
        }
    }

    /// True if the breaker may change without a further failure.
    fn report_breaker(&self, handler: usize, logged: &mut Logged, now: Instant) -> bool {
        let open = self.open_breaker(handler, now);
        let (state, openings) =
            self.pool.with(|it| (it.breaker_state(handler, now), it.breaker(handler).openings));
        self.pool.meters(handler).all().for_each(|it| it.set_breaker(state, openings));
        let (group, handler) = (self.name(), self.handler_name(handler));
        match (open, &logged.open) {
            (None, Some(_)) => {
                tracing::info!(group, handler, "the breaker has closed, and messages flow again");
                logged.open = None;
            }
            (Some(open), None) if logged.quiet_until.is_none_or(|until| now >= until) => {
                tracing::error!(group, handler, reason = open.reason, "the breaker has opened");
                *logged = Logged { open: Some(open), quiet_until: Some(now + INTERVAL) };
            }
            (Some(open), Some(before)) if open.spends_attempts && !before.spends_attempts => {
                let what = "the breaker's patience is over, so messages spend attempts again";
                tracing::error!(group, handler, reason = open.reason, "{what}");
                logged.open = Some(open);
            }
            _ => {}
        }
        state != State::Closed
    }
}
