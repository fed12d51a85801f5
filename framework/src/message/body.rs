//! A compressed body stays as the broker stored it until somebody reads it.
//!
//! The inflated bytes belong to one [`Message`] and its later clones. So a worker's clone can have
//! them for the length of a call, while the clone in the queue's buffer stays small.

use std::sync::Arc;

use bytes::Bytes;

use super::Message;
use crate::protocol::compression::{self, Inflated};

impl Message {
    /// Whether the body has to be inflated before it can be read.
    #[inline]
    pub(crate) fn is_compressed(&self) -> bool {
        self.record().codec.is_some()
    }

    /// Whether a handler can have the body as it is stored. This checks it against its checksum.
    #[inline]
    pub(crate) fn is_plain_and_sound(&self) -> bool {
        !self.is_compressed() && self.defect().is_none()
    }

    /// The length of the body as the broker stores it. Unlike `body`, this never inflates it.
    #[inline]
    pub(crate) fn stored_len(&self) -> usize {
        self.stored_bytes().len()
    }

    /// The body as the broker stores it, and the system flag that fits it, for sending it again.
    /// The flag's batch and host bits are clear.
    pub(crate) fn stored_body(&self) -> (Bytes, i32) {
        (self.record().body.share(&self.reply.frame), self.record().sys_flag)
    }

    /// Makes the body readable, and gives its length or the message's [defect](Self::defect).
    pub(crate) fn inflate(&self) -> Result<usize, &str> {
        self.inflate_within(compression::doubling)
    }

    /// Like [`inflate`](Self::inflate), but it asks `capacity_for` whenever it needs more memory.
    /// After a refusal the body is only measured.
    pub(crate) fn inflate_within(
        &self,
        capacity_for: impl FnMut(usize) -> Option<usize>,
    ) -> Result<usize, &str> {
        if let Some(body) = self.inflated.get() {
            return Ok(body.len());
        }
        if let Some(defect) = self.defect() {
            return Err(defect);
        }
        let (record, stored) = (self.record(), self.stored_bytes());
        let Some(codec) = record.codec else { return Ok(stored.len()) };
        match compression::inflate(codec, stored, self.reply.max_body_size, capacity_for) {
            Ok(Inflated::Body(body)) => {
                Ok(self.inflated.get_or_init(|| Arc::new(body.into())).len())
            }
            Ok(Inflated::Length(length)) => Ok(length),
            Err(error) => Err(record.note_defect(error)),
        }
    }

    /// Lets go of the inflated body.
    #[inline]
    pub(crate) fn deflate(&mut self) {
        self.inflated.take();
    }

    /// `None` if the body is not compressed, or will not inflate.
    #[inline]
    pub(super) fn inflated_body(&self) -> Option<&Bytes> {
        self.record().codec?;
        self.inflate().ok()?;
        self.inflated.get().map(Arc::as_ref)
    }

    #[inline]
    pub(super) fn stored_bytes(&self) -> &[u8] {
        self.record().body.get(&self.reply.frame)
    }
}
