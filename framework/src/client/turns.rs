//! Lets the members of a group do something one at a time, under a broker's lock.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Client;
use crate::MessageQueue;
use crate::protocol::retry_topic;

/// The lock is that of a queue which no topic has.
const LOCK_QUEUE: u32 = i32::MAX as u32;
const LOCK_RETRY: Duration = Duration::from_millis(50);

impl Client {
    /// Does `work` when no other member has the turn that `topic` and `broker` name.
    ///
    /// It does not wait for a holder that has died, or for a broker that grants no locks.
    pub async fn in_turn<T>(
        &self,
        group: &str,
        topic: &str,
        broker: &str,
        work: impl Future<Output = T>,
    ) -> T {
        let (group, turn) = (retry_topic(group), [MessageQueue::new(topic, broker, LOCK_QUEUE)]);
        let deadline = Instant::now() + self.plan().request_timeout;
        loop {
            match self.lock(&group, broker, &turn).await {
                Ok(granted) if !granted.is_empty() => break,
                Ok(_) if Instant::now() < deadline => sleep(LOCK_RETRY).await,
                _ => return work.await,
            }
        }
        let result = work.await;
        // If this fails the others wait out their patience, and lose nothing.
        let _ = self.unlock(&group, self.id(), broker, &turn).await;
        result
    }
}
