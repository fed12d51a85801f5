//! The metrics of one handler in one group. Handles are cached: a lookup costs more than a call.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

use crate::config::HandlerPlan;
use crate::flow::breaker::State;
use crate::flow::retry::Decision;
use crate::outcome::{Verdict, Verdicts};
use crate::telemetry;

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
    pub fn new(group: &str, handler: &HandlerPlan) -> Self {
        let labels = telemetry::owned([
            ("group", group),
            ("topic", handler.topic.as_str()),
            ("handler", handler.name.as_str()),
        ]);
        let with = |key, value: &str| [&labels[..], &[(key, value.to_owned())]].concat();
        let outcome = |name| telemetry::messages(group, &handler.topic, &handler.name, name);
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

    pub fn record_call(&self, verdicts: &Verdicts, messages: usize, took: Duration) {
        self.duration.record(took);
        match verdicts {
            Verdicts::All(verdict) => self.count_failures(verdict, messages as u64),
            Verdicts::Each(each) => each.iter().for_each(|verdict| self.count_failures(verdict, 1)),
        }
    }

    pub fn count_failures(&self, verdict: &Verdict, messages: u64) {
        match verdict {
            Verdict::Failed(_) => self.errors.increment(messages),
            Verdict::Panicked(_) => self.panics.increment(messages),
            Verdict::TimedOut(_) => self.timeouts.increment(messages),
            Verdict::Undecodable(_) | Verdict::Damaged(_) => self.undecodable.increment(messages),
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

    pub fn count_decision(&self, decision: &Decision) {
        match decision {
            Decision::Done => self.done.increment(1),
            Decision::Shed => self.shed.increment(1),
            Decision::Retry { .. } => self.retried.increment(1),
            Decision::GiveUp { .. } => self.dead_lettered.increment(1),
            Decision::Repeat | Decision::Spare { .. } | Decision::Doubt { .. } => {}
        }
    }
}
