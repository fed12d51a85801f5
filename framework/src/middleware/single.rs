//! Middleware around one message.

use std::sync::Arc;
use std::{fmt, slice};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::MiddlewareReturn;
use super::chain::{Chain, Delivery, Layer, catch_panic};
use super::failure::{self, Ending, Failure};
use super::gather::Entrance;
use super::visit::{Visit, VisitGuard};
use crate::handler::Input;
use crate::{Extension, Message, Outcome, States};

/// Runs around a handler, once for each message.
///
/// Any `async fn(Message, Next)` is one, if it returns an [`Outcome`], or a `Result` of one whose
/// error is `Display`. It may act before and after [`next.run()`](Next::run), change the outcome,
/// or answer without it. Its time counts against the handler's timeout.
///
/// A span, a task-local value or a timeout around `run` covers the handler. A batch handler serves
/// many messages at once, so there these belong in a [`BatchMiddleware`](super::BatchMiddleware).
///
/// ```
/// use std::time::Duration;
///
/// use rocketmq_actors::middleware::Next;
/// use rocketmq_actors::{App, Message, Outcome};
/// use tokio::time::{error::Elapsed, timeout};
///
/// async fn hurry(message: Message, next: Next) -> Result<Outcome, Elapsed> {
///     let seconds = if message.tag() == Some("report") { 60 } else { 1 };
///     timeout(Duration::from_secs(seconds), next.run()).await
/// }
///
/// # fn add(app: App) -> App {
/// app.middleware(hurry)
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "this cannot be middleware",
    note = "write `async fn name(message: Message, next: Next) -> Outcome`, or return a `Result` of \
            an `Outcome`"
)]
pub trait Middleware: Send + Sync + 'static {
    /// Decides what happens to `message`, usually by way of `next`.
    ///
    /// An [`Outcome::Retry`] of its own counts as a failure for the handler's circuit breaker.
    fn call(&self, message: Message, next: Next) -> impl Future<Output = Outcome> + Send;
}

impl<F, Running> Middleware for F
where
    F: Fn(Message, Next) -> Running + Send + Sync + 'static,
    Running: Future<Output: MiddlewareReturn<Outcome>> + Send,
{
    fn call(&self, message: Message, next: Next) -> impl Future<Output = Outcome> + Send {
        let visit = Running::Output::CAN_FAIL.then(|| next.visit.clone());
        self(message, next).map(|returned| {
            returned
                .into_result()
                .unwrap_or_else(|error| visit.map_or(Outcome::Retry, |visit| visit.fail(&error)))
        })
    }
}

/// A [`Middleware`] with its type erased.
pub(crate) trait AnyMiddleware: Send + Sync {
    fn call(&self, message: Message, next: Next) -> BoxFuture<'_, Outcome>;
}

impl<M: Middleware> AnyMiddleware for M {
    fn call(&self, message: Message, next: Next) -> BoxFuture<'_, Outcome> {
        Middleware::call(self, message, next).boxed()
    }
}

/// The rest of the way to the handler, for one message.
pub struct Next {
    visit: Arc<Visit<Ending, Way>>,
    /// In place of the app's, once middleware has added to them.
    states: Option<States>,
}

struct Way {
    message: Message,
    /// Where it joins the other messages, if the handler takes a batch.
    batch: Option<Entrance>,
}

impl Next {
    /// The consumer group's name.
    pub fn group(&self) -> &str {
        &self.visit.chain.group
    }

    /// The handler's name.
    pub fn handler(&self) -> &str {
        self.visit.chain.handler.name()
    }

    /// Offers `value` to the handler as [`Extension<T>`], for this message and in place of any
    /// other `T`.
    pub fn insert<T: Clone + Send + Sync + 'static>(&mut self, value: T) {
        let states = self.states.get_or_insert_with(|| self.visit.chain.states.clone());
        states.insert(Extension(value));
    }

    /// The `T` that outer middleware has [inserted](Self::insert).
    pub fn get<T: 'static>(&self) -> Option<&T> {
        self.states.as_ref()?.get::<Extension<T>>().ok().map(|it| &it.0)
    }

    /// Runs the remaining middleware and the handler. An error or a panic gives [`Outcome::Retry`].
    ///
    /// If you return another retry or a dead letter in its place, the error is still reported.
    pub async fn run(self) -> Outcome {
        self.try_run().await.unwrap_or_else(|failure| failure.outcome())
    }

    /// Like [`run`](Self::run), but it shows a failure.
    ///
    /// # Errors
    ///
    /// If the handler or inner middleware has failed or panicked, or an argument was not made.
    pub async fn try_run(self) -> Result<Outcome, Failure> {
        let Self { visit, states } = self;
        let ending = visit.unless_over(catch_panic(visit.go_on(states))).await;
        let ending = ending.map_or_else(|| Err(Failure::interrupted()), Result::flatten);
        // A success needs no explaining.
        if !matches!(ending, Ok(Outcome::Done)) {
            *visit.inner.lock() = Some(ending.clone());
        }
        ending
    }

    /// Answers without the handler, as if that had returned `error`. Return what this gives.
    pub fn fail(self, error: impl fmt::Display) -> Outcome {
        self.visit.fail(&Failure::of(&error))
    }

    /// Calls `layer`, which is at `depth`.
    pub(super) async fn enter(
        chain: &Arc<Chain>,
        depth: usize,
        layer: &dyn AnyMiddleware,
        message: &Message,
        states: Option<States>,
        batch: Option<Entrance>,
    ) -> Ending {
        let visit = VisitGuard::new(chain, depth, Way { message: message.clone(), batch });
        let outcome = layer.call(message.clone(), Self { visit: visit.clone(), states }).await;
        failure::after_outcome(visit.inner.lock().take(), outcome)
    }
}

impl Visit<Ending, Way> {
    async fn go_on(&self, states: Option<States>) -> Ending {
        let (chain, depth, Way { message, batch }) = (&self.chain, self.depth + 1, &self.way);
        if depth < chain.layers.len() || batch.is_some() {
            // Boxed, so that the last layer does not pay for the size of this future.
            return self.go_to_layer(states).await;
        }
        let states = states.as_ref().unwrap_or(&chain.states);
        let input = Input::new(slice::from_ref(message), states, chain.is_ordered);
        let answer = chain.handler.call(input).await;
        chain.ending(answer.verdicts.of(0), answer.error)
    }

    fn go_to_layer(&self, states: Option<States>) -> BoxFuture<'_, Ending> {
        let (chain, depth, Way { message, batch }) = (&self.chain, self.depth + 1, &self.way);
        match (chain.layers.get(depth), batch) {
            (Some(Layer::Message(layer)), _) => {
                Next::enter(chain, depth, &**layer, message, states, batch.clone()).boxed()
            }
            (_, Some(batch)) => batch.arrive(states).boxed(),
            (_, None) => {
                let messages = vec![message.clone()];
                let delivery =
                    Delivery { messages, states, own_states: Vec::new(), begin_until: None };
                chain.call_from(depth, delivery).map(|mut endings| endings.remove(0)).boxed()
            }
        }
    }

    fn fail(&self, error: &Failure) -> Outcome {
        let mut inner = self.inner.lock();
        let failure = failure::after_error(inner.take(), error);
        failure::shown(inner.insert(Err(failure)))
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut next = f.debug_struct("Next");
        next.field("group", &self.group()).field("handler", &self.handler()).finish_non_exhaustive()
    }
}
