//! The resets that no queue has taken yet. A 4.9 broker tells the members and stores nothing.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Group;
use crate::MessageQueue;

const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Resets(RefCell<BTreeMap<MessageQueue, Reset>>);

struct Reset {
    offset: u64,
    /// It has been written to the store, or is being written.
    is_written: bool,
}

impl Resets {
    pub fn insert(&self, queue: &MessageQueue, offset: u64) {
        self.0.borrow_mut().insert(queue.clone(), Reset { offset, is_written: false });
    }

    /// The queue's actor takes it on.
    pub fn take(&self, queue: &MessageQueue) -> Option<u64> {
        self.0.borrow_mut().remove(queue).map(|reset| reset.offset)
    }

    /// The queue's actor has stopped before it could store it. A later reset stands.
    pub fn give_back(&self, queue: &MessageQueue, offset: u64) {
        self.0.borrow_mut().entry(queue.clone()).or_insert(Reset { offset, is_written: false });
    }

    /// Those to write now, since their queues do not run here.
    ///
    /// One that is written stays while its queue is `awaited`, in case the last owner overwrites it.
    pub fn take_unwritten(
        &self,
        runs: impl Fn(&MessageQueue) -> bool,
        awaited: impl Fn(&MessageQueue) -> bool,
    ) -> Vec<(MessageQueue, u64)> {
        let mut unwritten = Vec::new();
        self.0.borrow_mut().retain(|queue, reset| {
            if !runs(queue) && !std::mem::replace(&mut reset.is_written, true) {
                unwritten.push((queue.clone(), reset.offset));
            }
            runs(queue) || awaited(queue)
        });
        unwritten
    }
}

/// Tries until it is stored, or the queue's actor or a later reset has taken its place.
pub async fn write_reset(group: &Group, queue: &MessageQueue, offset: u64) {
    let deadline = Instant::now() + group.client.plan().request_timeout * 2;
    loop {
        let Err(error) = group.offsets.store.save(group.name(), queue, offset).await else {
            return queue_event!(warn, group, queue, offset, "the offset was reset from outside");
        };
        sleep(RETRY_AFTER).await;
        let kept = group.resets.0.borrow().get(queue).map(|reset| reset.offset);
        if group.queues.borrow().contains_key(queue) || kept.is_some_and(|kept| kept != offset) {
            return;
        }
        if kept.is_none() && Instant::now() >= deadline {
            let reason = error.to_string();
            queue_event!(
                error,
                group,
                queue,
                offset,
                reason,
                "cannot store a reset; make it again"
            );
            return group.fall_short(format_args!("{queue}: its reset was not stored: {reason}"));
        }
    }
}
