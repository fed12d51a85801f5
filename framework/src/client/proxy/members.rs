//! Notices who joins and leaves a group, since the proxy tells nobody.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use crate::client::{Client, GroupEvent, is_own_kind};

/// The proxy answers from its own memory, so this costs the brokers nothing.
const INTERVAL: Duration = Duration::from_millis(500);

impl Client {
    pub(super) async fn poll_members(self) {
        let mut known = BTreeMap::new();
        loop {
            sleep(INTERVAL).await;
            let groups = self.shared_groups();
            let lists = join_all(groups.iter().map(|(group, at)| self.roster(group, at))).await;
            known.retain(|name, _| groups.contains_key(name));
            for (group, list) in groups.into_keys().zip(lists) {
                // The rebalance asks too, and reports a failure.
                let Some(list) = list else { continue };
                if known.get(&group) != Some(&list) {
                    self.state().tell(&group, GroupEvent::MembersChanged);
                    known.insert(group, list);
                }
            }
        }
    }

    /// The groups whose queues are shared out, each with one of its brokers.
    fn shared_groups(&self) -> BTreeMap<String, String> {
        let state = self.state();
        let groups = state.groups.iter().filter(|(_, group)| group.retry_topic.is_some());
        let with_broker = groups.filter_map(|(name, group)| {
            let broker = group.topics.iter().find_map(|topic| state.brokers_of(topic).next())?;
            Some((name.clone(), broker.to_owned()))
        });
        with_broker.collect()
    }

    /// Something that differs whenever the members do.
    async fn roster(&self, group: &str, broker: &str) -> Option<Vec<String>> {
        let mut roster = self.members(group, broker).await.ok()?;
        // A member with a fixed id can restart between two looks. Only its address shows that.
        if !roster.iter().all(|id| is_own_kind(id)) && self.may_list_connections(group) {
            match self.connections(group, broker).await {
                Ok(found) => roster.extend(found.connections.into_iter().map(|it| it.client_addr)),
                Err(error) if error.is_denied() => {
                    self.state().proxy.hidden_connections.insert(group.to_owned());
                }
                Err(_) => return None,
            }
        }
        roster.sort();
        Some(roster)
    }

    fn may_list_connections(&self, group: &str) -> bool {
        !self.state().proxy.hidden_connections.contains(group)
    }
}
