//! Finds the queues in which brokers keep the retries that a group has left in POP mode.

use super::{Client, RequestError};
use crate::MessageQueue;

impl Client {
    /// Whether `queue`, of one of the group's POP retry topics, is the group's to read.
    ///
    /// A name with `_` can also belong to another group. A broker gives the group an offset when it
    /// makes the topic for it, and a failover can lose that offset.
    pub async fn has_pop_retries(
        &self,
        group: &str,
        queue: &MessageQueue,
    ) -> Result<bool, RequestError> {
        let stored = self.query_offset(group, queue).await?;
        if self.invents_zeros(queue.broker()) || stored.is_some() {
            // Such a broker is older than POP.
            return Ok(!self.invents_zeros(queue.broker()));
        }
        let mut oldest = self.look_up(group, queue, 0).await?;
        if oldest.bounds.start > 0 {
            oldest = self.look_up(group, queue, oldest.bounds.start).await?;
        }
        Ok(oldest.message.is_some_and(|message| message.popped_topic().is_some()))
    }
}
