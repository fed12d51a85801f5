//! The side that answers a request.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::outgoing::json_body;
use super::{Outgoing, PAUSE, SENDER, SendError, TRIES};
use crate::client::Client;
use crate::client::send::Payload;
use crate::protocol::compression::{Codec, compress};
use crate::protocol::properties::{self, CLUSTER, CORRELATION_ID, REPLY_TO_CLIENT, TTL};
use crate::protocol::reply_topic;
use crate::{Message, MessageQueue};

/// A handler's answer to a [request](crate::Producer::request). Returning it finishes the message.
///
/// It is sent once all middleware is done. If it cannot be delivered, the message stays finished,
/// and the loss is logged and counted.
///
/// ```
/// use rocketmq_actors::{Reply, consumer};
///
/// #[consumer(topic = "prices")]
/// async fn quote(product: String) -> Reply {
///     Reply::new(if product == "tea" { "250" } else { "300" }).property("currency", "EUR")
/// }
/// ```
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Reply {
    body: Bytes,
    properties: BTreeMap<String, String>,
}

impl Reply {
    /// A reply with this body, which may be empty.
    pub fn new(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into().into(), properties: BTreeMap::new() }
    }

    /// A reply whose body is `value` as JSON.
    pub fn json(value: &(impl serde::Serialize + ?Sized)) -> Result<Self, SendError> {
        json_body(value).map(Self::new)
    }

    /// Sets a property. Neither the name nor the value may be empty.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.properties.insert(name.into(), value.into());
        self
    }

    /// The body, for a unit test of the handler.
    pub fn body(&self) -> &[u8] {
        &self.body
    }
}

/// Leaves out the body, which may be large or private.
impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut reply = f.debug_struct("Reply");
        reply.field("properties", &self.properties).field("body_len", &self.body.len()).finish()
    }
}

/// Why a reply has not reached anyone.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Undelivered {
    #[error(
        "the message is no request, so nobody waits for a reply; send it with `Producer::request`"
    )]
    NoRequest,
    #[error("the reply cannot be sent: {0}")]
    Invalid(String),
    #[error("the sender of the request is gone or does not answer")]
    AskerGone,
    #[error(transparent)]
    Request(crate::RequestError),
}

impl Client {
    /// Has a broker push `reply` to the sender of `request`.
    pub(crate) async fn reply(&self, request: &Message, reply: Reply) -> Result<(), Undelivered> {
        let (Some(cluster), Some(_)) =
            (request.property(CLUSTER), request.property(REPLY_TO_CLIENT))
        else {
            return Err(Undelivered::NoRequest);
        };
        let topic = reply_topic(cluster);
        let payload = self.reply_payload(&topic, request, reply).map_err(Undelivered::Invalid)?;
        let patience =
            request.property(TTL).and_then(|it| it.parse().ok()).map(Duration::from_millis);
        let expiry = patience.and_then(|patience| request.born_at().checked_add(patience));

        // The asker has certainly been connected to the broker that stored its request.
        let mut tried = vec![self.host_of(&request.origin().queue).into_owned()];
        loop {
            let queue = MessageQueue::new(&*topic, &*tried[tried.len() - 1], 0);
            let Err(error) = self.send_for_reply(SENDER, &queue, &payload).await else {
                return Ok(());
            };
            // Clocks differ, so the asker's timeout only ends the further tries.
            let is_expired = expiry.is_some_and(|expiry| expiry < self.environment().now());
            if tried.len() == TRIES as usize || (is_expired && error.server().is_some()) {
                let is_gone = error.says("push reply message");
                return Err(if is_gone {
                    Undelivered::AskerGone
                } else {
                    Undelivered::Request(error)
                });
            }
            let route = self.fetch_route(&topic).await.ok().flatten().unwrap_or_default();
            let mut brokers = route.broker_datas.iter().map(|it| &it.broker_name);
            match brokers.find(|broker| !tried.contains(broker) && self.has_master(broker)) {
                Some(other) => tried.push(other.clone()),
                None => {
                    sleep(PAUSE * tried.len() as u32).await;
                    tried.push(queue.broker().to_owned());
                }
            }
        }
    }

    fn reply_payload(
        &self,
        topic: &str,
        request: &Message,
        reply: Reply,
    ) -> Result<Payload, String> {
        let Reply { body, properties: own } = reply;
        // A send must have a body, and compressing gives it one.
        let sys_flag = if body.is_empty() { Codec::Zlib.sys_flag() } else { 0 };
        let mut message = Outgoing::new(topic, []);
        message.body = if body.is_empty() { compress(Codec::Zlib, &[]).into() } else { body };
        message.properties = own;
        let copied = [CORRELATION_ID, REPLY_TO_CLIENT, TTL].into_iter();
        let copied = copied.filter_map(|name| Some((name, request.property(name)?)));
        let all = copied.chain([("MSG_TYPE", "reply"), (properties::UNIQ_KEY, request.id())]);
        let message = all.fold(message, |message, (name, value)| message.property(name, value));
        let properties = message.encode_properties(self.plan(), "")?;
        let mut payload = Payload {
            body: message.body,
            properties,
            sys_flag,
            is_reply: true,
            ..Payload::default()
        };
        payload.compress(Codec::Zlib);
        Ok(payload)
    }
}
