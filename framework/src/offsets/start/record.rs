//! When a group began to read a topic. Each broker of the topic has such a record.
//!
//! It is stored as an offset of the group's retry topic, which outlives the topic itself.
//! `docs/offsets.md` describes the format.

use crate::MessageQueue;
use crate::protocol::retry_topic;

const VERSION: u64 = 1;
const VERSION_SHIFT: u32 = 60;
const APPLIED: u64 = 1 << 59;
/// The queue ids from here on are far above those of any fingerprint.
const FIRST_QUEUE: u32 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StartRecord {
    /// By this broker's clock. It is 0 for a group that is older than its records.
    pub millis: u64,
    /// The broker's queues have their offsets, so a queue without one is new.
    pub is_applied: bool,
}

impl StartRecord {
    pub const OLDER: Self = Self { millis: 0, is_applied: true };
    /// The moment is not known yet, so the earliest stands for it.
    pub const UNTIMED: Self = Self { millis: 1, is_applied: false };

    pub fn queue(group: &str, topic: &str, broker: &str) -> MessageQueue {
        let id = FIRST_QUEUE + crc32fast::hash(topic.as_bytes()) % FIRST_QUEUE;
        MessageQueue::new(retry_topic(group), broker, id)
    }

    pub fn is_timed(&self) -> bool {
        self.millis > Self::UNTIMED.millis
    }

    pub fn to_number(self) -> u64 {
        let applied = if self.is_applied { APPLIED } else { 0 };
        (VERSION << VERSION_SHIFT) | applied | (self.millis % APPLIED)
    }

    /// A record of a later version still shows that the group is not new.
    pub fn from_number(number: u64) -> Option<Self> {
        match number >> VERSION_SHIFT {
            0 => None,
            VERSION => Some(Self { millis: number % APPLIED, is_applied: number & APPLIED != 0 }),
            _ => Some(Self::OLDER),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_written_and_read_as_documented() {
        let record = StartRecord { millis: 1_700_000_000_000, is_applied: true };
        assert_eq!(record.to_number(), 0x1800_018B_CFE5_6800);
        assert_eq!(StartRecord::from_number(record.to_number()), Some(record));
        assert_eq!(StartRecord::from_number(0), None);
        assert_eq!(StartRecord::from_number(2 << 60), Some(StartRecord::OLDER));
        assert_eq!(StartRecord::queue("g", "a", "b").to_string(), "%RETRY%g/b/1756872259");
    }
}
