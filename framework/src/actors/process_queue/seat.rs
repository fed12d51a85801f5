//! What the parts of a queue's actor share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::RETRY;
use crate::MessageQueue;
use crate::actors::Group;
use crate::client::Idling;
use crate::filter::TopicFilter;
use crate::flow::memory::Account;
use crate::flow::trouble::Trouble;

pub struct Seat {
    pub group: Rc<Group>,
    pub queue: MessageQueue,
    /// The place of the queue's topic among the router's.
    pub topic: usize,
    pub account: Account,
    /// Of finding the start, and of handing messages back.
    pub trouble: RefCell<Trouble>,
    /// The broker evaluates the topic's SQL.
    pub with_sql: Cell<bool>,
}

impl Seat {
    pub fn new(group: Rc<Group>, queue: MessageQueue) -> Self {
        let topic = group.router.topics().iter().position(|topic| topic.name() == queue.topic());
        let topic = topic.expect("only queues of the router's topics are allocated");
        let (account, trouble) = (group.budget.open(), RefCell::default());
        Self { group, queue, topic, account, trouble, with_sql: Cell::new(false) }
    }

    /// Finds out who evaluates the SQL, then reads the stored offset.
    pub async fn prepare(&self) -> Option<u64> {
        let Self { group, queue, .. } = self;
        if let Some(by_sql) = &self.filter().by_sql {
            // A broker that cannot parse a pull's condition would send everything, and say nothing.
            let check = async |_| match group
                .client
                .check_subscription(group.name(), queue.broker(), by_sql)
                .await
            {
                Err(error) if error.code().is_none() => Err(error),
                answer => Ok(answer.err().map(|refusal| refusal.to_string())),
            };
            self.set_sql(self.persist("ask whether the broker filters by SQL", None, check).await);
        } else if self.filter().has_conditions() {
            self.set_sql(Some("a broker could hide a message from one of the handlers".to_owned()));
        }
        let locate = async |_| group.starts.locate(queue).await;
        let offset = self.persist("read the stored offset", None, locate).await;
        if group.offsets.on_broker && !group.client.has_master(queue.broker()) {
            let repeats = "what was handled in the master's last minute may repeat";
            queue_event!(warn, group, queue, offset, "the offset is a replica's, so {repeats}");
        }
        offset
    }

    /// Leaves the SQL to the broker, unless there is an `obstacle`.
    pub fn set_sql(&self, obstacle: Option<String>) {
        let (group, topic, broker) = (self.group.name(), self.queue.topic(), self.queue.broker());
        self.with_sql.set(obstacle.is_none());
        if self.group.sql_announced.borrow_mut().insert((
            self.topic,
            broker.to_owned(),
            obstacle.is_none(),
        )) {
            match obstacle {
                None => tracing::info!(group, topic, broker, "the broker evaluates the SQL"),
                Some(reason) => {
                    tracing::info!(group, topic, broker, reason, "the SQL is evaluated here")
                }
            }
        }
    }

    pub fn idling(&self) -> Idling {
        self.group.client.environment().idling
    }

    pub fn filter(&self) -> &TopicFilter {
        &self.group.router.topics()[self.topic]
    }

    /// Makes `attempt` until it succeeds. It is told for how long the attempts have failed.
    pub async fn persist<T, E: std::fmt::Display>(
        &self,
        what: &str,
        offset: Option<u64>,
        attempt: impl AsyncFn(Duration) -> Result<T, E>,
    ) -> T {
        let (mut backoff, began) = (RETRY, Instant::now());
        loop {
            match attempt(began.elapsed()).await {
                Ok(value) => {
                    self.trouble.borrow_mut().clear(Instant::now());
                    return value;
                }
                Err(error) => {
                    self.group.meters.failed_others.increment(1);
                    let cause = format_args!("cannot {what}: {error}");
                    if let Some(reason) = self.trouble.borrow_mut().fail(cause, Instant::now()) {
                        queue_event!(
                            warn,
                            self.group,
                            self.queue,
                            offset,
                            reason,
                            "cannot {what}; trying again"
                        );
                    }
                }
            }
            sleep(backoff.fail()).await;
        }
    }
}
