//! A message on its way into the store, and in it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use bytes::{Bytes, BytesMut};

use super::QueueKey;
use crate::embedded::clock::Now;
use crate::protocol::properties;
use crate::protocol::stored::{self, StoredMessage};

/// All of a message that its sender decides.
#[derive(Debug, Clone)]
pub struct Draft {
    pub queue: QueueKey,
    pub flag: i32,
    pub sys_flag: i32,
    pub born_millis: i64,
    pub born_host: SocketAddr,
    pub reconsume_times: i32,
    pub body: Bytes,
    /// In wire form, which is the most compact.
    pub properties: String,
    /// The broker could not flush or replicate it, whether or not its sender is told.
    #[cfg_attr(not(all(test, feature = "testing")), expect(dead_code))]
    pub is_unsafe: bool,
}

impl Draft {
    pub fn property(&self, name: &str) -> Option<&str> {
        properties::find(self.properties.as_bytes(), name)
    }

    /// Sets properties. An empty value removes one.
    pub fn set<'a>(&mut self, changes: impl IntoIterator<Item = (&'a str, &'a str)>) {
        let mut all: BTreeMap<_, _> = properties::decode(&self.properties).collect();
        for (name, value) in changes {
            all.insert(name, value);
        }
        self.properties = properties::encode(all);
    }
}

/// A message in the commit log.
pub struct Stored {
    pub draft: Draft,
    pub offset: u64,
    pub log_offset: u64,
    /// By the broker's clock.
    pub time: Now,
    pub store_host: SocketAddr,
    /// Its header is overwritten on the disk.
    pub is_damaged: bool,
}

impl Stored {
    /// Appends the stored layout, as it was written.
    pub fn encode(&self, out: &mut BytesMut) {
        self.encode_at(self.log_offset, out);
    }

    /// Appends the stored layout, as a pull returns it.
    pub fn encode_as_read(&self, log_offset: u64, out: &mut BytesMut) {
        let start = out.len();
        self.encode_at(log_offset, out);
        if self.is_damaged {
            // The size and the magic number.
            out[start..start + 8].fill(0xEE);
        }
    }

    fn encode_at(&self, log_offset: u64, out: &mut BytesMut) {
        let draft = &self.draft;
        let message = StoredMessage {
            topic: &draft.queue.0,
            queue_id: draft.queue.1,
            offset: self.offset,
            commit_log_offset: log_offset,
            flag: draft.flag,
            sys_flag: draft.sys_flag,
            born_millis: draft.born_millis,
            born_host: draft.born_host,
            stored_millis: self.time.millis,
            store_host: self.store_host,
            reconsume_times: draft.reconsume_times,
            body: &draft.body,
            properties: &draft.properties,
        };
        stored::encode(&message, out);
    }
}
