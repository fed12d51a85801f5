//! What the actors of one group share. It outlives their restarts.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use actix::Addr;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::control::{Pauses, Presence, Wish};
use super::peers::Peers;
use super::process_queue::ProcessQueue;
use super::rebalance::Rebalance;
use super::resets::Resets;
use crate::MessageQueue;
use crate::allocate::AllocationStrategy;
use crate::client::{Client, RequestError, epoch_millis};
use crate::config::{GroupPlan, HandlerPlan, Model, Order, Reader, StartFrom};
use crate::filter::{FilterHooks, Interest, Router};
use crate::flow::handover::Locking;
use crate::flow::memory::GroupBudget;
use crate::handler::{Callbacks, Pool};
use crate::offsets::{Offsets, StartPositions};
use crate::protocol::{ConsumeType, ConsumerData, FromWhere, MessageModel, retry_topic};
use crate::telemetry::GroupMeters;
use crate::trouble::Trouble;

/// What the app supplies for a group.
pub(crate) struct GroupParts {
    pub plan: GroupPlan,
    pub pool: Pool,
    pub strategy: Arc<dyn AllocationStrategy>,
    pub filters: FilterHooks,
    pub callbacks: Arc<Callbacks>,
}

pub(crate) struct Group {
    name: String,
    pub(super) plan: RefCell<Rc<GroupPlan>>,
    pub(super) client: Client,
    pub(super) pool: Pool,
    pub(super) budget: GroupBudget,
    pub(super) router: Router,
    pub(super) strategy: Arc<dyn AllocationStrategy>,
    pub(crate) offsets: Offsets,
    pub(super) starts: StartPositions,
    pub(super) callbacks: Arc<Callbacks>,
    pub(super) peers: Peers,
    pub(super) meters: GroupMeters,
    /// How many queues of each of the router's topics are being pulled here.
    pub(super) pulling: Vec<Cell<usize>>,
    /// The topics and brokers for which the log has said who evaluates the SQL.
    pub(super) sql_announced: RefCell<BTreeSet<(usize, String, bool)>>,
    pub(super) started_millis: i64,
    pub(super) resets: Resets,
    /// What the app's last reload refused or left out.
    pub(crate) reload_warning: RefCell<Option<String>>,

    pub(super) queues: RefCell<BTreeMap<MessageQueue, Addr<ProcessQueue>>>,
    pub(super) rebalance: RefCell<Option<Addr<Rebalance>>>,
    pub(super) rebalanced_at: Cell<Instant>,
    pub(super) join_trouble: RefCell<Trouble>,

    pub(super) wish: watch::Sender<Wish>,
    pub(super) presence: watch::Sender<Presence>,
    pub(super) pauses: RefCell<Pauses>,
    /// Cancelled when the group is to drain and leave. Each join has its own.
    pub(super) leaving: RefCell<CancellationToken>,
    pub(super) hurried: Cell<bool>,
    pub(super) shortfalls: RefCell<Vec<String>>,
    #[cfg(all(test, feature = "testing"))]
    pub(crate) tripwires: super::sabotage::Tripwires,
}

impl Group {
    /// Finds the routes of the group's topics.
    pub async fn new(
        parts: GroupParts,
        offsets: Offsets,
        client: Client,
        budget: GroupBudget,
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
        let interest = |it: &HandlerPlan| Interest::new(&it.topic, &it.tags, it.sql.as_ref());
        Ok(Self {
            name: plan.name.clone(),
            starts: StartPositions::new(client.clone(), offsets.clone(), &plan, existing),
            pulling: vec![Cell::new(0); router.topics().len()],
            peers: Peers::new(plan.handlers.iter().map(interest).collect()),
            meters: GroupMeters::new(&plan.name),
            wish: watch::Sender::new(if plan.paused { Wish::Out } else { Wish::In }),
            plan: RefCell::new(Rc::new(plan)),
            client,
            pool,
            budget,
            router,
            strategy,
            offsets,
            callbacks,
            sql_announced: RefCell::default(),
            resets: Resets::default(),
            reload_warning: RefCell::default(),
            started_millis,
            queues: RefCell::default(),
            rebalance: RefCell::default(),
            rebalanced_at: Cell::new(Instant::now()),
            join_trouble: RefCell::default(),
            presence: watch::Sender::default(),
            pauses: RefCell::default(),
            leaving: RefCell::default(),
            hurried: Cell::new(false),
            shortfalls: RefCell::default(),
            #[cfg(all(test, feature = "testing"))]
            tripwires: Default::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The settings as they stand. A reload replaces them.
    pub fn plan(&self) -> Rc<GroupPlan> {
        self.plan.borrow().clone()
    }

    pub(super) fn leaving(&self) -> CancellationToken {
        self.leaving.borrow().clone()
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.leaving.borrow().is_cancelled()
    }

    pub(super) fn is_hurried(&self) -> bool {
        self.hurried.get() || self.pool.is_closed()
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.plan.borrow().order != Order::None
    }

    /// Whether its queues are shared out among members.
    pub(super) fn is_shared(&self) -> bool {
        Locking::of(&self.plan.borrow()) != Locking::None
    }

    /// The brokers that have queues of the group's topics.
    pub(super) fn brokers(&self) -> BTreeSet<String> {
        let routes =
            self.router.topics().iter().filter_map(|topic| self.client.route(topic.name()));
        routes
            .flat_map(|route| route.readable_brokers().map(str::to_owned).collect::<Vec<_>>())
            .collect()
    }

    /// Notes something for the result of a drain, if it happens during one.
    pub(super) fn fall_short(&self, what: impl std::fmt::Display) {
        if self.is_leaving() {
            self.shortfalls.borrow_mut().push(format!("group {}: {what}", self.name()));
        }
    }

    /// The group under which queues are locked.
    ///
    /// Ordered groups use their own name, as Java does. Unordered ones must not: while a group
    /// holds a lock, 5.x brokers move what is sent to its retry topic straight to the dead letters.
    pub(super) fn lock_group(&self) -> String {
        if self.is_ordered() { self.name.clone() } else { retry_topic(self.name()) }
    }

    pub(super) fn registration(&self) -> ConsumerData {
        let plan = self.plan();
        let subscriptions =
            self.router.topics().iter().map(|topic| topic.subscription(true).clone());
        ConsumerData {
            group: self.name.clone(),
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
