//! Reading and storing a group's offsets, and finding a queue's.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Broker;
use crate::embedded::request::{Answer, BareKeys, Refusal, Request, success, success_with};
use crate::embedded::state::QueueKey;
use crate::protocol::response::QUERY_NOT_FOUND;

impl Broker {
    pub(super) fn query_offset(&self, request: &Request) -> Answer {
        let group: String = request.required("consumerGroup")?;
        let queue = named_queue(request)?;
        // A queue counts as young while its first message is in memory, so here until that expires.
        let zero_will_do = self.store.start(&queue) == 0
            && (self.settings.is_version_4
                || (self.store.end(&queue) > 0
                    && request.optional("setZeroIfNotFound")? != Some(false)));
        let stored = self.offsets.committed(&group, &queue).filter(|offset| *offset >= 0);
        match stored.or(zero_will_do.then_some(0)) {
            Some(offset) => offset_reply(offset),
            None => Err(Refusal::new(QUERY_NOT_FOUND, "the group has no offset for this queue")),
        }
    }

    pub(super) fn update_offset(&mut self, request: &Request) -> Answer {
        let group: String = request.required("consumerGroup")?;
        let queue = named_queue(request)?;
        if !self.settings.is_version_4 {
            self.require_group(&group)?;
            self.topic(&queue.0)?;
        }
        self.offsets.commit(&group, &queue, request.required("commitOffset")?);
        Ok(success())
    }

    pub(super) fn all_offsets(&self) -> Answer {
        #[derive(Default, Serialize)]
        struct All {
            #[serde(rename = "offsetTable")]
            table: BTreeMap<String, BareKeys<i64>>,
        }

        let mut all = All::default();
        for (group, (topic, id), offset) in self.offsets.all() {
            all.table.entry(format!("{topic}@{group}")).or_default().0.insert(*id, offset);
        }
        success_with(&all)
    }

    pub(super) fn search_offset(&self, request: &Request) -> Answer {
        let (queue, millis) = (named_queue(request)?, request.required::<i64>("timestamp")?);
        let boundary = request.frame.field("boundaryType").unwrap_or_default();
        offset_reply(if !self.settings.is_version_4 && boundary.eq_ignore_ascii_case("upper") {
            (self.store.first_since(&queue, millis.saturating_add(1)) - 1)
                .max(self.store.start(&queue))
        } else {
            self.offset_for_time(&queue, millis)
        })
    }

    pub(super) fn offset_for_time(&self, queue: &QueueKey, millis: i64) -> i64 {
        if self.settings.is_version_4 {
            self.store.nearest_to(queue, millis)
        } else {
            self.store.first_since(queue, millis)
        }
    }

    pub(super) fn max_offset(&self, request: &Request) -> Answer {
        offset_reply(self.store.end(&named_queue(request)?))
    }

    pub(super) fn min_offset(&self, request: &Request) -> Answer {
        offset_reply(self.store.start(&named_queue(request)?))
    }

    pub(super) fn earliest_store_time(&self, request: &Request) -> Answer {
        let queue = named_queue(request)?;
        let time = self.store.time_at(&queue, self.store.start(&queue));
        Ok(success().with("timestamp", time.unwrap_or(-1)))
    }
}

/// The queue need not exist.
fn named_queue(request: &Request) -> Result<QueueKey, Refusal> {
    Ok((request.required("topic")?, request.required("queueId")?))
}

fn offset_reply(offset: i64) -> Answer {
    Ok(success().with("offset", offset))
}
