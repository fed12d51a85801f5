//! Offsets on the broker, where every member and `mqadmin` see them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::{join_all, try_join, try_join_all};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{OffsetStore, any_of};
use crate::client::Client;
use crate::protocol::MAX_QUEUES;
use crate::{BoxError, MessageQueue};

/// A broker stores an offset for any queue id, and shows only those that the topic has.
const FIRST_FINGERPRINT_QUEUE: u32 = 1_000_000;

const FIRST_GAPS_QUEUE: u32 = 1 << 21;
/// The top bits of each number of a record. `docs/offsets.md` describes the format.
const GAPS_VERSION: u64 = 1;
const BYTES_IN_A_NUMBER: usize = 6;
/// It keeps the ids below those of the start records.
const LONGEST_RECORD: usize = 32 * 1024;
/// So many numbers of a group's records are requested of one broker at once.
const AT_ONCE: usize = 256;

pub(crate) struct BrokerStore {
    client: Client,
    /// It makes stored numbers rise, because a broker logs a warning for each that falls.
    records_written: AtomicU64,
    /// By broker. It keeps the records of many queues from filling the memory and the connection.
    requests: Mutex<BTreeMap<String, Arc<Semaphore>>>,
}

impl BrokerStore {
    pub fn new(client: Client) -> Self {
        Self { client, records_written: AtomicU64::new(0), requests: Mutex::default() }
    }

    /// Waits until the queue's broker may be asked for a record of this `length`.
    async fn turn(
        &self,
        queue: &MessageQueue,
        length: usize,
    ) -> Result<OwnedSemaphorePermit, BoxError> {
        let new = || Arc::new(Semaphore::new(AT_ONCE));
        let requests =
            self.requests.lock().entry(queue.broker().to_owned()).or_insert_with(new).clone();
        Ok(requests.acquire_many_owned((length / BYTES_IN_A_NUMBER).min(AT_ONCE) as u32).await?)
    }

    /// The queue beside which the records of `queue` are kept.
    ///
    /// Brokers refuse a made-up id of a logical queue, so those records stay with its host.
    async fn place(&self, queue: &MessageQueue) -> Result<MessageQueue, BoxError> {
        Ok(MessageQueue::new(queue.topic(), &*self.client.find_host(queue).await?, queue.id()))
    }

    /// A number that is missing, or of another version, reads as 0.
    async fn load_part(&self, group: &str, queue: MessageQueue) -> Result<u64, BoxError> {
        let number = self.load(group, &queue).await?.filter(|it| it >> 60 == GAPS_VERSION);
        Ok(number.unwrap_or_default() & ((1 << 48) - 1))
    }
}

impl OffsetStore for BrokerStore {
    /// A 4.9 broker answers 0 for a young queue that has no offset.
    async fn load(&self, group: &str, queue: &MessageQueue) -> Result<Option<u64>, BoxError> {
        Ok(self.client.query_offset(group, queue).await?)
    }

    async fn save(&self, group: &str, queue: &MessageQueue, offset: u64) -> Result<(), BoxError> {
        Ok(self.client.commit_offset(group, queue, offset).await?)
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
            if self.client.is_zero_stored(group, topic, broker).await? {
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
        let [first, second] = fingerprint_queues(&self.place(queue).await?);
        let (first, second) = try_join(self.load(group, &first), self.load(group, &second)).await?;
        Ok(first.map(|first| [first, second.unwrap_or_default()]))
    }

    async fn save_fingerprint(
        &self,
        group: &str,
        queue: &MessageQueue,
        fingerprint: [u64; 2],
    ) -> Result<(), BoxError> {
        let [first, second] = fingerprint_queues(&self.place(queue).await?);
        let first = self.save(group, &first, fingerprint[0]);
        try_join(first, self.save(group, &second, fingerprint[1])).await.map(drop)
    }

    async fn load_gaps(
        &self,
        group: &str,
        queue: &MessageQueue,
        slot: u8,
    ) -> Result<Vec<u8>, BoxError> {
        let queue = &self.place(queue).await?;
        let load = |index| self.load_part(group, gaps_queue(queue, slot, index));
        let length = (load(0).await? as usize).min(LONGEST_RECORD);
        let (_turn, mut record) = (self.turn(queue, length).await?, Vec::new());
        for indices in Vec::from_iter(1..=length.div_ceil(BYTES_IN_A_NUMBER)).chunks(AT_ONCE) {
            for part in try_join_all(indices.iter().copied().map(load)).await? {
                record.extend(&part.to_le_bytes()[..BYTES_IN_A_NUMBER]);
            }
        }
        record.truncate(length);
        Ok(record)
    }

    async fn save_gaps(
        &self,
        group: &str,
        queue: &MessageQueue,
        slot: u8,
        record: &[u8],
    ) -> Result<(), BoxError> {
        if record.len() > LONGEST_RECORD {
            return Err(format!("a record of {} bytes is too large", record.len()).into());
        }
        let queue = &self.place(queue).await?;
        let _turn = self.turn(queue, record.len()).await?;
        let count = self.records_written.fetch_add(1, Ordering::Relaxed) % (1 << 12);
        let save = |&(index, part): &(usize, u64)| {
            let (queue, number) =
                (gaps_queue(queue, slot, index), GAPS_VERSION << 60 | count << 48 | part);
            async move { self.save(group, &queue, number).await }
        };
        let number = |bytes: &[u8]| bytes.iter().rfold(0, |all, byte| all << 8 | u64::from(*byte));
        let parts = record.chunks(BYTES_IN_A_NUMBER).map(number);
        let parts = Vec::from_iter([record.len() as u64].into_iter().chain(parts).enumerate());
        for parts in parts.chunks(AT_ONCE) {
            try_join_all(parts.iter().map(save)).await?;
        }
        Ok(())
    }
}

fn gaps_queue(queue: &MessageQueue, slot: u8, index: usize) -> MessageQueue {
    let place = 2 * index as u32 + u32::from(slot);
    let id = FIRST_GAPS_QUEUE + place * MAX_QUEUES as u32 + queue.id();
    MessageQueue::new(queue.topic(), queue.broker(), id)
}

fn fingerprint_queues(queue: &MessageQueue) -> [MessageQueue; 2] {
    [0, 1].map(|number| {
        let id = FIRST_FINGERPRINT_QUEUE + number * MAX_QUEUES as u32 + queue.id();
        MessageQueue::new(queue.topic(), queue.broker(), id)
    })
}
