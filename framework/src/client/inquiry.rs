//! Questions that a broker passes on to a member, from an operator or from another member.

mod orders;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::connection::Connection;
use super::routes::Role;
use super::{Client, RequestError};
use crate::Message;
use crate::protocol::{Frame, json, request, response};

pub(crate) struct Inquiry {
    pub question: Question,
    pub responder: Responder,
}

pub(crate) enum Question {
    RunningInfo,
    /// The same, with the answer to this query about single messages.
    Fates(bytes::Bytes),
    /// The member's offsets in this topic.
    Offsets(String),
    /// Hand this stored message to its handler, once.
    Deliver {
        broker: String,
        stored: bytes::Bytes,
    },
}

/// The way back to whoever asked. Without an answer, their request times out.
pub(crate) struct Responder {
    pub(super) connection: Arc<Connection>,
    /// `None` for a one-way request.
    opaque: Option<i32>,
}

impl Responder {
    pub(super) fn new(connection: Arc<Connection>, request: &Frame) -> Self {
        Self { connection, opaque: (!request.is_one_way()).then_some(request.opaque) }
    }

    pub fn answer(self, body: &impl Serialize) {
        self.send(Frame::response(response::SUCCESS).with_body(json::write(body)));
    }

    pub fn refuse(self, reason: impl std::fmt::Display) {
        self.send(Frame::response(response::SYSTEM_ERROR).with_remark(reason));
    }

    pub(super) fn send(self, mut reply: Frame) {
        if let Some(opaque) = self.opaque {
            reply.opaque = opaque;
            self.connection.reply(&reply);
        }
    }
}

impl Client {
    /// The questions about `group`, from now on. It replaces the former receiver.
    pub fn inquiries(&self, group: &str) -> UnboundedReceiver<Inquiry> {
        let (sender, inquiries) = mpsc::unbounded_channel();
        self.state().inquiries.insert(group.to_owned(), sender);
        inquiries
    }

    /// Has the broker that stores `message` deliver it to `member`, and gives that member's answer.
    pub async fn deliver<T: DeserializeOwned>(
        &self,
        group: &str,
        member: &str,
        message: &Message,
    ) -> Result<T, RequestError> {
        let broker = message.queue().broker();
        let request = Frame::request(request::CONSUME_DIRECTLY)
            .with("consumerGroup", group)
            .with("clientId", member)
            .with("msgId", message.offset_id())
            .with("brokerName", broker);
        self.call_broker(broker, Role::Any, request).await?.success()?.body()
    }

    pub(super) fn pass_on(&self, group: &str, inquiry: Inquiry) {
        let unheard = match self.state().inquiries.get(group) {
            Some(sender) => sender.send(inquiry).err().map(|unsent| unsent.0),
            None => Some(inquiry),
        };
        if let Some(inquiry) = unheard {
            inquiry.responder.refuse(format_args!("group {group:?} does not run here"));
        }
    }
}
