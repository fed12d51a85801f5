//! How an operator's order reaches a member, under the broker's access control.
//!
//! ACL 1 lets any account send a request on to a member, so a request proves nothing. An order is
//! therefore a message in the group's retry topic, for which `rmqa` needs Sub on the group.
//! It is sent as rolled back: the broker logs it and puts it in no queue, so no consumer reads it.
//! A direct delivery then has the broker itself fetch it from the log for the member.

use crate::Message;
use crate::client::Client;
use crate::flow::fate::{Order, VERSION};
use crate::protocol::{dead_letter_topic, retry_topic, sys_flag};

impl Client {
    /// The order that a directly delivered message holds, if it is one for this member of `group`.
    pub fn read_order(&self, group: &str, message: &Message) -> Option<Order> {
        // A 5.x broker takes the send for a dead letter while the group holds locks.
        let topics = [retry_topic(group), dead_letter_topic(group)];
        let (body, flags) = message.stored_body();
        // Any producer can have a failing message copied to those topics, but never with this flag.
        let is_order = flags & sys_flag::TRANSACTION == sys_flag::ROLLED_BACK
            && topics.iter().any(|topic| topic == message.stored_topic());
        let order: Order = is_order.then(|| serde_json::from_slice(&body).ok())??;
        (order.version == VERSION && order.member == self.id()).then_some(order)
    }
}

#[cfg(feature = "cli")]
mod sending {
    use super::*;
    use crate::MessageQueue;
    use crate::client::RequestError;
    use crate::client::hand_back::copy::NO_LIMIT;
    use crate::client::routes::Role;
    use crate::client::send::{Payload, Sender};
    use crate::flow::fate::{Fate, Query};
    use crate::protocol::{Frame, RunningInfo, json, request};

    impl Client {
        /// Like [`Self::running_info`]. A member that knows the `query` adds its answer as a
        /// property, and any other takes no notice of it.
        pub async fn ask_member(
            &self,
            group: &str,
            member: &str,
            broker: &str,
            query: &Query,
        ) -> Result<RunningInfo, RequestError> {
            let request = Frame::request(request::RUNNING_INFO)
                .with("consumerGroup", group)
                .with("clientId", member)
                .with("jstackEnable", false)
                .with_body(json::write(query));
            self.call_broker(broker, Role::Any, request).await?.success()?.body()
        }

        /// Gives the fate in which the member has found the message, or why it could not act.
        ///
        /// The member must have answered a query. Java's would hand the order to its listener.
        pub async fn give_order(
            &self,
            group: &str,
            order: &Order,
        ) -> Result<Result<Fate, String>, RequestError> {
            let payload = Payload {
                body: json::write(order),
                sys_flag: sys_flag::ROLLED_BACK,
                reconsume: Some((0, NO_LIMIT)),
                ..Payload::default()
            };
            let (sender, broker) =
                (Sender { group, new_topic_queues: 1 }, &*self.find_host(&order.queue).await?);
            let queue = MessageQueue::new(retry_topic(group), broker, 0);
            let id: String = self.send_for_reply(sender, &queue, &payload).await?.field("msgId")?;
            let request = Frame::request(request::CONSUME_DIRECTLY)
                .with("consumerGroup", group)
                .with("clientId", &order.member)
                .with("msgId", id)
                .with("brokerName", broker);
            self.call_broker(broker, Role::Master, request).await?.success()?.body()
        }
    }
}
