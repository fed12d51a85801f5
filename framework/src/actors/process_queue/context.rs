//! What the parts of a queue's actor share.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join;
use metrics::Counter;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::RETRY;
use crate::actors::command::Setup;
use crate::actors::context::GroupContext;
use crate::actors::peers::Peers;
use crate::client::{Idling, paused_on_broker};
use crate::config::GroupPlan;
use crate::filter::{Coverage, Interest, TopicFilter};
use crate::flow::control::Controls;
use crate::flow::memory::Account;
use crate::flow::position::{Fingerprint, QueuePosition, Settings};
use crate::offsets::KeepsNoGaps;
use crate::trouble::Trouble;
use crate::{BoxError, Message, MessageQueue};

/// How long a drain waits to learn who the other members are.
const MEMBERS_PATIENCE: Duration = Duration::from_secs(1);
/// With larger messages, it is the broker's limit on bytes that ends a reply.
const FIRST_MESSAGE_SIZE: usize = 8 * 1024;

/// What the queues of one topic share. The rebalance owns it.
#[derive(Default)]
pub struct TopicState {
    /// How many of them are being pulled.
    pub(super) pulling: Cell<usize>,
    /// By broker, what the log has said about who evaluates the SQL.
    sql_announced: RefCell<BTreeSet<(String, bool)>>,
}

pub struct QueueContext {
    pub group: Rc<GroupContext>,
    pub peers: Rc<Peers>,
    /// The latest that the parent has sent.
    pub controls: RefCell<Arc<Controls>>,
    pub topic_state: Rc<TopicState>,
    pub queue: MessageQueue,
    /// The place of the queue's topic among the router's.
    pub topic: usize,
    pub account: Account,
    /// The memory that one of its messages has lately taken.
    pub message_size: Cell<usize>,
    /// Of finding the start, and of handing messages back.
    pub trouble: RefCell<Trouble>,
    /// The broker evaluates the topic's SQL.
    pub with_sql: Cell<bool>,
    /// What the other members take, as the queue's pulls and routing go by it.
    pub coverage: RefCell<Rc<Coverage>>,
    /// Messages that are given up without a call.
    pub unroutable: Counter,
    /// The address of the latest master of the queue's broker.
    master: RefCell<Option<Arc<str>>>,
    has_new_master: Notify,
}

impl QueueContext {
    pub fn new(setup: Setup, topic_state: Rc<TopicState>, queue: MessageQueue) -> Self {
        let Setup { group, controls, peers, .. } = setup;
        let topic = group.router.source(queue.topic());
        let (topic, _) = topic.expect("only queues of the router's topics are allocated");
        let (account, trouble) = (group.budget.open(), RefCell::default());
        let coverage = RefCell::new(peers.coverage());
        let unroutable = crate::telemetry::messages(group.name(), queue.topic(), "", "dead_letter");
        Self {
            master: group.client.master_of(&group.client.host_of(&queue)).into(),
            has_new_master: Notify::new(),
            group,
            peers,
            controls: controls.into(),
            topic_state,
            queue,
            topic,
            account,
            message_size: Cell::new(FIRST_MESSAGE_SIZE),
            trouble,
            with_sql: Cell::new(false),
            coverage,
            unroutable,
        }
    }

