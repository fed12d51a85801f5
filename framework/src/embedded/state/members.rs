//! The connections that make up one group, and what the group subscribes to.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::embedded::request::ConnectionId;
use crate::protocol::{ConsumerConnection, ConsumerData, MessageModel, Subscription};

const EXPIRY: Duration = Duration::from_secs(120);

/// A group that is online. Two connections with one client id are two members.
#[derive(Default)]
pub struct Members {
    pub connections: BTreeMap<ConnectionId, Member>,
    /// One for each topic, which filters for every member.
    pub subscriptions: BTreeMap<String, Subscription>,
    /// The last heartbeat, less its subscriptions. It sets the model for the whole group.
    pub latest: ConsumerData,
}

pub struct Member {
    pub client: ConsumerConnection,
    pub last_heartbeat: Instant,
}

impl Members {
    /// Takes in a heartbeat, and tells whether the set of members or of topics has changed.
    pub fn renew(
        &mut self,
        connection: ConnectionId,
        member: Member,
        mut data: ConsumerData,
    ) -> bool {
        let joined = self.connections.insert(connection, member).is_none();
        let mut before = std::mem::take(&mut self.subscriptions);
        let mut topic_added = false;
        for offered in data.subscriptions.drain(..) {
            let topic = offered.topic.clone();
            let known = before.remove(&topic).or_else(|| self.subscriptions.remove(&topic));
            topic_added |= known.is_none();
            let kept = known.filter(|known| known.version >= offered.version).unwrap_or(offered);
            self.subscriptions.insert(topic, kept);
        }
        self.latest = data;
        joined || topic_added || !before.is_empty()
    }

    /// Removes the members that have been silent for too long.
    pub fn expire(&mut self, now: Instant) -> impl Iterator<Item = ConnectionId> {
        let silent = move |_: &_, member: &mut Member| now - member.last_heartbeat > EXPIRY;
        self.connections.extract_if(.., silent).map(|(connection, _)| connection)
    }

    pub fn is_broadcasting(&self) -> bool {
        self.latest.model == MessageModel::Broadcasting
    }
}
