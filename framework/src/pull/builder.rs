//! Puts a stream together: an app of one group, whose pool the stream taps.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::ready;
use parking_lot::Mutex;
use rocketmq_actors_syntax::{Condition, TagExpression};
use tokio::runtime::Handle;

use super::{Automatic, Explicit, Filter, MessageStream, PullClient};
use crate::actors::GroupParts;
use crate::app::{AppSpec, GroupSpec, Root};
use crate::config::StrategyPlan;
use crate::filter::FilterHooks;
use crate::offsets::AnyStore;
use crate::workers::{CallbackList, Callbacks, Pool};
use crate::{AllocationStrategy, MessageQueue, OffsetStore, QueueChange, StartError, allocate};

/// A stream that has not started, from [`PullClient::stream`].
#[must_use = "nothing is read until `start` is awaited"]
pub struct StreamBuilder<Commit = Automatic> {
    client: PullClient,
    group: String,
    subscriptions: Vec<(String, TagExpression, Option<Condition>)>,
    assigned: Option<Vec<MessageQueue>>,
    commit: PhantomData<fn() -> Commit>,
    strategy: Option<Arc<dyn AllocationStrategy>>,
    store: Option<Arc<dyn AnyStore>>,
    gained: CallbackList,
    lost: CallbackList,
}

impl<Commit> StreamBuilder<Commit> {
    pub(super) fn new(client: PullClient, group: String) -> Self {
        let (subscriptions, assigned, commit, strategy, store, gained, lost) = Default::default();
        Self { client, group, subscriptions, assigned, commit, strategy, store, gained, lost }
    }

    /// Reads what `filter` takes of `topic`, whose queues the group's members share.
    pub fn subscribe(mut self, topic: impl Into<String>, filter: Filter) -> Self {
        self.subscriptions.push((topic.into(), filter.tags, filter.sql));
        self
    }

    /// Reads these queues and no others, whoever else does. [`subscribe`](Self::subscribe) then
    /// only gives a topic its filter. Every member of the group must be assigned its queues.
    pub fn assign(mut self, queues: impl IntoIterator<Item = MessageQueue>) -> Self {
        self.assigned.get_or_insert_default().extend(queues);
        self
    }

    /// Leaves messages unfinished until [`MessageStream::commit`] or a [`Finisher`](super::Finisher)
    /// finishes them, and makes the stream a [`Stream`](futures::Stream).
    ///
    /// By default a message is finished when the next one is asked for.
    pub fn explicit_commit(self) -> StreamBuilder<Explicit> {
        let Self { client, group, subscriptions, assigned, strategy, store, gained, lost, .. } =
            self;
        let commit = PhantomData;
        StreamBuilder {
            client,
            group,
            subscriptions,
            assigned,
            commit,
            strategy,
            store,
            gained,
            lost,
        }
    }

    /// Shares out the queues by `strategy`, whatever the settings say.
    pub fn strategy(self, strategy: impl AllocationStrategy) -> Self {
        Self { strategy: Some(Arc::new(strategy)), ..self }
    }

    /// As [`App::offset_store`](crate::App::offset_store).
    pub fn offset_store(self, store: impl OffsetStore) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// As [`App::on_queue_gained`](crate::App::on_queue_gained).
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

    /// As [`App::on_queue_lost`](crate::App::on_queue_lost).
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

    /// Joins the group.
    ///
    /// # Errors
    ///
    /// As for [`App::start`](crate::App::start), or if an assigned queue does not exist, or the
    /// group already has a stream on this client.
    pub async fn start(self) -> Result<MessageStream<Commit>, StartError> {
        let (config, assigned) = (&self.client.config, self.assigned.as_deref());
        let mut plan =
            config.stream(&self.group, &self.subscriptions, assigned, self.strategy.is_some())?;
        self.check_assigned().await?;
        let claim = Claim::stake(&self.client.streams, &plan.name).ok_or_else(|| {
            config
                .stream_mistake(&self.group, "already runs on this client; close that stream first")
        })?;
        if self.strategy.is_some() {
            plan.strategy = StrategyPlan::Custom(String::new());
        }
        let strategies = BTreeMap::from_iter(self.strategy.map(|own| (String::new(), own)));
        let runtime = Handle::current();
        crate::telemetry::describe();
        let pool = Pool::new(&plan, Vec::new(), runtime.clone());
        let reader = pool.stream_reader();
        let parts = GroupParts {
            pool,
            strategy: allocate::from_plan(&plan.strategy, &strategies),
            filters: FilterHooks::default(),
            callbacks: Callbacks::new(
                &plan,
                self.gained,
                self.lost,
                CallbackList::default(),
                runtime.clone(),
            ),
            plan,
        };
        let spec = AppSpec {
            outboxes: Vec::new(),
            connect: ready(Ok(self.client.client)).boxed(),
            groups: vec![GroupSpec {
                parts,
                store: self.store.map(|store| (store, runtime)),
                observers: Vec::new(),
            }],
            settings: None,
            guard: Box::new(claim),
        };
        let handle = spec.start(Root::run_on_own_thread).await?;
        Ok(MessageStream::new(reader, handle, self.group))
    }

    /// A queue that is not there would be waited for in silence.
    async fn check_assigned(&self) -> Result<(), StartError> {
        let mut known = BTreeSet::new();
        for queue in self.assigned.iter().flatten().map(|queue| self.client.whole_queue(queue)) {
            if !known.contains(&queue) {
                let route = self.client.client.fetch_route(queue.topic()).await?;
                known.extend(route.iter().flat_map(|route| route.readable_queues(queue.topic())));
            }
            if !known.contains(&queue) {
                let text =
                    format!("{queue} does not exist; `PullClient::queues` lists those that do");
                return Err(self.client.config.stream_mistake(&self.group, &text).into());
            }
        }
        Ok(())
    }
}

impl<Commit> fmt::Debug for StreamBuilder<Commit> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamBuilder").field("group", &self.group).finish_non_exhaustive()
    }
}

/// A group's place on a client. Brokers know a member by its connection, so there is only one.
struct Claim(Arc<Mutex<BTreeSet<String>>>, String);

impl Claim {
    fn stake(streams: &Arc<Mutex<BTreeSet<String>>>, group: &str) -> Option<Self> {
        let is_free = streams.lock().insert(group.to_owned());
        is_free.then(|| Self(streams.clone(), group.to_owned()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}
