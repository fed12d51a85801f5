//! The figures that `mqadmin` shows for a broker, a topic and a group.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Broker, queues_of};
use crate::embedded::request::{Answer, Request, success_with};
use crate::protocol::OffsetTable;

impl Broker {
    pub(super) fn runtime_info(&self, request: &Request) -> Answer {
        let seconds = (request.now.instant - self.booted.instant).as_secs();
        let (days, hours) = (seconds / 86_400, seconds / 3600 % 24);
        let (minutes, seconds) = (seconds / 60 % 60, seconds % 60);
        let runtime =
            format!("[ {days} days, {hours} hours, {minutes} minutes, {seconds} seconds ]");
        let booted = self.local(self.booted).millis.to_string();
        success_with(&json!({ "table": { "bootTimestamp": booted, "runtime": runtime } }))
    }

    pub(super) fn topic_stats(&self, request: &Request) -> Answer {
        let name: String = request.required("topic")?;
        let topic = self.topic(&name)?;
        let count = if self.settings.is_version_4 { topic.write_queues } else { topic.queues() };
        let rows = queues_of(&name, count).map(|queue| {
            let (start, end) = (self.store.start(&queue), self.store.end(&queue));
            let last = self.store.time_before(&queue, end);
            let row = json!({ "lastUpdateTimestamp": last, "maxOffset": end, "minOffset": start });
            (self.public_name(&queue), row)
        });
        success_with(&OffsetTable { offsets: rows.collect() })
    }

    pub(super) fn consume_stats(&self, request: &Request) -> Answer {
        let group: String = request.required("consumerGroup")?;
        let mut topics: BTreeSet<&str> = match request.frame.field("topic") {
            Some(topic) => [topic].into(),
            None => (self.offsets.all())
                .filter_map(|(owner, (topic, _), _)| (owner == group).then_some(topic.as_str()))
                .collect(),
        };
        if let Some(members) = self.online.get(&group).filter(|it| !it.subscriptions.is_empty()) {
            topics.retain(|topic| members.subscriptions.contains_key(*topic));
        }
        let queues = (topics.into_iter())
            .flat_map(|name| queues_of(name, self.topics.get(name).map_or(0, |it| it.read_queues)));
        let rows = queues.map(|queue| {
            let committed = self.offsets.committed(&group, &queue).unwrap_or(0).max(0);
            let row = json!({
                "brokerOffset": self.store.end(&queue),
                "consumerOffset": committed,
                "lastTimestamp": self.store.time_before(&queue, committed),
                "pullOffset": self.offsets.pulled(&group, &queue).max(committed),
            });
            (self.public_name(&queue), row)
        });
        success_with(&OffsetTable { offsets: rows.collect() })
    }
}
