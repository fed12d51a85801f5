//! The connections on which producers have sent a heartbeat.

use std::collections::BTreeMap;

use crate::embedded::request::ConnectionId;

#[derive(Default)]
pub struct Producers {
    /// The client id of each member of each group.
    members: BTreeMap<(String, ConnectionId), String>,
    /// As on a real broker, an id is entered only when it joins a group, and is removed when it
    /// leaves any.
    by_id: BTreeMap<String, ConnectionId>,
    turn: usize,
}

impl Producers {
    pub fn renew(&mut self, group: String, connection: ConnectionId, id: &str) {
        if self.members.insert((group, connection), id.to_owned()).is_none() {
            self.by_id.insert(id.to_owned(), connection);
        }
    }

    pub fn leave(&mut self, group: &str, connection: ConnectionId, id: &str) {
        self.members.remove(&(group.to_owned(), connection));
        self.by_id.remove(id);
    }

    pub fn disconnect(&mut self, connection: ConnectionId) {
        for (_, id) in self.members.extract_if(.., |(_, at), _| *at == connection) {
            self.by_id.remove(&id);
        }
    }

    pub fn find(&self, id: &str) -> Option<ConnectionId> {
        self.by_id.get(id).copied()
    }

    /// The members of a group take turns.
    pub fn next_of(&mut self, group: &str) -> Option<ConnectionId> {
        let members = Vec::from_iter(self.members.keys().filter(|(name, _)| name == group));
        self.turn = self.turn.wrapping_add(1);
        Some(members[self.turn.checked_rem(members.len())?].1)
    }
}
