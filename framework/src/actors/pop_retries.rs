//! Looks for the retries that the group has left in POP mode, which can appear at any time.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::context::GroupContext;
use crate::MessageQueue;

#[derive(Clone, Default)]
pub struct PopRetries {
    pub queues: BTreeSet<MessageQueue>,
    /// The topics that this account may not read. They are not asked for again.
    denied: BTreeSet<String>,
}

impl PopRetries {
    /// What the name servers and the brokers say now. Where they fail, what was known stays.
    pub async fn refreshed(self, group: &GroupContext) -> Self {
        // RocketMQ 4 has no POP.
        if group.brokers().iter().all(|broker| group.client.invents_zeros(broker)) {
            return self;
        }
        let topics = group.router.pop_retry_topics().filter(|it| !self.denied.contains(*it));
        let found = join_all(topics.map(|topic| self.of_topic(group, topic))).await;
        let mut all = Self { queues: BTreeSet::new(), denied: self.denied };
        for Self { queues, denied } in found {
            all.queues.extend(queues);
            all.denied.extend(denied);
        }
        all
    }

    async fn of_topic(&self, group: &GroupContext, topic: &str) -> Self {
        let (client, mut found) = (&group.client, Self::default());
        let listed = match client.fetch_route(topic).await {
            Ok(route) => route.map(|route| route.readable_queues(topic)).unwrap_or_default(),
            Err(error) => {
                // A proxy checks access before it says whether there is such a topic.
                found.denied.extend(error.is_denied().then(|| topic.to_owned()));
                self.queues.iter().filter(|queue| queue.topic() == topic).cloned().collect()
            }
        };
        for queue in listed {
            let answer = match self.queues.contains(&queue) {
                true => Ok(true),
                false => client.has_pop_retries(group.name(), &queue).await,
            };
            match answer {
                Ok(true) => drop(found.queues.insert(queue)),
                Err(error) if error.is_denied() && found.denied.insert(topic.to_owned()) => {
                    tracing::warn!(
                        group = group.name(),
                        topic,
                        reason = error.to_string(),
                        "cannot read a topic that may hold the group's retries from POP mode; if it \
                         does, allow the account to read it and restart"
                    );
                }
                // The broker's other queues report its failure, and the next look tries again.
                Ok(false) | Err(_) => {}
            }
        }
        found
    }
}
