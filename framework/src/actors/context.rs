//! What the actors of one group share, and what does not change while it runs.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::allocate::AllocationStrategy;
use crate::client::{Client, LivenessFile, RequestError, epoch_millis};
use crate::config::{GroupPlan, Model, Order, Reader, StartFrom};
use crate::filter::{FilterHooks, Interest, Router};
use crate::flow::failure_log::FailureLog;
use crate::flow::grid::Grid;
use crate::flow::handover::Locking;
use crate::flow::memory::GroupBudget;
use crate::flow::request_failures::RequestFailures;
use crate::offsets::{Offsets, StartPositions};
use crate::protocol::{ConsumeType, ConsumerData, FromWhere, MessageModel, retry_topic};
use crate::status::rough;
use crate::telemetry::GroupMeters;
use crate::workers::{Callbacks, Pool};
use crate::{MessageQueue, Shortfall, ShortfallKind};

/// What the app supplies for a group.
pub(crate) struct GroupParts {
    pub plan: GroupPlan,
    pub pool: Pool,
    pub strategy: Arc<dyn AllocationStrategy>,
    pub filters: FilterHooks,
    pub callbacks: Arc<Callbacks>,
}

pub(crate) struct GroupContext {
    /// The settings at the start. It is private because a reload changes only those in `Controls`.
    plan: GroupPlan,
    pub(super) client: Client,
    pub(super) pool: Pool,
    pub(super) budget: GroupBudget,
    pub(super) router: Router,
    pub(super) strategy: Arc<dyn AllocationStrategy>,
    pub offsets: Offsets,
    pub(super) starts: StartPositions,
    pub(super) callbacks: Arc<Callbacks>,
    pub(super) meters: GroupMeters,
    pub(super) failure_log: RefCell<FailureLog>,
    pub(super) dead_letter_log: RefCell<FailureLog>,
    /// Wakes the task that reports failures.
    pub(super) call_failed: Notify,
    pub(super) started_millis: i64,
    pub(super) request_failures: RefCell<RequestFailures>,
    liveness: Option<Arc<LivenessFile>>,
    /// It leads to the supervisor.
    shortfalls: UnboundedSender<Shortfall>,
    #[cfg(all(test, feature = "testing"))]
    pub(crate) faults: super::faults::InjectedFaults,
}

impl GroupContext {
    pub(super) fn grid(&self) -> Grid {
        Grid(self.client.started())
    }

