//! Records as a broker stores them and returns them from a pull.

mod encode;
mod layout;

pub(crate) use self::encode::{StoredMessage, encode};
pub(crate) use self::layout::{MIN_SIZE, checksum, read};
use bytes::Bytes;

use super::{DecodeError, Reader};
use crate::MessageQueue;

/// The queue on `broker` that the first of the stored messages in `body` names as its own.
pub(crate) fn queue_of(body: &[u8], broker: &str) -> Result<MessageQueue, DecodeError> {
    let (_, claims) = read(&mut Reader::new(body))?;
    Ok(MessageQueue::new(String::from_utf8_lossy(&body[claims.topic]), broker, claims.queue_id))
}

/// When the first record of `body` was stored, in epoch milliseconds.
pub(crate) fn first_store_time(body: &[u8]) -> Option<i64> {
    Some(read(&mut Reader::new(body)).ok()?.0.stored_millis)
}

/// Adds `delta` to the queue offset of each record, up to the first one that is broken.
pub(crate) fn shift_offsets(body: &[u8], delta: i64) -> Bytes {
    const OFFSET: std::ops::Range<usize> = 20..28;
    let (mut reader, mut shifted, mut start) = (Reader::new(body), body.to_vec(), 0);
    while let Ok((record, _)) = read(&mut reader) {
        let offset = record.offset.wrapping_add_signed(delta);
        shifted[start..][OFFSET].copy_from_slice(&offset.to_be_bytes());
        start = reader.position();
    }
    shifted.into()
}
