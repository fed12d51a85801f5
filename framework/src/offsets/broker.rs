//! Offsets on the broker, where every member and `mqadmin` see them.

use std::collections::BTreeSet;

use futures::future::{join_all, try_join};

use super::{OffsetStore, any_of};
use crate::client::Client;
use crate::protocol::MAX_QUEUES;
use crate::{BoxError, MessageQueue};

/// A broker stores an offset for any queue id, and shows only those that the topic has.
const FIRST_FINGERPRINT_QUEUE: u32 = 1_000_000;

pub(crate) struct BrokerStore(pub Client);

impl OffsetStore for BrokerStore {
    /// A 4.9 broker answers 0 for a young queue that has no offset.
    async fn load(&self, group: &str, queue: &MessageQueue) -> Result<Option<u64>, BoxError> {
        Ok(self.0.query_offset(group, queue).await?)
    }

    async fn save(&self, group: &str, queue: &MessageQueue, offset: u64) -> Result<(), BoxError> {
        Ok(self.0.commit_offset(group, queue, offset).await?)
    }

    async fn has_any(&self, group: &str, queues: &[MessageQueue]) -> Result<bool, BoxError> {
        let loaded = join_all(queues.iter().map(|queue| self.load(group, queue))).await;
        let zeros = queues.iter().zip(&loaded).filter(|(_, offset)| matches!(offset, Ok(Some(0))));
        let doubtful: BTreeSet<_> =
            zeros.map(|(queue, _)| (queue.topic(), queue.broker())).collect();
        if any_of(loaded, |offset| offset > 0)? {
            return Ok(true);
        }
        for (topic, broker) in doubtful {
            if self.0.is_zero_stored(group, topic, broker).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn load_fingerprint(
        &self,
        group: &str,
        queue: &MessageQueue,
    ) -> Result<Option<[u64; 2]>, BoxError> {
        let [first, second] = fingerprint_queues(queue);
        let (first, second) = try_join(self.load(group, &first), self.load(group, &second)).await?;
        Ok(first.map(|first| [first, second.unwrap_or_default()]))
    }

    async fn save_fingerprint(
        &self,
        group: &str,
        queue: &MessageQueue,
        fingerprint: [u64; 2],
    ) -> Result<(), BoxError> {
        let [first, second] = fingerprint_queues(queue);
        let first = self.save(group, &first, fingerprint[0]);
        try_join(first, self.save(group, &second, fingerprint[1])).await.map(drop)
    }
}

fn fingerprint_queues(queue: &MessageQueue) -> [MessageQueue; 2] {
    [0, 1].map(|number| {
        let id = FIRST_FINGERPRINT_QUEUE + number * MAX_QUEUES as u32 + queue.id();
        MessageQueue::new(queue.topic(), queue.broker(), id)
    })
}
