//! The app: put together by [`App`], run by [`root`], and controlled through an [`AppHandle`].

mod error;
mod handle;
mod root;
mod signals;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tokio::runtime::{self, Handle};
use tokio::task::LocalSet;

pub use self::error::{DrainError, RunError, StartError};
pub use self::handle::AppHandle;
use self::root::{Blueprint, GroupBlueprint};
use self::signals::{Signal, Signals};
use crate::allocate::{self, AllocationStrategy};
use crate::client::Environment;
use crate::config::Problem;
use crate::handler::{CallbackList, Callbacks, Pool, States};
use crate::middleware::{Layers, Middleware};
use crate::offsets::AnyStore;
use crate::{Config, Handler, OffsetStore, QueueChange};

/// Joins a [`Config`] with handlers and their state, and runs its groups.
///
/// ```no_run
/// use rocketmq_actors::{App, Config, Message, consumer, handlers};
///
/// #[consumer(topic = "orders")]
/// async fn print(message: Message) {
///     println!("{}", message.id());
/// }
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// App::new(Config::load("consumers.toml")?).handlers(handlers![print]).run().await?;
/// # Ok(()) }
/// ```
#[must_use = "an app does nothing until `run` or `start` is awaited"]
pub struct App {
    config: Config,
    states: States,
    handlers: Vec<Handler>,
    strategies: BTreeMap<String, Arc<dyn AllocationStrategy>>,
    gained: CallbackList,
    lost: CallbackList,
    layers: Layers,
    stores: BTreeMap<String, Arc<dyn AnyStore>>,
    runtime: Option<Handle>,
}

impl App {
    /// An app for the groups of `config`.
    pub fn new(config: Config) -> Self {
        let (states, handlers, strategies, stores, gained, lost, layers) = Default::default();
        Self { config, states, handlers, strategies, stores, gained, lost, layers, runtime: None }
    }

