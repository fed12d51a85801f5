//! Searches for messages by key, and for the groups that read a topic.

use std::collections::BTreeSet;

use bytes::BytesMut;
use serde_json::json;

use super::Broker;
use crate::embedded::request::{Answer, Refusal, Request, success, success_with};
use crate::embedded::state::message::Stored;
use crate::protocol::properties::{KEYS, UNIQ_KEY};
use crate::protocol::response::QUERY_NOT_FOUND;

const MOST_FOUND: usize = 64;

impl Broker {
    /// Gives the latest matches, with the oldest of them first.
    pub(super) fn query_by_key(&self, request: &Request) -> Answer {
        let (topic, key): (String, String) = (request.required("topic")?, request.required("key")?);
        let times = request.required("beginTimestamp")?..=request.required("endTimestamp")?;
        let most = request.required::<usize>("maxNum")?.min(MOST_FOUND);
        let matches = |Stored { draft, time, .. }: &&Stored| {
            let keys = draft.property(KEYS).into_iter().flat_map(|keys| keys.split(' '));
            times.contains(&time.millis) && keys.chain(draft.property(UNIQ_KEY)).any(|it| it == key)
        };
        let found = Vec::from_iter(self.store.messages(|it| it == topic).filter(matches));
        let Some(last) = found.last() else {
            return Err(Refusal::new(QUERY_NOT_FOUND, "no message has that key in that time"));
        };
        let mut body = BytesMut::new();
        found[found.len().saturating_sub(most)..].iter().for_each(|it| it.encode(&mut body));
        Ok((success().with("indexLastUpdateTimestamp", last.time.millis))
            .with("indexLastUpdatePhyoffset", last.log_offset)
            .with_body(body))
    }

    pub(super) fn topic_readers(&self, request: &Request) -> Answer {
        let topic: String = request.required("topic")?;
        let online = self.online.iter().filter(|(_, it)| it.subscriptions.contains_key(&topic));
        let stored = self.offsets.all().filter(|(_, queue, _)| queue.0 == topic);
        let groups = online.map(|(group, _)| group.as_str()).chain(stored.map(|(group, ..)| group));
        success_with(&json!({ "groupList": BTreeSet::from_iter(groups) }))
    }
}
