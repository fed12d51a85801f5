//! Chooses the queue for a message.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::SendError;
use super::key_queues::{KeyQueues, NAMESPACE};
use crate::MessageQueue;
use crate::client::Client;
use crate::protocol::{DEFAULT_TOPIC, PERM_WRITE, TopicRoute, tag_code as java_hash};

/// The queues per broker of a topic that a send creates.
pub(super) const NEW_TOPIC_QUEUES: u32 = 4;
/// How long a broker that failed is passed over, so that not every send waits for its timeout.
const AVOID_FOR: Duration = Duration::from_secs(10);

/// The queues that a topic offers to a producer.
struct Writable {
    /// Never empty, and in Java's order.
    queues: Vec<MessageQueue>,
    /// The topic does not exist yet. These are the queues that sends would create.
    is_planned: bool,
}

pub(super) struct Queues {
    client: Client,
    key_queues: KeyQueues,
    state: Mutex<State>,
}

struct State {
    topics: BTreeMap<String, Known>,
    /// By broker name: its last failure.
    failed_at: BTreeMap<String, Instant>,
    random: fastrand::Rng,
}

struct Known {
    writable: Arc<Writable>,
    asked_at: Instant,
    turn: usize,
}

impl Queues {
    pub fn new(client: Client, random: fastrand::Rng) -> Self {
        let state = State { topics: BTreeMap::new(), failed_at: BTreeMap::new(), random };
        Self { key_queues: KeyQueues::new(client.clone()), client, state: Mutex::new(state) }
    }

    /// The next queue in turn, on a broker that has not failed lately if there is one.
    pub async fn any(&self, topic: &str) -> Result<MessageQueue, SendError> {
        let writable = self.writable(topic).await?;
        let mut state = self.state.lock();
        let State { topics, failed_at, .. } = &mut *state;
        failed_at.retain(|_, at| at.elapsed() < AVOID_FOR);
        let count = writable.queues.len();
        let turn = topics.get(topic).map_or(0, |known| known.turn % count);
        // No failure sorts first, then the oldest.
        let index = (turn..count)
            .chain(0..turn)
            .min_by_key(|index| failed_at.get(&*self.client.host_of(&writable.queues[*index])))
            .unwrap_or(turn);
        if let Some(known) = topics.get_mut(topic) {
            known.turn = index + 1;
        }
        Ok(writable.queues[index].clone())
    }

    /// The key's queue. It fails while that queue takes no sends, and never picks another.
    pub async fn for_key(&self, topic: &str, key: &str) -> Result<MessageQueue, SendError> {
        match self.among(&*self.writable(topic).await?, topic, key).await {
            Ok(queue) => Ok(queue),
            Err(_) => self.among(&*self.fetch(topic).await?, topic, key).await,
        }
    }

    async fn among(
        &self,
        writable: &Writable,
        topic: &str,
        key: &str,
    ) -> Result<MessageQueue, SendError> {
        let Writable { queues, is_planned } = writable;
        // Each broker would create the topic at its own first message, moving keys each time.
        if *is_planned && queues.iter().any(|queue| queue.broker() != queues[0].broker()) {
            return Err(SendError::NoQueue(format!(
                "topic {topic:?} does not exist, and creating it by sending would break the order \
                 of keys; {CREATE_IT}"
            )));
        }
        let Some(layout) = self.key_queues.layout(topic).await else {
            return Ok(queues[java_hash(key).unsigned_abs() as usize % queues.len()].clone());
        };
        let queue = layout.queue_for(topic, key).ok_or_else(|| no_writable_queue(topic))?;
        if queues.binary_search(&queue).is_ok() {
            return Ok(queue);
        }
        let (broker, route) = (queue.broker(), self.client.route(topic).unwrap_or_default());
        let data = route.queue_datas.iter().find(|data| data.broker_name == broker);
        let (state, removal) = match data {
            Some(data) if data.perm & PERM_WRITE == 0 => {
                ("is read-only", "give the topic 0 write queues there".to_owned())
            }
            Some(_) => ("has no master", "stop its replicas too".to_owned()),
            None if self.client.is_behind_proxy() => (
                "is down or no longer has the topic",
                format!(
                    "stop the producers and run `mqadmin deleteSubGroup -c CLUSTER -g {NAMESPACE} \
                     -r true`"
                ),
            ),
            None => {
                let rest = layout.text_without(broker);
                let command =
                    format!("mqadmin updateKvConfig -s {NAMESPACE} -k {topic} -v {rest:?}");
                ("is down or no longer has the topic", format!("run `{command}`"))
            }
        };
        Err(SendError::NoQueue(format!(
            "the order key belongs to queue {} of topic {topic:?} on broker {broker:?}, which \
             {state}; send again when it is back. To remove that broker for good, which moves \
             keys, {removal}",
            queue.id()
        )))
    }