    /// Finds the routes of the group's topics.
    pub(super) async fn new(
        parts: GroupParts,
        offsets: Offsets,
        client: Client,
        budget: GroupBudget,
        shortfalls: UnboundedSender<Shortfall>,
    ) -> Result<Self, RequestError> {
        let GroupParts { plan, pool, strategy, filters, callbacks } = parts;
        let started_millis = epoch_millis(client.environment().now());
        let router = Router::new(&plan, &filters, started_millis);
        let topics = router.topics().iter().filter(|topic| !topic.is_retry());
        let routes = join_all(topics.clone().map(|topic| client.fetch_route(topic.name()))).await;
        let mut existing = Vec::new();
        for (topic, route) in topics.zip(routes) {
            existing.extend(route?.map(|_| topic.name().to_owned()));
        }
        if client.is_behind_proxy() && !plan.pops() {
            announce_proxy(&plan);
        }
        Ok(Self {
            starts: StartPositions::new(client.clone(), offsets.clone(), &plan, existing),
            liveness: liveness_file(&client, &plan).await,
            meters: GroupMeters::new(&plan.name),
            failure_log: RefCell::default(),
            dead_letter_log: RefCell::default(),
            call_failed: Notify::new(),
            plan,
            client,
            pool,
            budget,
            router,
            strategy,
            offsets,
            callbacks,
            started_millis,
            request_failures: RefCell::default(),
            shortfalls,
            #[cfg(all(test, feature = "testing"))]
            faults: Default::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.plan.name
    }

    pub(super) fn handler_count(&self) -> usize {
        self.plan.handlers.len()
    }

    pub(super) fn handler_name(&self, handler: usize) -> &str {
        &self.plan.handlers[handler].name
    }

    pub fn reads(&self, topic: &str) -> bool {
        self.router.topics().iter().any(|filter| filter.name() == topic)
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.plan.order != Order::None
    }

    /// A reload may have changed some of it since.
    pub(super) fn first_plan(&self) -> &GroupPlan {
        &self.plan
    }

    pub fn pops(&self) -> bool {
        self.plan.pops()
    }

    /// Whether its queues are shared out among members.
    pub(super) fn is_shared(&self) -> bool {
        Locking::of(&self.plan) != Locking::None
    }

    /// Whether its members store their subscriptions for each other, since they cannot be asked.
    pub(super) fn publishes_subscriptions(&self) -> bool {
        self.is_shared() && self.client.is_behind_proxy() && !self.pops()
    }

    /// What its handlers take, in order.
    pub(super) fn interests(&self) -> Vec<Interest> {
        let mut interests = Vec::from_iter(self.plan.handlers.iter().flat_map(Interest::of));
        interests.sort();
        interests
    }

    /// The brokers that have queues of the group's topics.
    pub(super) fn brokers(&self) -> BTreeSet<String> {
        let routes =
            self.router.topics().iter().filter_map(|topic| self.client.route(topic.name()));
        routes
            .flat_map(|route| route.readable_brokers().map(str::to_owned).collect::<Vec<_>>())
            .collect()
    }

    /// The members on this host whose processes are proved to have died lately.
    pub(super) async fn dead_members(&self) -> Vec<String> {
        let Some(file) = self.liveness.clone() else { return Vec::new() };
        spawn_blocking(move || file.dead_members()).await.unwrap_or_default()
    }

    /// Notes something for the result of a drain, if it happens during one.
    pub(super) fn fall_short(
        &self,
        kind: ShortfallKind,
        queue: Option<&MessageQueue>,
        what: impl std::fmt::Display,
    ) {
        let (group, queue, text) = (Some(self.name().to_owned()), queue.cloned(), what.to_string());
        let _ = self.shortfalls.send(Shortfall { group, queue, kind, text });
    }

    pub(super) fn note_failure(&self, actor: &str, reason: &str) {
        tracing::error!(group = self.name(), reason, "the {actor} failed and restarts");
        self.meters.restarts.increment(1);
        self.fall_short(ShortfallKind::Failed, None, format_args!("the {actor} failed: {reason}"));
    }

    pub(super) fn outage(&self, broker: &str) -> Option<String> {
        let since = self.since(self.client.broker_lost(broker)?);
        let doubt = if self.client.is_grpc() { ", or the proxy is" } else { "" };
        Some(format!("broker {broker:?} is unreachable {since}{doubt}"))
    }

    /// Says so if none of the group's brokers is reachable, or no name server can name one.
    pub(super) fn total_outage(&self) -> Option<String> {
        let outages: Option<Vec<_>> = self.brokers().iter().map(|name| self.outage(name)).collect();
        let kind = if self.client.is_grpc() { "proxy" } else { "name server" };
        let name_servers = || self.client.name_servers_lost().map(|since| self.since(since));
        (outages?.into_iter().reduce(|all, next| format!("{all}; {next}")))
            .or_else(|| Some(format!("no {kind} has answered {}", name_servers()?)))
    }

    /// Says so if a broker keeps denying a request that the group cannot do without.
    pub(super) fn denial(&self) -> Option<String> {
        let (since, error) = self.client.lasting_denial(self.name())?;
        Some(format!("it has been denied {}: {error}", self.since(since)))
    }

    fn since(&self, instant: Instant) -> String {
        let time = self.client.environment().now() - instant.elapsed();
        format!("since {} ({})", humantime::format_rfc3339_seconds(time), rough(instant.elapsed()))
    }

    /// The group under which queues are locked.
    ///
    /// Ordered groups use their own name, as Java does. Unordered ones must not: while a group
    /// holds a lock, 5.x brokers move what is sent to its retry topic straight to the dead letters.
    pub(super) fn lock_group(&self) -> String {
        if self.is_ordered() { self.name().to_owned() } else { retry_topic(self.name()) }
    }

    pub(super) fn registration(&self) -> ConsumerData {
        let plan = &self.plan;
        let subscriptions =
            self.router.topics().iter().map(|topic| topic.subscription(true).clone());
        ConsumerData {
            group: plan.name.clone(),
            consume_type: match plan.reader {
                Reader::Handlers => ConsumeType::Push,
                Reader::Subscriber | Reader::Assignee(_) => ConsumeType::Pull,
            },
            model: match plan.model {
                Model::Clustering => MessageModel::Clustering,
                Model::Broadcasting => MessageModel::Broadcasting,
            },
            from_where: match plan.start_from {
                StartFrom::Last => FromWhere::Last,
                StartFrom::First => FromWhere::First,
                StartFrom::Time(_) => FromWhere::Timestamp,
            },
            subscriptions: subscriptions.collect(),
        }
    }
}

fn announce_proxy(plan: &GroupPlan) {
    let replays = match Locking::of(plan) {
        Locking::Strict => {
            "; to keep order, a replayed dead letter waits until one member owns both its queue \
             and the retry queue"
        }
        Locking::Advisory | Locking::None => "",
    };
    let start = match plan.start_from {
        StartFrom::Last => {
            "; if a failover loses its offsets while it is stopped, it counts as new and \
             `start_from = \"last\"` skips its backlog"
        }
        StartFrom::First | StartFrom::Time(_) => "",
    };
    tracing::info!(
        group = plan.name,
        "connected through the proxy, where nobody can ask a member anything, so `rmqa status`, \
         `skip` and `retry` do not reach this one{replays}{start}"
    );
}

/// Only an ordered group waits for a dead member's locks, and only a generated id never comes back.
async fn liveness_file(client: &Client, plan: &GroupPlan) -> Option<Arc<LivenessFile>> {
    let is_useful =
        Locking::of(plan) == Locking::Strict && client.plan().id.is_none() && !plan.pops();
    let parent = client.environment().temp_dir.clone().filter(|_| is_useful)?;
    let (group, id) = (plan.name.clone(), client.id().to_owned());
    let created = spawn_blocking(move || LivenessFile::create(&parent, &group, &id)).await.ok()?;
    let note = |error: &std::io::Error| {
        let (group, reason) = (&plan.name, error.to_string());
        tracing::info!(
            group,
            reason,
            "no liveness file, so after a crash the queues wait a minute"
        );
    };
    created.inspect_err(note).ok().map(Arc::new)
}
