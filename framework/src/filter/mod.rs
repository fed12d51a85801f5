//! Which messages a group asks the broker for, and which of its handlers gets each.
//!
//! The broker keeps one subscription for each group and topic, and compares only hash codes of
//! tags. So the handlers' filters are merged for the broker and applied again here.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rocketmq_actors_syntax::TagExpression;

use crate::Message;
use crate::config::{GroupPlan, Model, Order};
use crate::flow::backlog::Destination;
use crate::flow::lanes::LaneId;
use crate::protocol::{Subscription, retry_topic};

pub(crate) struct Router {
    group: String,
    /// Sorted by name, but with the retry topic last.
    topics: Vec<TopicFilter>,
    order_key: Option<String>,
    warned_of_missing_key: Cell<bool>,
}

pub(crate) struct TopicFilter {
    pub subscription: Subscription,
    /// Each handler's tags and its place in the group. Empty for the retry topic.
    handlers: Vec<(TagExpression, usize)>,
}

impl TopicFilter {
    pub fn name(&self) -> &str {
        &self.subscription.topic
    }

    pub fn is_retry(&self) -> bool {
        self.handlers.is_empty()
    }

    fn handler_for(&self, message: &Message) -> Option<usize> {
        if let [(TagExpression::All, handler)] = self.handlers[..] {
            return Some(handler);
        }
        let tag = message.tag();
        self.handlers.iter().find(|(tags, _)| tags.matches(tag)).map(|(_, handler)| *handler)
    }
}

impl Router {
    /// Of the members' subscriptions, the broker keeps the one with the highest `version`.
    pub fn new(plan: &GroupPlan, version: i64) -> Self {
        let mut by_topic = std::collections::BTreeMap::<&str, Vec<_>>::new();
        for (index, handler) in plan.handlers.iter().enumerate() {
            by_topic.entry(&handler.topic).or_default().push((handler.tags.clone(), index));
        }
        let filter = |topic: &str, handlers: Vec<(TagExpression, usize)>| {
            let tags = handlers.iter().map(|(tags, _)| tags.clone());
            let merged =
                tags.reduce(|merged, tags| merged.union(&tags)).unwrap_or(TagExpression::All);
            TopicFilter { subscription: Subscription::tags(topic, &merged, version), handlers }
        };
        let mut topics: Vec<_> =
            by_topic.into_iter().map(|(topic, handlers)| filter(topic, handlers)).collect();
        if plan.model == Model::Clustering {
            topics.push(filter(&retry_topic(&plan.name), Vec::new()));
        }
        Self {
            group: plan.name.clone(),
            topics,
            order_key: (plan.order == Order::Key).then(|| plan.order_key.clone()),
            warned_of_missing_key: Cell::new(false),
        }
    }

    pub fn topics(&self) -> &[TopicFilter] {
        &self.topics
    }

    /// Where a message pulled from `source` goes. `None` if the group did not ask for it.
    pub fn route(&self, source: &TopicFilter, message: &Message) -> Option<Destination> {
        let handler = if source.is_retry() {
            let original = self.topics.iter().find(|topic| topic.name() == message.topic());
            match original.and_then(|original| original.handler_for(message)) {
                Some(handler) => handler,
                None => {
                    let (topic, tag) = (message.topic(), message.tag().unwrap_or_default());
                    let reason =
                        format!("no handler takes topic {topic:?} with tag {tag:?} any longer");
                    return Some(Destination::Nowhere(reason.into()));
                }
            }
        } else {
            source.handler_for(message)?
        };
        Some(match message.defect() {
            Some(defect) => Destination::Nowhere(defect.into()),
            None => Destination::Handler { handler, lane: self.lane(message) },
        })
    }

    fn lane(&self, message: &Message) -> LaneId {
        let Some(property) = &self.order_key else { return 0 };
        let key =
            if property == "KEYS" { message.keys().next() } else { message.property(property) };
        if key.is_none() && !self.warned_of_missing_key.replace(true) {
            tracing::warn!(
                group = self.group,
                topic = message.topic(),
                offset = message.offset(),
                order_key = property,
                "a message lacks the order key; all such messages of a queue run one at a time. \
                 Set the property in the producer, or name another with `order_key`"
            );
        }
        BuildHasherDefault::<DefaultHasher>::default().hash_one(key)
    }
}
