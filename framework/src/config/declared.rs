//! What the app's code adds to the settings, and the checks that the compiler could not make.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use rocketmq_actors_syntax::{
    ATTEMPTS, BATCH_SIZE, BREAKER_CALLS, Condition, FAILURE_RATE, MAX_DURATION, TagExpression,
    check_topic,
};

use super::checks::repeated_topic;
use super::{OnUndecodable, RetryPlan};
use crate::message::KeyFunction;

#[derive(Debug, Clone, Default)]
pub(crate) struct AppCode {
    pub handlers: Vec<Declared>,
    /// The names of its own strategies.
    pub strategies: Vec<String>,
    /// By group.
    pub order_keys: BTreeMap<String, KeyFunction>,
    /// An app that only sends from an outbox needs no group.
    pub has_outbox: bool,
}

/// From a handler's attribute or builder. The file may override all but the name and the kind.
#[derive(Debug, Clone, Default)]
pub(crate) struct Declared {
    pub name: String,
    pub topics: Vec<String>,
    pub tag: Option<String>,
    pub sql: Option<String>,
    pub timeout: Option<Duration>,
    pub retry: RetryPlan,
    pub has_breaker: Option<bool>,
    pub breaker_failure_rate: Option<f64>,
    pub breaker_min_calls: Option<u64>,
    pub breaker_patience: Option<Duration>,
    pub on_undecodable: Option<OnUndecodable>,
    pub takes_batch: bool,
    pub batch_size: Option<usize>,
    pub batch_bytes: Option<usize>,
    pub batch_wait: Option<Duration>,
}

impl Declared {
    #[cfg(any(test, feature = "micro-benchmarks"))]
    pub fn named(name: &str, topic: &str) -> Self {
        Self { name: name.to_owned(), topics: vec![topic.to_owned()], ..Self::default() }
    }

    /// Each with the setting that it is in.
    pub(super) fn mistakes(&self) -> Vec<(&'static str, String)> {
        let time = |value: Option<Duration>, least| {
            let range = least..=MAX_DURATION;
            let outside = value.filter(|it| !range.contains(it))?;
            Some(format!("{outside:?} is out of range; give from {least:?} to a year"))
        };
        let instant = Duration::from_nanos(1);
        let is_set = self.batch_size.or(self.batch_bytes).is_some() || self.batch_wait.is_some();
        let unused = "the handler takes one message at a time; remove the batch's limits, or \
                      make its first argument a `Batch`";
        let found = [
            ("name", check_name(&self.name)),
            ("topic", self.topics.iter().find_map(|topic| text_of(check_topic(topic)))),
            ("topic", repeated_topic(&self.topics)),
            ("tag", self.tag.as_deref().and_then(|it| text_of(TagExpression::parse(it)))),
            ("sql", self.sql.as_deref().and_then(|it| text_of(Condition::parse(it)))),
            ("timeout", time(self.timeout, instant)),
            ("attempts", outside(self.retry.attempts, ATTEMPTS)),
            ("backoff", time(self.retry.backoff, instant)),
            ("max_backoff", time(self.retry.max_backoff, instant)),
            ("breaker_failure_rate", outside(self.breaker_failure_rate, FAILURE_RATE)),
            ("breaker_min_calls", outside(self.breaker_min_calls, BREAKER_CALLS)),
            ("breaker_patience", time(self.breaker_patience, instant)),
            ("batch_size", outside(self.batch_size, BATCH_SIZE)),
            ("batch_bytes", outside(self.batch_bytes, 1..=usize::MAX)),
            ("batch_wait", time(self.batch_wait, Duration::ZERO)),
            ("batch", (is_set && !self.takes_batch).then(|| unused.to_owned())),
        ];
        found.into_iter().filter_map(|(setting, text)| Some((setting, text?))).collect()
    }
}

/// The name goes into lists in the settings, into labels, and into the keys of `Deduplicate`.
fn check_name(name: &str) -> Option<String> {
    const FIX: &str = "use letters, digits, `_`, `-`, `.` and `:`";
    let is_refused = |c: &char| {
        c.is_whitespace() || c.is_control() || (c.is_ascii_punctuation() && !"_-.:".contains(*c))
    };
    match name.chars().find(is_refused) {
        Some(c) => Some(format!("it contains {c:?}; {FIX}")),
        None => name.is_empty().then(|| format!("it is empty; {FIX}")),
    }
}

fn text_of<T>(result: Result<T, impl Display>) -> Option<String> {
    result.err().map(|error| error.to_string())
}

fn outside<T: PartialOrd + Display>(value: Option<T>, range: RangeInclusive<T>) -> Option<String> {
    let value = value.filter(|it| !range.contains(it))?;
    Some(format!("{value} is out of range; give from {} to {}", range.start(), range.end()))
}
