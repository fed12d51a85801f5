//! The requests that only an operator's tool makes.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::future::try_join;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;

use super::Client;
use super::error::{Failure, RequestError};
use super::hand_back::copy::{self, NO_LIMIT};
use super::hand_back::targets::usable_queues;
use super::routes::Role;
use super::send::Sender;
use crate::protocol::{
    Frame, MAX_QUEUES, OffsetTable, SubscriptionGroup, SubscriptionGroups, request, response,
    retry_topic,
};
use crate::{Message, MessageQueue};

/// The property of a replayed copy that names its dead letter, by the broker's id of that.
pub(crate) const REPLAY_OF: &str = "RMQA_REPLAY_OF";

const QUEUES_AT_ONCE: usize = 16;

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(crate) struct QueueOffsets {
    #[serde(rename = "brokerOffset")]
    pub end: i64,
    #[serde(rename = "consumerOffset")]
    pub committed: i64,
}

impl Client {
    pub async fn topics(&self) -> Result<Vec<String>, RequestError> {
        #[derive(Deserialize)]
        struct Topics {
            #[serde(rename = "topicList")]
            names: Vec<String>,
        }
        let read = |reply: super::calls::Reply| Ok(Some(reply.success()?.body::<Topics>()?.names));
        let lists = self.call_name_servers(Frame::request(request::TOPIC_LIST), read).await?;
        Ok(std::collections::BTreeSet::from_iter(lists.concat()).into_iter().collect())
    }

    /// Without a `topic`, those for which the group has stored an offset.
    pub async fn progress(
        &self,
        group: &str,
        broker: &str,
        topic: Option<&str>,
    ) -> Result<BTreeMap<MessageQueue, QueueOffsets>, RequestError> {
        if let Some(topic) = topic.filter(|_| self.is_behind_proxy()) {
            let offsets = async |queue: &MessageQueue| {
                let (stored, end) =
                    try_join(self.query_offset(group, queue), self.max_offset(queue)).await?;
                let committed = stored.unwrap_or_default().cast_signed();
                Ok(QueueOffsets { end: end.cast_signed(), committed })
            };
            return self.ask_each_queue(topic, broker, offsets).await;
        }
        let request = Frame::request(request::CONSUME_STATS)
            .with("consumerGroup", group)
            .with("topic", topic.unwrap_or_default());
        let reply = self.call_broker(broker, Role::Any, request).await?.success()?;
        Ok(reply.body::<OffsetTable<QueueOffsets>>()?.offsets)
    }

    /// From each queue's oldest message to its end. A 4.x broker lists only the write queues.
    pub async fn queue_bounds(
        &self,
        topic: &str,
        broker: &str,
    ) -> Result<BTreeMap<MessageQueue, Range<i64>>, RequestError> {
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase", default)]
        struct Bounds {
            min_offset: i64,
            max_offset: i64,
        }
        if self.is_behind_proxy() {
            let bounds = async |queue: &MessageQueue| {
                let (min, max) = try_join(self.min_offset(queue), self.max_offset(queue)).await?;
                Ok(min.cast_signed()..max.cast_signed())
            };
            return self.ask_each_queue(topic, broker, bounds).await;
        }
        let request = Frame::request(request::TOPIC_STATS).with("topic", topic);
        let reply = self.call_broker(broker, Role::Any, request).await?;
        // A route can outlast its topic.
        if reply.frame.code == response::TOPIC_NOT_EXIST {
            return Ok(BTreeMap::new());
        }
        let table = reply.success()?.body::<OffsetTable<Bounds>>()?.offsets;
        Ok(table.into_iter().map(|(queue, it)| (queue, it.min_offset..it.max_offset)).collect())
    }

    /// The proxy passes on no request for statistics, only those about one queue.
    async fn ask_each_queue<T>(
        &self,
        topic: &str,
        broker: &str,
        ask: impl AsyncFn(&MessageQueue) -> Result<T, RequestError>,
    ) -> Result<BTreeMap<MessageQueue, T>, RequestError> {
        let route = self.fetch_route(topic).await?.unwrap_or_default();
        let listed = route.queue_datas.iter().find(|data| data.broker_name == broker);
        let count = listed.map_or(0, |data| data.read_queue_nums.max(data.write_queue_nums));
        let ids = 0..u32::try_from(count).unwrap_or_default().min(MAX_QUEUES as u32);
        let queues = stream::iter(ids).map(|id| MessageQueue::new(topic, broker, id));
        let answers = queues.map(async |queue| ask(&queue).await.map(|answer| (queue, answer)));
        answers.buffered(QUEUES_AT_ONCE).try_collect().await
    }

    /// One of the broker's own settings. `None` if it lists no such switch.
    pub async fn is_set(&self, broker: &str, name: &str) -> Result<Option<bool>, RequestError> {
        let reply = self.call_broker(broker, Role::Any, Frame::request(request::BROKER_CONFIG));
        let body = reply.await?.success()?.frame.body;
        let text = String::from_utf8_lossy(&body);
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        Ok(value.and_then(|value| value.trim().parse().ok()))
    }

    /// Whether the broker is known to store a reset, rather than pass it on to the members.
    pub async fn resets_itself(&self, broker: &str) -> Result<bool, RequestError> {
        match self.is_set(broker, "useServerSideResetOffset").await {
            Err(error) if error.is_forbidden() => Ok(false),
            answer => Ok(answer? == Some(true)),
        }
    }

