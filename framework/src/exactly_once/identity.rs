//! How an inbox knows a message again.

use std::time::SystemTime;

use crate::client::is_from_outbox;
use crate::message::{KeyFunction, Origin};
use crate::{Message, MessageQueue};

/// Two deliveries are the same message only if all of this is equal.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Identity<'a> {
    /// The topic that the producer sent it to.
    pub topic: &'a str,
    /// What tells it from the other messages of the topic.
    pub kind: IdentityKind<'a>,
}

/// What tells a message from the others of its topic.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum IdentityKind<'a> {
    /// What [`App::inbox_key`](crate::App::inbox_key) has given.
    BusinessKey(String),
    /// An outbox has sent it, and gives each message an id of its own.
    Outbox {
        /// The message's id.
        id: &'a str,
    },
    /// Any other. The messages of a batch can share an id, so the place counts too. A broker that
    /// loses its latest messages uses their places again, so the place is not enough either.
    Stored {
        /// The queue that first held it.
        queue: MessageQueue,
        /// Its offset there.
        offset: u64,
        /// The message's id.
        id: &'a str,
        /// When it was sent.
        born_at: SystemTime,
        /// Its body.
        body: &'a [u8],
    },
}

impl<'a> Identity<'a> {
    pub(crate) fn of(message: &'a Message, business_key: Option<&KeyFunction>) -> Self {
        // An empty key is usually a missing field, and would make all such messages one.
        let key = business_key.and_then(|key| key.0(message)).filter(|key| !key.is_empty());
        let id = message.id();
        let kind = match key {
            Some(key) => IdentityKind::BusinessKey(key),
            None if is_from_outbox(message) => IdentityKind::Outbox { id },
            None => {
                let Origin { queue, offset } = message.origin();
                let (born_at, body) = (message.born_at(), message.body());
                IdentityKind::Stored { queue, offset, id, born_at, body }
            }
        };
        Self { topic: message.topic(), kind }
    }
}
