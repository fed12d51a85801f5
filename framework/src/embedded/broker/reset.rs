//! Resetting a group's offsets, on the broker or through the group's members.

use super::{Broker, queues_of};
use crate::embedded::request::{Answer, Refusal, Request, success_with};
use crate::embedded::state::QueueKey;
use crate::protocol::response::{CONSUMER_NOT_ONLINE, SYSTEM_ERROR};
use crate::protocol::{Frame, OffsetTable, json, request};

struct Reset {
    group: String,
    topic: String,
    /// Negative for the end of each queue.
    millis: i64,
}

impl Broker {
    pub(super) fn reset_offsets(&mut self, request: &Request) -> Answer {
        let reset = Reset {
            group: request.required("group")?,
            topic: request.required("topic")?,
            millis: request.required("timestamp")?,
        };
        let table = if self.settings.server_side_reset {
            self.reset_here(&reset, request.optional("queueId")?, request.optional("offset")?)
        } else {
            self.reset_through_members(&reset, request.optional("isForce")? == Some(true))
        };
        success_with(&table?)
    }

    /// Wakes no held pull: the next pull to run, whoever sent it, is the only one to be told.
    fn reset_here(
        &mut self,
        reset: &Reset,
        only_queue: Option<i32>,
        exact_offset: Option<i64>,
    ) -> Result<OffsetTable, Refusal> {
        let topic = self.topic(&reset.topic)?;
        self.require_group(&reset.group)?;
        let (queues, exact_offset) = match only_queue.and_then(|id| u32::try_from(id).ok()) {
            Some(id) => (vec![(reset.topic.clone(), id)], exact_offset.filter(|it| *it != -1)),
            None => (queues_of(&reset.topic, topic.read_queues).collect(), None),
        };
        let mut table = OffsetTable::default();
        for queue in queues {
            let offset = exact_offset.unwrap_or_else(|| self.offset_at(&queue, reset.millis));
            let (start, end) = (self.store.start(&queue), self.store.end(&queue));
            // A real broker, too, allows one past the end.
            if !(start..=end + 1).contains(&offset) {
                let remark =
                    format_args!("the offset {offset} is outside the queue's {start} to {end}");
                return Err(Refusal::new(SYSTEM_ERROR, remark));
            }
            self.offsets.reset(&reset.group, &queue, offset);
            table.offsets.insert(self.public_name(&queue), offset);
        }
        Ok(table)
    }

    /// Stores nothing: the members commit the new offsets.
    fn reset_through_members(
        &mut self,
        reset: &Reset,
        force: bool,
    ) -> Result<OffsetTable, Refusal> {
        let Reset { group, topic, millis } = reset;
        let mut table = OffsetTable::default();
        for queue in queues_of(topic, self.topic(topic)?.write_queues) {
            let Some(stored) = self.offsets.committed(group, &queue) else {
                let remark = format_args!("{group:?} has no offset for queue {}", queue.1);
                return Err(Refusal::new(SYSTEM_ERROR, remark));
            };
            let found = self.offset_at(&queue, *millis);
            let offset = if force { found } else { found.min(stored) };
            table.offsets.insert(self.public_name(&queue), offset);
        }
        self.members(group, CONSUMER_NOT_ONLINE)?;
        let order = (Frame::request(request::RESET_CLIENT_OFFSET)
            .with("topic", topic)
            .with("group", group))
        .with("timestamp", millis)
        // A real broker does not pass the flag on either.
        .with("isForce", false)
        .with_body(json::write(&table));
        self.tell_members(group, &order);
        Ok(table)
    }

    fn offset_at(&self, queue: &QueueKey, millis: i64) -> i64 {
        if millis < 0 { self.store.end(queue) } else { self.offset_for_time(queue, millis) }
    }
}
