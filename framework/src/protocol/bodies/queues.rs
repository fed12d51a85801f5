//! Queues in their wire form, for use as `#[serde(with = "..")]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::MessageQueue;
use crate::protocol::json;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireQueue<Text> {
    broker_name: Text,
    queue_id: u32,
    topic: Text,
}

fn to_wire(queue: &MessageQueue) -> WireQueue<&str> {
    WireQueue { broker_name: queue.broker(), queue_id: queue.id(), topic: queue.topic() }
}

fn from_wire(queue: WireQueue<Arc<str>>) -> MessageQueue {
    MessageQueue::new(queue.topic, queue.broker_name, queue.queue_id)
}

/// A `Vec<MessageQueue>`.
pub(crate) mod list {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(
        queues: &[MessageQueue],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(queues.iter().map(to_wire))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<MessageQueue>, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().map(from_wire).collect())
    }
}

/// A `BTreeMap<MessageQueue, V>`. Its keys are objects, so it works only through [`json`].
pub(crate) mod map {
    use serde::de::Error;

    use super::*;

    pub(crate) fn serialize<V: Serialize, S: Serializer>(
        map: &BTreeMap<MessageQueue, V>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let entries: Vec<_> = map
            .iter()
            .map(|(queue, value)| [json::write(&to_wire(queue)), json::write(value)].join(&b':'))
            .collect();
        serializer.serialize_bytes(&[b"{", &entries.join(&b',')[..], b"}"].concat())
    }

    pub(crate) fn deserialize<'de, V: Deserialize<'de>, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BTreeMap<MessageQueue, V>, D::Error> {
        BTreeMap::<String, V>::deserialize(deserializer)?
            .into_iter()
            .map(|(key, value)| match serde_json::from_str(&key) {
                Ok(queue) => Ok((from_wire(queue), value)),
                Err(error) => Err(Error::custom(format_args!("a key is not a queue ({error})"))),
            })
            .collect()
    }
}