    /// Finds out who evaluates the SQL, then reads the stored offset.
    pub async fn prepare(&self) -> QueuePosition {
        let Self { group, queue, .. } = self;
        if let Some(by_sql) = &self.filter().by_sql {
            // A broker that cannot parse a pull's condition would send everything, and say nothing.
            let check = async || match group
                .client
                .check_subscription(group.name(), &self.host(), by_sql)
                .await
            {
                Err(error) if error.code().is_none() => Err(error),
                answer => Ok(answer.err().map(|refusal| refusal.to_string())),
            };
            self.set_sql(self.persist("ask whether the broker filters by SQL", None, check).await);
        } else if self.filter().has_conditions() {
            self.set_sql(Some("a broker could hide a message from one of the handlers".to_owned()));
        }
        let failed_loads = Cell::new(0);
        let locate = async || {
            let connection = self.connection();
            let offset = group.starts.locate(queue).await?;
            let fingerprint = match offset.filter(|offset| *offset > 0) {
                Some(offset) => self.load_fingerprint(offset).await?,
                None => None,
            };
            let (settings, now) = (self.position_settings(), Instant::now());
            let mut position = QueuePosition::new(offset, fingerprint, connection, settings, now);
            let load = |slot| group.offsets.store.load_gaps(group.name(), queue, slot);
            match try_join(load(0), load(1)).await {
                Ok(slots) => position.inherit(Some(slots.into()), self.record_settings()),
                Err(error) if error.is::<KeepsNoGaps>() => {}
                Err(error) if failed_loads.replace(failed_loads.get() + 1) < 2 => {
                    return Err(error);
                }
                Err(error) => {
                    let reason = error.to_string();
                    queue_event!(
                        warn,
                        group,
                        queue,
                        reason,
                        "cannot read the gaps; messages may repeat"
                    );
                    position.inherit(None, self.record_settings());
                }
            }
            Ok::<_, BoxError>(position)
        };
        let position = self.persist("read the stored offset", None, locate).await;
        if group.offsets.on_broker && !self.has_master() {
            let (offset, repeats) =
                (position.stored(), "what was handled in the master's last minute may repeat");
            queue_event!(warn, group, queue, offset, "the offset is a replica's, so {repeats}");
        }
        position
    }

    /// A hash of the queue, and of all that decides the handler and the lane of its messages.
    fn record_settings(&self) -> u32 {
        let (plan, handlers) = (self.plan(), self.group.router.handlers_of(self.filter()));
        let handlers = handlers.into_iter().map(|handler| &plan.handlers[handler]);
        let interests = (handlers.flat_map(Interest::of))
            .filter(|it| self.filter().is_retry() || it.topic == self.queue.topic());
        // No property has an empty name, so that can stand for a computed key.
        let key = plan.key().map(|key| key.property().unwrap_or_default());
        let order = (self.group.is_ordered(), key);
        let queue = (self.queue.topic(), self.queue.broker(), self.queue.id());
        let max_body_size = self.group.client.plan().max_body_size;
        let settings = (queue, order, Vec::from_iter(interests), max_body_size);
        crc32fast::hash(&postcard::to_allocvec(&settings).unwrap_or_default())
    }

    /// Whether any next owner can use a record of the gaps. One that has just joined is asked first.
    pub async fn members_read_gaps(self: Rc<Self>) -> bool {
        if self.group.is_shared() {
            let _ = timeout(MEMBERS_PATIENCE, self.peers.confirm(&self.host())).await;
        }
        self.peers.all_read_gaps(self.queue.topic())
    }

    /// The stored fingerprint, which is taken to be that of a message `near` this offset.
    pub async fn load_fingerprint(&self, near: u64) -> Result<Option<Fingerprint>, BoxError> {
        let Self { group, queue, .. } = self;
        let numbers = group.offsets.store.load_fingerprint(group.name(), queue).await?;
        Ok(numbers.and_then(|numbers| Fingerprint::from_numbers(numbers, near)))
    }

    pub fn position_settings(&self) -> Settings {
        Settings {
            commit_interval: self.plan().commit_interval,
            grid: self.group.grid(),
            idle_interval: self.idling().offset_check,
            is_on_broker: self.group.offsets.on_broker,
        }
    }

