//! Requests that a broker passes on to a member, whose answer it passes back.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Broker;
use crate::embedded::clock::Now;
use crate::embedded::request::{ConnectionId, Output, Refusal, Request};
use crate::protocol::{Frame, response};

const PATIENCE: Duration = Duration::from_secs(10);
const MEMBER_TIMED_OUT: i32 = 207;

#[derive(Default)]
pub(super) struct Relayed {
    last_opaque: i32,
    /// By the member's connection and the number under which it was asked.
    waiting: BTreeMap<(ConnectionId, i32), Request>,
}

impl Broker {
    /// Sends `question` to the member that `request` names.
    pub(super) fn ask_member(
        &mut self,
        request: &Request,
        mut question: Frame,
    ) -> Result<(), Refusal> {
        let (group, id): (String, String) =
            (request.required("consumerGroup")?, request.required("clientId")?);
        let mut members = self.online.get(&group).into_iter().flat_map(|it| &it.connections);
        let Some((&member, _)) = members.find(|(_, member)| member.client.client_id == id) else {
            let remark = format_args!("the member {id:?} of {group:?} is not online");
            return Err(Refusal::new(response::SYSTEM_ERROR, remark));
        };
        self.relayed.last_opaque = self.relayed.last_opaque.wrapping_add(1);
        question.opaque = self.relayed.last_opaque;
        self.relayed.waiting.insert((member, question.opaque), request.clone());
        self.outputs.push(Output::Send(member, question));
        Ok(())
    }

    pub fn take_answer(&mut self, member: ConnectionId, answer: Frame) {
        if let Some(request) = self.relayed.waiting.remove(&(member, answer.opaque)) {
            self.outputs.extend(request.reply(Ok(answer)));
        }
    }

    pub(super) fn expire_questions(&mut self, now: Now) {
        let overdue = |_: &_, request: &mut Request| now.instant - request.now.instant >= PATIENCE;
        for (_, request) in self.relayed.waiting.extract_if(.., overdue) {
            let refusal = Refusal::new(MEMBER_TIMED_OUT, "the member did not answer");
            self.outputs.extend(request.reply(Err(refusal)));
        }
    }
}
