//! Finds stored messages by id or key, and the groups that read a topic.

use std::collections::BTreeSet;

use bytes::Bytes;
use serde::Deserialize;

use crate::Message;
use crate::client::routes::Role;
use crate::client::{Client, RequestError};
use crate::message;
use crate::protocol::{Frame, RETRY_PREFIX, offset_id, request, response, stored};

impl Client {
    /// A broker gives no more than this many for one key.
    pub const MOST_INDEXED: usize = 64;

    /// The topic's latest messages that have `key` as their id or among their `KEYS`.
    ///
    /// The index holds hashes, so there may be others of the topic among them.
    pub async fn search_index(
        &self,
        broker: &str,
        topic: &str,
        key: &str,
        most: usize,
    ) -> Result<Vec<Message>, RequestError> {
        let request = Frame::request(request::QUERY_BY_KEY)
            .with("topic", topic)
            .with("key", key)
            .with("maxNum", most)
            .with("beginTimestamp", 0)
            .with("endTimestamp", i64::MAX);
        let reply = self.call_broker(broker, Role::Any, request).await?;
        let reply = reply.accept(&[response::QUERY_NOT_FOUND])?;
        let messages = self.decode_each(broker, reply.frame.body.clone()).await;
        let messages = messages.ok_or_else(|| reply.malformed("a stored message is broken"))?;
        Ok(messages.into_iter().filter(|it| it.stored_topic() == topic).collect())
    }

    /// The message that `broker` has stored under this id of its own, if it is one.
    pub async fn view(&self, broker: &str, id: &str) -> Result<Vec<Message>, RequestError> {
        let address = self.locate(broker, Role::Any).await?.address.parse().ok();
        let digits = id.len().checked_sub(16).and_then(|start| id.get(start..));
        let offset = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let Some((_, offset)) = address.zip(offset).filter(|it| offset_id(it.0, it.1) == id) else {
            return Ok(Vec::new());
        };
        let request = Frame::request(request::VIEW_BY_ID).with("offset", offset);
        let reply = self.call_broker(broker, Role::Any, request).await?;
        let messages = match reply.success() {
            Ok(reply) => self.decode_each(broker, reply.frame.body).await.unwrap_or_default(),
            Err(error) if error.code().is_some() && !error.is_denied() => Vec::new(),
            Err(error) => return Err(error),
        };
        Ok(messages.into_iter().filter(|it| it.offset_id() == id).collect())
    }

    /// The groups that subscribe to the topic on this broker, or have an offset for it there.
    pub async fn readers(
        &self,
        broker: &str,
        topic: &str,
    ) -> Result<BTreeSet<String>, RequestError> {
        #[derive(Deserialize)]
        struct Groups {
            #[serde(rename = "groupList", default)]
            names: BTreeSet<String>,
        }
        let request = Frame::request(request::TOPIC_READERS).with("topic", topic);
        Ok(self.call_broker(broker, Role::Any, request).await?.success()?.body::<Groups>()?.names)
    }

    /// Unlike those of a pull, these records each name a queue of their own.
    async fn decode_each(&self, broker: &str, mut body: Bytes) -> Option<Vec<Message>> {
        let mut messages = Vec::new();
        while !body.is_empty() {
            let size = u32::from_be_bytes(*body.first_chunk()?) as usize;
            let record = (size <= body.len()).then(|| body.split_to(size))?;
            let queue = stored::queue_of(&record, broker).ok()?;
            let (queue, record) = match self.logical_place(&queue).await {
                Some((logical, delta)) => (logical, stored::shift_offsets(&record, delta)),
                None => (queue, record),
            };
            let group = queue.topic().strip_prefix(RETRY_PREFIX).unwrap_or_default();
            messages.extend(message::decode(record, &queue, &self.decoding(group)).messages);
        }
        Some(messages)
    }
}
