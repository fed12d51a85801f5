//! What the actors of one group share. It outlives their restarts.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use super::peers::Peers;
use crate::allocate::AllocationStrategy;
use crate::client::{Client, RequestError, epoch_millis};
use crate::config::{GroupPlan, Model, Order, StartFrom};
use crate::filter::Router;
use crate::flow::memory::GroupBudget;
use crate::handler::{Callbacks, Pool};
use crate::offsets::{Offsets, StartPositions};
use crate::protocol::{ConsumeType, ConsumerData, FromWhere, MessageModel, retry_topic};

/// What the app supplies for a group.
pub(crate) struct GroupParts {
    pub plan: GroupPlan,
    pub pool: Pool,
    pub strategy: Arc<dyn AllocationStrategy>,
    pub offsets: Offsets,
    pub callbacks: Arc<Callbacks>,
}

pub(crate) struct Group {
    pub(super) plan: GroupPlan,
    pub(super) client: Client,
    pub(super) pool: Pool,
    pub(super) budget: GroupBudget,
    pub(super) router: Router,
    pub(super) strategy: Arc<dyn AllocationStrategy>,
    pub(crate) offsets: Offsets,
    pub(super) starts: StartPositions,
    pub(super) callbacks: Arc<Callbacks>,
    pub(super) peers: Peers,
    /// How many queues of each of the router's topics are being pulled here.
    pub(super) pulling: Vec<Cell<usize>>,
    pub(super) started_millis: i64,
    /// Cancelled when the group is to drain and leave.
    pub(super) leaving: CancellationToken,
    hurried: Cell<bool>,
    shortfalls: RefCell<Vec<String>>,
}

impl Group {
    /// Finds the routes of the group's topics.
    pub async fn new(
        parts: GroupParts,
        client: Client,
        budget: GroupBudget,
    ) -> Result<Self, RequestError> {
        let GroupParts { plan, pool, strategy, offsets, callbacks } = parts;
        let started_millis = epoch_millis(client.environment().now());
        let router = Router::new(&plan, started_millis);
        let topics = router.topics().iter().filter(|topic| !topic.is_retry());
        let routes = join_all(topics.clone().map(|topic| client.fetch_route(topic.name()))).await;
        let mut existing = Vec::new();
        for (topic, route) in topics.zip(routes) {
            existing.extend(route?.map(|_| topic.name().to_owned()));
        }
        Ok(Self {
            starts: StartPositions::new(client.clone(), offsets.clone(), &plan, existing),
            pulling: vec![Cell::new(0); router.topics().len()],
            plan,
            client,
            pool,
            budget,
            router,
            strategy,
            offsets,
            callbacks,
            peers: Peers::default(),
            started_millis,
            leaving: CancellationToken::new(),
            hurried: Cell::new(false),
            shortfalls: RefCell::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.plan.name
    }

    /// Asks the group to drain and leave.
    pub fn leave(&self) {
        self.leaving.cancel();
    }

    /// Ends the drain as if its time were up.
    pub fn hurry(&self) {
        self.hurried.set(true);
    }

    /// What the final drain left undone.
    pub fn take_shortfalls(&self) -> Vec<String> {
        self.shortfalls.take()
    }

    pub(super) fn is_hurried(&self) -> bool {
        self.hurried.get() || self.pool.is_closed()
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.plan.order != Order::None
    }

    /// Notes something for the result of `shutdown`, if it happens during one.
    pub(super) fn fall_short(&self, what: impl std::fmt::Display) {
        if self.leaving.is_cancelled() {
            self.shortfalls.borrow_mut().push(format!("group {}: {what}", self.name()));
        }
    }

    /// The group under which queues are locked.
    ///
    /// Ordered groups use their own name, as Java does. Unordered ones must not: while a group holds
    /// a lock, 5.x brokers move whatever is sent to its retry topic straight to the dead letters.
    pub(super) fn lock_group(&self) -> String {
        if self.is_ordered() { self.plan.name.clone() } else { retry_topic(self.name()) }
    }

    pub(super) fn registration(&self) -> ConsumerData {
        let subscriptions = self.router.topics().iter().map(|topic| topic.subscription.clone());
        ConsumerData {
            group: self.plan.name.clone(),
            consume_type: ConsumeType::Push,
            model: match self.plan.model {
                Model::Clustering => MessageModel::Clustering,
                Model::Broadcasting => MessageModel::Broadcasting,
            },
            from_where: match self.plan.start_from {
                StartFrom::Last => FromWhere::Last,
                StartFrom::First => FromWhere::First,
                StartFrom::Time(_) => FromWhere::Timestamp,
            },
            subscriptions: subscriptions.collect(),
        }
    }
}
