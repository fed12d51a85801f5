//! Pull mode: your code asks for messages, rather than being called with them.
//!
//! A [`PullClient`] reads any queue at any offset, and starts [`MessageStream`]s, which keep track
//! of queues and offsets for you.
//!
//! ```no_run
//! use rocketmq_actors::Config;
//! use rocketmq_actors::pull::{Filter, PullClient};
//!
//! # async fn example() -> Result<(), rocketmq_actors::BoxError> {
//! let client = PullClient::connect(&Config::load("consumers.toml")?).await?;
//! let paid = Filter::tags("paid")?;
//! let mut orders = client.stream("audit").subscribe("orders", paid).start().await?;
//! while let Some(message) = orders.next().await {
//!     println!("{}", message.id());
//! }
//! # Ok(()) }
//! ```

mod builder;
mod filter;
mod request;
mod stream;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

pub use self::builder::StreamBuilder;
pub use self::filter::{Filter, FilterError};
pub use self::request::{Pull, PullStatus, Pulled};
pub use self::stream::{Automatic, Explicit, Finisher, MessageStream};
use crate::client::{Client, Environment};
use crate::protocol::response;
use crate::{Config, ConnectError, Message, MessageQueue, RequestError};

/// Reads queues and offsets, and starts streams. Cloning it is cheap.
///
/// Its own calls join no group, take no lock, and move no offset unless asked to.
///
/// ```no_run
/// use rocketmq_actors::Config;
/// use rocketmq_actors::pull::PullClient;
///
/// # async fn example() -> Result<(), rocketmq_actors::BoxError> {
/// let client = PullClient::connect(&Config::load("consumers.toml")?).await?;
/// for queue in client.queues("orders").await? {
///     let offset = client.first_offset(&queue).await?;
///     let pulled = client.pull("audit", &queue, offset).await?;
///     println!("{queue}: {} messages, next at {}", pulled.messages.len(), pulled.next_offset);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PullClient {
    pub(crate) client: Client,
    config: Arc<Config>,
    /// The groups whose streams run.
    streams: Arc<Mutex<BTreeSet<String>>>,
    /// The replicas that brokers have sent queues to.
    suggested: Arc<Mutex<BTreeMap<MessageQueue, u64>>>,
}

/// Why a call of a [`PullClient`] failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum PullError {
    /// The topic does not exist.
    #[error("the topic {0:?} does not exist; check its name, or create it")]
    NoTopic(String),
    /// The message at the offset cannot be decoded. To pass over it, pull at the next one.
    #[error(
        "the message at offset {} of {} is damaged: {reason}",
        .message.offset(),
        .message.queue()
    )]
    #[non_exhaustive]
    Damaged {
        /// The message, with its body as it is stored.
        message: Message,
        /// What is wrong with it.
        reason: String,
    },
    /// The reply cannot be read at all. Another pull may get a whole one.
    #[error("the broker's reply is damaged: {0}")]
    Unreadable(String),
    /// A server failed or refused.
    #[error(transparent)]
    Request(#[from] RequestError),
}

impl PullClient {
    /// Connects with the `[client]` settings. Fails unless a name server answers.
    ///
    /// The connections run on the calling runtime, and close with the last clone and stream.
    pub async fn connect(config: &Config) -> Result<Self, ConnectError> {
        Ok(Self::new(Client::connect(config.client()?, Environment::system()).await?, config))
    }

    pub(crate) fn new(client: Client, config: &Config) -> Self {
        let (streams, suggested) = Default::default();
        Self { client, config: Arc::new(config.clone()), streams, suggested }
    }

    /// Describes a stream for the consumer group `group`, with the settings of `[streams.<group>]`.
    pub fn stream(&self, group: impl Into<String>) -> StreamBuilder {
        StreamBuilder::new(self.clone(), group.into())
    }

    /// Describes one pull, which is made when it is awaited. Brokers count it towards `group`.
    pub fn pull(&self, group: &str, queue: &MessageQueue, offset: u64) -> Pull {
        Pull::new(self.clone(), self.whole(group), self.whole_queue(queue), offset)
    }