    /// The name of the broker that takes the queue's requests.
    pub fn host(&self) -> Cow<'_, str> {
        self.group.client.host_of(&self.queue)
    }

    pub fn has_master(&self) -> bool {
        self.group.client.has_master(&self.host())
    }

    /// True if the queue has another master than at the last call. Failed requests are then made
    /// again at once.
    pub fn follow_master(&self) -> bool {
        let master = self.group.client.master_of(&self.host());
        let is_new = self.master.replace(master.clone()) != master && master.is_some();
        if is_new {
            self.has_new_master.notify_waiters();
        }
        is_new
    }

    /// A number that changes with the connection to the queue's broker, and when the queue moves.
    pub fn connection(&self) -> u64 {
        let host = self.host();
        let place = if self.queue.is_logical() { crc32fast::hash(host.as_bytes()) } else { 0 };
        u64::from(place) << 32 ^ self.group.client.connection_changes(&host)
    }

    /// Leaves the SQL to the broker, unless there is an `obstacle`.
    pub fn set_sql(&self, obstacle: Option<String>) {
        let (group, topic, broker) = (self.group.name(), self.queue.topic(), &*self.host());
        self.with_sql.set(obstacle.is_none());
        if self
            .topic_state
            .sql_announced
            .borrow_mut()
            .insert((broker.to_owned(), obstacle.is_none()))
        {
            match obstacle {
                None => tracing::info!(group, topic, broker, "the broker evaluates the SQL"),
                Some(reason) => {
                    tracing::info!(group, topic, broker, reason, "the SQL is evaluated here")
                }
            }
        }
    }

    /// The settings as they stand.
    pub fn plan(&self) -> Arc<GroupPlan> {
        self.controls.borrow().plan.clone()
    }

    /// A failing message has given up its body here, and the broker has not kept it either.
    pub fn report_gone(&self, message: &Message) {
        let (offset, id, attempt) = (message.offset(), message.id(), message.attempt());
        let what = "a message that waited for its retry is no longer on the broker";
        queue_event!(error, self.group, self.queue, offset, id, attempt, "{what}");
    }

    pub fn idling(&self) -> Idling {
        self.group.client.environment().idling
    }

    pub fn filter(&self) -> &TopicFilter {
        self.group.router.source_at(self.topic)
    }

    /// While this holds, the broker refuses every pull, and the group has logged why.
    pub fn is_paused_on_broker(&self) -> bool {
        self.group.client.is_paused(self.group.name(), Some(&self.host()))
    }

    /// What the status says of this queue while it is paused.
    pub fn pause_reason(&self) -> String {
        match self.is_paused_on_broker() {
            true => paused_on_broker(self.group.name()),
            false => "paused".to_owned(),
        }
    }

    /// Logs a failure, unless one of the group's queues on this broker has lately logged its like.
    pub fn log_failure(&self, what: &str, offset: Option<u64>, reason: &str, now: Instant) {
        let Self { group, queue, .. } = self;
        let failures = group.request_failures.borrow_mut().fail(what, queue, now);
        if let Some(failures) = failures {
            queue_event!(
                warn,
                group,
                queue,
                offset,
                failures,
                reason,
                "cannot {what}; trying again"
            );
        }
    }

    /// Logs the end of the failures to do `what`, if this queue was the last to have them.
    pub fn log_success(&self, what: &str, now: Instant) {
        let Self { group, queue, .. } = self;
        let lasted = group.request_failures.borrow_mut().clear(what, queue, now);
        if let Some(lasted) = lasted {
            queue_event!(info, group, queue, ?lasted, "{what}s succeed again");
        }
    }

    /// Makes `attempt` until it succeeds.
    pub async fn persist<T, E: std::fmt::Display>(
        &self,
        what: &str,
        offset: Option<u64>,
        attempt: impl AsyncFn() -> Result<T, E>,
    ) -> T {
        let mut backoff = RETRY;
        loop {
            match attempt().await {
                Ok(value) => {
                    self.trouble.borrow_mut().clear(Instant::now());
                    return value;
                }
                Err(error) => {
                    let (reason, now) = (format!("cannot {what}: {error}"), Instant::now());
                    self.trouble.borrow_mut().fail(&reason, now);
                    if !self.is_paused_on_broker() {
                        self.group.meters.failed_others.increment(1);
                        self.log_failure(what, offset, &reason, now);
                    }
                }
            }
            let _ = timeout(backoff.fail(), self.has_new_master.notified()).await;
        }
    }
}

impl Drop for QueueContext {
    fn drop(&mut self) {
        self.group.request_failures.borrow_mut().forget(&self.queue);
    }
}
