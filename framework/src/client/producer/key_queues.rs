//! The queues over which a topic's order keys are spread, including those that are down.
//!
//! A route forgets a broker that stops. So the list is remembered here, and is recorded on the
//! name servers for producers that start during an outage.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::MessageQueue;
use crate::client::Client;
use crate::protocol::{TopicRoute, tag_code as java_hash};

/// Where the records are in the name servers' table of keys and values. The key is the topic.
/// Behind the proxy, it is the group under which brokers keep them.
pub(crate) const NAMESPACE: &str = "RMQA_KEY_QUEUES_V1";

/// The number of write queues on each broker, none of them zero.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Layout(BTreeMap<String, u32>);

impl Layout {
    /// Java's `SelectMessageQueueByHash`, over the queues in Java's order.
    pub fn queue_for(&self, topic: &str, key: &str) -> Option<MessageQueue> {
        let total = self.0.values().map(|count| u64::from(*count)).sum();
        let mut index = u64::from(java_hash(key).unsigned_abs()).checked_rem(total)?;
        for (broker, count) in &self.0 {
            match index.checked_sub(u64::from(*count)) {
                Some(beyond) => index = beyond,
                None => return Some(MessageQueue::new(topic, &**broker, index as u32)),
            }
        }
        None
    }

    /// The record's text once `broker` has been removed.
    pub fn text_without(&self, broker: &str) -> String {
        let mut rest = self.clone();
        rest.0.remove(broker);
        rest.text()
    }

    /// `broker-a:8;broker-b:8`, which is also the form of RocketMQ's own `orderTopicConf`.
    fn text(&self) -> String {
        Vec::from_iter(self.0.iter().map(|(broker, count)| format!("{broker}:{count}"))).join(";")
    }

    fn parse(text: &str) -> Option<Self> {
        let entries = text.split_terminator(';').map(|entry| {
            let (broker, count) = entry.trim().rsplit_once(':')?;
            Some((broker.to_owned(), count.parse().ok()?))
        });
        let mut counts: BTreeMap<_, _> = entries.collect::<Option<_>>()?;
        counts.retain(|_, count| *count > 0);
        Some(Self(counts)).filter(|layout| !layout.0.is_empty())
    }

    /// Takes the counts of the brokers in `route`, whatever their permissions, and keeps the rest.
    fn updated(mut self, route: &TopicRoute) -> Self {
        // A topic that was made again on other brokers has nothing in common with its record.
        if !route.queue_datas.iter().any(|data| self.0.contains_key(&data.broker_name)) {
            self.0.clear();
        }
        for data in &route.queue_datas {
            self.0.insert(data.broker_name.clone(), data.write_queue_nums.max(0).cast_unsigned());
        }
        self.0.retain(|_, count| *count > 0);
        self
    }
}

pub(super) struct KeyQueues {
    client: Client,
    topics: Mutex<BTreeMap<String, Known>>,
    /// Sends that start together read and write the record once.
    updating: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Known {
    layout: Arc<Layout>,
    /// The route from which the layout was made.
    route: Arc<TopicRoute>,
    /// The record as it was last read or written.
    recorded: Option<Layout>,
    asked_at: Instant,
}

impl KeyQueues {
    pub fn new(client: Client) -> Self {
        Self { client, topics: Mutex::default(), updating: tokio::sync::Mutex::default() }
    }

    /// The layout for the client's latest route. `None` if the topic has no route yet, is static,
    /// or if an `orderTopicConf` already fixes its queues.
    pub async fn layout(&self, topic: &str) -> Option<Arc<Layout>> {
        let route = self.client.route(topic)?;
        if route.is_static() || route.order_topic_conf.as_ref().is_some_and(|text| !text.is_empty())
        {
            return None;
        }
        let mut is_old = false;
        if let Some(known) = self.topics.lock().get_mut(topic) {
            is_old = known.asked_at.elapsed() >= self.client.plan().route_interval;
            if is_old {
                // Only this send waits for the name servers.
                known.asked_at = Instant::now();
            } else if Arc::ptr_eq(&known.route, &route) {
                return Some(known.layout.clone());
            }
        }
        let _updating = self.updating.lock().await;
        let (route, known) = (self.client.route(topic)?, self.topics.lock().get(topic).cloned());
        let known = match known {
            Some(known) if !is_old && Arc::ptr_eq(&known.route, &route) => known,
            previous => self.update(topic, route, previous).await,
        };
        let layout = known.layout.clone();
        self.topics.lock().insert(topic.to_owned(), known);
        Some(layout)
    }

    async fn update(&self, topic: &str, route: Arc<TopicRoute>, previous: Option<Known>) -> Known {
        let texts = self.client.get_value(NAMESPACE, topic).await.unwrap_or_else(|error| {
            tracing::warn!(topic, %error, "cannot read which queues the order keys are spread over");
            Vec::new()
        });
        let copies = Vec::from_iter(texts.iter().map(|text| Layout::parse(text.as_ref()?)));
        let entries = copies.iter().flatten().flat_map(|copy| copy.0.clone());
        let read = Some(Layout(entries.collect())).filter(|layout| !layout.0.is_empty());

        // A record that has changed replaces what is remembered, so an operator can remove a broker.
        let (remembered, mut recorded) = match previous {
            Some(known) if read.is_none() || read == known.recorded => {
                (Layout::clone(&known.layout), known.recorded)
            }
            _ => (read.clone().unwrap_or_default(), read.clone()),
        };
        let layout = remembered.updated(&route);
        let is_outdated = copies.contains(&None) || read.is_some_and(|read| read != layout);
        let text = layout.text();
        if is_outdated && Layout::parse(&text).as_ref() == Some(&layout) {
            match self.client.put_value(NAMESPACE, topic, &text).await {
                Ok(true) => recorded = Some(layout.clone()),
                failure => tracing::warn!(
                    topic,
                    reason = failure.map_or_else(|it| it.to_string(), |_| "refused".to_owned()),
                    "cannot record the queues of the order keys on a name server; a producer that \
                     starts while a broker is down may move keys"
                ),
            }
        }
        Known { layout: Arc::new(layout), route, recorded, asked_at: Instant::now() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_whole_or_not_at_all() {
        assert_eq!(Layout::parse("b:2; a:4;c:0;").unwrap().text(), "a:4;b:2");
        for text in ["", "a", "a:4;b", "a:-1", "a:99999999999", "a:0"] {
            assert_eq!(Layout::parse(text), None, "{text}");
        }
        let huge = Layout::parse("a:4294967295;b:4294967295").unwrap();
        assert_eq!(huge.queue_for("t", "b"), Some(MessageQueue::new("t", "a", 98)));
    }
}
