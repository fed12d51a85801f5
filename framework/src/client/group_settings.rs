//! A group's settings on one broker. The request that changes one of them overwrites them all.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Client;
use super::error::RequestError;
use super::routes::Role;
use crate::protocol::{Frame, json, request, response, retry_topic};

/// Every release adds fields, so they are passed back as they came.
#[derive(Clone, Deserialize)]
pub(crate) struct StoredGroup(Map<String, Value>);

impl StoredGroup {
    pub fn is_consume_enabled(&self) -> bool {
        self.0.get("consumeEnable") != Some(&false.into())
    }

    /// A request lists only the attributes to add. The broker keeps the others.
    fn request(&self, is_enabled: bool, added: Map<String, Value>) -> Frame {
        let mut settings = self.0.clone();
        settings.insert("consumeEnable".into(), is_enabled.into());
        settings.entry("attributes").and_modify(|all| *all = added.into());
        Frame::request(request::CREATE_GROUP).with_body(json::write(&settings))
    }
}

impl Client {
    /// Sets `consumeEnable` on the master that has stored these settings.
    pub async fn set_consume_enable(
        &self,
        stored: &StoredGroup,
        broker: &str,
        is_enabled: bool,
    ) -> Result<(), RequestError> {
        let request = stored.request(is_enabled, Map::new());
        self.call_broker(broker, Role::Master, request).await?.success().map(drop)
    }

    /// Creates the group with the settings that another broker has stored, but paused.
    pub async fn create_paused_group(
        &self,
        stored: &StoredGroup,
        broker: &str,
    ) -> Result<(), RequestError> {
        let attributes =
            stored.0.get("attributes").and_then(Value::as_object).into_iter().flatten();
        let added = attributes.map(|(key, value)| (format!("+{key}"), value.clone())).collect();
        self.call_broker(broker, Role::Master, stored.request(false, added))
            .await?
            .success()
            .map(drop)
    }

    /// `None` if the master does not have the group, which is then not created.
    pub async fn stored_group(
        &self,
        group: &str,
        broker: &str,
    ) -> Result<Option<StoredGroup>, RequestError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct AllGroups {
            subscription_group_table: BTreeMap<String, StoredGroup>,
        }

        let ask = |request| self.call_broker(broker, Role::Master, request);
        let retries = Frame::request(request::TOPIC_STATS).with("topic", retry_topic(group));
        let retries = ask(retries).await?.accept(&[response::TOPIC_NOT_EXIST])?.frame;
        // 4.x has no request for one group, and that of 5.x creates a group that is missing. A
        // retry topic shows that it is not.
        if retries.code == response::TOPIC_NOT_EXIST || retries.is_from_version_4() {
            let reply = ask(Frame::request(request::ALL_GROUP_CONFIGS)).await?.success()?;
            return Ok(reply.body::<AllGroups>()?.subscription_group_table.remove(group));
        }
        let reply = ask(Frame::request(request::GROUP_CONFIG).with("group", group)).await?;
        match reply.frame.code {
            response::SUBSCRIPTION_GROUP_NOT_EXIST => Ok(None),
            _ => reply.success()?.body().map(Some),
        }
    }
}
