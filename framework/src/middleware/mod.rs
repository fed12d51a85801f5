//! Code that runs around handlers: [`Middleware`], and the ready-made [`Deduplicate`].

mod chain;
mod deduplicate;

use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::oneshot;

pub(crate) use self::chain::{Chain, Layers};
pub use self::deduplicate::{Deduplicate, RecentKeys, SeenStore};
use crate::error_text::shortened;
use crate::{Message, Outcome};

/// Runs around a handler, once for each message. Any `async fn(Message, Next) -> Outcome` is one.
///
/// It may act before and after [`next.run()`](Next::run), change the outcome, or answer without
/// it. Its time counts against the handler's timeout, and a panic in it retries the call.
///
/// A batch reaches its handler once the middleware of every message has called `run` or answered.
/// So around a batch handler, never hold across `run` something that another message waits for.
///
/// ```
/// use rocketmq_actors::middleware::Next;
/// use rocketmq_actors::{App, Message, Outcome};
///
/// async fn require_tenant(message: Message, next: Next) -> Outcome {
///     if message.property("tenant").is_none() {
///         return Outcome::dead_letter("no tenant");
///     }
///     let outcome = next.run().await;
///     println!("{} ended as {outcome:?}", message.id());
///     outcome
/// }
///
/// # fn add(app: App) -> App {
/// app.middleware(require_tenant)
/// # }
/// ```
pub trait Middleware: Send + Sync + 'static {
    /// Decides what happens to `message`, usually by way of `next`.
    ///
    /// An [`Outcome::Retry`] of its own counts as a failure for the handler's circuit breaker.
    fn call(&self, message: Message, next: Next) -> impl Future<Output = Outcome> + Send;
}

impl<F, Running> Middleware for F
where
    F: Fn(Message, Next) -> Running + Send + Sync + 'static,
    Running: Future<Output = Outcome> + Send,
{
    fn call(&self, message: Message, next: Next) -> impl Future<Output = Outcome> + Send {
        self(message, next)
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
    chain: Arc<Chain>,
    /// How many of the chain's layers the message has entered.
    depth: usize,
    message: Message,
    /// Takes the way back for the handler's outcome, or the error that has stopped the message.
    arrival: oneshot::Sender<Result<oneshot::Sender<Outcome>, String>>,
}

impl Next {
    /// The consumer group's name.
    pub fn group(&self) -> &str {
        &self.chain.group
    }

    /// The handler's name.
    pub fn handler(&self) -> &str {
        &self.chain.handler
    }

    /// Runs the remaining middleware and the handler. An error or a panic gives [`Outcome::Retry`].
    pub async fn run(mut self) -> Outcome {
        let chain = self.chain.clone();
        if let Some(layer) = chain.layers.get(self.depth) {
            self.depth += 1;
            return layer.call(self.message.clone(), self).await;
        }
        let (answer, outcome) = oneshot::channel();
        // If the call has been given up, the answer is dropped with it.
        let _ = self.arrival.send(Ok(answer));
        outcome.await.unwrap_or(Outcome::Retry)
    }

    /// Ends the way here, with an error for the log, the status and the breaker.
    fn fail(self, error: impl fmt::Display) -> Outcome {
        let _ = self.arrival.send(Err(shortened(error)));
        Outcome::Retry
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut next = f.debug_struct("Next");
        next.field("group", &self.group()).field("handler", &self.handler()).finish_non_exhaustive()
    }
}
