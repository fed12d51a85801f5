//! Queues named in the configuration.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::{AllocationStrategy, Average, GroupView};
use crate::{BoxError, MessageQueue};

/// Takes the listed queues: Java's `AllocateMessageQueueByConfig`.
///
/// Topics that the list does not name are shared by [`Average`], so the retry topic has an owner.
#[derive(Debug)]
pub struct Fixed {
    queues: BTreeSet<MessageQueue>,
    reported: Mutex<BTreeSet<MessageQueue>>,
}

impl Fixed {
    /// Takes `queues`, or those of them that exist.
    pub fn new(queues: impl IntoIterator<Item = MessageQueue>) -> Self {
        Self { queues: queues.into_iter().collect(), reported: Mutex::default() }
    }
}

impl AllocationStrategy for Fixed {
    fn allocate(&self, group: &GroupView<'_>) -> Result<Vec<MessageQueue>, BoxError> {
        let listed = self.queues.iter().filter(|queue| queue.topic() == group.topic()).cloned();
        let (present, absent): (Vec<_>, Vec<_>) =
            listed.partition(|queue| group.queues().contains(queue));
        if present.is_empty() && absent.is_empty() {
            return Average.allocate(group);
        }
        // Its broker may only be down, which must not stop the other queues.
        for queue in absent.into_iter().filter(|queue| self.reported.lock().insert(queue.clone())) {
            let (topic, broker, queue) = (queue.topic(), queue.broker(), queue.id());
            tracing::warn!(
                group = group.group(),
                topic,
                broker,
                queue,
                "a queue of the fixed list does not exist"
            );
        }
        Ok(present)
    }
}
