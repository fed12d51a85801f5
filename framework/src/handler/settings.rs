//! A handler's settings in code. `#[consumer]` writes calls of these methods.

use std::time::Duration;

use super::Handler;
use crate::OnUndecodable;

/// One topic or several: text, or an array, slice or `Vec` of texts.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not name topics",
    label = "not a topic",
    note = "give a `&str` or a `String`, or an array, slice or `Vec` of these"
)]
pub trait IntoTopics {
    /// The topics' names.
    fn into_topics(self) -> Vec<String>;
}

macro_rules! one_topic {
    ($($text:ty),+) => {$(
        impl IntoTopics for $text {
            fn into_topics(self) -> Vec<String> {
                vec![self.into()]
            }
        }
    )+};
}

one_topic!(&str, String, &String);

macro_rules! many_topics {
    ($([$($size:tt)*] $list:ty),+) => {$(
        impl<T: AsRef<str>, $($size)*> IntoTopics for $list {
            fn into_topics(self) -> Vec<String> {
                self.iter().map(|topic| topic.as_ref().to_owned()).collect()
            }
        }
    )+};
}

many_topics!([] &[T], [] Vec<T>, [] &Vec<T>, [const N: usize] [T; N], [const N: usize] &[T; N]);

impl Handler {
    /// Gives it another name, so that one function or method can be several handlers.
    ///
    /// A name is made of letters, digits, `_`, `-`, `.` and `:`.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.declared.name = name.into();
        self
    }

    /// Reads this topic, or these topics, in place of any others.
    pub fn topic(mut self, topics: impl IntoTopics) -> Self {
        self.declared.topics = topics.into_topics();
        self
    }

    /// Takes only these tags, such as `"created || paid"`.
    pub fn tag(mut self, tags: impl Into<String>) -> Self {
        self.declared.tag = Some(tags.into());
        self
    }

    /// Takes only the messages whose properties meet this SQL92 condition.
    pub fn sql(mut self, condition: impl Into<String>) -> Self {
        self.declared.sql = Some(condition.into());
        self
    }

    /// How long a call may run before it is cancelled and retried.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.declared.timeout = Some(timeout);
        self
    }

    /// How many deliveries a message gets, the first included.
    pub fn retry_attempts(mut self, attempts: u32) -> Self {
        self.declared.retry.attempts = Some(attempts);
        self
    }

    /// The delay before the first retry. It then doubles.
    pub fn retry_backoff(mut self, backoff: Duration) -> Self {
        self.declared.retry.backoff = Some(backoff);
        self
    }

    /// The longest delay before a retry.
    pub fn retry_max_backoff(mut self, backoff: Duration) -> Self {
        self.declared.retry.max_backoff = Some(backoff);
        self
    }

    /// `false` turns the circuit breaker off.
    pub fn breaker(mut self, is_on: bool) -> Self {
        self.declared.has_breaker = Some(is_on);
        self
    }

    /// The share of failures at which the breaker opens.
    pub fn breaker_failure_rate(mut self, rate: f64) -> Self {
        self.declared.breaker_failure_rate = Some(rate);
        self
    }

    /// Over how many calls the breaker takes that share.
    pub fn breaker_min_calls(mut self, calls: u64) -> Self {
        self.declared.breaker_min_calls = Some(calls);
        self
    }

    /// For how long an open breaker spends no attempts.
    pub fn breaker_patience(mut self, patience: Duration) -> Self {
        self.declared.breaker_patience = Some(patience);
        self
    }

    /// What happens to a message from which an argument cannot be made.
    pub fn on_undecodable(mut self, choice: OnUndecodable) -> Self {
        self.declared.on_undecodable = Some(choice);
        self
    }

    /// The most messages in a [`Batch`](crate::Batch).
    pub fn batch_size(mut self, messages: usize) -> Self {
        self.declared.batch_size = Some(messages);
        self
    }

    /// The body bytes at which a batch is full.
    pub fn batch_bytes(mut self, bytes: usize) -> Self {
        self.declared.batch_bytes = Some(bytes);
        self
    }

    /// How long a batch that is not full waits for more.
    pub fn batch_wait(mut self, wait: Duration) -> Self {
        self.declared.batch_wait = Some(wait);
        self
    }
}
