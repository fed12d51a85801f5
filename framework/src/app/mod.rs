//! The app: put together by [`App`], run by [`root`], and controlled through an [`AppHandle`].

mod error;
mod handle;
#[cfg(feature = "http")]
pub mod http;
mod layers;
mod outboxes;
mod position;
mod reload;
mod root;
mod running;
mod signals;

use std::any::TypeId;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use tokio::runtime::Handle;

pub use self::error::{ControlError, DrainError, RunError, StartError};
pub use self::handle::AppHandle;
pub use self::position::Position;
pub use self::reload::Reloaded;
use self::reload::Settings;
pub(crate) use self::root::{AppSpec, GroupSpec, Root};
use self::signals::{Signal, Signals};
use crate::actors::GroupParts;
use crate::allocate::{self, AllocationStrategy};
use crate::client::{Client, Environment};
use crate::config::{AppCode, GroupPlan, Problem};
use crate::exactly_once::Outbox;
use crate::filter::FilterHooks;
use crate::handler::States;
use crate::message::KeyFunction;
use crate::offsets::AnyStore;
use crate::workers::{CallbackList, Callbacks, Pool};
use crate::{Config, DeadLetter, Handler, Message, OffsetStore, QueueChange};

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
    pub(crate) config: Config,
    states: States,
    handlers: Vec<Handler>,
    strategies: BTreeMap<String, Arc<dyn AllocationStrategy>>,
    gained: CallbackList,
    lost: CallbackList,
    dead_letters: CallbackList<DeadLetter>,
    /// Outermost first.
    layers: Vec<layers::Added>,
    order_keys: BTreeMap<String, KeyFunction>,
    /// By handler.
    inbox_keys: BTreeMap<String, KeyFunction>,
    outboxes: Vec<(TypeId, Arc<dyn Outbox>)>,
    filters: FilterHooks,
    stores: BTreeMap<String, Arc<dyn AnyStore>>,
    runtime: Option<Handle>,
}

impl App {
    /// An app for the groups of `config`.
    pub fn new(config: Config) -> Self {
        let (states, handlers, strategies, stores, gained, lost, dead_letters, layers, filters) =
            Default::default();
        Self {
            config,
            states,
            handlers,
            strategies,
            stores,
            gained,
            lost,
            dead_letters,
            layers,
            filters,
            order_keys: BTreeMap::new(),
            inbox_keys: BTreeMap::new(),
            outboxes: Vec::new(),
            runtime: None,
        }
    }