    /// The topic's readable queues, in order.
    pub async fn queues(&self, topic: &str) -> Result<Vec<MessageQueue>, PullError> {
        let topic = self.whole(topic);
        let route = self.client.fetch_route(&topic).await?;
        route.map(|route| route.readable_queues(&topic)).ok_or(PullError::NoTopic(topic))
    }

    /// The offset of the oldest message that the broker still holds.
    pub async fn first_offset(&self, queue: &MessageQueue) -> Result<u64, PullError> {
        self.checked(queue, self.client.min_offset(&self.whole_queue(queue)).await).await
    }

    /// One past the offset of the last message.
    pub async fn end_offset(&self, queue: &MessageQueue) -> Result<u64, PullError> {
        self.checked(queue, self.client.max_offset(&self.whole_queue(queue)).await).await
    }

    /// The offset of the first message that was stored at or after `time`, or else the queue's end.
    pub async fn offset_at(
        &self,
        queue: &MessageQueue,
        time: SystemTime,
    ) -> Result<u64, PullError> {
        self.checked(queue, self.client.search_offset(&self.whole_queue(queue), time).await).await
    }

    /// The offset that the broker has stored for `group`, if any.
    ///
    /// Once the group has an offset in the topic, a 4.9 broker can give 0 for a queue without one.
    pub async fn committed(
        &self,
        group: &str,
        queue: &MessageQueue,
    ) -> Result<Option<u64>, PullError> {
        let (group, queue) = (self.whole(group), self.whole_queue(queue));
        let stored = self.checked(&queue, self.client.query_offset(&group, &queue).await).await?;
        if stored != Some(0) {
            return Ok(stored);
        }
        Ok(self.client.is_zero_stored(&group, queue.topic(), queue.broker()).await?.then_some(0))
    }

    /// Stores `offset` as the next one for `group` to handle, also if it is lower than the last.
    pub async fn commit(
        &self,
        group: &str,
        queue: &MessageQueue,
        offset: u64,
    ) -> Result<(), PullError> {
        let (group, queue) = (self.whole(group), self.whole_queue(queue));
        let mut result = self.client.commit_offset(&group, &queue, offset).await;
        if result
            .as_ref()
            .is_err_and(|it| it.code() == Some(response::SUBSCRIPTION_GROUP_NOT_EXIST))
        {
            // A pull creates the group, where the broker allows that.
            let _ = self.pull(&group, &queue, offset).count(1).await;
            result = self.client.commit_offset(&group, &queue, offset).await;
        }
        self.checked(&queue, result).await
    }

    /// Has the broker put the message in `%RETRY%<group>` after `delay`.
    ///
    /// A broker without a timer rounds the delay up to a level. One that cannot wait so long stores
    /// the message early: a consumer hands it back for the rest, but a pull returns it.
    pub async fn retry_after(
        &self,
        group: &str,
        message: &Message,
        delay: Duration,
    ) -> Result<(), PullError> {
        let result = self.client.retry_after(&self.whole(group), message, delay).await;
        self.checked(message.queue(), result).await
    }

    /// Puts the message in `%DLQ%<group>`, with `reason` as a property.
    pub async fn dead_letter(
        &self,
        group: &str,
        message: &Message,
        reason: &str,
    ) -> Result<(), PullError> {
        let result = self.client.dead_letter(&self.whole(group), message, reason).await;
        self.checked(message.queue(), result).await
    }

    fn whole(&self, name: &str) -> String {
        self.client.plan().namespace.wrap(name)
    }

    fn whole_queue(&self, queue: &MessageQueue) -> MessageQueue {
        self.client.plan().namespace.wrap_queue(queue)
    }

    /// After a failure it looks for a newer route, so that the next call finds a broker that moved.
    async fn checked<T>(
        &self,
        queue: &MessageQueue,
        result: Result<T, RequestError>,
    ) -> Result<T, PullError> {
        if result.is_err() {
            let _ = self.client.fetch_route(&self.whole(queue.topic())).await;
        }
        Ok(result?)
    }
}

impl fmt::Debug for PullClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PullClient")
            .field("name_servers", &self.client.name_servers())
            .finish_non_exhaustive()
    }
}
