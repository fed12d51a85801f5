//! Producer groups. A broker sends checks and replies only to a client that heartbeats one.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::mpsc::UnboundedSender;

use super::{Group, Member};
use crate::client::connection::Connection;
use crate::client::producer::{AwaitedReplies, Check};
use crate::client::{Client, State};
use crate::protocol::{DEFAULT_TOPIC, Frame, properties, request, response};

/// Sets the key of a producer group apart, since a consumer group may have the same name.
const KEY_PREFIX: &str = "producer:";
/// The id under which a group is left while the client's own must stay listed.
const OTHER_ID: &str = "rmqa-none";

/// Why the client is in a producer group, and where the brokers' requests go.
#[derive(Clone)]
pub(in crate::client) enum ProducerRole {
    Transactional(UnboundedSender<Check>),
    Asker(Arc<AwaitedReplies>),
}

/// Keeps the client in a producer group.
pub(in crate::client) struct Registration {
    client: Client,
    key: String,
}

impl Client {
    /// Heartbeats the group to the brokers of `topics`. `None` if the client is in it already.
    pub(in crate::client) fn register_producer(
        &self,
        name: &str,
        role: ProducerRole,
        topics: BTreeSet<String>,
    ) -> Option<Registration> {
        let key = format!("{KEY_PREFIX}{name}");
        let group = Group { member: Member::Producer(role), topics, retry_topic: None };
        self.add_group(key.clone(), group).ok()?;
        Some(Registration { client: self.clone(), key })
    }

    /// Passes a check or a reply on, and gives the answer for the broker.
    pub(in crate::client) fn serve_producer(
        &self,
        frame: &Frame,
        connection: Arc<Connection>,
    ) -> Frame {
        let broker = self.state().only_broker_at(&connection.address).unwrap_or_default();
        if frame.code == request::PUSH_REPLY {
            let awaited = self.state().groups.values().find_map(|group| match &group.member {
                Member::Producer(ProducerRole::Asker(awaited)) => Some(awaited.clone()),
                _ => None,
            });
            awaited.inspect(|awaited| awaited.take(self, frame, &broker));
        } else if let Some(check) = Check::read(self, frame, connection, &broker) {
            let group = self.state().groups.get(&format!("{KEY_PREFIX}{}", check.group())).cloned();
            if let Some(Member::Producer(ProducerRole::Transactional(checks))) =
                group.as_ref().map(|group| &group.member)
            {
                let _ = checks.send(check);
            }
        } else {
            tracing::warn!(broker, "the check of a transaction is malformed");
        }
        Frame::response(response::SUCCESS)
    }
}

impl State {
    /// `None` at a proxy that stands for several.
    fn only_broker_at(&self, address: &str) -> Option<String> {
        let mut there =
            self.brokers.iter().filter(|(_, it)| it.addresses().any(|at| **at == *address));
        there.next().filter(|_| there.next().is_none()).map(|(name, _)| name.clone())
    }
}

impl Registration {
    pub fn add_topics(&self, mut topics: BTreeSet<String>) {
        let mut state = self.client.state();
        let Some(group) = state.groups.get_mut(&self.key) else { return };
        if !topics.is_subset(&group.topics) {
            topics.extend(group.topics.iter().cloned());
            *group = Arc::new(Group { member: group.member.clone(), topics, retry_topic: None });
            drop(state);
            self.client.wake_keepers();
        }
    }

    /// Waits until each of the group's brokers has had a heartbeat, or has failed to answer one.
    pub async fn announced(&self) {
        self.client.start_keepers();
        let rounds = {
            let state = self.client.state();
            let group = state.groups.get(&self.key).into_iter();
            let addresses = BTreeSet::from_iter(group.flat_map(|group| state.addresses_of(group)));
            let keepers = addresses.into_iter().filter_map(|address| state.keepers.get(address));
            let behind = keepers.filter(|keeper| !keeper.announced.contains(&self.key));
            Vec::from_iter(behind.map(super::KeeperHandle::next_round))
        };
        join_all(rounds).await;
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.client.remove_group(&self.key);
    }
}

/// The name of the producer group with this key. `None` for a consumer group.
pub(super) fn name_of(key: &str) -> Option<&str> {
    key.strip_prefix(KEY_PREFIX)
}

/// Leaves a producer group. A broker then forgets where to push the replies for the id that the
/// request names, whichever other groups that is in.
pub(super) fn leave(id: &str, name: &str, still_asks: bool) -> Frame {
    Frame::request(request::UNREGISTER)
        .with("clientID", if still_asks { OTHER_ID } else { id })
        .with("producerGroup", name)
}

/// A proxy asks the brokers for a group's checks only after the group has sent a half message. So
/// after a restart the open transactions would be given up unchecked. This send counts as one, and
/// is then refused, because it names no broker.
pub(super) fn subscribe_to_checks(name: &str, topic: &str) -> Frame {
    Frame::request(request::SEND)
        .with("a", name)
        .with("b", topic)
        .with("c", DEFAULT_TOPIC)
        .with("d", 0)
        .with("e", i32::MAX)
        .with("f", 0)
        .with("g", 0)
        .with("h", 0)
        .with("i", properties::encode([(properties::TRAN_MSG, "true")]))
}
