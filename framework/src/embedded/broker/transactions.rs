//! Half messages, their ends, and the checks of those that have none.

use std::collections::BTreeMap;

use bytes::BytesMut;
use tokio::time::Instant;

use super::Broker;
use super::send::Receipt;
use crate::embedded::clock::Now;
use crate::embedded::request::{Answer, Output, Refusal, Request, success};
use crate::embedded::state::message::{Draft, Stored};
use crate::protocol::properties::{
    PRODUCER_GROUP, REAL_QID, REAL_TOPIC, TRAN_MSG, TRANSACTION_CHECK_TIMES, UNIQ_KEY,
};
use crate::protocol::response::SYSTEM_ERROR;
use crate::protocol::{Frame, offset_id, request, sys_flag};

const HALF_TOPIC: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
const GIVEN_UP_TOPIC: &str = "TRANS_CHECK_MAX_TIME_TOPIC";

/// When each half message without an end is checked next, by its commit-log offset.
pub(super) type OpenTransactions = BTreeMap<u64, Instant>;

impl Broker {
    pub(super) fn put_half(&mut self, mut draft: Draft, now: Now) -> Result<Receipt, Refusal> {
        let (topic, id) = std::mem::replace(&mut draft.queue, (HALF_TOPIC.to_owned(), 0));
        draft.set([(REAL_TOPIC, topic.as_str()), (REAL_QID, &id.to_string())]);
        draft.sys_flag &= !sys_flag::TRANSACTION;
        self.check_size(&draft)?;
        let receipt = self.append(draft, now);
        self.open_transactions.insert(receipt.log_offset, now.instant + self.config.first_check);
        Ok(receipt)
    }

    /// As on a real broker, each commit delivers a copy, even after a rollback.
    pub(super) fn end_transaction(&mut self, request: &Request) -> Answer {
        let (group, offset): (String, u64) =
            (request.required("producerGroup")?, request.required("tranStateTableOffset")?);
        let half = self.store.at(request.required("commitLogOffset")?).filter(|half| {
            half.offset == offset && half.draft.property(PRODUCER_GROUP) == Some(&group)
        });
        let (log_offset, mut draft) = half
            .and_then(|half| Some((half.log_offset, in_real_queue(&half.draft)?)))
            .ok_or_else(|| Refusal::new(SYSTEM_ERROR, "the group has no such half message"))?;
        match request.required("commitOrRollback")? {
            sys_flag::COMMITTED => {
                draft.sys_flag |= sys_flag::COMMITTED;
                draft.set([(TRAN_MSG, "")]);
                self.append(draft, request.now);
            }
            sys_flag::ROLLED_BACK => {}
            _ => return Ok(success()),
        }
        self.open_transactions.remove(&log_offset);
        Ok(success())
    }

    pub(super) fn check_transactions(&mut self, now: Now) {
        let due = self.open_transactions.extract_if(.., |_, due| *due <= now.instant);
        for (log_offset, _) in Vec::from_iter(due) {
            let next = now.instant + self.config.check_interval;
            if !self.is_up {
                self.open_transactions.insert(log_offset, next);
                continue;
            }
            let Some(half) = self.store.at(log_offset.cast_signed()) else { continue };
            let mut draft = half.draft.clone();
            let checks = draft.property(TRANSACTION_CHECK_TIMES).and_then(|it| it.parse().ok());
            let checks: u32 = checks.unwrap_or(0);
            if checks >= self.config.most_checks {
                self.ensure_topic(GIVEN_UP_TOPIC, 1);
                self.append(Draft { queue: (GIVEN_UP_TOPIC.to_owned(), 0), ..draft }, now);
                continue;
            }
            // A check stores the message anew, and counts even if no producer is there to ask.
            draft.set([(TRANSACTION_CHECK_TIMES, (checks + 1).to_string().as_str())]);
            let copy = self.append(draft.clone(), now);
            self.open_transactions.insert(copy.log_offset, next);
            self.ask_producer(&draft, copy, now);
        }
    }

    fn ask_producer(&mut self, half: &Draft, Receipt { offset, log_offset }: Receipt, now: Now) {
        let group = half.property(PRODUCER_GROUP).unwrap_or_default();
        let (Some(producer), Some(draft)) = (self.producers.next_of(group), in_real_queue(half))
        else {
            return;
        };
        let id = half.property(UNIQ_KEY).unwrap_or_default();
        let (mut body, time, store_host) = (BytesMut::new(), self.local(now), self.address);
        Stored { draft, offset, log_offset, time, store_host, is_damaged: false }.encode(&mut body);
        let check = Frame::request(request::CHECK_TRANSACTION)
            .with("tranStateTableOffset", offset)
            .with("commitLogOffset", log_offset)
            .with("msgId", id)
            .with("transactionId", id)
            .with("offsetMsgId", offset_id(self.address, log_offset))
            .with_body(body);
        let check =
            if self.settings.is_version_4 { check } else { check.with("bname", &self.name) };
        self.outputs.push(Output::Send(producer, check.one_way()));
    }
}

fn in_real_queue(half: &Draft) -> Option<Draft> {
    let queue = (half.property(REAL_TOPIC)?.to_owned(), half.property(REAL_QID)?.parse().ok()?);
    Some(Draft { queue, ..half.clone() })
}
