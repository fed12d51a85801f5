//! One subscription for all of a group's handlers on a topic.

use rocketmq_actors_syntax::{BrokerCondition, Condition, TagExpression};

use crate::protocol::Subscription;

type Filter<'a> = (&'a TagExpression, Option<&'a Condition>);

/// The subscription by tags, and one by SQL if that cannot hide a message from any handler.
pub(crate) fn subscriptions(
    topic: &str,
    filters: &[Filter<'_>],
    version: i64,
) -> (Subscription, Option<Subscription>) {
    let tags = union(filters.iter().map(|(tags, _)| *tags)).unwrap_or(TagExpression::All);
    let by_sql = sql(filters).map(|sql| Subscription::sql(topic, sql, version));
    (Subscription::tags(topic, &tags, version), by_sql)
}

fn union<'a>(tags: impl Iterator<Item = &'a TagExpression>) -> Option<TagExpression> {
    tags.cloned().reduce(|merged, tags| merged.union(&tags))
}

/// On a broker an error in one branch rejects the message for all that follow. So the plain tags
/// come first, each condition comes behind its tags, and no two conditions may see one message.
fn sql(filters: &[Filter<'_>]) -> Option<String> {
    let conditional: Vec<_> = (filters.iter())
        .filter_map(|(tags, sql)| sql.map(|sql| Some((*tags, sql.for_broker()?))))
        .collect::<Option<_>>()?;
    let is_safe = conditional.iter().enumerate().all(|(index, (tags, _))| {
        conditional[..index].iter().all(|(other, _)| other.overlap(tags).is_none())
    });
    if conditional.is_empty() || !is_safe {
        return None;
    }
    let mut branches = Vec::new();
    if let Some(plain) = union(filters.iter().filter(|(_, sql)| sql.is_none()).map(|it| it.0)) {
        branches.push(tag_test(&plain)?);
    }
    branches.extend(conditional.iter().map(|(tags, condition)| match tag_test(tags) {
        Some(test) => format!("{test} AND ({condition})"),
        None => condition.clone(),
    }));
    let merged = if branches.len() == 1 {
        branches.concat()
    } else {
        format!("({})", branches.join(") OR ("))
    };
    // The whole may be past the limits that its parts keep.
    BrokerCondition::parse(&merged).is_ok().then_some(merged)
}

/// `None` where every message passes.
fn tag_test(tags: &TagExpression) -> Option<String> {
    let TagExpression::AnyOf(tags) = tags else { return None };
    let quoted: Vec<_> = tags.iter().map(|tag| Condition::quote(tag)).collect();
    Some(format!("TAGS IS NOT NULL AND TAGS IN ({})", quoted.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(filters: &[(&str, &str)]) -> Option<String> {
        let parsed: Vec<_> = (filters.iter())
            .map(|(tags, sql)| (TagExpression::parse(tags).unwrap(), Condition::parse(sql).ok()))
            .collect();
        sql(&Vec::from_iter(parsed.iter().map(|(tags, sql)| (tags, sql.as_ref()))))
    }

    #[test]
    fn plain_tags_come_first_and_are_quoted() {
        assert_eq!(
            merged(&[("a", "n > 1"), ("it's", "")]).unwrap(),
            "(TAGS IS NOT NULL AND TAGS IN ('it''s')) OR \
             (TAGS IS NOT NULL AND TAGS IN ('a') AND (n > 1.0))"
        );
        assert_eq!(merged(&[("*", "n > 1")]).unwrap(), "n > 1.0");
    }

    #[test]
    fn what_could_hide_a_message_stays_here() {
        assert_eq!(merged(&[("a || b", "n > 1"), ("b", "m > 1")]), None);
        assert_eq!(merged(&[("a", "n > 1"), ("*", "")]), None);
        assert_eq!(merged(&[("a", "n CONTAINS 'x'")]), None);
        assert_eq!(merged(&[("a", "")]), None);
    }
}