    /// Has a broker that [resets itself](Self::resets_itself) move one queue.
    pub async fn reset_queue(
        &self,
        group: &str,
        queue: &MessageQueue,
        offset: u64,
    ) -> Result<(), RequestError> {
        // Any other broker would apply the time to all queues. Unforced, this one skips nothing.
        let request = Frame::request(request::INVOKE_RESET_OFFSET)
            .with("group", group)
            .with("topic", queue.topic())
            .with("timestamp", -1)
            .with("isForce", false)
            .with("queueId", queue.id())
            .with("offset", offset);
        let reply = self.call_broker(queue.broker(), Role::Master, request).await?.success()?;
        match reply.body::<OffsetTable>()?.offsets.get(queue) == Some(&offset.cast_signed()) {
            true => Ok(()),
            false => Err(reply.malformed("it does not have the offset that was asked for")),
        }
    }

    /// Unlike the request for one group, this creates none.
    pub async fn all_group_settings(
        &self,
        broker: &str,
    ) -> Result<BTreeMap<String, SubscriptionGroup>, RequestError> {
        let reply = self.call_broker(broker, Role::Any, Frame::request(request::ALL_GROUP_CONFIGS));
        Ok(reply.await?.success()?.body::<SubscriptionGroups>()?.groups)
    }

    /// Whether the master is a 4.x release. It must have answered some request before.
    pub async fn is_version_4(&self, broker: &str) -> Result<bool, RequestError> {
        Ok(self.broker_connection(broker, Role::Master).await?.is_version_4())
    }

    /// Has the broker move a group that has members to a time, or with `None` to the end.
    pub async fn reset(
        &self,
        group: &str,
        topic: &str,
        broker: &str,
        millis: Option<i64>,
    ) -> Result<BTreeMap<MessageQueue, i64>, RequestError> {
        // Any reply tells the broker's version.
        let end = Frame::request(request::MAX_OFFSET).with("topic", topic).with("queueId", 0);
        let early = self.call_broker(broker, Role::Master, end).await?.frame.finds_nearest();
        let early = i64::from(early);
        let mut request = Frame::request(request::INVOKE_RESET_OFFSET)
            .with("group", group)
            .with("topic", topic)
            .with("timestamp", millis.map_or(-1, |millis| (millis - early).max(0)))
            .with("isForce", true)
            .with("queueId", -1);
        // Brokers before 4.9.4 do not know RUST, and this request fails without a language.
        request.language = "OTHER";
        let reply = self.call_broker(broker, Role::Master, request).await?.success()?;
        Ok(reply.body::<OffsetTable>()?.offsets)
    }

    /// Puts a copy of a dead letter in its group's retry topic, as a first delivery.
    ///
    /// While a group holds locks, a 5.x broker moves a send to that topic straight back. A
    /// send-back gets through, so the copy is stored in the topic `via` and sent back from there.
    pub async fn replay(
        &self,
        group: &str,
        letter: &Message,
        topic: &str,
        via: Option<&str>,
    ) -> Result<(), RequestError> {
        let (retries, own) = (retry_topic(group), letter.queue().broker());
        let listed = self.retry_route(group, &retries, own).await;
        let usable = listed.iter().filter(|data| usable_queues(data) > 0);
        let (broker, queues) = match usable.min_by_key(|data| data.broker_name != own) {
            Some(data) => (&*data.broker_name, usable_queues(data)),
            None if listed.is_empty() => (own, 1),
            None => return Err(RequestError::new(Failure::NoRetryQueue(retries))),
        };
        let mut copy = copy::replay(letter, topic, (REPLAY_OF, letter.offset_id()));
        let sender = Sender { group, new_topic_queues: 1 };
        let Some(via) = via else {
            let queue = MessageQueue::new(retries, broker, 0);
            return self.send_for_reply(sender, &queue, &copy).await.map(drop);
        };
        self.check_send_back(group, broker, queues).await?;
        // A send-back adds one.
        copy.reconsume = Some((-1, NO_LIMIT));
        let stored = self.send_for_reply(sender, &MessageQueue::new(via, broker, 0), &copy).await?;
        let id: String = stored.field("msgId")?;
        let digits = id.len().checked_sub(16).and_then(|start| id.get(start..));
        let offset = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let offset = offset.ok_or_else(|| stored.malformed("its `msgId` holds no offset"))?;
        let request = Frame::request(request::SEND_BACK)
            .with("group", group)
            .with("offset", offset)
            .with("delayLevel", 1)
            .with("maxReconsumeTimes", NO_LIMIT)
            .with("originMsgId", letter.id())
            .with("originTopic", topic)
            .with("unitMode", false);
        self.call_broker(broker, Role::Master, request).await?.success().map(drop)
    }

    /// A send-back draws a queue below the group's `retryQueueNums`, whether or not that is read.
    async fn check_send_back(
        &self,
        group: &str,
        broker: &str,
        queues: u32,
    ) -> Result<(), RequestError> {
        let request = Frame::request(request::GROUP_CONFIG).with("group", group);
        let nums = match self.call_broker(broker, Role::Master, request).await?.success() {
            Ok(reply) => reply.body::<SubscriptionGroup>()?.retry_queue_nums,
            // The letter stays, and shows as replayed only if its copy arrives.
            Err(error) if error.is_forbidden() => return Ok(()),
            Err(error) => return Err(error),
        };
        if u32::try_from(nums).is_ok_and(|nums| (1..=queues).contains(&nums)) {
            return Ok(());
        }
        let (group, broker) = (group.to_owned(), broker.to_owned());
        Err(RequestError::new(Failure::RetryQueuesDiffer { group, broker, nums, queues }))
    }
}
