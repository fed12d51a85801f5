//! Gives a condition the value that a broker gives it: true, false, unknown or an error.

use std::cmp::Ordering;

use super::{Mismatch, Node, Operand, Place, Relation};

type Truth = Result<Option<bool>, Mismatch>;

impl Node {
    pub(super) fn evaluate<'a>(&self, find: &impl Fn(&str) -> Option<&'a str>) -> Truth {
        Ok(match self {
            Self::Constant(value) => Some(*value),
            Self::Not(inner) => inner.evaluate(find)?.map(|value| !value),
            Self::All(nodes) => until(false, nodes, find)?,
            Self::Any(nodes) => until(true, nodes, find)?,
            Self::Compare(left, relation, right) => compare(left, *relation, right, find)?,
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
fn until<'a>(decisive: bool, nodes: &[Node], find: &impl Fn(&str) -> Option<&'a str>) -> Truth {
    let mut result = Some(!decisive);
    for node in nodes {
        match node.evaluate(find)? {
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
) -> Truth {
    let is_equality = relation == Relation::Equal;
    // Equality is not symmetric on a broker: what is missing on the right is unequal, not unknown.
    let missing_right = is_equality.then_some(false);
    let ordering = match (left, right) {
        (Operand::Property(left), Operand::Property(right)) => match (find(left), find(right)) {
            (None, None) => return Ok(is_equality.then_some(true)),
            (None, Some(_)) => return Ok(None),
            (Some(_), None) => return Ok(missing_right),
            (Some(left), Some(right)) if is_equality => left.cmp(right),
            (Some(left), Some(right)) => double(left)?.total_cmp(&double(right)?),
        },
        (Operand::Property(name), literal) => match find(name) {
            Some(value) => literal.rank(value)?,
            None => return Ok(None),
        },
        (literal, Operand::Property(name)) => match find(name) {
            Some(value) => literal.rank(value)?.reverse(),
            None => return Ok(missing_right),
        },
        _ => return Err(Mismatch),
    };
    Ok(Some(match relation {
        Relation::Equal => ordering.is_eq(),
        Relation::Less => ordering.is_lt(),
        Relation::LessOrEqual => ordering.is_le(),
        Relation::Greater => ordering.is_gt(),
        Relation::GreaterOrEqual => ordering.is_ge(),
    }))
}

impl Operand {
    /// Where a property's `value` stands against this literal, when read as the literal's type.
    fn rank(&self, value: &str) -> Result<Ordering, Mismatch> {
        Ok(match self {
            Self::Text(text) | Self::Property(text) => value.cmp(text),
            Self::Boolean(flag) => value.eq_ignore_ascii_case("true").cmp(flag),
            Self::Int(number) => value.parse::<i32>().map_err(|_| Mismatch)?.cmp(number),
            Self::Long(number) => value.parse::<i64>().map_err(|_| Mismatch)?.cmp(number),
            Self::Double(number) => double(value)?.total_cmp(number),
        })
    }

    pub(super) fn as_double(&self) -> Option<f64> {
        match *self {
            Self::Int(number) => Some(number.into()),
            Self::Long(number) => Some(number as f64),
            Self::Double(number) => Some(number),
            _ => None,
        }
    }
}

/// Reads a number as Java's `Double.valueOf` does, hexadecimal ones apart.
fn double(text: &str) -> Result<f64, Mismatch> {
    let text = text.trim_matches(|c| c <= ' ');
    let digits = match text.strip_prefix(['+', '-']).unwrap_or(text) {
        "NaN" => return Ok(f64::NAN.abs()),
        "Infinity" => text,
        other if other.starts_with(char::is_alphabetic) => return Err(Mismatch),
        _ => text.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(text),
    };
    digits.parse().map_err(|_| Mismatch)
}
