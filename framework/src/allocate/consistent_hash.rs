//! Members and queues on a ring of hashes.

use std::collections::BTreeMap;

use super::{AllocationStrategy, GroupView, digest};
use crate::{BoxError, MessageQueue};

/// Gives each queue to the next member on a hash ring: Java's `AllocateMessageQueueConsistentHash`.
///
/// A change of members moves few queues, but the shares are uneven.
#[derive(Debug, Clone, Copy)]
pub struct ConsistentHash {
    virtual_nodes: u32,
}

impl ConsistentHash {
    /// Puts each member on the ring `virtual_nodes` times, and at least once. Java's default is 10.
    pub fn new(virtual_nodes: u32) -> Self {
        Self { virtual_nodes: virtual_nodes.max(1) }
    }
}

impl AllocationStrategy for ConsistentHash {
    fn allocate(&self, group: &GroupView<'_>) -> Result<Vec<MessageQueue>, BoxError> {
        let point = |text: String| digest(&text) >> 32;
        let mut ring = BTreeMap::new();
        for same in group.members().chunk_by(PartialEq::eq) {
            // An id that is listed twice has twice the nodes.
            let (member, nodes) =
                (same[0].as_str(), u64::from(self.virtual_nodes) * same.len() as u64);
            ring.extend((0..nodes).map(|node| (point(format!("{member}-{node}")), member)));
        }
        let is_mine = |queue: &&MessageQueue| {
            let (topic, broker, id) = (queue.topic(), queue.broker(), queue.id());
            let at =
                point(format!("MessageQueue [topic={topic}, brokerName={broker}, queueId={id}]"));
            ring.range(at..).chain(&ring).next().is_some_and(|(_, owner)| *owner == group.me())
        };
        Ok(group.queues().iter().filter(is_mine).cloned().collect())
    }
}
