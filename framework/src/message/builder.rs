//! Messages made by hand, for unit tests of handlers.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{Message, Reply};
use crate::MessageQueue;
use crate::protocol::{Part, Record, properties};

/// Makes a [`Message`] without a broker. Start with [`Message::builder`].
///
/// The message is in queue 0 of `broker-a`, and its times are the epoch. Its id follows from its
/// offset, unless you set the property `UNIQ_KEY`.
#[derive(Debug, Clone)]
#[must_use = "call `build` to get the message"]
pub struct MessageBuilder {
    topic: String,
    body: Bytes,
    properties: BTreeMap<String, String>,
    attempt: u32,
    offset: u64,
}

impl MessageBuilder {
    pub(super) fn new(topic: String) -> Self {
        Self { topic, body: Bytes::new(), properties: BTreeMap::new(), attempt: 1, offset: 0 }
    }

    /// Sets the body. The default is empty.
    pub fn body(mut self, body: impl AsRef<[u8]>) -> Self {
        self.body = Bytes::copy_from_slice(body.as_ref());
        self
    }

    /// Sets the tag.
    #[track_caller]
    pub fn tag(self, tag: impl Into<String>) -> Self {
        self.property(properties::TAGS, tag)
    }

    /// Adds a key. RocketMQ separates keys with spaces, so text with a space adds several.
    #[track_caller]
    pub fn key(mut self, key: impl Into<String>) -> Self {
        let keys = match self.properties.remove(properties::KEYS) {
            Some(earlier) => format!("{earlier} {}", key.into()),
            None => key.into(),
        };
        self.property(properties::KEYS, keys)
    }

    /// Sets a property. As on a broker, one with an empty name or value is left out.
    ///
    /// # Panics
    ///
    /// If the name or value contains U+0001 or U+0002, which no real message can hold.
    /// The same goes for a tag or a key.
    #[track_caller]
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let (name, value) = (name.into(), value.into());
        assert!(
            properties::is_encodable(&name) && properties::is_encodable(&value),
            "the property {name:?} contains U+0001 or U+0002, RocketMQ's separators; remove them"
        );
        self.properties.insert(name, value);
        self
    }

    /// Sets which delivery this is. The default is 1, the first; 0 counts as 1.
    pub fn attempt(mut self, attempt: u32) -> Self {
        self.attempt = attempt;
        self
    }

    /// Sets the position in its queue. The default is 0.
    pub fn offset(mut self, offset: u64) -> Self {
        self.offset = offset;
        self
    }

    /// Makes the message.
    pub fn build(self) -> Message {
        let record = Record {
            body: Part::owned(self.body),
            properties: Part::owned(properties::encode(&self.properties)),
            offset: self.offset,
            commit_log_offset: self.offset,
            ..Record::default()
        };
        let queue = MessageQueue::new(self.topic, "broker-a", 0);
        let reply = Reply::new(queue, Bytes::new(), vec![record]);
        Message { redeliveries: self.attempt.saturating_sub(1), ..reply.into_message() }
    }
}
