//! A group's settings on one broker. The request that changes one of them overwrites them all.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Client;
use super::error::RequestError;
use super::routes::Role;
use crate::protocol::{Frame, json, request, response, retry_topic};

/// Every release adds fields, so they are passed back as they came.
type Settings = Map<String, Value>;

impl Client {
    /// Sets the group's `consumeEnable` on the master, and gives what it was before.
    ///
    /// `None` if the broker does not have the group, which is then not created.
    pub async fn set_consume_enable(
        &self,
        group: &str,
        broker: &str,
        is_enabled: bool,
    ) -> Result<Option<bool>, RequestError> {
        let Some(mut settings) = self.group_settings(group, broker).await? else { return Ok(None) };
        let was_enabled = settings.insert("consumeEnable".into(), is_enabled.into());
        let was_enabled = was_enabled != Some(false.into());
        if was_enabled != is_enabled {
            // A request lists only changes to the attributes, and the broker keeps the others.
            settings.entry("attributes").and_modify(|all| *all = Map::new().into());
            let request = Frame::request(request::CREATE_GROUP).with_body(json::write(&settings));
            self.call_broker(broker, Role::Master, request).await?.success()?;
        }
        Ok(Some(was_enabled))
    }

    async fn group_settings(
        &self,
        group: &str,
        broker: &str,
    ) -> Result<Option<Settings>, RequestError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct AllGroups {
            subscription_group_table: BTreeMap<String, Settings>,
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
