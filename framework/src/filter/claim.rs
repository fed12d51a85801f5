//! What one handler takes, and which parts of that no message has matched.

use std::cell::Cell;

use rocketmq_actors_syntax::{Condition, TagExpression};

use crate::config::HandlerPlan;

/// After this many messages of a topic, a filter that has matched none is probably a mistake.
pub(super) const MANY: u64 = 1000;

pub(super) struct Claim {
    pub handler: usize,
    pub tags: TagExpression,
    pub sql: Option<Condition>,
    name: String,
    /// Whether the handler has taken a message, for each tag. `*` counts as one tag.
    has_matched: Vec<Cell<bool>>,
}

impl Claim {
    pub fn new(handler: usize, plan: &HandlerPlan) -> Self {
        let count = if let TagExpression::AnyOf(tags) = &plan.tags { tags.len() } else { 1 };
        Self {
            handler,
            tags: plan.tags.clone(),
            sql: plan.sql.clone(),
            name: plan.name.clone(),
            has_matched: vec![Cell::new(false); count],
        }
    }

    /// Whether the handler takes a message. The tag is looked up only if it is needed.
    pub fn takes<'a>(
        &self,
        tag: impl FnOnce() -> Option<&'a str>,
        meets: impl FnOnce(&Condition) -> bool,
    ) -> bool {
        let place = match &self.tags {
            TagExpression::All => Some(0),
            TagExpression::AnyOf(tags) => {
                tag().and_then(|tag| tags.iter().position(|it| it == tag))
            }
        };
        let place = place.filter(|_| self.sql.as_ref().is_none_or(meets));
        place.inspect(|&place| self.has_matched[place].set(true)).is_some()
    }

    /// A warning for each part of the filter that has not matched, once `passed` messages of
    /// `topic` have gone by. A tag that looks like a mistake has one from the start.
    pub fn warnings(&self, topic: &str, passed: u64) -> impl Iterator<Item = String> {
        let unmatched = self.has_matched.iter().enumerate().filter(|(_, it)| !it.get());
        unmatched.filter_map(move |(place, _)| {
            let tag = match &self.tags {
                TagExpression::AnyOf(tags) => Some(&tags[place]),
                TagExpression::All => None,
            };
            let filter = match (tag, self.sql.as_ref().map(Condition::to_string)) {
                (Some(tag), Some(sql)) => format!("the tag {tag:?} with the condition {sql:?}"),
                (Some(tag), None) => format!("the tag {tag:?}"),
                (None, Some(sql)) => format!("the condition {sql:?}"),
                (None, None) => return None,
            };
            let filter = format!("{filter} of handler {:?}", self.name);
            match tag.and_then(|tag| TagExpression::doubt(tag)) {
                Some(advice) => Some(format!("{filter} may be a mistake: {advice}")),
                None => (passed >= MANY).then(|| {
                    format!(
                        "{filter} has matched none of {MANY} or more messages of topic {topic:?}; \
                         compare it with what `rmqa tail` shows"
                    )
                }),
            }
        })
    }
}
