//! Gives a condition its value: true, false, unknown or an error.

use std::cmp::Ordering;

use super::{Mismatch, Node, Operand, Place, Relation};

type Truth = Result<Option<bool>, Mismatch>;

/// Where a property's text stands against a number, or against another property's text.
pub(super) trait Rank: Fn(&str, &Operand) -> Result<Option<Ordering>, Mismatch> {}

impl<F: Fn(&str, &Operand) -> Result<Option<Ordering>, Mismatch>> Rank for F {}

impl Node {
    pub(super) fn evaluate<'a>(
        &self,
        find: &impl Fn(&str) -> Option<&'a str>,
        rank: &impl Rank,
    ) -> Truth {
        Ok(match self {
            Self::Constant(value) => Some(*value),
            Self::Not(inner) => inner.evaluate(find, rank)?.map(|value| !value),
            Self::All(nodes) => until(false, nodes, find, rank)?,
            Self::Any(nodes) => until(true, nodes, find, rank)?,
            Self::Compare(left, relation, right) => compare(left, *relation, right, find, rank)?,
            Self::IsNull(property) => Some(find(property).is_none()),
            Self::In(property, list) => {
                find(property).map(|value| list.iter().any(|it| it == value))
            }
            Self::Search { property, place, text, negated } => {
                let found = find(property).filter(|_| !text.is_empty()).map(|value| match place {
                    Place::Anywhere => value.contains(text),
                    Place::Start => value.starts_with(text),
                    Place::End => value.ends_with(text),
                });
                Some(found == Some(!negated))
            }
        })
    }
}

/// Evaluates from the left until a node is `decisive`. Errors after that one do not count.
fn until<'a>(
    decisive: bool,
    nodes: &[Node],
    find: &impl Fn(&str) -> Option<&'a str>,
    rank: &impl Rank,
) -> Truth {
    let mut result = Some(!decisive);
    for node in nodes {
        match node.evaluate(find, rank)? {
            Some(value) if value == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => result = None,
        }
    }
    Ok(result)
}

fn compare<'a>(
    left: &Operand,
    relation: Relation,
    right: &Operand,
    find: &impl Fn(&str) -> Option<&'a str>,
    rank: &impl Rank,
) -> Truth {
    let is_equality = relation == Relation::Equal;
    // Equality is not symmetric on a broker: what is missing on the right is unequal, not unknown.
    let missing_right = is_equality.then_some(false);
    let against = |value: &str, literal: &Operand| match literal {
        Operand::Text(text) => Ok(Some(value.cmp(text))),
        Operand::Boolean(flag) => Ok(Some(value.eq_ignore_ascii_case("true").cmp(flag))),
        number => rank(value, number),
    };
    let ordering = match (left, right) {
        (Operand::Property(left), Operand::Property(right)) => match (find(left), find(right)) {
            (None, None) => return Ok(is_equality.then_some(true)),
            (None, Some(_)) => return Ok(None),
            (Some(_), None) => return Ok(missing_right),
            (Some(left), Some(right)) if is_equality => Some(left.cmp(right)),
            (Some(left), Some(right)) => rank(left, &Operand::Text(right.to_owned()))?,
        },
        (Operand::Property(name), literal) => match find(name) {
            Some(value) => against(value, literal)?,
            None => return Ok(None),
        },
        (literal, Operand::Property(name)) => match find(name) {
            Some(value) => against(value, literal)?.map(Ordering::reverse),
            None => return Ok(missing_right),
        },
        _ => return Err(Mismatch),
    };
    Ok(ordering.map(|ordering| match relation {
        Relation::Equal => ordering.is_eq(),
        Relation::Less => ordering.is_lt(),
        Relation::LessOrEqual => ordering.is_le(),
        Relation::Greater => ordering.is_gt(),
        Relation::GreaterOrEqual => ordering.is_ge(),
    }))
}
