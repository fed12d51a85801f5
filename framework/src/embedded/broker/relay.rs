//! Requests that a broker passes on to a member or a producer, whose answer it passes back.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Broker;
use crate::embedded::clock::Now;
use crate::embedded::request::{ConnectionId, Output, Refusal, Request, success_with};
use crate::protocol::{
    DEFAULT_TOPIC, Frame, GroupStatus, MemberStatus, json, properties, request, response,
};

const PATIENCE: Duration = Duration::from_secs(10);
const MEMBER_TIMED_OUT: i32 = 207;

#[derive(Default)]
pub(super) struct Relayed {
    last_opaque: i32,
    /// By the member's connection and the number under which it was asked.
    waiting: BTreeMap<(ConnectionId, i32), Request>,
    censuses: Vec<Census>,
}

/// A request for the offsets of all members.
struct Census {
    request: Request,
    /// The ids of the members that have yet to answer.
    awaited: BTreeMap<(ConnectionId, i32), String>,
    status: GroupStatus,
}

impl Broker {
    /// Sends `question` to the member that `request` names.
    pub(super) fn ask_member(&mut self, request: &Request, question: Frame) -> Result<(), Refusal> {
        let (group, id): (String, String) =
            (request.required("consumerGroup")?, request.required("clientId")?);
        let mut members = self.online.get(&group).into_iter().flat_map(|it| &it.connections);
        let Some((&member, _)) = members.find(|(_, member)| member.client.client_id == id) else {
            let remark = format_args!("the member {id:?} of {group:?} is not online");
            return Err(Refusal::new(response::SYSTEM_ERROR, remark));
        };
        self.pass_on(request, member, question);
        Ok(())
    }

    fn pass_on(&mut self, request: &Request, to: ConnectionId, mut question: Frame) {
        self.relayed.last_opaque = self.relayed.last_opaque.wrapping_add(1);
        question.opaque = self.relayed.last_opaque;
        self.relayed.waiting.insert((to, question.opaque), request.clone());
        self.outputs.push(Output::Send(to, question));
    }

    /// Stores a reply, and passes it on to the producer that it names.
    pub(super) fn push_reply(&mut self, request: &Request) -> Result<(), Refusal> {
        let draft = self.read_draft(request)?;
        if self.check_size(&draft).is_ok() {
            self.append(draft.clone(), request.now);
        }
        let id = draft.property(properties::REPLY_TO_CLIENT).unwrap_or_default();
        let asker = self.producers.find(id).ok_or_else(|| {
            // Clients know this refusal by Apache's first words.
            let remark = format_args!("push reply message fail: the client {id:?} is not online");
            Refusal::new(response::SYSTEM_ERROR, remark)
        })?;
        let push = Frame::request(request::PUSH_REPLY)
            .with("producerGroup", request.frame.field("a").unwrap_or("unnamed"))
            .with("topic", &draft.queue.0)
            .with("defaultTopic", DEFAULT_TOPIC)
            .with("defaultTopicQueueNums", 1)
            .with("queueId", draft.queue.1)
            .with("sysFlag", draft.sys_flag)
            .with("bornTimestamp", draft.born_millis)
            .with("flag", draft.flag)
            .with("properties", &draft.properties)
            .with("bornHost", draft.born_host)
            .with("storeHost", self.address)
            .with("storeTimestamp", self.local(request.now).millis)
            .with_body(draft.body);
        self.pass_on(request, asker, push);
        Ok(())
    }

    /// Passes the request on with the message whose offset id it gives.
    pub(super) fn deliver_directly(&mut self, request: &Request) -> Result<(), Refusal> {
        let id: String = request.required("msgId")?;
        let digits = id.len().checked_sub(16).and_then(|start| id.get(start..));
        let offset = digits.and_then(|digits| i64::from_str_radix(digits, 16).ok());
        let stored = offset.and_then(|offset| self.store.at(offset)).ok_or_else(|| {
            Refusal::new(response::SYSTEM_ERROR, format_args!("no message has the id {id:?}"))
        })?;
        let mut body = bytes::BytesMut::new();
        stored.encode(&mut body);
        let question = request.frame.clone().with("brokerName", &self.name).with_body(body);
        self.ask_member(request, question)
    }

    pub(super) fn ask_for_offsets(&mut self, request: &Request) -> Result<(), Refusal> {
        let (group, topic): (String, String) =
            (request.required("group")?, request.required("topic")?);
        let members = self.members(&group, response::SYSTEM_ERROR)?.connections.iter();
        let members: Vec<_> =
            members.map(|(at, member)| (*at, member.client.client_id.clone())).collect();
        let mut question =
            Frame::request(request::CONSUMER_STATUS).with("group", group).with("topic", topic);
        self.relayed.last_opaque = self.relayed.last_opaque.wrapping_add(1);
        question.opaque = self.relayed.last_opaque;
        self.outputs.extend(members.iter().map(|(at, _)| Output::Send(*at, question.clone())));
        let awaited = members.into_iter().map(|(at, id)| ((at, question.opaque), id)).collect();
        self.relayed.censuses.push(Census {
            request: request.clone(),
            awaited,
            status: GroupStatus::default(),
        });
        Ok(())
    }

    fn end_censuses(&mut self, is_over: impl Fn(&Census) -> bool) {
        for census in self.relayed.censuses.extract_if(.., |census| is_over(census)) {
            self.outputs.extend(census.request.reply(success_with(&census.status)));
        }
    }

    pub fn take_answer(&mut self, member: ConnectionId, answer: Frame) {
        for census in &mut self.relayed.censuses {
            if let Some(id) = census.awaited.remove(&(member, answer.opaque))
                && let Ok(MemberStatus { offsets }) = json::parse(&answer.body)
            {
                census.status.members.insert(id, offsets);
            }
        }
        self.end_censuses(|census| census.awaited.is_empty());
        if let Some(request) = self.relayed.waiting.remove(&(member, answer.opaque)) {
            let answer = match request.frame.code {
                request::SEND_REPLY_V1 | request::SEND_REPLY => {
                    answer.with("msgId", 0).with("queueId", 0).with("queueOffset", 0)
                }
                _ => answer,
            };
            self.outputs.extend(request.reply(Ok(answer)));
        }
    }

    pub(super) fn expire_questions(&mut self, now: Now) {
        self.end_censuses(|census| now.instant - census.request.now.instant >= PATIENCE);
        let overdue = |_: &_, request: &mut Request| now.instant - request.now.instant >= PATIENCE;
        for (_, request) in self.relayed.waiting.extract_if(.., overdue) {
            let refusal = Refusal::new(MEMBER_TIMED_OUT, "the member did not answer");
            self.outputs.extend(request.reply(Err(refusal)));
        }
    }
}
