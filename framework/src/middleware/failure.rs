//! A failure as middleware sees it, and what becomes of it when middleware changes the outcome.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::sync::Arc;

use crate::error_text::shortened;
use crate::handler::permanent::verdict_of;
use crate::handler::returns::KeptError;
use crate::outcome::Verdict;
use crate::{BoxError, Outcome, Permanent};

/// How a message has come out of one layer.
pub(super) type Ending = Result<Outcome, Failure>;

/// Why there is no outcome: an error, a panic, or an argument that could not be made.
///
/// [`Next::try_run`](super::Next::try_run) gives it. `Display` gives the text that is logged.
#[derive(Clone)]
pub struct Failure {
    verdict: Verdict,
    outcome: Outcome,
    error: Option<KeptError>,
}

impl Failure {
    /// What [`run`](super::Next::run) would have given. Return it to change nothing.
    pub fn outcome(&self) -> Outcome {
        self.outcome.clone()
    }

    /// The error if it is an `E`. In a [`BoxError`], the first `E` among it and its sources.
    pub fn downcast_ref<'a, E: Error + 'static>(&'a self) -> Option<&'a E> {
        let error = self.error()?;
        error.downcast_ref().or_else(|| {
            let first = error.downcast_ref::<Permanent>().map(|it| it as _).or(self.source());
            // A `Permanent` stands for its error, so that is not its source.
            let next = |&it: &&'a (dyn Error + 'static)| {
                it.downcast_ref().map(Permanent::inner).or(it.source())
            };
            std::iter::successors(first, next).find_map(|it| it.downcast_ref())
        })
    }

    /// What the handler or inner middleware has returned, if it is `Send + Sync`. It reaches a type that is
    /// no [`Error`], such as `anyhow::Error`.
    pub fn error(&self) -> Option<&dyn Any> {
        self.error.as_ref()?.error()
    }

    /// Whether the handler, an extractor or inner middleware has panicked.
    pub fn is_panic(&self) -> bool {
        matches!(self.verdict.cause(), Verdict::Panicked(_))
    }

    /// Whether an extractor has found the message itself at fault.
    pub fn is_undecodable(&self) -> bool {
        matches!(self.verdict.cause(), Verdict::Undecodable(_))
    }

    /// Whether the error is [`Permanent`](crate::Permanent).
    pub fn is_permanent(&self) -> bool {
        matches!(self.verdict, Verdict::Returned(_))
    }

    pub(super) fn new(verdict: Verdict, error: Option<KeptError>) -> Self {
        let outcome = match &verdict {
            Verdict::Returned(outcome) => outcome.clone(),
            Verdict::Delayed(_, delay) => Outcome::RetryAfter(*delay),
            _ => Outcome::Retry,
        };
        Self { verdict, outcome, error }
    }

    /// An error of middleware.
    pub(super) fn of(error: &dyn fmt::Display) -> Self {
        Self::new(verdict_of(error), None)
    }

    /// The same, for outer middleware to look at.
    pub(super) fn keeping(error: impl fmt::Display + Send + Sync + 'static) -> Self {
        Self::new(verdict_of(&error), Some(Arc::new(Err::<(), _>(error))))
    }

    /// The message will be delivered again whatever middleware says, and spends no attempt.
    pub(super) fn interrupted() -> Self {
        Self::new(Verdict::Interrupted, None)
    }

    /// Shows an undecodable message as the dead letter that it will be.
    pub(super) fn given_up(self) -> Self {
        Self { outcome: Outcome::dead_letter(self.to_string()), ..self }
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.verdict == Verdict::Interrupted
    }

    /// The same failure, after middleware has chosen `outcome` for it.
    fn changed_to(self, outcome: Outcome) -> Ending {
        if outcome == self.outcome || self.is_interrupted() {
            return Err(self);
        }
        let text = self.to_string();
        let cause = match self.verdict.cause() {
            cause @ Verdict::Panicked(_) => cause.clone(),
            // As it was, an undecodable message or a permanent error would not be retried.
            _ => Verdict::Failed(text.clone()),
        };
        match outcome {
            Outcome::Done => Ok(outcome),
            Outcome::DeadLetter(reason) if reason.contains(&text) => {
                Ok(Outcome::DeadLetter(reason))
            }
            Outcome::DeadLetter(reason) => Ok(Outcome::DeadLetter(format!("{reason}: {text}"))),
            Outcome::Retry => Err(Self::new(cause, self.error)),
            Outcome::RetryAfter(delay) => {
                Err(Self::new(Verdict::Delayed(cause.into(), delay), self.error))
            }
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.verdict, self.verdict.failure()) {
            (_, Some(text)) => f.write_str(&text),
            (Verdict::Returned(Outcome::DeadLetter(text)), _) => f.write_str(text),
            _ => f.write_str("it was left out of its batch, and comes again"),
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Failure").field(&self.to_string()).finish()
    }
}

impl Error for Failure {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&**self.error()?.downcast_ref::<BoxError>()?)
    }
}

pub(super) fn shown(ending: &Ending) -> Outcome {
    ending.as_ref().map_or_else(Failure::outcome, Outcome::clone)
}

pub(super) fn comes_again(ending: &Ending) -> bool {
    match ending {
        Ok(outcome) => matches!(outcome, Outcome::Retry | Outcome::RetryAfter(_)),
        Err(failure) => failure.verdict.may_come_again(),
    }
}

pub(super) fn verdict(ending: Ending) -> Verdict {
    ending.map_or_else(|failure| failure.verdict, Verdict::from_outcome)
}

/// What stands when a layer returns `outcome`. `inner` is what came out of its `run`, if anything.
#[inline]
pub(super) fn after_outcome(inner: Option<Ending>, outcome: Outcome) -> Ending {
    match (inner, outcome) {
        (Some(Err(failure)), outcome) => failure.changed_to(outcome),
        // A handler's own retry is a decision.
        (Some(Ok(Outcome::Retry | Outcome::RetryAfter(_))), outcome) => Ok(outcome),
        // Middleware may have no other way to tell of an error, so this counts for the breaker.
        (_, Outcome::Retry) => Err(Failure::of(&"middleware asked for a retry")),
        (_, outcome) => Ok(outcome),
    }
}

/// What stands when a layer returns `error`. One that only passes on `inner` changes nothing.
pub(super) fn after_error(inner: Option<Ending>, error: &Failure) -> Failure {
    let Some(Err(inner)) = inner else { return error.clone() };
    if inner.is_interrupted() || is_passed_on(&inner, error) {
        return inner;
    }
    let (before, now) = (inner.to_string(), error.to_string());
    let text = if now.contains(&before) { now } else { shortened(format_args!("{now}: {before}")) };
    let is_given_up = error.is_permanent() || inner.is_permanent();
    let verdict = match inner.verdict {
        _ if is_given_up => Verdict::Returned(Outcome::DeadLetter(text)),
        Verdict::Undecodable(_) => {
            return Failure { verdict: Verdict::Undecodable(text), ..inner };
        }
        _ => Verdict::Failed(text),
    };
    Failure::new(verdict, inner.error.or_else(|| error.error.clone()))
}

pub(super) fn is_passed_on(inner: &Failure, error: &Failure) -> bool {
    !error.is_permanent() && inner.to_string() == error.to_string()
}