    /// Offers `value` to handlers as [`State<T>`](crate::State), in place of any other `T`.
    pub fn state<T: Clone + Send + Sync + 'static>(mut self, value: T) -> Self {
        self.states.insert(value);
        self
    }

    /// Adds handlers, as [`handlers!`](crate::handlers) lists them. It may be called many times.
    pub fn handlers(mut self, handlers: impl IntoIterator<Item = Handler>) -> Self {
        self.handlers.extend(handlers);
        self
    }

    /// Runs `middleware` around every handler. What is added first is outermost.
    pub fn middleware(mut self, middleware: impl Middleware) -> Self {
        self.layers.push(None, middleware);
        self
    }

    /// Runs `middleware` around the handler of this name, in turn with the app's.
    pub fn middleware_for(
        mut self,
        handler: impl Into<String>,
        middleware: impl Middleware,
    ) -> Self {
        self.layers.push(Some(handler.into()), middleware);
        self
    }

    /// Adds an allocation strategy, which a group chooses with `strategy = "name"`.
    pub fn strategy(mut self, name: impl Into<String>, strategy: impl AllocationStrategy) -> Self {
        self.strategies.insert(name.into(), Arc::new(strategy));
        self
    }

    /// Calls `callback` when a group takes over a queue. The queue's first handler call waits for it.
    ///
    /// Like a handler it runs on your runtime. It is cancelled after the group's `drain_timeout`,
    /// and a panic is logged; either way the queue goes on. Retry topics are left out.
    pub fn on_queue_gained<F>(
        mut self,
        callback: impl Fn(QueueChange) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.gained.push(callback);
        self
    }

    /// Calls `callback` when a group gives up a queue: after the last commit, and before the next
    /// owner may begin, unless the loss [is abrupt](QueueChange::is_abrupt).
    ///
    /// It runs as for [`on_queue_gained`](Self::on_queue_gained), once for each gain.
    pub fn on_queue_lost<F>(
        mut self,
        callback: impl Fn(QueueChange) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.lost.push(callback);
        self
    }

    /// Keeps the offsets of `group` in `store`, rather than on the broker or in a file.
    ///
    /// Nothing is copied from there: while `store` is empty, the group begins at `start_from`.
    pub fn offset_store(mut self, group: impl Into<String>, store: impl OffsetStore) -> Self {
        self.stores.insert(group.into(), Arc::new(store));
        self
    }

    /// Runs the handlers on `runtime` rather than on the one that starts the app.
    ///
    /// That helps under `#[actix_web::main]`, whose runtime has a single thread.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Runs until SIGINT or SIGTERM, then drains: stops pulling, finishes, commits and leaves.
    ///
    /// A SIGINT during the drain, as from a second Ctrl-C, cuts it short.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start) and [`AppHandle::shutdown`].
    pub async fn run(self) -> Result<(), RunError> {
        // Before the start, so that a signal during it drains too.
        let mut signals = Signals::listen().map_err(StartError::System)?;
        let handle = self.start().await?;
        tokio::select! {
            biased;
            ended = handle.stopped() => return Ok(ended?),
            _ = signals.next() => tracing::info!("draining, as a signal asks"),
        }
        loop {
            tokio::select! {
                biased;
                drained = handle.shutdown() => return Ok(drained?),
                signal = signals.next() => if signal == Signal::Interrupt {
                    handle.hurry();
                },
            }
        }
    }

    /// Starts the groups, and returns once they have joined. It installs no signal handler.
    ///
    /// With `start_from = "last"`, a new group gets every message that is sent after this returns.
    ///
    /// # Errors
    ///
    /// If the settings, handlers and state do not fit together, no name server answers, or an
    /// offset file is in use or not understood.
    pub async fn start(self) -> Result<AppHandle, StartError> {
        let blueprint = self.blueprint()?;
        let (starting, control) = handle::channel();
        let actors = runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(StartError::System)?;
        std::thread::Builder::new()
            .name("rocketmq-actors".into())
            .spawn(move || {
                LocalSet::new()
                    .block_on(&actors, root::run(blueprint, Environment::system(), control))
            })
            .map_err(StartError::System)?;
        starting.await
    }

    /// Checks everything that needs no server.
    fn blueprint(self) -> Result<Blueprint, StartError> {
        let declared: Vec<_> = self.handlers.iter().map(Handler::declared).collect();
        let strategies: Vec<_> = self.strategies.keys().map(String::as_str).collect();
        let mut problems = self.missing_states();
        problems.extend(self.stores.keys().filter_map(|group| self.config.check_own_store(group)));
        let names: Vec<_> = self.handlers.iter().map(Handler::name).collect();
        let unknown = self.layers.named_handlers().filter(|name| !names.contains(name));
        problems.extend(
            unknown.map(|name| Problem::unknown_handler("App::middleware_for", name, &names)),
        );
        let plan = self.config.resolve(&declared, &strategies, problems)?;
        let runtime = self.runtime.map_or_else(Handle::try_current, Ok);
        let runtime = runtime.map_err(|error| StartError::System(std::io::Error::other(error)))?;
        let groups = plan.groups.into_iter().map(|plan| {
            let named =
                |name: &str| self.handlers.iter().find(|handler| handler.name() == name).cloned();
            let handlers =
                plan.handlers.iter().filter_map(|handler| named(&handler.name)).collect();
            GroupBlueprint {
                pool: Pool::new(
                    &plan,
                    handlers,
                    &self.layers,
                    self.states.clone(),
                    runtime.clone(),
                ),
                strategy: allocate::from_plan(&plan.strategy, &self.strategies),
                callbacks: Arc::new(Callbacks {
                    group: plan.name.as_str().into(),
                    gained: self.gained.clone(),
                    lost: self.lost.clone(),
                    runtime: runtime.clone(),
                    patience: plan.drain_timeout,
                }),
                store: self.stores.get(&plan.name).map(|store| (store.clone(), runtime.clone())),
                plan,
            }
        });
        Ok(Blueprint { client: plan.client, groups: groups.collect() })
    }

    fn missing_states(&self) -> Vec<Problem> {
        let missing = self.handlers.iter().flat_map(|handler| {
            handler.missing_states(&self.states).into_iter().map(|state| {
                let text = format!("needs the state `{state}`; give the app one with `.state(..)`");
                Problem::new(format!("handlers.{}", handler.name()), text)
            })
        });
        missing.collect()
    }
}

impl fmt::Debug for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut app = f.debug_struct("App");
        app.field("config", &self.config)
            .field("handlers", &self.handlers)
            .field("states", &self.states);
        app.finish_non_exhaustive()
    }
}
