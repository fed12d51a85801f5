//! Which messages a group asks the broker for, and which of its handlers gets each.
//!
//! The broker keeps one subscription for each group and topic, and compares only hash codes of
//! tags. So the handlers' filters are [merged](merge) for the broker and applied again here.

mod claim;
mod coverage;
mod hooks;
mod members;
mod merge;

use std::borrow::Cow;
use std::cell::{Cell, LazyCell};
use std::collections::BTreeMap;

use rocketmq_actors_syntax::{Condition, TagExpression};
use twox_hash::XxHash64;

use self::claim::{Claim, MANY};
pub(crate) use self::coverage::{Coverage, Interest};
pub(crate) use self::hooks::FilterHooks;
use self::hooks::Gate;
pub(crate) use self::members::{Members, REMEMBERED, Source};
pub(crate) use self::merge::subscriptions;
use crate::Message;
use crate::config::{GroupPlan, Model, Reader};
use crate::flow::dispatch::{Destination, LaneId};
use crate::message::OrderKey;
use crate::protocol::{Subscription, pop_retry_topics, retry_topic};

const LANE_BITS: u32 = 42;

pub(crate) struct Router {
    group: String,
    /// Sorted by name, but with the retry topic last.
    topics: Vec<TopicFilter>,
    /// The topics that may hold the group's retries from POP mode. It does not subscribe to them.
    pop_retries: Vec<TopicFilter>,
    /// For each handler.
    gates: Vec<Gate>,
    order_key: Option<OrderKey>,
    warned_of_missing_key: Cell<bool>,
    warned_of_mismatch: Cell<bool>,
}

pub(crate) struct TopicFilter {
    pub by_tags: Subscription,
    /// Selects all that the handlers take, where a broker can be trusted with that.
    pub by_sql: Option<Subscription>,
    /// Empty for a retry topic.
    claims: Vec<Claim>,
    popped_topic: Option<String>,
    /// How many of the topic's messages have gone by, taken or not.
    passed: Cell<u64>,
}

impl TopicFilter {
    pub fn name(&self) -> &str {
        &self.by_tags.topic
    }

    pub fn is_retry(&self) -> bool {
        self.claims.is_empty()
    }

    /// For a topic with retries from POP mode, the topic that they come from.
    pub fn popped_topic(&self) -> Option<&str> {
        self.popped_topic.as_deref()
    }

    /// Whether some handler takes each message of the topic.
    pub fn takes_all(&self) -> bool {
        self.claims.iter().any(|claim| claim.tags == TagExpression::All && claim.sql.is_none())
    }

    pub fn has_conditions(&self) -> bool {
        self.claims.iter().any(|claim| claim.sql.is_some())
    }

    /// What to ask a broker for, given whether it evaluates SQL.
    pub fn subscription(&self, with_sql: bool) -> &Subscription {
        self.by_sql.as_ref().filter(|_| with_sql).unwrap_or(&self.by_tags)
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        self.claims.iter().flat_map(|claim| claim.warnings(self.name(), self.passed.get()))
    }

    fn log_warnings(&self, group: &str) {
        for reason in self.warnings() {
            tracing::warn!(group, topic = self.name(), reason, "a filter may match nothing");
        }
    }
}

impl Router {
    /// Of the members' subscriptions, the broker keeps the one with the highest `version`.
    pub fn new(plan: &GroupPlan, hooks: &FilterHooks, version: i64) -> Self {
        let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
        for (handler, settings) in plan.handlers.iter().enumerate() {
            for topic in &settings.topics {
                by_topic.entry(topic).or_default().push(Claim::new(handler, settings));
            }
        }
        let filter = |topic: &str, claims: Vec<Claim>| {
            let filters: Vec<_> = claims.iter().map(|it| (&it.tags, it.sql.as_ref())).collect();
            let (by_tags, by_sql) = subscriptions(topic, &filters, version);
            TopicFilter { by_tags, by_sql, claims, popped_topic: None, passed: Cell::new(0) }
        };
        let mut topics: Vec<_> =
            by_topic.into_iter().map(|(topic, claims)| filter(topic, claims)).collect();
        let mut pop_retries = Vec::new();
        if plan.model == Model::Clustering && !matches!(plan.reader, Reader::Assignee(_)) {
            for original in topics.iter().map(TopicFilter::name) {
                let names = pop_retry_topics(&plan.name, original).into_iter();
                for name in names.filter(|name| topics.iter().all(|it| it.name() != name)) {
                    let popped_topic = Some(original.to_owned());
                    pop_retries.push(TopicFilter { popped_topic, ..filter(&name, Vec::new()) });
                }
            }
            topics.push(filter(&retry_topic(&plan.name), Vec::new()));
        }
        topics.iter().for_each(|topic| topic.log_warnings(&plan.name));
        Self {
            group: plan.name.clone(),
            topics,
            pop_retries,
            gates: plan.handlers.iter().map(|handler| hooks.gate(&plan.name, handler)).collect(),
            order_key: plan.key().cloned(),
            warned_of_missing_key: Cell::new(false),
            warned_of_mismatch: Cell::new(false),
        }
    }

    pub fn topics(&self) -> &[TopicFilter] {
        &self.topics
    }

    pub fn pop_retry_topics(&self) -> impl Iterator<Item = &str> {
        self.pop_retries.iter().map(TopicFilter::name)
    }

    /// The filter of any topic that the group pulls from, with its index for [`Self::source_at`].
    pub fn source(&self, topic: &str) -> Option<(usize, &TopicFilter)> {
        self.topics.iter().chain(&self.pop_retries).enumerate().find(|(_, it)| it.name() == topic)
    }

