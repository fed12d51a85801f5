//! The rows of the key table for a handler's circuit breaker.

use std::time::Duration;

use rocketmq_actors_syntax::{BREAKER_CALLS, FAILURE_RATE};

use super::kinds::{boolean, duration, integer, number};
use super::table::{Findings, Layered, Table};
use super::{BreakerPlan, Declared};

#[derive(Debug, Clone)]
pub(super) struct BreakerSettings {
    /// `None` leaves it to the attribute.
    is_on: Option<bool>,
    failure_rate: Layered<f64>,
    min_calls: Layered<u64>,
    patience: Layered<Duration>,
}

impl BreakerSettings {
    pub fn read(table: &mut Table<'_>) -> Self {
        let is_given = table.has("breaker");
        let switched = |is_on| {
            let defaults = Table::read(String::new(), None, &mut Findings::default(), Self::limits);
            Ok(Self { is_on: Some(is_on), ..defaults })
        };
        let settings = table.or_table(
            "breaker",
            boolean().then(switched),
            "true",
            "The handler's [circuit breaker](outages.md). With `false`, an outage uses up the \
             attempts of good messages. A table may take its place.",
            Self::limits,
        );
        Self { is_on: settings.is_on.filter(|_| is_given), ..settings }
    }

    fn limits(table: &mut Table<'_>) -> Self {
        Self {
            is_on: Some(true),
            failure_rate: table.layered(
                "failure_rate",
                number(FAILURE_RATE),
                "0.9",
                "The share of failing messages at which it opens. Too low, and bad messages \
                 slow down good ones. At `1`, a rare success hides an outage.",
            ),
            min_calls: table.layered(
                "min_calls",
                integer(BREAKER_CALLS),
                "20",
                "The number of calls over which that share is taken. Too few open it by chance. \
                 Too many spend more attempts before it opens.",
            ),
            patience: table.layered(
                "patience",
                duration(),
                "15m",
                "How long it stays open before probes spend attempts. Too short, and a long \
                 outage dead-letters good messages, one at a time. Too long, and bad ones wait.",
            ),
        }
    }

    pub fn over(&self, declared: &Declared) -> Option<BreakerPlan> {
        self.is_on.or(declared.has_breaker).unwrap_or(true).then(|| BreakerPlan {
            failure_rate: self.failure_rate.over(declared.breaker_failure_rate),
            min_calls: self.min_calls.over(declared.breaker_min_calls),
            patience: self.patience.over(declared.breaker_patience),
        })
    }
}
