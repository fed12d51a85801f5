//! A group's members, and what they answer about messages.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::cli::Session;
use crate::flow::fate::{Place, Query, Sighting, VERSION, Wanted};
use crate::protocol::{FATES_PROPERTY, MessageModel, RunningInfo, response};
use crate::{MessageQueue, RequestError};

/// Each question holds one of a broker's few threads for such requests.
const AT_ONCE: usize = 4;

#[derive(Default)]
pub(in crate::cli) struct Group {
    pub name: String,
    /// By id, each with its language and a broker that lists it.
    members: BTreeMap<String, (String, String)>,
    /// What the members subscribe to.
    pub topics: BTreeSet<String>,
    pub is_broadcasting: bool,
    /// Why there may be further members.
    pub failure: Option<RequestError>,
}

pub(in crate::cli) struct Answer {
    pub member: String,
    pub language: String,
    pub info: Result<RunningInfo, RequestError>,
    /// `None` from a member that does not know the question.
    pub sightings: Option<Vec<Sighting>>,
}

impl Group {
    pub async fn list(session: &Session, brokers: &[String], name: &str) -> Self {
        let mut group = Self { name: name.to_owned(), ..Self::default() };
        let lists = join_all(brokers.iter().map(|at| session.client.connections(name, at))).await;
        for (broker, list) in brokers.iter().zip(lists) {
            match list {
                Ok(list) => {
                    group.is_broadcasting |= list.model == MessageModel::Broadcasting;
                    group.topics.extend(list.subscriptions.into_keys());
                    for member in list.connections {
                        group.members.insert(member.client_id, (member.language, broker.clone()));
                    }
                }
                Err(error) if error.code() == Some(response::CONSUMER_NOT_ONLINE) => {}
                Err(error) => group.failure = Some(error),
            }
        }
        group
    }

    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub async fn ask(
        &self,
        session: &Session,
        wanted: Option<Wanted>,
        places: Vec<Place>,
    ) -> Vec<Answer> {
        let query = &Query { version: VERSION, wanted, places };
        let ask = async |(member, (language, broker)): (&String, &(String, String))| {
            let info = session.client.ask_member(&self.name, member, broker, query).await;
            let text =
                info.as_ref().ok().and_then(|it| it.properties.get(FATES_PROPERTY)?.as_str());
            let sightings = text.and_then(|text| serde_json::from_str(text).ok());
            Answer { member: member.clone(), language: language.clone(), info, sightings }
        };
        stream::iter(&self.members).map(ask).buffered(AT_ONCE).collect().await
    }
}

impl Answer {
    pub fn sighting(&self, queue: &MessageQueue, offset: u64) -> Option<&Sighting> {
        self.sightings.iter().flatten().find(|it| it.queue == *queue && it.offset == offset)
    }

    /// The member's lowest unfinished offset in a queue that it runs.
    pub fn position(&self, queue: &MessageQueue) -> Option<u64> {
        let info = self.info.as_ref().ok()?.queues.get(queue).filter(|it| !it.dropped)?;
        info.commit_offset.try_into().ok()
    }

    pub fn is_ordered(&self) -> bool {
        let info = self.info.as_ref().ok();
        info.and_then(|it| it.properties.get("PROP_CONSUMEORDERLY")).is_some_and(|it| it == "true")
    }
}
