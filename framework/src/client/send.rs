//! One send to one queue, for the producer and for messages that are handed back.

use std::sync::Arc;

use bytes::Bytes;

use super::Client;
use super::calls::Reply;
use super::connection::Connection;
use super::environment::epoch_millis;
use super::error::RequestError;
use super::routes::Role;
use super::traffic::Load;
use crate::MessageQueue;
use crate::protocol::compression::{Codec, compress};
use crate::protocol::{DEFAULT_TOPIC, Frame, request, response};

/// Room to leave for the properties that a broker adds.
pub(super) const BROKER_PROPERTIES: usize = 512;
/// Smaller bodies are not worth compressing. Apache's Java producer draws the same line.
const COMPRESS_FROM: usize = 4096;

/// The parts of a send that do not depend on the queue.
#[derive(Default)]
pub(super) struct Payload {
    pub body: Bytes,
    pub properties: String,
    pub sys_flag: i32,
    pub flag: i32,
    /// The body is a batch of messages.
    pub is_batch: bool,
    /// The broker is to push it to the sender of a request.
    pub is_reply: bool,
    /// For a retry topic: the count so far, and the count beyond which it is a dead letter.
    pub reconsume: Option<(i32, i32)>,
    /// For a copy: when the original was sent.
    pub born_millis: Option<i64>,
}

impl Payload {
    /// Compresses the body if it is large and gets smaller by it.
    pub fn compress(&mut self, codec: Codec) {
        if self.body.len() < COMPRESS_FROM {
            return;
        }
        let compressed = compress(codec, &self.body);
        if compressed.len() < self.body.len() {
            self.body = compressed.into();
            self.sys_flag |= codec.sys_flag();
        }
    }
}

/// Who sends, and how many queues a topic gets if the send creates it.
#[derive(Clone, Copy)]
pub(super) struct Sender<'a> {
    pub group: &'a str,
    pub new_topic_queues: u32,
}

pub(super) struct Stored {
    /// Of the first message.
    pub offset: u64,
    /// Its code is success, or one of those that say which copy is not yet safe.
    pub reply: Reply,
    pub connection: Arc<Connection>,
    /// The name of the broker that has it. That of a static topic's queue is made up.
    pub broker: String,
}

impl Client {
    pub(super) async fn send(
        &self,
        sender: Sender<'_>,
        queue: &MessageQueue,
        payload: &Payload,
    ) -> Result<Stored, RequestError> {
        let broker = self.find_host(queue).await?.into_owned();
        let connection = self.broker_connection(&broker, Role::Master).await?;
        let reply = self.send_on(&connection, sender, queue, payload).await?;
        // It is -1 while a static topic's queue is moving.
        let offset = reply.field::<i64>("queueOffset")?.try_into().unwrap_or(u64::MAX);
        Ok(Stored { offset, reply, connection, broker })
    }

    pub(super) async fn send_for_reply(
        &self,
        sender: Sender<'_>,
        queue: &MessageQueue,
        payload: &Payload,
    ) -> Result<Reply, RequestError> {
        let master = self.broker_connection(&self.find_host(queue).await?, Role::Master).await?;
        self.send_on(&master, sender, queue, payload).await
    }

    /// `Ok` if the broker has stored it. Only the code for success says that it is safe.
    pub(super) async fn send_on(
        &self,
        connection: &Connection,
        sender: Sender<'_>,
        queue: &MessageQueue,
        payload: &Payload,
    ) -> Result<Reply, RequestError> {
        let now = || epoch_millis(self.environment().now());
        let code = match payload {
            Payload { is_batch: true, .. } => request::SEND_BATCH,
            Payload { is_reply: true, .. } => request::SEND_REPLY,
            _ => request::SEND,
        };
        let mut request = Frame::request(code)
            .with("a", sender.group)
            .with("b", queue.topic())
            .with("c", DEFAULT_TOPIC)
            .with("d", sender.new_topic_queues)
            .with("e", queue.id())
            .with("f", payload.sys_flag)
            .with("g", payload.born_millis.unwrap_or_else(now))
            .with("h", payload.flag)
            .with("i", &payload.properties)
            .with("j", payload.reconsume.map_or(0, |(count, _)| count))
            .with("m", payload.is_batch)
            .with_body(payload.body.clone());
        if let Some((_, limit)) = payload.reconsume {
            request = request.with("l", limit);
        }
        let load = Load::Send(payload.body.len() + payload.properties.len());
        self.call(connection, request, load, self.plan().request_timeout).await?.accept(&[
            response::FLUSH_DISK_TIMEOUT,
            response::SLAVE_NOT_AVAILABLE,
            response::FLUSH_SLAVE_TIMEOUT,
        ])
    }
}
