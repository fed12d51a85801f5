//! What a layer that is given to [`App::layer`](crate::App::layer) wraps.
//!
//! It needs the cargo feature `tower`.
//!
//! ```
//! use std::time::Duration;
//!
//! use tower::limit::ConcurrencyLimitLayer;
//! use tower::timeout::TimeoutLayer;
//!
//! # fn add(app: rocketmq_actors::App) -> rocketmq_actors::App {
//! app.layer(ConcurrencyLimitLayer::new(8)).layer(TimeoutLayer::new(Duration::from_secs(5)))
//! # }
//! ```

use std::fmt::Display;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::Mutex;
use tower_service::Service;

use super::{BatchNext, Failure, Layer};
use crate::{Batch, Message, Outcome};

/// One call of a handler. A clone calls it again, as a layer that retries does.
#[derive(Debug)]
pub struct Call(BatchNext);

impl Call {
    /// One message, unless the handler takes a batch.
    pub fn messages(&self) -> &[Message] {
        &self.0.delivery.messages
    }

    /// The consumer group's name.
    pub fn group(&self) -> &str {
        self.0.group()
    }

    /// The handler's name.
    pub fn handler(&self) -> &str {
        self.0.handler()
    }

    /// Offers `value` to the handler as [`Extension<T>`](crate::Extension).
    pub fn insert<T: Clone + Send + Sync + 'static>(&mut self, value: T) {
        self.0.insert(value);
    }

    /// The `T` that outer middleware has inserted for the whole call.
    pub fn get<T: 'static>(&self) -> Option<&T> {
        self.0.get()
    }
}

impl Clone for Call {
    fn clone(&self) -> Self {
        Self(self.0.duplicate())
    }
}

/// The service inside a layer: the remaining middleware and the handler.
///
/// It is always ready, and answers as [`BatchNext::try_run`] does.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct HandlerService;

impl Service<Call> for HandlerService {
    type Response = Vec<Outcome>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Vec<Outcome>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Call) -> Self::Future {
        call.0.try_run().boxed()
    }
}

impl Layer {
    /// All calls share the one service, so that it need not be `Clone`, and its limits hold.
    pub fn service<S>(service: S) -> Self
    where
        S: Service<
                Call,
                Response = Vec<Outcome>,
                Error: Display + Send + Sync + 'static,
                Future: Send,
            > + Send
            + 'static,
    {
        let service = Arc::new(Mutex::new(service));
        let middleware = Arc::new(move |_: Batch<Message>, next: BatchNext| {
            let service = service.clone();
            async move {
                let mut service = service.lock().await;
                poll_fn(|cx| service.poll_ready(cx)).await?;
                let running = service.call(Call(next));
                drop(service);
                running.await
            }
        });
        Self::Call { middleware, only_batches: false }
    }
}
