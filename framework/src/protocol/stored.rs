//! Records as a broker stores them and returns them from a pull.

mod encode;
mod layout;

pub(crate) use self::encode::{StoredMessage, encode};
pub(crate) use self::layout::{MIN_SIZE, checksum, read};
use super::{DecodeError, Reader};
use crate::MessageQueue;

/// The queue on `broker` that the first of the stored messages in `body` names as its own.
pub(crate) fn queue_of(body: &[u8], broker: &str) -> Result<MessageQueue, DecodeError> {
    let (_, claims) = read(&mut Reader::new(body))?;
    Ok(MessageQueue::new(String::from_utf8_lossy(&body[claims.topic]), broker, claims.queue_id))
}
