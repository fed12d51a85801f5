//! What the other members of a group take, beyond what this member does.

use std::cell::Cell;

use rocketmq_actors_syntax::{Condition, TagExpression};
use serde::{Deserialize, Serialize};

use super::TopicFilter;
use super::members::REMEMBERED;
use crate::Message;
use crate::protocol::{ExpressionKind, RETRY_PREFIX, Subscription};
use crate::status::rough;

/// What one handler takes, in the form in which members tell each other.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Interest {
    pub topic: String,
    /// Sorted. No tags stand for all.
    tags: Vec<String>,
    sql: Option<String>,
}

impl Interest {
    /// One for each of the handler's topics.
    pub fn of(handler: &crate::config::HandlerPlan) -> impl Iterator<Item = Self> {
        handler.topics.iter().map(|topic| Self::new(topic, &handler.tags, handler.sql.as_ref()))
    }

    pub fn new(topic: &str, tags: &TagExpression, sql: Option<&Condition>) -> Self {
        let mut tags =
            if let TagExpression::AnyOf(tags) = tags { tags.clone() } else { Vec::new() };
        tags.sort();
        Self { topic: topic.to_owned(), tags, sql: sql.map(ToString::to_string) }
    }

    /// Sorted, and without the retry topic.
    pub fn of_subscriptions(subscriptions: &[Subscription]) -> Vec<Self> {
        let interest = |Subscription { topic, expression, kind, tags, .. }: &Subscription| {
            let sql = (*kind == ExpressionKind::Sql92).then(|| expression.trim().to_owned());
            Self { sql, ..Self::new(topic, &TagExpression::AnyOf(tags.clone()), None) }
        };
        let chosen = subscriptions.iter().filter(|it| !it.topic.starts_with(RETRY_PREFIX));
        let mut interests = Vec::from_iter(chosen.map(interest));
        interests.sort();
        interests
    }

    /// Whether it is plain that `others` take all that this does.
    pub fn is_within(&self, others: &[Self]) -> bool {
        let wider = || {
            others
                .iter()
                .filter(|it| it.topic == self.topic && (it.sql.is_none() || it.sql == self.sql))
        };
        wider().any(|it| it.tags.is_empty())
            || (!self.tags.is_empty()
                && self.tags.iter().all(|tag| wider().any(|it| it.tags.contains(tag))))
    }

    fn tag_expression(&self) -> TagExpression {
        if self.tags.is_empty() {
            TagExpression::All
        } else {
            TagExpression::AnyOf(self.tags.clone())
        }
    }
}

impl std::fmt::Display for Interest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.sql {
            Some(sql) if self.tags.is_empty() => f.write_str(sql),
            Some(sql) => write!(f, "{} where {sql}", self.tag_expression()),
            None => self.tag_expression().fmt(f),
        }
    }
}

#[derive(Default)]
pub(crate) struct Coverage {
    takers: Vec<Taker>,
    /// For each of this member's topics that has a taker: what all members take together.
    unions: Vec<Subscription>,
}

struct Taker {
    member: String,
    interest: Interest,
    tags: TagExpression,
    /// A condition that cannot be read here takes everything, since that skips nothing.
    sql: Option<Condition>,
    /// How often one of its messages has come to this member.
    kept: Cell<u64>,
}

impl Coverage {
    /// `theirs` has each interest with a member that has it.
    pub fn new<'a>(
        ours: &[Interest],
        theirs: impl Iterator<Item = (&'a str, &'a Interest)>,
    ) -> Self {
        let mut takers = Vec::<Taker>::new();
        for (member, interest) in theirs.filter(|(_, interest)| !interest.is_within(ours)) {
            if takers.iter().all(|taker| taker.interest != *interest) {
                let sql = interest.sql.as_deref().and_then(|sql| Condition::parse(sql).ok());
                let (member, tags) = (member.to_owned(), interest.tag_expression());
                takers.push(Taker {
                    member,
                    interest: interest.clone(),
                    tags,
                    sql,
                    kept: Cell::new(0),
                });
            }
        }
        let union = |own: &[Interest]| {
            let topic = &own[0].topic;
            let others = takers.iter().filter(|taker| taker.interest.topic == *topic);
            let others = others.map(|taker| taker.tags.clone()).reduce(|all, it| all.union(&it))?;
            let tags = own.iter().fold(others, |all, it| all.union(&it.tag_expression()));
            Some(Subscription::tags(topic, &tags, 0))
        };
        let unions =
            ours.chunk_by(|left, right| left.topic == right.topic).filter_map(union).collect();
        Self { takers, unions }
    }

    /// Whether another member has a handler for the message.
    pub fn takes(&self, message: &Message) -> bool {
        self.taker(message).is_some()
    }

    /// The same, for a message that is then kept for that member.
    pub fn keep(&self, message: &Message) -> bool {
        self.taker(message).map(|taker| taker.kept.update(|count| count + 1)).is_some()
    }

    /// Says what waits, and for whom.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.takers.iter().filter(|taker| taker.kept.get() > 0).map(|taker| {
            let Taker { member, interest, kept, .. } = taker;
            format!(
                "messages of topic {:?} that match {:?} wait for member {member:?}, since no \
                 handler here takes them; they have come here {} times in all, and become dead \
                 letters if that member stays away for {}",
                interest.topic,
                interest.to_string(),
                kept.get(),
                rough(REMEMBERED)
            )
        })
    }

    fn taker(&self, message: &Message) -> Option<&Taker> {
        let takes = |taker: &&Taker| {
            taker.interest.topic == message.whole_topic()
                && taker.tags.matches(message.tag())
                && (taker.sql.as_ref())
                    .is_none_or(|sql| sql.matches(|name| message.property(name)) == Ok(true))
        };
        self.takers.iter().find(takes)
    }

    /// What to pull with, given whether the broker evaluates SQL.
    pub fn subscription<'a>(&'a self, own: &'a TopicFilter, with_sql: bool) -> &'a Subscription {
        let union = self.unions.iter().find(|union| union.topic == own.name());
        union.unwrap_or_else(|| own.subscription(with_sql))
    }

    /// Whether some member takes messages of `topic` that nobody took in `older`.
    pub fn exceeds(&self, older: &Self, topic: &str) -> bool {
        self.interests().any(|it| it.topic == topic && older.interests().all(|old| old != it))
    }

    pub fn interests(&self) -> impl Iterator<Item = &Interest> {
        self.takers.iter().map(|taker| &taker.interest)
    }
}
