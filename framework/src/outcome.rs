//! What a handler decides about a message.

use std::any::Any;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error_text::shortened;

/// Keeps a handler's `retry_after(Duration::MAX)` from overflowing the clock.
pub(crate) const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

/// What should happen to a message after its handler has run. It means the same in every mode.
///
/// ```
/// use std::time::Duration;
///
/// use rocketmq_actors::{Message, Outcome, consumer};
///
/// #[consumer(topic = "payments")]
/// async fn settle(message: Message) -> Outcome {
///     match message.property("state") {
///         Some("cleared") => Outcome::Done,
///         Some("pending") => Outcome::retry_after(Duration::from_secs(60)),
///         other => Outcome::dead_letter(format!("unknown state {other:?}")),
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The message is finished.
    Done,
    /// Deliver the message again, after the delay that the handler's retry policy gives.
    Retry,
    /// Deliver the message again after this delay. See [`Outcome::retry_after`].
    RetryAfter(Duration),
    /// Give the message up for this reason. See [`Outcome::dead_letter`].
    DeadLetter(String),
}

impl Outcome {
    /// Delivers the message again after `delay`. It uses up an attempt like any other retry.
    ///
    /// The message never comes earlier. A broker without a timer, such as 4.9, rounds the delay up
    /// to one of its delay levels. A delay of more than a year counts as a year.
    pub fn retry_after(delay: Duration) -> Self {
        Self::RetryAfter(delay)
    }

    /// Moves the message to the group's dead-letter topic at once, with `reason` as a property.
    ///
    /// A reason of more than 1 KiB loses its middle.
    pub fn dead_letter(reason: impl Into<String>) -> Self {
        Self::DeadLetter(reason.into())
    }
}

/// Why a message goes back to a broker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// For its next attempt, after this delay.
    Retry(Duration),
    /// For this much of its delay, which the broker could not wait in one go. It spends no attempt.
    Postpone(Duration),
    /// For a member that has a handler for it. It spends no attempt.
    Forward,
    /// As a dead letter, for this reason.
    DeadLetter(String),
}

impl Purpose {
    /// After how long this member could deliver the message itself.
    pub(crate) fn delay_mut(&mut self) -> Option<&mut Duration> {
        match self {
            Self::Retry(delay) | Self::Postpone(delay) => Some(delay),
            Self::Forward | Self::DeadLetter(_) => None,
        }
    }
}

/// How a delivery ended: the handler's outcome, or the failure that took its place.
///
/// Members send it to each other, so the names of its variants must not change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    /// The handler returned this.
    Returned(#[serde(with = "SentOutcome")] Outcome),
    /// The handler returned an error with this text.
    Failed(String),
    /// The handler panicked with this text.
    Panicked(String),
    /// The handler was cancelled at this timeout.
    TimedOut(Duration),
    /// An extractor refused the message for this reason, so only another handler can help.
    Undecodable(String),
    /// This failure, for whose retry middleware has chosen the delay.
    Delayed(Box<Self>, Duration),
    /// The body has a wrong checksum or does not decompress, so no handler can be given it.
    Damaged(String),
    /// The call was cancelled or never made, through no fault of the message.
    Interrupted,
    /// The message was skipped without a call, as the handler's `shed` asks.
    Shed,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Outcome")]
enum SentOutcome {
    Done,
    Retry,
    RetryAfter(Duration),
    DeadLetter(String),
}

impl Verdict {
    #[inline(always)]
    pub(crate) fn is_done(&self) -> bool {
        matches!(self, Self::Returned(Outcome::Done))
    }

    /// The verdict without a delay that middleware has added.
    pub(crate) fn cause(&self) -> &Self {
        if let Self::Delayed(cause, _) = self { cause } else { self }
    }

    /// Whether the delivery failed, and another might not.
    pub(crate) fn asks_for_retry(&self) -> bool {
        matches!(
            self,
            Self::Returned(Outcome::Retry | Outcome::RetryAfter(_))
                | Self::Failed(_)
                | Self::Panicked(_)
                | Self::TimedOut(_)
                | Self::Delayed(..)
        )
    }

    /// Whether the handler has given no outcome, although it had its chance. Breakers count these.
    pub(crate) fn is_failure(&self) -> bool {
        matches!(
            self,
            Self::Failed(_)
                | Self::Panicked(_)
                | Self::TimedOut(_)
                | Self::Undecodable(_)
                | Self::Delayed(..)
        )
    }

    /// The text of such a failure.
    pub(crate) fn failure(&self) -> Option<String> {
        match self {
            Self::Failed(text) | Self::Undecodable(text) => Some(text.clone()),
            Self::Panicked(text) => Some(format!("the handler panicked: {text}")),
            Self::TimedOut(timeout) => Some(format!("the handler timed out after {timeout:?}")),
            Self::Delayed(cause, _) => cause.failure(),
            Self::Returned(_) | Self::Damaged(_) | Self::Interrupted | Self::Shed => None,
        }
    }

    /// Whether the message may be delivered again, so that nothing in its lane may pass it.
    pub(crate) fn may_come_again(&self) -> bool {
        self.asks_for_retry() || matches!(self, Self::Undecodable(_) | Self::Interrupted)
    }

    /// The verdict on a delivery for which a handler or a middleware gave this outcome.
    pub(crate) fn from_outcome(outcome: Outcome) -> Self {
        Self::Returned(match outcome {
            Outcome::DeadLetter(reason) => Outcome::DeadLetter(shortened(reason)),
            other => other,
        })
    }

    /// The verdict on a delivery that panicked with this payload.
    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        Self::Panicked(shortened(panic_text(payload)))
    }
}

/// The message of a caught panic.
pub(crate) fn panic_text(payload: &(dyn Any + Send)) -> &str {
    (payload.downcast_ref::<&str>().copied())
        .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("a value that is not text")
}

/// The verdicts of one handler call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Verdicts {
    /// The same for every message of the call.
    All(Verdict),
    /// One for each message of the call, in order.
    Each(Vec<Verdict>),
}

impl Verdicts {
    /// The verdicts as they were given: one for all, or one for each.
    pub(crate) fn as_slice(&self) -> &[Verdict] {
        match self {
            Self::All(verdict) => std::slice::from_ref(verdict),
            Self::Each(each) => each,
        }
    }

    /// The verdict on the message at `index` of the call.
    #[inline(always)]
    pub(crate) fn of(&self, index: usize) -> Verdict {
        match self {
            // Nearly every call ends so, and a clone would cost a call of its own.
            Self::All(Verdict::Returned(Outcome::Done)) => Verdict::Returned(Outcome::Done),
            Self::All(verdict) => verdict.clone(),
            Self::Each(each) => each.get(index).cloned().unwrap_or(Verdict::Interrupted),
        }
    }
}
