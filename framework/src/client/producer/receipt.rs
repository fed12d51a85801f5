//! What a send gives back.

use crate::protocol::response;
use crate::{MessageQueue, RequestError};

/// Proof that a broker stored a message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Receipt {
    pub(super) id: String,
    pub(super) queue: MessageQueue,
    pub(super) offset: u64,
    pub(super) code: i32,
}

impl Receipt {
    /// What [`Message::id`](crate::Message::id) gives to its consumers.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The queue that it went to.
    pub fn queue(&self) -> &MessageQueue {
        &self.queue
    }

    /// Its position in the queue. For a delayed message, its position in the broker's waiting line.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The broker is set to flush before it answers, and gave up waiting. A power cut could still
    /// lose the message.
    pub fn flush_timed_out(&self) -> bool {
        self.code == response::FLUSH_DISK_TIMEOUT
    }

    /// The broker is set to replicate before it answers, and its replica was absent or too slow.
    /// Losing the master could still lose the message.
    pub fn replica_timed_out(&self) -> bool {
        [response::SLAVE_NOT_AVAILABLE, response::FLUSH_SLAVE_TIMEOUT].contains(&self.code)
    }
}

/// Why a send failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// A message is wrong in itself. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The topic is missing, or has no queue that could take the message. Nothing was sent.
    #[error("{0}")]
    NoQueue(String),
    /// The last try failed. After a timeout or a lost connection the message may still be stored.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// Part of a batch was stored.
    #[error(
        "only {} of {} messages were stored: {cause}",
        .receipts.iter().flatten().count(),
        .receipts.len()
    )]
    #[non_exhaustive]
    Partial {
        /// One entry for each message, in their order. Send those with `None` again.
        receipts: Vec<Option<Receipt>>,
        /// The first failure.
        cause: Box<SendError>,
    },
}
