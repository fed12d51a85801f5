//! What a group hears from its brokers and connections.

use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::inquiry::{Inquiry, Question, Responder};
use super::{Client, State};
use crate::MessageQueue;
use crate::protocol::{Frame, OffsetTable, json, request, response};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum GroupEvent {
    MembersChanged,
    /// The route of one of the group's topics is new or different.
    RouteChanged,
    /// The connection to this broker's master broke, or its master changed. Locks may be gone.
    Disconnected {
        broker: String,
    },
    /// An operator reset these offsets. The list includes queues that other members own.
    Reset(Vec<(MessageQueue, u64)>),
}

impl Client {
    /// Replaces the group's former listener, whose channel ends.
    pub fn listen(&self, group: &str) -> UnboundedReceiver<GroupEvent> {
        let (listener, events) = mpsc::unbounded_channel();
        self.state().listeners.insert(group.to_owned(), listener);
        events
    }

    /// Rises whenever the connection that serves this broker name is lost, is made anew or moves.
    pub fn connection_changes(&self, broker: &str) -> u64 {
        self.state().brokers.get(broker).map_or(0, |broker| broker.connection_changes)
    }

    /// Acts on a broker's request.
    pub(super) fn serve(&self, frame: &Frame, responder: Responder) {
        let field = |name| frame.field(name).unwrap_or_default();
        let (group, question) = match frame.code {
            request::RUNNING_INFO if !frame.body.is_empty() => {
                (field("consumerGroup"), Question::Fates(frame.body.clone()))
            }
            request::RUNNING_INFO => (field("consumerGroup"), Question::RunningInfo),
            request::CONSUMER_STATUS => (field("group"), Question::Offsets(field("topic").into())),
            request::CONSUME_DIRECTLY => {
                let (broker, stored) = (field("brokerName").to_owned(), frame.body.clone());
                (field("consumerGroup"), Question::Deliver { broker, stored })
            }
            request::CHECK_TRANSACTION | request::PUSH_REPLY => {
                let answer = self.serve_producer(frame, responder.connection.clone());
                return responder.send(answer);
            }
            _ => return responder.send(self.take_notice(frame)),
        };
        self.pass_on(group, Inquiry { question, responder });
    }

    fn take_notice(&self, frame: &Frame) -> Frame {
        let (group_field, event) = match frame.code {
            request::CONSUMERS_CHANGED => ("consumerGroup", GroupEvent::MembersChanged),
            request::RESET_CLIENT_OFFSET => match json::parse::<OffsetTable>(&frame.body) {
                Ok(table) => ("group", GroupEvent::Reset(reset_offsets(table))),
                Err(error) => {
                    let (group, error) = (frame.field("group"), error.to_string());
                    tracing::error!(group, error, "cannot read an offset reset; it has no effect");
                    return Frame::response(response::SYSTEM_ERROR).with_remark(error);
                }
            },
            code => {
                return Frame::response(response::NOT_SUPPORTED)
                    .with_remark(format!("this client does not support request {code}"));
            }
        };
        self.state().tell(frame.field(group_field).unwrap_or_default(), event);
        Frame::response(response::SUCCESS)
    }
}

impl State {
    pub(super) fn tell(&self, group: &str, event: GroupEvent) {
        if let Some(listener) = self.listeners.get(group) {
            let _ = listener.send(event);
        }
    }

    pub(super) fn tell_disconnected(&self, broker: &str) {
        for listener in self.listeners.values() {
            let _ = listener.send(GroupEvent::Disconnected { broker: broker.to_owned() });
        }
    }

    pub(super) fn connection_opened(&mut self, address: &str) {
        self.count_connection_change(address);
        if let Some(keeper) = self.keepers.get(address) {
            keeper.nudge();
        }
    }

    pub(super) fn connection_lost(&mut self, address: &str) {
        self.count_connection_change(address);
        for (name, broker) in &self.brokers {
            if broker.master().is_some_and(|master| **master == *address) {
                self.tell_disconnected(name);
            }
        }
    }

    fn count_connection_change(&mut self, address: &str) {
        for broker in self.brokers.values_mut() {
            if broker.serving().is_some_and(|serving| **serving == *address) {
                broker.connection_changes += 1;
            }
        }
    }
}

/// A negative offset is the broker's way to say that it found none.
fn reset_offsets(table: OffsetTable) -> Vec<(MessageQueue, u64)> {
    let offsets = table.offsets.into_iter();
    offsets.filter_map(|(queue, offset)| Some((queue, offset.try_into().ok()?))).collect()
}
