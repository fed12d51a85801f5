//! Gives a broker's replicas the offsets that its master holds.
//!
//! A 5.5.0 replica fails to copy them. Once it was the master, a group would read its queues from
//! their first message, or would count as new and skip them.
//!
//! An offset must not reach a replica before the retries that it stands for. So it is held back
//! for a while, as by a broker's own copying.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::sleep;

use super::requests::about;
use super::routes::Broker;
use super::{Client, RequestError};
use crate::MessageQueue;
use crate::protocol::{MAX_QUEUES, request, response};

const PERIOD: Duration = Duration::from_secs(5);
/// An offset waits for all but one of these at least. By default a replica that is 15 s behind can
/// still be elected, and its master takes up to 5 s more to notice.
const PERIODS: usize = 5;
const AT_ONCE: usize = 256;
/// A replica refuses a group's offsets until it has had the group's first heartbeat.
const URGENT_PAUSES: [u64; 4] = [0, 200, 1000, 3000];

/// By group and queue.
type Batch = BTreeMap<(String, MessageQueue), u64>;

#[derive(Default)]
pub(super) struct ReplicaOffsets {
    /// By broker name, what its master has confirmed in each of the last periods, the oldest first.
    /// Each entry has a task.
    waiting: BTreeMap<String, [Batch; PERIODS]>,
    /// By group, the queues that run here. One counts twice for a moment when it restarts.
    owned: BTreeMap<String, BTreeMap<MessageQueue, usize>>,
}

impl ReplicaOffsets {
    /// A member that joins reads every queue's offset, which must not arrive after the owner's.
    fn is_own(&self, group: &str, queue: &MessageQueue) -> bool {
        is_record(queue) || self.owned.get(group).is_some_and(|queues| queues.contains_key(queue))
    }
}

fn is_record(queue: &MessageQueue) -> bool {
    queue.id() as usize >= MAX_QUEUES
}

impl Client {
    /// Takes an offset that the queue's broker has just stored or reported.
    pub(super) fn note_stored(&self, group: &str, queue: &MessageQueue, offset: u64) {
        let (broker, mut state) = (queue.broker(), self.state());
        let has_replicas = |it: &Broker| it.master().is_some() && it.replicas().count() > 0;
        if !state.brokers.get(broker).is_some_and(has_replicas)
            || !state.groups.contains_key(group)
            || !state.replica_offsets.is_own(group, queue)
        {
            return;
        }
        let is_first = !state.replica_offsets.waiting.contains_key(broker);
        let [.., batch] = state.replica_offsets.waiting.entry(broker.to_owned()).or_default();
        batch.insert((group.to_owned(), queue.clone()), offset);
        drop(state);
        if is_first {
            self.spawn(self.weak().keep_copying(broker.to_owned()));
        }
    }

    /// The queue runs in this member, until [`forget_stored`](Self::forget_stored).
    pub fn pass_on_stored(&self, group: &str, queue: &MessageQueue) {
        let owned = &mut self.state().replica_offsets.owned;
        *owned.entry(group.to_owned()).or_default().entry(queue.clone()).or_default() += 1;
    }

    /// The queue has left this member, whose offset must not arrive after the next owner's.
    pub fn forget_stored(&self, group: &str, queue: &MessageQueue) {
        let mut state = self.state();
        if let Some(queues) = state.replica_offsets.owned.get_mut(group)
            && let Some(count @ 2..) = queues.remove(queue)
        {
            queues.insert(queue.clone(), count - 1);
        }
        for batch in state.replica_offsets.waiting.get_mut(queue.broker()).into_iter().flatten() {
            batch.remove(&(group.to_owned(), queue.clone()));
        }
    }

    /// Gives the replicas a number that cannot make anyone skip a message, without holding it back.
    pub fn copy_to_replicas(&self, group: &str, queue: &MessageQueue, number: u64) {
        let (client, broker) = (self.weak(), queue.broker().to_owned());
        let batch = Batch::from([((group.to_owned(), queue.clone()), number)]);
        self.spawn(async move {
            for pause in URGENT_PAUSES {
                sleep(Duration::from_millis(pause)).await;
                if client.copy(&broker, &batch).await {
                    break;
                }
            }
        });
    }

    async fn keep_copying(self, broker: String) {
        let master = self.master_of(&broker);
        loop {
            sleep(PERIOD).await;
            // On a replica that has become the master, an older offset would look like a reset.
            let is_same = self.master_of(&broker) == master;
            let due = {
                let batches = &mut self.state().replica_offsets.waiting;
                let mut waiting = batches.remove(&broker).unwrap_or_default();
                if !is_same || waiting.iter().all(Batch::is_empty) {
                    return;
                }
                let due = std::mem::take(&mut waiting[0]);
                waiting.rotate_left(1);
                batches.insert(broker.clone(), waiting);
                due
            };
            // What a replica misses comes again, since an idle queue reads its offset now and then.
            self.copy(&broker, &due).await;
        }
    }

    /// True if every replica that needs the `batch` has taken it.
    async fn copy(&self, broker: &str, batch: &Batch) -> bool {
        // A 4.x replica copies offsets by itself, and a proxy lets nobody choose the server.
        if self.invents_zeros(broker) || self.is_behind_proxy() {
            return true;
        }
        let replicas = {
            let state = self.state();
            let known = state.brokers.get(broker).filter(|it| it.master().is_some());
            if known.is_none() || state.failover.is_in_doubt(broker) {
                return false;
            }
            Vec::from_iter(known.into_iter().flat_map(Broker::replicas).cloned())
        };
        let copies = replicas.iter().map(|replica| self.copy_to(replica, batch));
        join_all(copies).await.iter().all(|copied| matches!(copied, Ok(true)))
    }

    /// Fingerprints and other records go first, so that no offset arrives without them.
    async fn copy_to(&self, replica: &str, batch: &Batch) -> Result<bool, RequestError> {
        let mut is_whole = true;
        let (records, offsets): (Vec<_>, Vec<_>) =
            batch.iter().partition(|((_, queue), _)| is_record(queue));
        for entries in records.chunks(AT_ONCE).chain(offsets.chunks(AT_ONCE)) {
            let mut commits = Vec::new();
            for ((group, queue), number) in entries {
                let request = about(request::UPDATE_OFFSET, queue).with("consumerGroup", group);
                let request = self.addressed(queue, request.with("commitOffset", number));
                commits.push(async { self.call_on(&self.connection(replica), request).await });
            }
            for reply in try_join_all(commits).await? {
                // A replica learns of a new topic or group late, which must not hold up the others.
                let missing = [response::TOPIC_NOT_EXIST, response::SUBSCRIPTION_GROUP_NOT_EXIST];
                is_whole &= reply.accept(&missing)?.frame.code == response::SUCCESS;
            }
        }
        Ok(is_whole)
    }
}
