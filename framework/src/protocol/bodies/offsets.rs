//! Offsets and locks, queue by queue.
//!
//! Offsets are signed here because a broker stores whatever it is sent, and one client's -1 must
//! not make a whole table unreadable.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::queues;
use crate::MessageQueue;

/// The body of a lock and of an unlock.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LockRequest {
    #[serde(rename = "consumerGroup")]
    pub(crate) group: String,
    #[serde(rename = "clientId")]
    pub(crate) client_id: String,
    #[serde(rename = "mqSet", with = "queues::list")]
    pub(crate) queues: Vec<MessageQueue>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LockReply {
    #[serde(rename = "lockOKMQSet", with = "queues::list", default)]
    pub(crate) granted: Vec<MessageQueue>,
}

/// A value for each queue: the offsets of a reset, or a broker's statistics.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(serialize = "V: Serialize", deserialize = "V: Deserialize<'de>"))]
pub(crate) struct OffsetTable<V = i64> {
    #[serde(rename = "offsetTable", with = "queues::map")]
    pub(crate) offsets: BTreeMap<MessageQueue, V>,
}

/// Every member's offsets, as a broker collects them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GroupStatus {
    /// By client id.
    #[serde(rename = "consumerTable")]
    pub(crate) members: BTreeMap<String, MemberOffsets>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct MemberOffsets(
    #[serde(with = "queues::map")] pub(crate) BTreeMap<MessageQueue, i64>,
);

/// One member's offsets, as it answers a broker.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct MemberStatus {
    #[serde(rename = "messageQueueTable")]
    pub(crate) offsets: MemberOffsets,
}
