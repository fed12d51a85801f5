//! A topic's settings on one broker. The request that changes one of them overwrites them all.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Client;
use super::error::RequestError;
use super::routes::Role;
use crate::protocol::{DEFAULT_TOPIC, Frame, PERM_READ, PERM_WRITE, request, response};

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct TopicSettings {
    pub read_queue_nums: i32,
    pub write_queue_nums: i32,
    pub perm: i32,
    pub topic_filter_type: String,
    pub topic_sys_flag: i32,
    pub order: bool,
    /// 5.x only. A broker keeps those that a request does not name.
    pub attributes: BTreeMap<String, String>,
}

impl Default for TopicSettings {
    fn default() -> Self {
        Self {
            read_queue_nums: 0,
            write_queue_nums: 0,
            perm: PERM_READ | PERM_WRITE,
            topic_filter_type: "SINGLE_TAG".to_owned(),
            topic_sys_flag: 0,
            order: false,
            attributes: BTreeMap::new(),
        }
    }
}

impl Client {
    /// `None` if the broker does not have the topic.
    ///
    /// A route will not do: it lacks some settings, may be old, and shows a read-only broker's
    /// permission in place of the topic's.
    pub(super) async fn topic_settings(
        &self,
        broker: &str,
        topic: &str,
    ) -> Result<Option<TopicSettings>, RequestError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct AllTopics {
            topic_config_table: BTreeMap<String, TopicSettings>,
        }

        let ask = |code| {
            self.call_broker(broker, Role::Master, Frame::request(code).with("topic", topic))
        };
        let stats = ask(request::TOPIC_STATS).await?.accept(&[response::TOPIC_NOT_EXIST])?;
        if stats.frame.code == response::TOPIC_NOT_EXIST {
            Ok(None)
        } else if stats.frame.is_from_version_4() {
            // A 4.x broker has no request for the settings of one topic.
            let mut all: AllTopics = ask(request::ALL_TOPIC_CONFIGS).await?.success()?.body()?;
            Ok(all.topic_config_table.remove(topic))
        } else {
            ask(request::TOPIC_CONFIG).await?.success()?.body().map(Some)
        }
    }

    pub(super) async fn set_topic_settings(
        &self,
        broker: &str,
        topic: &str,
        settings: &TopicSettings,
    ) -> Result<(), RequestError> {
        let attributes = settings.attributes.iter().map(|(name, value)| format!("+{name}={value}"));
        let request = Frame::request(request::CREATE_TOPIC)
            .with("topic", topic)
            .with("defaultTopic", DEFAULT_TOPIC)
            .with("readQueueNums", settings.read_queue_nums)
            .with("writeQueueNums", settings.write_queue_nums)
            .with("perm", settings.perm)
            .with("topicFilterType", &settings.topic_filter_type)
            .with("topicSysFlag", settings.topic_sys_flag)
            .with("order", settings.order)
            .with("attributes", Vec::from_iter(attributes).join(","));
        self.call_broker(broker, Role::Master, request).await?.success().map(drop)
    }
}
