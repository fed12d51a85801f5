//! Creating and reading topics and groups, and looking up one message.

use bytes::BytesMut;
use rocketmq_actors_syntax::{check_group, check_topic};
use serde_json::json;

use super::Broker;
use super::retry::retry_queues;
use crate::embedded::request::{Answer, Refusal, Request, success, success_with};
use crate::embedded::state::message::Stored;
use crate::embedded::state::topics::{MAX_QUEUES, Topic, is_system_topic};
use crate::protocol::SubscriptionGroup;
use crate::protocol::response::{INVALID_PARAMETER, SYSTEM_ERROR};

pub(super) const TOPIC_CONFIG: i32 = 351;

impl Broker {
    pub(super) fn create_topic(&mut self, request: &Request) -> Answer {
        let name: String = request.required("topic")?;
        let topic = Topic {
            read_queues: request.required("readQueueNums")?,
            write_queues: request.required("writeQueueNums")?,
            permissions: request.required("perm")?,
        };
        check_topic(&name).map_err(|cause| Refusal::new(INVALID_PARAMETER, cause))?;
        if is_system_topic(&name) {
            return Err(Refusal::new(
                INVALID_PARAMETER,
                format_args!("{name:?} is a system topic"),
            ));
        }
        check_queue_count(topic.queues())?;
        self.topics.insert(name, topic);
        Ok(success())
    }

    pub(super) fn topic_settings(&self, request: &Request) -> Answer {
        let name: String = request.required("topic")?;
        let topic = self.topic(&name)?;
        success_with(&json!({
            "attributes": {},
            "order": false,
            "perm": topic.permissions,
            "readQueueNums": topic.read_queues,
            "topicFilterType": "SINGLE_TAG",
            "topicName": name,
            "topicSysFlag": 0,
            "writeQueueNums": topic.write_queues,
        }))
    }

    pub(super) fn create_group(&mut self, request: &Request) -> Answer {
        let group: SubscriptionGroup = request.body()?;
        check_group(&group.group_name).map_err(|cause| Refusal::new(INVALID_PARAMETER, cause))?;
        check_queue_count(retry_queues(&group))?;
        self.groups.insert(group.group_name.clone(), group);
        Ok(success())
    }

    /// Asking creates the group, as on a real broker.
    pub(super) fn group_settings(&mut self, request: &Request) -> Answer {
        success_with(self.ensure_group(&request.required::<String>("group")?)?)
    }

    pub(super) fn all_group_settings(&self) -> Answer {
        success_with(&json!({ "subscriptionGroupTable": self.groups }))
    }

    pub(super) fn view_message(&self, request: &Request) -> Answer {
        let mut body = BytesMut::new();
        self.stored_message(request)?.encode(&mut body);
        Ok(success().with_body(body))
    }

    /// The message at the commit-log offset that the request names.
    pub(super) fn stored_message(&self, request: &Request) -> Result<&Stored, Refusal> {
        let offset = request.required("offset")?;
        self.store.at(offset).ok_or_else(|| {
            Refusal::new(
                SYSTEM_ERROR,
                format_args!("no message starts at commit-log offset {offset}"),
            )
        })
    }
}

fn check_queue_count(count: u32) -> Result<(), Refusal> {
    if count <= MAX_QUEUES {
        return Ok(());
    }
    let remark =
        format_args!("the embedded broker allows {MAX_QUEUES} queues a topic, not {count}");
    Err(Refusal::new(INVALID_PARAMETER, remark))
}
