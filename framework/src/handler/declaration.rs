//! How the code that `#[consumer]` writes puts a [`Handler`] together. Only that code names these.

use std::future::ready;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::batch::Rejections;
use super::erased::catch_panic;
use super::returns::Running;
use super::{Batch, FromMessage, Handler, Rejection, RequiredStates, State, States};
use crate::Message;
use crate::config::{Declared, OnUndecodable, RetryPlan};
use crate::outcome::{Verdict, Verdicts};

/// Implemented by the type that `#[consumer]` puts beside a function.
#[diagnostic::on_unimplemented(
    message = "this function is not a handler",
    label = "it has no `#[consumer]` attribute",
    note = "write `#[consumer(topic = \"..\")]` above the function"
)]
pub trait Consumer {
    /// The function, with its types erased.
    fn handler() -> Handler;
}

/// An argument that is the same for every message of a batch.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an argument beside a `Batch`",
    label = "only `State<T>` can",
    note = "what belongs to each message goes inside the batch, as in `Batch<(Message, Json<T>)>`"
)]
pub trait BesideBatch: FromMessage {
    /// Makes the argument, once for the batch.
    fn from_states(states: &States) -> Result<Self, Rejection>;
}

impl<T: Clone + Send + Sync + 'static> BesideBatch for State<T> {
    fn from_states(states: &States) -> Result<Self, Rejection> {
        states.get().cloned().map(Self)
    }
}

/// The verdict on a message that an argument rejected.
pub struct Rejected(Verdict);

/// Proof that `T` is an extractor.
pub struct Extractor<T>(fn(&Message, &States) -> Result<T, Rejection>);

impl<T> Extractor<T> {
    /// Makes the argument.
    pub fn extract(&self, message: &Message, states: &States) -> Result<T, Rejected> {
        (self.0)(message, states).map_err(reject::<T>)
    }
}

fn reject<T>(rejection: Rejection) -> Rejected {
    Rejected(rejection.into_verdict::<T>())
}

/// A handler in the making.
pub struct Declaration {
    declared: Declared,
    required: RequiredStates,
}

impl Declaration {
    /// Starts from the attribute's plain keys.
    pub fn new(
        name: &'static str,
        topic: &'static str,
        tag: Option<&'static str>,
        timeout: Option<Duration>,
    ) -> Self {
        let declared = Declared {
            name: name.into(),
            topics: vec![topic.into()],
            tag: tag.map(Into::into),
            timeout,
            ..Declared::default()
        };
        Self { declared, required: RequiredStates::default() }
    }

    /// Adds the key `sql`.
    pub fn sql(mut self, condition: &'static str) -> Self {
        self.declared.sql = Some(condition.into());
        self
    }

    /// Adds the keys of `retry(..)`.
    pub fn retry(
        mut self,
        attempts: Option<u32>,
        backoff: Option<Duration>,
        max_backoff: Option<Duration>,
    ) -> Self {
        self.declared.retry = RetryPlan { attempts, backoff, max_backoff };
        self
    }

    /// Adds the key `breaker`, or the keys of `breaker(..)`.
    pub fn breaker(
        mut self,
        is_on: bool,
        failure_rate: Option<f64>,
        min_calls: Option<u64>,
        patience: Option<Duration>,
    ) -> Self {
        self.declared.has_breaker = Some(is_on);
        self.declared.breaker_failure_rate = failure_rate;
        self.declared.breaker_min_calls = min_calls;
        self.declared.breaker_patience = patience;
        self
    }

    /// Adds the key `on_undecodable`.
    pub fn retries_undecodable(mut self, retries: bool) -> Self {
        let choice = if retries { OnUndecodable::Retry } else { OnUndecodable::DeadLetter };
        self.declared.on_undecodable = Some(choice);
        self
    }

    /// Adds the keys of `batch(..)`.
    pub fn batch_limits(
        mut self,
        size: Option<usize>,
        bytes: Option<usize>,
        wait: Option<Duration>,
    ) -> Self {
        self.declared.batch_size = size;
        self.declared.batch_bytes = bytes;
        self.declared.batch_wait = wait;
        self
    }

    /// Adds an argument, or the element of a batch.
    pub fn argument<T: FromMessage>(&mut self) -> Extractor<T> {
        T::require_states(&mut self.required);
        Extractor(T::from_message)
    }

    /// Adds an argument of a batch handler other than its batch.
    pub fn beside_batch<T: BesideBatch>(&mut self) -> fn(&States) -> Result<T, Rejected> {
        T::require_states(&mut self.required);
        |states| T::from_states(states).map_err(reject::<T>)
    }

    /// Finishes a handler of single messages.
    pub fn single<F>(self, call: F) -> Handler
    where
        F: Fn(&Message, &States) -> Result<Running, Rejected> + Send + Sync + 'static,
    {
        Handler::new(self.declared, self.required, move |messages, states, _| match messages {
            [message] => start(|| call(message, states)),
            _ => {
                let text = format!("a handler without a `Batch` got {} messages", messages.len());
                ready(Verdicts::All(Verdict::Failed(text))).boxed()
            }
        })
    }

    /// Finishes a batch handler.
    pub fn batch<T: 'static, F>(mut self, element: Extractor<T>, call: F) -> Handler
    where
        F: Fn(Batch<T>, &States) -> Result<Running, Rejected> + Send + Sync + 'static,
    {
        self.declared.takes_batch = true;
        Handler::new(self.declared, self.required, move |messages, states, sequence| {
            let (batch, rejections) = Rejections::extract(messages, sequence, |message| {
                element.extract(message, states).map_err(|rejected| rejected.0)
            });
            if batch.is_empty() {
                return ready(rejections.line_up(Verdicts::Each(Vec::new()))).boxed();
            }
            start(|| call(batch, states)).map(|returned| rejections.line_up(returned)).boxed()
        })
    }
}

fn start(call: impl FnOnce() -> Result<Running, Rejected>) -> BoxFuture<'static, Verdicts> {
    match catch_panic(|| call().map_err(|rejected| rejected.0)) {
        Ok(Running(future)) => future,
        Err(verdict) => ready(Verdicts::All(verdict)).boxed(),
    }
}
