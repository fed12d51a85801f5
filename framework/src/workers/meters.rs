//! The metrics of one handler and topic in a group. Handles are cached: a lookup costs more than a call.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

use crate::Message;
use crate::config::HandlerPlan;
use crate::flow::breaker::State;
use crate::flow::retry::Decision;
use crate::outcome::{Verdict, Verdicts};
use crate::telemetry::{self, ByTopic};

pub(crate) struct HandlerMeters {
    duration: Histogram,
    done: Counter,
    shed: Counter,
    retried: Counter,
    dead_lettered: Counter,
    errors: Counter,
    panics: Counter,
    timeouts: Counter,
    undecodable: Counter,
    breaker_state: Gauge,
    breaker_openings: Counter,
}

impl HandlerMeters {
    pub fn by_topic(group: &str, handler: &HandlerPlan) -> ByTopic<Self> {
        ByTopic::new(&handler.topics, |topic| Self::new(group, topic, &handler.name))
    }

    fn new(group: &str, topic: &str, handler: &str) -> Self {
        let labels = telemetry::owned([("group", group), ("topic", topic), ("handler", handler)]);
        let with = |key, value: &str| [&labels[..], &[(key, value.to_owned())]].concat();
        let outcome = |name| telemetry::messages(group, topic, handler, name);
        let failure =
            |name| counter!("rocketmq_consumer_handler_failures_total", &with("cause", name));
        Self {
            duration: histogram!("rocketmq_consumer_handler_duration_seconds", &labels),
            done: outcome("done"),
            shed: outcome("shed"),
            retried: outcome("retry"),
            dead_lettered: outcome("dead_letter"),
            errors: failure("error"),
            panics: failure("panic"),
            timeouts: failure("timeout"),
            undecodable: failure("undecodable"),
            breaker_state: gauge!("rocketmq_consumer_breaker_state", &labels),
            breaker_openings: counter!("rocketmq_consumer_breaker_openings_total", &labels),
        }
    }

    /// The time of a batch counts for the topic of its first message.
    #[inline]
    pub fn record_call(
        meters: &ByTopic<Self>,
        messages: &[Message],
        verdicts: &Verdicts,
        took: Duration,
    ) {
        let Some(first) = messages.first() else { return };
        meters.of(first).duration.record(took);
        if !matches!(verdicts, Verdicts::All(Verdict::Returned(_))) {
            for (message, verdict) in messages.iter().zip(verdicts.as_slice().iter().cycle()) {
                meters.of(message).count_failure(verdict);
            }
        }
    }

    pub fn count_failure(&self, verdict: &Verdict) {
        match verdict {
            Verdict::Delayed(cause, _) => self.count_failure(cause),
            Verdict::Failed(_) => self.errors.increment(1),
            Verdict::Panicked(_) => self.panics.increment(1),
            Verdict::TimedOut(_) => self.timeouts.increment(1),
            Verdict::Undecodable(_) | Verdict::Damaged(_) => self.undecodable.increment(1),
            Verdict::Returned(_) | Verdict::Interrupted | Verdict::Shed => {}
        }
    }

    pub fn set_breaker(&self, state: State, openings: u64) {
        self.breaker_openings.absolute(openings);
        self.breaker_state.set(match state {
            State::Closed | State::InDoubt { .. } => 0,
            State::Open { spends_attempts: false } => 1,
            State::Open { spends_attempts: true } => 2,
        });
    }

    pub fn count_decision(&self, decision: &Decision, count: u32) {
        match decision {
            Decision::Done => self.done.increment(count.into()),
            Decision::Shed => self.shed.increment(count.into()),
            Decision::Retry { .. } => self.retried.increment(count.into()),
            Decision::GiveUp { .. } => self.dead_lettered.increment(count.into()),
            Decision::Repeat | Decision::Spare { .. } | Decision::Doubt { .. } => {}
        }
    }
}
