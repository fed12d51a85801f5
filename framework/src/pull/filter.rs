//! Which of a topic's messages to take.

use rocketmq_actors_syntax::{Condition, SyntaxError, TagExpression};

use crate::Message;

/// Selects messages by their tag, by an SQL92 condition on their properties, or by both.
#[derive(Debug, Clone)]
pub struct Filter {
    pub(super) tags: TagExpression,
    pub(super) sql: Option<Condition>,
}

/// A tag expression or a condition has a mistake. It displays the cause and the fix.
#[derive(Debug, Clone, thiserror::Error)]
#[error(transparent)]
pub struct FilterError(SyntaxError);

impl Filter {
    /// Takes every message.
    pub fn all() -> Self {
        Self { tags: TagExpression::All, sql: None }
    }

    /// Takes the messages with one of these tags, as in `created || paid`.
    pub fn tags(expression: &str) -> Result<Self, FilterError> {
        Ok(Self { tags: TagExpression::parse(expression).map_err(FilterError)?, sql: None })
    }

    /// Takes the messages that meet a condition such as `region = 'eu' AND total > 100`.
    pub fn sql(condition: &str) -> Result<Self, FilterError> {
        Self::all().with_sql(condition)
    }

    /// Keeps the tags, and sets the condition that must be met too.
    pub fn with_sql(self, condition: &str) -> Result<Self, FilterError> {
        Ok(Self { sql: Some(Condition::parse(condition).map_err(FilterError)?), ..self })
    }

    /// Whether it takes `message`.
    pub fn matches(&self, message: &Message) -> bool {
        let meets = |sql: &Condition| sql.matches(|name| message.property(name)) == Ok(true);
        self.tags.matches(message.tag()) && self.sql.as_ref().is_none_or(meets)
    }
}
