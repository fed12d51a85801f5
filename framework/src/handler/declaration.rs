//! How a [`Handler`] is put together from a function. Only `from_fn` and macro output name these.

use std::future::ready;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::arguments::{Argument, BesideBatch, Extractor, Extractors};
use super::batch::Rejections;
use super::erased::{Function, Input};
use super::replying::Replying;
use super::returns::{Answer, ReturnType};
use super::transaction::{CallTransaction, Transactional};
use super::{Batch, Handler, RequiredStates};
use crate::config::Declared;
use crate::outcome::{Verdict, Verdicts};

/// A handler in the making.
#[derive(Default)]
pub struct Declaration {
    required: RequiredStates,
    /// Whether [`argument`](Self::argument) has added a transaction.
    has_transaction_for_each: bool,
}

impl Declaration {
    /// Adds an argument, or the element of a batch.
    pub fn argument<T: Argument<Kind>, Kind>(&mut self) -> Extractor<T> {
        let before = self.required.inboxes.len();
        let extractor = T::extractor(&mut self.required);
        self.has_transaction_for_each |= self.required.inboxes.len() > before;
        extractor
    }

    /// Adds an argument of a batch handler other than its batch.
    pub fn beside_batch<T: BesideBatch>(&mut self) -> Extractor<T> {
        T::beside_batch(&mut self.required)
    }

    /// Finishes a handler of single messages. The compiler quotes the `Send` bound to the user.
    pub fn single<E, R: 'static, F>(
        self,
        extractors: E,
        returns: ReturnType<R>,
        call: impl Fn(E::Values) -> F + Send + Sync + 'static,
    ) -> Handler
    where
        E: Extractors,
        F: Future<Output = R> + 'static,
        F: Send, // Use a `Send` type (`Arc`, tokio's `Mutex`), or end its scope before the await.
    {
        self.finish(false, returns.replies, Box::new(Single { extractors, returns, call }))
    }

    /// Finishes a batch handler.
    pub fn batch<T: Send + 'static, E, R: 'static, F>(
        self,
        element: Extractor<T>,
        extractors: E,
        returns: ReturnType<R>,
        call: impl Fn(Batch<T>, E::Values) -> F + Send + Sync + 'static,
    ) -> Handler
    where
        E: Extractors,
        F: Future<Output = R> + 'static,
        F: Send, // Use a `Send` type (`Arc`, tokio's `Mutex`), or end its scope before the await.
    {
        self.finish(true, false, Box::new(Batched { element, extractors, returns, call }))
    }

    fn finish(self, takes_batch: bool, replies: bool, mut function: Box<dyn Function>) -> Handler {
        if !self.required.inboxes.is_empty() {
            function = Box::new(Transactional { function, takes_batch });
        }
        if replies {
            function = Box::new(Replying(function));
        }
        Handler {
            declared: Declared { takes_batch, ..Declared::default() },
            required: self.required,
            replies,
            has_transaction_in_batch: takes_batch && self.has_transaction_for_each,
            inbox_key: None,
            function: function.into(),
        }
    }
}

struct Single<E, R, C> {
    extractors: E,
    returns: ReturnType<R>,
    call: C,
}

impl<E, R, C, F> Function for Single<E, R, C>
where
    E: Extractors,
    C: Fn(E::Values) -> F + Send + Sync,
    F: Future<Output = R> + Send + 'static,
{
    fn call<'a>(&'a self, &Input { messages, states, .. }: &Input<'a>) -> BoxFuture<'a, Answer> {
        let [message] = messages else {
            let text = format!("a handler without a `Batch` got {} messages", messages.len());
            return ready(Verdict::Failed(text).into()).boxed();
        };
        if !self.extractors.may_wait() {
            return match self.extractors.extract_now(message, states) {
                Ok(values) => (self.call)(values).map(|it| self.returns.answer(it)).boxed(),
                Err(rejected) => ready(rejected.0.into()).boxed(),
            };
        }
        Box::pin(async move {
            match self.extractors.extract(message, states).await {
                Ok(values) => self.returns.answer((self.call)(values).await),
                Err(rejected) => rejected.0.into(),
            }
        })
    }
}

struct Batched<T, E, R, C> {
    element: Extractor<T>,
    extractors: E,
    returns: ReturnType<R>,
    call: C,
}

impl<T: Send, E, R, C, F> Function for Batched<T, E, R, C>
where
    E: Extractors,
    C: Fn(Batch<T>, E::Values) -> F + Send + Sync,
    F: Future<Output = R> + Send,
{
    fn call<'a>(&'a self, &input: &Input<'a>) -> BoxFuture<'a, Answer> {
        Box::pin(async move {
            let (mut batch, mut rejections) = Rejections::extract(&self.element, input).await;
            if let Some(transaction) = input.states.shared::<CallTransaction>()
                && !batch.is_empty()
            {
                let verdicts = transaction.begin(&input, &rejections.accepted()).await;
                rejections.leave_out(&mut batch, verdicts);
            }
            let answer = match input.messages.first().filter(|_| !batch.is_empty()) {
                None => Answer::new(Verdicts::Each(Vec::new()), None),
                Some(first) => match self.extractors.extract(first, input.states).await {
                    Ok(values) => self.returns.answer((self.call)(batch, values).await),
                    Err(rejected) => rejected.0.into(),
                },
            };
            let (verdicts, error) = answer.into_parts();
            Answer::new(rejections.line_up(verdicts), error)
        })
    }
}
