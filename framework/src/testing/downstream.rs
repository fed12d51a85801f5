//! A stand-in for a service that handlers depend on.

use std::sync::Arc;

use tokio::sync::watch;

use crate::middleware::{Middleware, Next};
use crate::{Message, Outcome};

/// A database or an API that a test can stop and restart. Its clones are the same service.
///
/// Give it to [`App::middleware`](crate::App::middleware), and every call depends on it. Or await
/// [`call`](Self::call) in your own fake of the service.
///
/// ```
/// use rocketmq_actors::testing::{Downstream, TestKit};
/// use rocketmq_actors::{App, Config, Outgoing, consumer, handlers};
///
/// #[consumer(topic = "orders")]
/// async fn bill() {}
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), rocketmq_actors::BoxError> {
/// let (kit, database) = (TestKit::new(), Downstream::new("the database"));
/// let app = App::new(Config::from_toml("groups.billing.handlers = ['bill']")?);
/// kit.start(app.handlers(handlers![bill]).middleware(database.clone())).await?;
///
/// database.stop();
/// kit.publish(Outgoing::new("orders", "paid")).await;
/// kit.until(|deliveries| deliveries.len() == 3).await;
/// database.restart();
/// kit.settled().await;
///
/// assert_eq!(database.served(), 1);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Downstream {
    name: Arc<str>,
    state: watch::Sender<State>,
}

#[derive(Debug, Default)]
struct State {
    mode: Mode,
    served: usize,
    refused: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Running,
    Stopped,
    Hanging,
}

/// The error of a [`Downstream`] that is stopped.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0} is down")]
pub struct Unavailable(Arc<str>);

impl Downstream {
    /// One that runs. Its errors begin with `name`.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), state: watch::Sender::default() }
    }

    /// Fails every call at once from now on, and those that hang.
    pub fn stop(&self) {
        self.state.send_modify(|state| state.mode = Mode::Stopped);
    }

    /// Answers no call until it is stopped or restarted.
    pub fn hang(&self) {
        self.state.send_modify(|state| state.mode = Mode::Hanging);
    }

    /// Serves calls again, those that hang included.
    pub fn restart(&self) {
        self.state.send_modify(|state| state.mode = Mode::Running);
    }

    /// One request to it.
    ///
    /// # Errors
    ///
    /// If it is stopped.
    pub async fn call(&self) -> Result<(), Unavailable> {
        let mut changes = self.state.subscribe();
        let state = changes.wait_for(|state| state.mode != Mode::Hanging).await;
        let is_served = state.is_ok_and(|state| state.mode == Mode::Running);
        self.state.send_if_modified(|state| {
            *(if is_served { &mut state.served } else { &mut state.refused }) += 1;
            // Those that hang wait only for another mode.
            false
        });
        if is_served { Ok(()) } else { Err(Unavailable(self.name.clone())) }
    }

    /// How many calls it has served.
    pub fn served(&self) -> usize {
        self.state.borrow().served
    }

    /// How many calls it has failed.
    pub fn refused(&self) -> usize {
        self.state.borrow().refused
    }
}

impl Middleware for Downstream {
    async fn call(&self, _: Message, next: Next) -> Outcome {
        match self.call().await {
            Ok(()) => next.run().await,
            Err(error) => next.fail(error),
        }
    }
}
