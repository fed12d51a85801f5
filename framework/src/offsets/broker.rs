//! Offsets on the broker, where every member and `mqadmin` see them.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::{OffsetStore, any_of};
use crate::client::Client;
use crate::{BoxError, MessageQueue};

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
        // Only the table of all groups' offsets, which may be large, tells a stored 0 from none.
        for (topic, broker) in doubtful {
            match self.0.stored_offsets(group, topic, broker).await {
                Ok(stored) if stored.is_empty() => {}
                // Where the table is off limits, believe the 0: that skips nothing.
                Err(error) if !error.is_denied() => {
                    return Err(error.into());
                }
                _ => return Ok(true),
            }
        }
        Ok(false)
    }
}
