//! Groups, their members and what they subscribe to.

use std::collections::{BTreeMap, BTreeSet};

use rocketmq_actors_syntax::TagExpression;
use serde::{Deserialize, Serialize};

use crate::protocol::tag_code;

/// Makes the connection that it is sent on a member of these groups.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    #[serde(rename = "clientID")]
    pub(crate) client_id: String,
    #[serde(rename = "producerDataSet", default)]
    pub(crate) producers: Vec<ProducerData>,
    #[serde(rename = "consumerDataSet", default)]
    pub(crate) consumers: Vec<ConsumerData>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProducerData {
    #[serde(rename = "groupName")]
    pub(crate) group: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ConsumerData {
    #[serde(rename = "groupName")]
    pub(crate) group: String,
    #[serde(rename = "consumeType")]
    pub(crate) consume_type: ConsumeType,
    #[serde(rename = "messageModel")]
    pub(crate) model: MessageModel,
    #[serde(rename = "consumeFromWhere", default)]
    pub(crate) from_where: FromWhere,
    #[serde(rename = "subscriptionDataSet", default)]
    pub(crate) subscriptions: Vec<Subscription>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ConsumeType {
    /// The client library pulls and calls the application.
    #[default]
    #[serde(rename = "CONSUME_PASSIVELY")]
    Push,
    /// The application pulls.
    #[serde(rename = "CONSUME_ACTIVELY")]
    Pull,
    #[serde(rename = "CONSUME_POP")]
    Pop,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum MessageModel {
    #[default]
    Clustering,
    Broadcasting,
}

/// Where a member starts without a stored offset. A broker only shows it to operators.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FromWhere {
    #[serde(rename = "CONSUME_FROM_FIRST_OFFSET")]
    First,
    #[serde(rename = "CONSUME_FROM_TIMESTAMP")]
    Timestamp,
    /// Also stands for the three obsolete values, as in Java.
    #[default]
    #[serde(rename = "CONSUME_FROM_LAST_OFFSET", other)]
    Last,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum ExpressionKind {
    Sql92,
    #[default]
    #[serde(other)]
    Tag,
}

/// The value of a pull's `expressionType`.
impl std::fmt::Display for ExpressionKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A group's filter on one topic.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Subscription {
    pub(crate) topic: String,
    #[serde(rename = "subString", default)]
    pub(crate) expression: String,
    #[serde(rename = "expressionType", default)]
    pub(crate) kind: ExpressionKind,
    #[serde(rename = "tagsSet", default)]
    pub(crate) tags: Vec<String>,
    /// The tags' codes. A broker filters by these alone.
    #[serde(rename = "codeSet", default)]
    pub(crate) codes: Vec<i32>,
    /// Of the members' subscriptions, a broker keeps the one with the highest version.
    #[serde(rename = "subVersion", default)]
    pub(crate) version: i64,
}

impl Subscription {
    pub(crate) fn sql(topic: impl Into<String>, expression: String, version: i64) -> Self {
        let (topic, kind) = (topic.into(), ExpressionKind::Sql92);
        Self { topic, expression, kind, version, ..Self::default() }
    }

    pub(crate) fn tags(topic: impl Into<String>, expression: &TagExpression, version: i64) -> Self {
        let tags = match expression {
            TagExpression::All => Vec::new(),
            TagExpression::AnyOf(tags) => tags.clone(),
        };
        Self {
            topic: topic.into(),
            expression: expression.to_string(),
            kind: ExpressionKind::Tag,
            codes: Vec::from_iter(BTreeSet::from_iter(tags.iter().map(|tag| tag_code(tag)))),
            tags,
            version,
        }
    }
}

/// A group's members on one broker: unsorted, with an entry for each connection.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ConsumerList {
    #[serde(rename = "consumerIdList")]
    pub(crate) ids: Vec<String>,
}

/// A group's connections to one broker, and the subscriptions that the broker filters by.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ConsumerConnections {
    #[serde(rename = "connectionSet")]
    pub(crate) connections: Vec<ConsumerConnection>,
    /// By topic.
    #[serde(rename = "subscriptionTable")]
    pub(crate) subscriptions: BTreeMap<String, Subscription>,
    #[serde(rename = "consumeType")]
    pub(crate) consume_type: ConsumeType,
    #[serde(rename = "messageModel")]
    pub(crate) model: MessageModel,
    #[serde(rename = "consumeFromWhere")]
    pub(crate) from_where: FromWhere,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct ConsumerConnection {
    pub(crate) client_id: String,
    pub(crate) client_addr: String,
    /// Empty if the broker is too old to know the language.
    pub(crate) language: String,
    pub(crate) version: i32,
}

/// A group's settings on a broker. The defaults are the broker's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct SubscriptionGroup {
    pub(crate) group_name: String,
    pub(crate) consume_enable: bool,
    pub(crate) consume_broadcast_enable: bool,
    /// At 0 or less, the broker discards what is sent back and still reports success.
    pub(crate) retry_queue_nums: i32,
    pub(crate) retry_max_times: i32,
    pub(crate) notify_consumer_ids_changed_enable: bool,
}

/// The settings of every group on a broker, by name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SubscriptionGroups {
    #[serde(rename = "subscriptionGroupTable")]
    pub(crate) groups: BTreeMap<String, SubscriptionGroup>,
}

impl Default for SubscriptionGroup {
    fn default() -> Self {
        Self {
            group_name: String::new(),
            consume_enable: true,
            consume_broadcast_enable: true,
            retry_queue_nums: 1,
            retry_max_times: 16,
            notify_consumer_ids_changed_enable: true,
        }
    }
}

/// Asks whether a broker can serve a subscription.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct CheckRequest {
    pub(crate) client_id: String,
    pub(crate) group: String,
    pub(crate) subscription_data: Subscription,
}
