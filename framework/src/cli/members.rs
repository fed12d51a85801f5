//! Finds a group's members through the brokers, and asks each about itself.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use futures::{StreamExt, stream};

use super::Session;
use crate::protocol::{MessageModel, RunningInfo, response};
use crate::{BoxError, RequestError};

/// Each question holds one of a broker's few threads for such requests.
const AT_ONCE: usize = 4;

#[derive(Default)]
pub(super) struct Roll {
    /// Those that answered.
    pub brokers: Vec<String>,
    pub failures: Vec<String>,
    pub members: Vec<Member>,
    /// What the members subscribe to.
    pub topics: BTreeSet<String>,
    pub is_broadcasting: bool,
}

pub(super) struct Member {
    pub id: String,
    pub language: String,
    pub info: Result<RunningInfo, RequestError>,
}

impl Session {
    /// It fails only if no broker answers.
    pub(super) async fn roll(&self, group: &str) -> Result<Roll, BoxError> {
        let brokers = self.client.fetch_brokers().await?;
        let answers =
            join_all(brokers.iter().map(|(at, _)| self.client.connections(group, at))).await;
        let (mut roll, mut listed) = (Roll::default(), BTreeMap::new());
        for ((broker, _), answer) in brokers.into_iter().zip(answers) {
            match answer {
                Ok(found) => {
                    roll.is_broadcasting |= found.model == MessageModel::Broadcasting;
                    roll.topics.extend(found.subscriptions.into_keys());
                    let members = found.connections.into_iter();
                    listed.extend(members.map(|it| (it.client_id, (it.language, broker.clone()))));
                }
                Err(error) if error.code() == Some(response::CONSUMER_NOT_ONLINE) => {}
                Err(error) => {
                    roll.failures.push(error.to_string());
                    continue;
                }
            }
            roll.brokers.push(broker);
        }
        if roll.brokers.is_empty() {
            let none = || "the name server knows no broker; start one".to_owned();
            return Err(roll.failures.pop().unwrap_or_else(none).into());
        }
        let ask = async |(id, (language, broker)): (String, (String, String))| {
            let info = self.client.running_info(group, &id, &broker).await;
            Member { id, language, info }
        };
        roll.members = stream::iter(listed).map(ask).buffered(AT_ONCE).collect().await;
        Ok(roll)
    }
}

impl Member {
    pub fn property(&self, name: &str) -> Option<&str> {
        self.info.as_ref().ok()?.properties.get(name)?.as_str()
    }
}
