//! Middleware around a whole batch.

use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::MiddlewareReturn;
use super::chain::{Chain, Delivery};
use super::failure::{self, Ending, Failure};
use super::visit::{Visit, VisitGuard};
use crate::{Batch, Extension, Message, Outcome};

/// Runs around a batch handler, once for each call.
///
/// Any `async fn(Batch<Message>, BatchNext)` is one, if it returns an outcome for each message, or
/// a `Result` of those whose error is `Display`. The handler's future is inside `next.run()`.
///
/// ```
/// use rocketmq_actors::middleware::BatchNext;
/// use rocketmq_actors::{App, Batch, Message, Outcome};
/// use tracing::{Instrument, info_span};
///
/// async fn traced(messages: Batch<Message>, next: BatchNext) -> Vec<Outcome> {
///     next.run().instrument(info_span!("batch", size = messages.len())).await
/// }
///
/// # fn add(app: App) -> App {
/// app.batch_middleware(traced)
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "this cannot be middleware around a batch",
    note = "write `async fn name(messages: Batch<Message>, next: BatchNext) -> Vec<Outcome>`, or \
            return a `Result` of that"
)]
pub trait BatchMiddleware: Send + Sync + 'static {
    /// Gives an outcome for each of `messages`, in order. A wrong number retries them all.
    fn call(
        &self,
        messages: Batch<Message>,
        next: BatchNext,
    ) -> impl Future<Output = Vec<Outcome>> + Send;
}

impl<F, Running> BatchMiddleware for F
where
    F: Fn(Batch<Message>, BatchNext) -> Running + Send + Sync + 'static,
    Running: Future<Output: MiddlewareReturn<Vec<Outcome>>> + Send,
{
    fn call(
        &self,
        messages: Batch<Message>,
        next: BatchNext,
    ) -> impl Future<Output = Vec<Outcome>> + Send {
        let visit = next.visit.clone();
        self(messages, next)
            .map(move |returned| returned.into_result().unwrap_or_else(|error| visit.fail(&error)))
    }
}

/// A [`BatchMiddleware`] with its type erased.
pub(crate) trait AnyBatchMiddleware: Send + Sync {
    fn call(&self, messages: Batch<Message>, next: BatchNext) -> BoxFuture<'_, Vec<Outcome>>;
}

impl<M: BatchMiddleware> AnyBatchMiddleware for M {
    fn call(&self, messages: Batch<Message>, next: BatchNext) -> BoxFuture<'_, Vec<Outcome>> {
        BatchMiddleware::call(self, messages, next).boxed()
    }
}

/// The rest of the way to the handler, for one batch.
pub struct BatchNext {
    /// Its way is the number of messages.
    visit: Arc<Visit<Vec<Ending>, usize>>,
    pub(super) delivery: Delivery,
}

impl BatchNext {
    /// The consumer group's name.
    pub fn group(&self) -> &str {
        &self.visit.chain.group
    }

    /// The handler's name.
    pub fn handler(&self) -> &str {
        self.visit.chain.handler.name()
    }

    /// Offers `value` to the handler as [`Extension<T>`], beside the batch or inside it.
    pub fn insert<T: Clone + Send + Sync + 'static>(&mut self, value: T) {
        let Delivery { states, own_states, .. } = &mut self.delivery;
        let states = states.get_or_insert_with(|| self.visit.chain.states.clone());
        for states in own_states.iter_mut().flatten().chain([states]) {
            states.insert(Extension(value.clone()));
        }
    }

    /// The `T` that outer middleware has [inserted](Self::insert) for the whole batch.
    pub fn get<T: 'static>(&self) -> Option<&T> {
        self.delivery.states.as_ref()?.get::<Extension<T>>().ok().map(|it| &it.0)
    }

    /// Runs the remaining middleware and the handler, and gives an outcome for each message. An
    /// error or a panic gives [`Outcome::Retry`].
    pub async fn run(self) -> Vec<Outcome> {
        self.endings().await.iter().map(failure::shown).collect()
    }

    /// Like [`run`](Self::run), but it shows a failure.
    ///
    /// # Errors
    ///
    /// If no message has an outcome, as when the handler has returned an error or panicked.
    pub async fn try_run(self) -> Result<Vec<Outcome>, Failure> {
        let endings = self.endings().await;
        match whole_failure(&endings) {
            Some(failure) => Err(failure.clone()),
            None => Ok(endings.iter().map(failure::shown).collect()),
        }
    }

    /// Answers without the handler, as if that had returned `error`. Return what this gives.
    pub fn fail(self, error: impl fmt::Display) -> Vec<Outcome> {
        self.visit.fail(&Failure::of(&error))
    }

    /// Another way to the same handler. The last of them to end explains the outcomes.
    #[cfg(feature = "tower")]
    pub(super) fn duplicate(&self) -> Self {
        Self { visit: self.visit.clone(), delivery: self.delivery.clone() }
    }

    async fn endings(self) -> Vec<Ending> {
        let Self { visit, delivery } = self;
        let endings = visit.unless_over(visit.chain.call_from(visit.depth + 1, delivery)).await;
        let endings = endings.unwrap_or_else(|| vec![Err(Failure::interrupted()); visit.way]);
        *visit.inner.lock() = Some(endings.clone());
        endings
    }

    /// Calls `layer`, which is at `depth`.
    pub(super) async fn enter(
        chain: &Arc<Chain>,
        depth: usize,
        layer: &dyn AnyBatchMiddleware,
        delivery: Delivery,
    ) -> Vec<Ending> {
        let (messages, size) = (Batch::from(delivery.messages.clone()), delivery.messages.len());
        let visit = VisitGuard::new(chain, depth, size);
        let mut outcomes = layer.call(messages, Self { visit: visit.clone(), delivery }).await;
        if outcomes.len() != size {
            outcomes = visit.fail(&Failure::of(&format_args!(
                "middleware returned {} outcomes for a batch of {size}; return one for each \
                 message, in order",
                outcomes.len()
            )));
        }
        let mut inner = visit.inner.lock().take().into_iter().flatten();
        outcomes.into_iter().map(|outcome| failure::after_outcome(inner.next(), outcome)).collect()
    }
}

/// The failure of the call, rather than that of a message which was left out of it.
fn whole_failure(endings: &[Ending]) -> Option<&Failure> {
    let failures: Option<Vec<_>> = endings.iter().map(|it| it.as_ref().err()).collect();
    failures?
        .into_iter()
        .min_by_key(|it| (it.is_interrupted(), it.is_undecodable(), it.is_permanent()))
}

impl Visit<Vec<Ending>, usize> {
    fn fail(&self, error: &Failure) -> Vec<Outcome> {
        let mut inner = self.inner.lock();
        let whole = inner.as_deref().and_then(whole_failure);
        // The messages may have failed in different ways, and each keeps its own.
        let is_passed_on = whole.is_some_and(|it| failure::is_passed_on(it, error));
        if !is_passed_on {
            let mut before = inner.take().into_iter().flatten();
            *inner = Some(
                (0..self.way).map(|_| Err(failure::after_error(before.next(), error))).collect(),
            );
        }
        inner.iter().flatten().map(failure::shown).collect()
    }
}

impl fmt::Debug for BatchNext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut next = f.debug_struct("BatchNext");
        next.field("group", &self.group()).field("handler", &self.handler()).finish_non_exhaustive()
    }
}
