//! What a member reports of itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Subscription;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunningInfo {
    /// Java writes text, but nothing obliges other clients to.
    pub(crate) properties: BTreeMap<String, serde_json::Value>,
    #[serde(rename = "subscriptionSet")]
    pub(crate) subscriptions: Vec<Subscription>,
}
