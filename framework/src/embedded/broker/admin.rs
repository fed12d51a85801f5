//! Creating, reading and deleting topics and groups, and looking up one message.

use std::collections::BTreeMap;

use bytes::BytesMut;
use rocketmq_actors_syntax::{check_group, check_topic};
use serde_json::{Value, json};

use super::Broker;
use super::retry::retry_queues;
use crate::embedded::request::{Answer, Refusal, Request, success, success_with};
use crate::embedded::state::message::Stored;
use crate::embedded::state::topics::{MAX_QUEUES, Topic, is_system_topic};
use crate::protocol::response::{INVALID_PARAMETER, SYSTEM_ERROR};
use crate::protocol::{SubscriptionGroup, SubscriptionGroups};

const MESSAGE_TYPES: [&str; 5] = ["NORMAL", "FIFO", "DELAY", "TRANSACTION", "MIXED"];

impl Broker {
    pub(super) fn create_topic(&mut self, request: &Request) -> Answer {
        let name: String = request.required("topic")?;
        let attributes = request.frame.field("attributes").filter(|_| !self.settings.is_version_4);
        let attributes = || attributes.unwrap_or_default().split(',');
        let compacts = attributes().any(|it| it == "+cleanup.policy=COMPACTION");
        let is_named =
            |name| attributes().any(|it| it.strip_prefix("+message.type=") == Some(name));
        let message_type = MESSAGE_TYPES.into_iter().find(|name| is_named(*name));
        let old = self.topics.get(&name);
        let topic = Topic {
            read_queues: request.required("readQueueNums")?,
            write_queues: request.required("writeQueueNums")?,
            permissions: request.required("perm")?,
            // 4.9 ignores the field.
            is_ordered: request.optional("order")? == Some(true) && !self.settings.is_version_4,
            // An attribute that the request does not name is kept.
            is_compacted: compacts || old.is_some_and(|it| it.is_compacted),
            message_type: message_type.or(old.and_then(|it| it.message_type)),
        };
        check_topic(&name).map_err(|cause| Refusal::new(INVALID_PARAMETER, cause))?;
        refuse_system_topic(&name)?;
        check_queue_count(topic.queues())?;
        self.set_topic(&name, topic);
        Ok(success())
    }

    /// The topic's route, its held pulls and its delayed messages stay.
    pub(super) fn delete_topic(&mut self, request: &Request) -> Answer {
        let name: String = request.required("topic")?;
        refuse_system_topic(&name)?;
        self.topics.remove(&name);
        self.store.delete_topic(&name);
        if !self.settings.is_version_4 {
            self.offsets.delete_topic(&name);
        }
        Ok(success())
    }

    pub(super) fn topic_settings(&self, request: &Request) -> Answer {
        let name: String = request.required("topic")?;
        success_with(&describe(&name, &self.topic(&name)?))
    }

    pub(super) fn all_topic_settings(&self) -> Answer {
        let all = self.topics.iter().map(|(name, topic)| (name, describe(name, topic)));
        success_with(&json!({ "topicConfigTable": BTreeMap::from_iter(all) }))
    }

    /// The group's members, locks and retry topic stay.
    pub(super) fn delete_group(&mut self, request: &Request) -> Answer {
        let name: String = request.required("groupName")?;
        let with_offsets = if self.settings.is_version_4 { "removeOffset" } else { "cleanOffset" };
        let deletes_offsets = request.optional(with_offsets)? == Some(true);
        self.groups.remove(&name);
        if deletes_offsets {
            self.offsets.delete_group(&name);
        } else if !self.settings.is_version_4 {
            // 5.5.0 then looks the group up, which creates it again with the default settings.
            let _ = self.ensure_group(&name);
        }
        Ok(success())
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
        success_with(&SubscriptionGroups { groups: self.groups.clone() })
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

fn describe(name: &str, topic: &Topic) -> Value {
    let policy = topic.is_compacted.then_some(("cleanup.policy", "COMPACTION"));
    let message_type = topic.message_type.map(|name| ("message.type", name));
    json!({
        "attributes": BTreeMap::from_iter(policy.into_iter().chain(message_type)),
        "order": topic.is_ordered,
        "perm": topic.permissions,
        "readQueueNums": topic.read_queues,
        "topicFilterType": "SINGLE_TAG",
        "topicName": name,
        "topicSysFlag": 0,
        "writeQueueNums": topic.write_queues,
    })
}

fn refuse_system_topic(name: &str) -> Result<(), Refusal> {
    if is_system_topic(name) {
        return Err(Refusal::new(INVALID_PARAMETER, format_args!("{name:?} is a system topic")));
    }
    Ok(())
}

fn check_queue_count(count: u32) -> Result<(), Refusal> {
    if count <= MAX_QUEUES {
        return Ok(());
    }
    let remark =
        format_args!("the embedded broker allows {MAX_QUEUES} queues a topic, not {count}");
    Err(Refusal::new(INVALID_PARAMETER, remark))
}