    pub async fn check(&self, queue: &MessageQueue) -> Result<(), SendError> {
        let topic = queue.topic();
        if self.writable(topic).await?.queues.contains(queue)
            || self.fetch(topic).await?.queues.contains(queue)
        {
            return Ok(());
        }
        Err(SendError::NoQueue(format!(
            "the queue {queue} does not exist, is read-only or has no master; \
             `mqadmin topicRoute` lists the queues"
        )))
    }

    /// The route of a topic that a send would not have to create.
    pub async fn existing_route(&self, topic: &str) -> Result<Arc<TopicRoute>, SendError> {
        let route = match self.client.route(topic) {
            None => self.client.fetch_route(topic).await?,
            known => known,
        };
        route.ok_or_else(|| {
            SendError::NoQueue(format!("topic {topic:?} does not exist; {CREATE_IT}"))
        })
    }

    /// Passes `broker` over for a while, for messages that may go to any queue.
    pub fn avoid(&self, broker: &str) {
        self.state.lock().failed_at.insert(broker.to_owned(), Instant::now());
    }

    /// Avoids the queue's broker, and looks for a newer route.
    pub async fn report_failure(&self, queue: &MessageQueue) {
        self.avoid(&self.client.host_of(queue));
        self.refresh(queue.topic()).await;
    }

    async fn writable(&self, topic: &str) -> Result<Arc<Writable>, SendError> {
        let cached = self.state.lock().topics.get_mut(topic).map(|known| {
            let is_old = known.asked_at.elapsed() >= self.client.plan().route_interval;
            if is_old {
                // Only this send waits for the name server.
                known.asked_at = Instant::now();
            }
            (known.writable.clone(), is_old)
        });
        match cached {
            Some((old, true)) => Ok(self.refresh(topic).await.unwrap_or(old)),
            Some((recent, false)) => Ok(recent),
            None => self.fetch(topic).await,
        }
    }

    async fn refresh(&self, topic: &str) -> Option<Arc<Writable>> {
        let fetched = self.fetch(topic).await;
        fetched.inspect_err(|error| tracing::debug!(topic, %error, "keeping the old route")).ok()
    }

    async fn fetch(&self, topic: &str) -> Result<Arc<Writable>, SendError> {
        // A name server that has just restarted denies topics that exist, so an old route counts.
        let route = self.client.fetch_route(topic).await?.or_else(|| self.client.route(topic));
        let writable = Arc::new(match route {
            Some(route) => Writable { queues: route.writable_queues(topic), is_planned: false },
            None => Writable { queues: self.planned(topic).await?, is_planned: true },
        });
        if writable.queues.is_empty() {
            return Err(no_writable_queue(topic));
        }
        let mut state = self.state.lock();
        let turn = state.random.u16(..).into();
        let turn = state.topics.get(topic).map_or(turn, |known| known.turn);
        let known = Known { writable: writable.clone(), asked_at: Instant::now(), turn };
        state.topics.insert(topic.to_owned(), known);
        Ok(writable)
    }

    async fn planned(&self, topic: &str) -> Result<Vec<MessageQueue>, SendError> {
        let template = self.client.fetch_route(DEFAULT_TOPIC).await?.ok_or_else(|| {
            SendError::NoQueue(format!(
                "topic {topic:?} does not exist, and no broker has `autoCreateTopicEnable` on; \
                 {CREATE_IT}. If it should exist, check that its brokers are running"
            ))
        })?;
        let mut queues = template.writable_queues(topic);
        queues.retain(|queue| queue.id() < NEW_TOPIC_QUEUES);
        Ok(queues)
    }
}

fn no_writable_queue(topic: &str) -> SendError {
    SendError::NoQueue(format!(
        "topic {topic:?} has no writable queue; check its permission and its brokers' \
         `brokerPermission`, and that their masters are running"
    ))
}

const CREATE_IT: &str = "create it with `Admin::create_topic` or `mqadmin updateTopic`";
