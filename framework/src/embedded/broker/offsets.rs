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
        // A queue counts as young while its first message is in memory, which here is for ever.
        let young = self.store.end(&queue) > 0;
        let zero_will_do = young && request.optional("setZeroIfNotFound")? != Some(false);
        let stored = self.offsets.committed(&group, &queue).filter(|offset| *offset >= 0);
        match stored.or(zero_will_do.then_some(0)) {
            Some(offset) => offset_reply(offset),
            None => Err(Refusal::new(QUERY_NOT_FOUND, "the group has no offset for this queue")),
        }
    }

    pub(super) fn update_offset(&mut self, request: &Request) -> Answer {
        let group: String = request.required("consumerGroup")?;
        let queue = named_queue(request)?;
        self.require_group(&group)?;
        self.topic(&queue.0)?;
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
        offset_reply(if boundary.eq_ignore_ascii_case("upper") {
            (self.store.first_since(&queue, millis.saturating_add(1)) - 1).max(0)
        } else {
            self.store.first_since(&queue, millis)
        })
    }

    pub(super) fn max_offset(&self, request: &Request) -> Answer {
        offset_reply(self.store.end(&named_queue(request)?))
    }
}

/// No message is ever deleted.
pub(super) fn min_offset(request: &Request) -> Answer {
    named_queue(request).and(offset_reply(0))
}

/// The queue need not exist.
fn named_queue(request: &Request) -> Result<QueueKey, Refusal> {
    Ok((request.required("topic")?, request.required("queueId")?))
}

fn offset_reply(offset: i64) -> Answer {
    Ok(success().with("offset", offset))
}