    /// Offers `value` to handlers as [`State<T>`](crate::State), in place of any other `T`.
    pub fn state<T: Clone + Send + Sync + 'static>(mut self, value: T) -> Self {
        self.states.insert(value);
        self
    }

    /// Adds handlers, from [`handlers!`](crate::handlers) or [`Handler::from_fn`]. It may be called
    /// many times.
    pub fn handlers(mut self, handlers: impl IntoIterator<Item = Handler>) -> Self {
        self.handlers.extend(handlers);
        self
    }

    /// Computes the order key of `group`'s messages, for producers that put it in no property.
    ///
    /// The group needs `order = "key"`. `key` runs on the actors' thread, and again after a
    /// failure, so it must be quick and give the same answer each time. The messages of a queue
    /// for which it gives `None` or panics run one at a time.
    ///
    /// ```
    /// #[derive(serde::Deserialize)]
    /// struct Payment {
    ///     account: u64,
    /// }
    ///
    /// # fn add(app: rocketmq_actors::App) -> rocketmq_actors::App {
    /// app.order_key("billing", |message| Some(message.json::<Payment>().ok()?.account))
    /// # }
    /// ```
    pub fn order_key<K: ToString>(
        mut self,
        group: impl Into<String>,
        key: impl Fn(&Message) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.order_keys.insert(group.into(), KeyFunction::new(key));
        self
    }

    /// Makes the inbox of `handler` know its messages by a business key, so that it also drops a
    /// message which the producer has sent twice. The handler must take a `Tx`.
    ///
    /// The key must name one event of its topic, such as a payment, and not an entity, such as an
    /// account. A message for which `key` gives `None` or an empty text is known in the usual way.
    ///
    /// ```
    /// #[derive(serde::Deserialize)]
    /// struct Payment {
    ///     id: u64,
    /// }
    ///
    /// # fn add(app: rocketmq_actors::App) -> rocketmq_actors::App {
    /// app.inbox_key("book", |message| Some(message.json::<Payment>().ok()?.id))
    /// # }
    /// ```
    pub fn inbox_key<K: ToString>(
        mut self,
        handler: impl Into<String>,
        key: impl Fn(&Message) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.inbox_keys.insert(handler.into(), KeyFunction::new(key));
        self
    }

    /// Drops every message for which `keep` is false, before it takes a place in a batch or a rate.
    ///
    /// A dropped message is finished, and counted as `filtered`. `keep` runs on the actors' thread,
    /// so it must be quick. If it panics, the message is kept.
    pub fn filter(mut self, keep: impl Fn(&Message) -> bool + Send + Sync + 'static) -> Self {
        self.filters.push(None, keep);
        self
    }

    /// Like [`filter`](Self::filter), for the messages of the handler of this name.
    pub fn filter_for(
        mut self,
        handler: impl Into<String>,
        keep: impl Fn(&Message) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.filters.push(Some(handler.into()), keep);
        self
    }

    /// Adds an allocation strategy, which a group chooses with `strategy = "name"`.
    pub fn strategy(mut self, name: impl Into<String>, strategy: impl AllocationStrategy) -> Self {
        self.strategies.insert(name.into(), Arc::new(strategy));
        self
    }

    /// Calls `callback` when a group takes over a queue. The queue's first call waits for it.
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

    /// Calls `callback` for each message that a group gives up, once a broker has stored the letter.
    ///
    /// It runs as for [`on_queue_gained`](Self::on_queue_gained). The message's offset and its key
    /// wait for it, so after a crash it runs again.
    ///
    /// ```
    /// # fn add(app: rocketmq_actors::App) -> rocketmq_actors::App {
    /// app.on_dead_letter(async |letter| {
    ///     eprintln!("gave up {:?}: {:?}", letter.message().id(), letter.reason());
    /// })
    /// # }
    /// ```
    pub fn on_dead_letter<F>(
        mut self,
        callback: impl Fn(DeadLetter) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.dead_letters.push(callback);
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
    /// While a broker is down, that holds only if this process lives until the app is ready.
    ///
    /// # Errors
    ///
    /// If the settings, handlers and state do not fit together, no name server answers, a broker
    /// denies access, or an offset file is in use or not understood.
    pub async fn start(self) -> Result<AppHandle, StartError> {
        self.start_in(Environment::system(), Root::run_on_own_thread).await
    }

    pub(crate) async fn start_in(
        self,
        environment: Environment,
        launch: impl FnOnce(Root) -> std::io::Result<()>,
    ) -> Result<AppHandle, StartError> {
        self.config.warn_of_ignored_variables();
        let settings = self.settings()?;
        #[cfg(feature = "http")]
        let server = settings.plan.operation.http_address.map(http::Server::bind).transpose()?;
        crate::telemetry::describe();
        let runtime = self.runtime.clone().map_or_else(Handle::try_current, Ok);
        let runtime = runtime.map_err(|error| StartError::System(std::io::Error::other(error)))?;
        let spec = AppSpec {
            connect: Client::connect(settings.plan.client.clone(), environment).boxed(),
            groups: settings
                .plan
                .groups
                .iter()
                .map(|plan| self.group(plan, &settings, &runtime))
                .collect(),
            outboxes: self.outboxes.iter().map(|(_, it)| (it.clone(), runtime.clone())).collect(),
            settings: Some(settings),
            guard: Box::new(()),
        };
        let handle = spec.start(launch).await?;
        #[cfg(feature = "http")]
        let handle = server.into_iter().fold(handle, http::Server::serve_for);
        Ok(handle)
    }

    /// Checks everything that needs no server.
    fn settings(&self) -> Result<Settings, StartError> {
        let code = AppCode {
            handlers: self.handlers.iter().map(|handler| handler.declared().clone()).collect(),
            strategies: self.strategies.keys().cloned().collect(),
            order_keys: self.order_keys.clone(),
            has_outbox: !self.outboxes.is_empty(),
        };
        let mut problems = self.missing_states();
        problems.extend(self.stores.keys().filter_map(|group| self.config.check_own_store(group)));
        problems.extend(self.misplaced_layers().chain(self.repeated_outbox()));
        let names: Vec<_> = self.handlers.iter().map(Handler::name).collect();
        let unknown = self.filters.named_handlers().filter(|name| !names.contains(name));
        problems.extend(unknown.map(|it| Problem::unknown_handler("App::filter_for", it, &names)));
        problems.extend(self.inbox_keys.keys().filter_map(|name| match self.handler(name) {
            None => Some(Problem::unknown_handler("App::inbox_key", name, &names)),
            Some(handler) => (!handler.takes_transaction()).then(|| {
                let text = format!("{name:?} has no inbox; give it a `Tx` argument");
                Problem::new("App::inbox_key", text)
            }),
        }));
        let plan = self.config.resolve(&code, problems)?;
        Ok(Settings {
            started_with: self.config.clone(),
            in_force: self.config.running_as(&plan),
            plan,
            adapt: Arc::new(|config| config),
            code,
        })
    }

    fn handler(&self, name: &str) -> Option<&Handler> {
        self.handlers.iter().find(|handler| handler.name() == name)
    }

    fn group(&self, plan: &GroupPlan, settings: &Settings, runtime: &Handle) -> GroupSpec {
        let handlers = plan.handlers.iter().filter_map(|handler| self.handler(&handler.name));
        let chains = handlers.map(|handler| self.chain(plan, handler)).collect();
        let is_ours =
            |(group, _): &(&String, _)| settings.plan.client.namespace.wrap(group) == plan.name;
        let parts = GroupParts {
            plan: plan.clone(),
            pool: Pool::new(plan, chains, runtime.clone()),
            strategy: allocate::from_plan(&plan.strategy, &self.strategies),
            filters: self.filters.clone(),
            callbacks: Callbacks::new(
                plan,
                self.gained.clone(),
                self.lost.clone(),
                self.dead_letters.clone(),
                runtime.clone(),
            ),
        };
        let store =
            self.stores.iter().find(is_ours).map(|(_, store)| (store.clone(), runtime.clone()));
        GroupSpec { parts, store, observers: Vec::new() }
    }

    fn missing_states(&self) -> Vec<Problem> {
        let missing = self.handlers.iter().flat_map(|handler| {
            let texts = handler.missing_states(&self.states).into_iter().map(|state| {
                format!("needs the state `{state}`; give the app one with `.state(..)`")
            });
            let texts = texts.chain(handler.transaction_mistake(&self.states));
            texts.map(|text| Problem::new(format!("handlers.{}", handler.name()), text))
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
