//! The two ways into a group's retry and dead-letter topics: a send-back and a plain send.

use super::Broker;
use crate::embedded::clock::Now;
use crate::embedded::request::{Answer, Refusal, Request, success};
use crate::embedded::state::message::Draft;
use crate::protocol::properties::{DELAY, ORIGIN_MESSAGE_ID, RETRY_TOPIC, WAIT};
use crate::protocol::response::{NO_PERMISSION, SYSTEM_ERROR};
use crate::protocol::{RETRY_PREFIX, SubscriptionGroup, dead_letter_topic, offset_id, retry_topic};

/// The level of a first retry, where the consumer names none.
const FIRST_LEVEL: i32 = 3;

pub(super) fn retry_queues(group: &SubscriptionGroup) -> u32 {
    u32::try_from(group.retry_queue_nums).unwrap_or(0)
}

impl Broker {
    pub(super) fn send_back(&mut self, request: &Request) -> Answer {
        let group: String = request.required("group")?;
        let level: i32 = request.required("delayLevel")?;
        let settings = self.ensure_group(&group)?;
        let limit = request.optional("maxReconsumeTimes")?.unwrap_or(settings.retry_max_times);
        let queues = retry_queues(settings);
        self.require_writable()?;
        if queues == 0 {
            // The message is lost, and the consumer is not told.
            return Ok(success());
        }
        let topic = retry_topic(&group);
        if !self.ensure_topic(&topic, queues).is_writable() {
            let remark = format_args!("the topic[{topic}] sending message is forbidden");
            return Err(Refusal::new(NO_PERMISSION, remark));
        }

        let stored = self.stored_message(request)?;
        let original = &stored.draft;
        let id = offset_id(self.address, stored.log_offset);
        let failures = original.reconsume_times;
        let mut draft = Draft {
            reconsume_times: failures.wrapping_add(1),
            is_unsafe: self.unsafe_code().is_some(),
            ..original.clone()
        };
        draft.set([
            (RETRY_TOPIC, original.property(RETRY_TOPIC).unwrap_or(&original.queue.0)),
            (ORIGIN_MESSAGE_ID, original.property(ORIGIN_MESSAGE_ID).unwrap_or(&id)),
            (WAIT, "false"),
        ]);
        if failures >= limit || level < 0 {
            // The field is optional, but without it 5.5.0 fails while counting the dead letter.
            request.required::<String>("originTopic")?;
            self.readdress_as_dead_letter(&mut draft, &group, "0");
        } else {
            let level = if level == 0 { failures.saturating_add(FIRST_LEVEL) } else { level };
            draft.set([(DELAY, level.to_string().as_str())]);
            draft.queue = (topic, self.random.u32(..queues));
        }
        let too_large =
            |_| Refusal::new(SYSTEM_ERROR, "the message is too large to be stored again");
        self.put(draft, request.now).map(|_| success()).map_err(too_large)
    }

    /// Makes a dead letter of a send to a retry topic that is past its limit, or whose group holds
    /// any lock on this broker.
    pub(super) fn divert_retry(
        &mut self,
        draft: &mut Draft,
        limit: Option<i32>,
        now: Now,
    ) -> Result<(), Refusal> {
        let Some(group) = draft.queue.0.strip_prefix(RETRY_PREFIX).map(str::to_owned) else {
            return Ok(());
        };
        let limit = limit.unwrap_or(self.ensure_group(&group)?.retry_max_times);
        if self.settings.is_version_4 {
            // 4.9 has no rule about locks, and a dead letter waits for the delay that it names.
            if draft.reconsume_times >= limit {
                let delay = draft.property(DELAY).unwrap_or_default().to_owned();
                self.readdress_as_dead_letter(draft, &group, &delay);
            }
        } else if draft.reconsume_times > limit || self.locks.any_held_by(&group, now.instant) {
            self.readdress_as_dead_letter(draft, &group, "-1");
        }
        Ok(())
    }

    /// The two ways leave different values in `DELAY`. Neither delays the dead letter.
    fn readdress_as_dead_letter(&mut self, draft: &mut Draft, group: &str, delay: &str) {
        draft.queue = (dead_letter_topic(group), 0);
        draft.set([(DELAY, delay)]);
        self.ensure_topic(&draft.queue.0, 1);
    }
}
