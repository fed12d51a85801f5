//! The commit log and each queue's index into it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use bytes::BytesMut;

use super::QueueKey;
use super::message::{Draft, Stored};
use crate::protocol::{properties, tag_code};

const MAX_PULL_COUNT: usize = 32;
const MAX_PULL_BYTES: usize = 256 * 1024;
const MAX_SCANNED: usize = 800;

/// Every message that a broker has stored. Nothing is deleted, so each queue starts at offset 0.
#[derive(Default)]
pub struct Store {
    log: Vec<Stored>,
    log_end: u64,
    queues: BTreeMap<QueueKey, Vec<Entry>>,
}

/// One message of a queue.
struct Entry {
    log_index: usize,
    size: usize,
    tag_code: i32,
}

/// What a pull finds in a queue.
#[derive(Default)]
pub struct Scan {
    /// The matching messages, back to back.
    pub body: BytesMut,
    /// How many entries were passed, the filtered ones included.
    pub passed: usize,
}

/// An untagged message has the code 0.
pub fn tag_code_of(draft: &Draft) -> i32 {
    draft.property(properties::TAGS).map_or(0, tag_code)
}

impl Store {
    pub fn append(&mut self, draft: Draft, store_host: SocketAddr, stored_millis: i64) -> &Stored {
        let entries = self.queues.entry(draft.queue.clone()).or_default();
        let (offset, log_offset, log_index) = (entries.len() as u64, self.log_end, self.log.len());
        let stored = Stored { draft, offset, log_offset, stored_millis, store_host };
        let mut layout = BytesMut::new();
        stored.encode(&mut layout);
        entries.push(Entry { log_index, size: layout.len(), tag_code: tag_code_of(&stored.draft) });
        self.log_end += layout.len() as u64;
        self.log.push(stored);
        &self.log[log_index]
    }

    /// The message that starts at this commit-log offset.
    pub fn at(&self, log_offset: i64) -> Option<&Stored> {
        let log_offset = u64::try_from(log_offset).ok()?;
        let index = self.log.binary_search_by_key(&log_offset, |stored| stored.log_offset).ok()?;
        Some(&self.log[index])
    }

    #[cfg(feature = "testing")]
    pub fn log(&self) -> &[Stored] {
        &self.log
    }

    /// One past the queue's last offset.
    pub fn end(&self, queue: &QueueKey) -> i64 {
        self.entries(queue).len() as i64
    }

    /// The store time of the message before `offset`, or 0 if there is none.
    pub fn time_before(&self, queue: &QueueKey, offset: i64) -> i64 {
        let index = usize::try_from(offset).ok().and_then(|offset| offset.checked_sub(1));
        index.and_then(|index| self.entries(queue).get(index)).map_or(0, |entry| self.time(entry))
    }

    /// The offset of the first message stored at or after `millis`, or else the queue's end.
    pub fn first_since(&self, queue: &QueueKey, millis: i64) -> i64 {
        self.entries(queue).partition_point(|entry| self.time(entry) < millis) as i64
    }

    /// Reads from `offset` until a limit is reached. The first match is returned whatever its size.
    pub fn scan(
        &self,
        queue: &QueueKey,
        offset: usize,
        wanted: usize,
        matches: impl Fn(i32, &Draft) -> bool,
    ) -> Scan {
        let (mut scan, mut count) = (Scan::default(), 0);
        for entry in self.entries(queue).iter().skip(offset).take(wanted.max(MAX_SCANNED)) {
            let full = count >= wanted.min(MAX_PULL_COUNT)
                || scan.body.len() + entry.size > MAX_PULL_BYTES;
            if full && count > 0 {
                break;
            }
            scan.passed += 1;
            if matches(entry.tag_code, &self.log[entry.log_index].draft) {
                count += 1;
                self.log[entry.log_index].encode(&mut scan.body);
            }
        }
        scan
    }

    fn entries(&self, queue: &QueueKey) -> &[Entry] {
        self.queues.get(queue).map_or(&[], Vec::as_slice)
    }

    fn time(&self, entry: &Entry) -> i64 {
        self.log[entry.log_index].stored_millis
    }
}
