//! Middleware around one message.

use std::future::{poll_fn, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, slice};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::MiddlewareReturn;
use super::chain::{Chain, Delivery, Layer, catch_panic};
use super::epilogue::Epilogues;
use super::failure::{self, Ending, Failure};
use super::gather::Entrance;
use super::visit::{Visit, VisitGuard};
use crate::handler::Input;
use crate::handler::returns::Answer;
use crate::outcome::Verdict;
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
    /// Only this crate's own middleware can leave work for the end of the call.
    #[doc(hidden)]
    const HAS_EPILOGUE: bool = false;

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
    fn has_epilogue(&self) -> bool;

    fn call(&self, message: &Message, next: Next) -> BoxFuture<'_, Outcome>;
}

impl<M: Middleware> AnyMiddleware for M {
    fn has_epilogue(&self) -> bool {
        M::HAS_EPILOGUE
    }

    fn call(&self, message: &Message, next: Next) -> BoxFuture<'_, Outcome> {
        Middleware::call(self, message.clone(), next).boxed()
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
        match poll_fn(|cx| Poll::Ready(self.begin(cx))).await {
            None => Outcome::Done,
            Some(rest) => failure::shown(&rest.await),
        }
    }

    /// Like [`run`](Self::run), but it shows a failure.
    ///
    /// # Errors
    ///
    /// If the handler or inner middleware has failed or panicked, or an argument was not made.
    pub async fn try_run(self) -> Result<Outcome, Failure> {
        match poll_fn(|cx| Poll::Ready(self.begin(cx))).await {
            None => Ok(Outcome::Done),
            Some(rest) => rest.await,
        }
    }

    /// Answers without the handler, as if that had returned `error`. Return what this gives.
    pub fn fail(self, error: impl fmt::Display) -> Outcome {
        self.visit.fail(&Failure::of(&error))
    }

    /// `None` unless a layer has said that it needs them.
    pub(super) fn epilogues(&self) -> Option<Epilogues> {
        self.states.as_ref()?.get().ok().cloned()
    }

    /// Gives the rest of the way, or `None` if the handler has succeeded at once. That is the only
    /// case in which the cost of middleware can show, so it allocates nothing more.
    fn begin<'a>(&'a self, cx: &mut Context<'_>) -> Option<BoxFuture<'a, Ending>> {
        let (visit, chain) = (&*self.visit, &*self.visit.chain);
        if visit.depth + 1 < chain.layers.len() || visit.way.batch.is_some() || visit.is_over() {
            return Some(visit.finish(visit.go_to_layer(self.states.clone())));
        }
        let states = self.states.as_ref().unwrap_or(&chain.states);
        let first_poll = catch_unwind(AssertUnwindSafe(|| {
            let input = Input::new(slice::from_ref(&visit.way.message), states, false);
            let mut call = chain.handler.call(&input);
            match call.poll_unpin(cx) {
                Poll::Ready(ref answer) if answer.is_done() => None,
                Poll::Ready(answer) => Some(ready(answer).boxed()),
                Poll::Pending => Some(call),
            }
        }));
        let call = first_poll
            .unwrap_or_else(|panic| Some(ready(Verdict::from_panic(&*panic).into()).boxed()))?;
        Some(visit.finish(
            call.map(Answer::into_parts).map(|(all, error)| chain.ending(all.of(0), error)),
        ))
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
        let outcome = layer.call(message, Self { visit: visit.clone(), states }).await;
        failure::after_outcome(visit.inner.lock().take(), outcome)
    }
}

/// A worker's last visit to an outermost layer. Its next call uses that again, which spares an
/// allocation and a count that all workers share. It keeps a message, so an idle worker drops it.
#[derive(Default)]
pub(crate) struct SpareVisit(Option<VisitGuard<Ending, Way>>);

/// A call of the outermost layer around a handler of single messages.
pub(super) struct Outermost<'a> {
    running: BoxFuture<'a, Outcome>,
    visit: Option<VisitGuard<Ending, Way>>,
    spare: &'a mut SpareVisit,
}

impl<'a> Outermost<'a> {
    #[inline]
    pub fn new(
        chain: &Arc<Chain>,
        layer: &'a dyn AnyMiddleware,
        message: &Message,
        spare: &'a mut SpareVisit,
    ) -> Self {
        let mut visit = spare.0.take().filter(|visit| Arc::ptr_eq(&visit.chain, chain));
        match visit.as_mut().and_then(VisitGuard::renew) {
            Some(way) => way.message = message.clone(),
            None => {
                let way = Way { message: message.clone(), batch: None };
                visit = Some(VisitGuard::new(chain, 0, way));
            }
        }
        let next =
            Next { visit: Arc::clone(visit.as_ref().expect("it was just set")), states: None };
        Self { running: layer.call(message, next), visit, spare }
    }

    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Answer> {
        let answer = match self.running.poll_unpin(cx) {
            Poll::Pending => return Poll::Pending,
            Poll::Ready(Outcome::Done) => Answer::DONE,
            Poll::Ready(outcome) => {
                let inner = self.visit.as_ref().and_then(|visit| visit.inner.lock().take());
                failure::verdict(failure::after_outcome(inner, outcome)).into()
            }
        };
        self.spare.0 = self.visit.take().filter(VisitGuard::is_alone);
        Poll::Ready(answer)
    }
}

impl Visit<Ending, Way> {
    /// Leaves the ending for the layer's caller too.
    fn finish<'a>(
        &'a self,
        rest: impl Future<Output = Ending> + Send + 'a,
    ) -> BoxFuture<'a, Ending> {
        Box::pin(async move {
            let ending = self.unless_over(catch_panic(rest)).await;
            let ending = ending.map_or_else(|| Err(Failure::interrupted()), Result::flatten);
            self.inner.lock().insert(ending).clone()
        })
    }

    async fn go_to_layer(&self, states: Option<States>) -> Ending {
        let (chain, depth, Way { message, batch }) = (&self.chain, self.depth + 1, &self.way);
        match (chain.layers.get(depth), batch) {
            (Some(Layer::Message(layer)), _) => {
                Next::enter(chain, depth, &**layer, message, states, batch.clone()).await
            }
            (_, Some(batch)) => batch.arrive(states).await,
            (_, None) => {
                let messages = vec![message.clone()];
                let delivery = Delivery { messages, states, own_states: Vec::new(), time: None };
                chain.call_from(depth, delivery).await.remove(0)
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