    pub fn source_at(&self, index: usize) -> &TopicFilter {
        self.topics.get(index).unwrap_or_else(|| &self.pop_retries[index - self.topics.len()])
    }

    /// Counts messages of `source` that have been routed, or that the broker has filtered out.
    pub fn note_passed(&self, source: &TopicFilter, count: u64) {
        let before = source.passed.replace(source.passed.get().saturating_add(count));
        if before < MANY && source.passed.get() >= MANY {
            source.log_warnings(&self.group);
        }
    }

    /// The tags and conditions that seem to be mistakes, for the group's status.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.topics.iter().flat_map(TopicFilter::warnings)
    }

    /// Where a message pulled from `source` goes. `None` if the group does not want it.
    ///
    /// A broker may send more than it was asked for. On a compaction topic it applies no filter.
    #[inline(always)]
    pub fn route(
        &self,
        source: &TopicFilter,
        message: &Message,
        others: &Coverage,
    ) -> Option<Destination> {
        // The properties of its messages cannot be read, so no filter can tell whose they are.
        if !message.is_readable() {
            let defect = message.known_defect().map(Box::from);
            return Some(Destination { handler: None, lane: !message.offset(), defect });
        }
        let handler = if source.is_retry() {
            // Another group's retries can share the name of the topic.
            if source.popped_topic.is_some() && message.popped_topic().is_none() {
                return None;
            }
            self.handler_for(message)
        } else {
            self.claimant(source, message)
        };
        let defect = match handler.is_some() || others.keep(message) {
            true if self.is_first_read_by_worker(source, handler) => {
                message.known_defect().map(Box::from)
            }
            true => message.defect().map(Box::from),
            false if source.is_retry() => Some(no_handler(message).into()),
            false => return None,
        };
        Some(Destination { handler, lane: self.lane(message), defect })
    }

    /// Whether the check of a body can be left to the worker, because no filter or copy uses it first.
    #[inline(always)]
    fn is_first_read_by_worker(&self, source: &TopicFilter, handler: Option<usize>) -> bool {
        handler.is_some_and(|handler| !self.has_filters(handler)) && !source.is_retry()
    }

    /// Whether the user's filters let the message through to its handler.
    #[inline]
    pub fn admits(&self, handler: usize, message: &Message) -> bool {
        !self.has_filters(handler) || self.gates[handler].admits(&self.group, message)
    }

    pub fn has_filters(&self, handler: usize) -> bool {
        !self.gates[handler].is_open()
    }

    /// The handlers that can get a message from `source`.
    pub fn handlers_of(&self, source: &TopicFilter) -> Vec<usize> {
        match source.is_retry() {
            true => (0..self.gates.len()).collect(),
            false => source.claims.iter().map(|claim| claim.handler).collect(),
        }
    }

    /// The handler of a message, by the topic that it was first sent to.
    pub fn handler_for(&self, message: &Message) -> Option<usize> {
        let named = |name: &str| self.topics.iter().find(|topic| topic.name() == name);
        // A handler can name a topic with retries from POP mode as its own.
        let original =
            named(message.whole_topic()).or_else(|| named(message.origin().queue.topic()))?;
        self.claimant(original, message)
    }

    #[inline]
    fn claimant(&self, topic: &TopicFilter, message: &Message) -> Option<usize> {
        let tag = LazyCell::new(|| message.tag());
        let takes = |claim: &&Claim| claim.takes(|| *tag, |sql| self.meets(sql, message));
        topic.claims.iter().find(takes).map(|claim| claim.handler)
    }

    fn meets(&self, condition: &Condition, message: &Message) -> bool {
        condition.matches(|name| message.property(name)).unwrap_or_else(|mismatch| {
            if !self.warned_of_mismatch.replace(true) {
                tracing::warn!(
                    group = self.group,
                    topic = message.topic(),
                    offset = message.offset(),
                    sql = condition.to_string(),
                    reason = mismatch.to_string(),
                    "a condition does not select messages like this one"
                );
            }
            false
        })
    }

    /// The key by which the message is kept in order, in a group that has one.
    pub fn key_of<'a>(&self, message: &'a Message) -> Option<Cow<'a, str>> {
        self.order_key.as_ref()?.of(message)
    }

    #[inline]
    pub fn lane(&self, message: &Message) -> LaneId {
        self.order_key.as_ref().map_or(0, |order_key| self.lane_by(order_key, message))
    }

    fn lane_by(&self, order_key: &OrderKey, message: &Message) -> LaneId {
        let key = order_key.of(message);
        if key.is_none() && message.has_body() && !self.warned_of_missing_key.replace(true) {
            let fix = match order_key {
                OrderKey::Property(_) => {
                    "Set the property in the producer, name another with `order_key`, or compute \
                     the key with `App::order_key`"
                }
                OrderKey::Computed(_) => "The function of `App::order_key` gave none, or panicked",
            };
            tracing::warn!(
                group = self.group,
                topic = message.topic(),
                offset = message.offset(),
                order_key = order_key.property(),
                "a message lacks the order key; all such messages of a queue run one at a time. {fix}"
            );
        }
        key.map_or(0, |key| lane_of(&key))
    }
}

/// Records of gaps store it, so it must be short, and the same in every release.
pub(crate) fn lane_of(key: &str) -> LaneId {
    XxHash64::oneshot(0, key.as_bytes()) >> (u64::BITS - LANE_BITS)
}

/// Why a message that waited for a handler is given up.
pub(crate) fn no_handler(message: &Message) -> String {
    let (topic, tag) = (message.topic(), message.tag().unwrap_or_default());
    format!("no handler takes topic {topic:?} with tag {tag:?} any longer")
}
