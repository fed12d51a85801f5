//! Turns a condition into one for which a broker selects the same messages.
//!
//! A broker may select more, such as `NaN` for `total > 100`, since the member evaluates the
//! condition again. It must never select less.

use std::fmt;

use super::{Condition, Node, Operand, Place, Relation};

/// From here on, a 64-bit float cannot tell a whole number from its neighbours.
const INEXACT: f64 = (1u64 << 53) as f64;
/// The smallest float above zero. A broker refuses `0.0`.
const TINY: f64 = f64::from_bits(1);

impl Node {
    /// The node for a broker. The message is selected only if this node's value is `wanted`.
    pub(super) fn for_broker(&self, wanted: bool) -> Option<Self> {
        Some(match self {
            Self::Not(inner) => Self::Not(Box::new(inner.for_broker(!wanted)?)),
            Self::All(nodes) => Self::All(list(nodes, wanted, !wanted)?),
            Self::Any(nodes) => Self::Any(list(nodes, wanted, wanted)?),
            Self::Compare(left, relation, right) => comparison(left, *relation, right)?,
            // A 4.9 broker selects nothing for these.
            Self::Search { .. } => return None,
            Self::Constant(_) | Self::IsNull(_) | Self::In(..) => self.clone(),
        })
    }

    /// The property that this node compares with a number.
    fn numeric_property(&self) -> Option<&str> {
        match self {
            Self::Compare(Operand::Property(name), _, other)
            | Self::Compare(other, _, Operand::Property(name)) => {
                other.as_double().map(|_| &**name)
            }
            _ => None,
        }
    }

    /// Whether it does nothing but compare one property with numbers, as `NOT BETWEEN` does.
    fn tests_one_number(&self) -> bool {
        let mut first = self;
        while let Some(child) = first.children().first() {
            first = child;
        }
        let name = first.numeric_property();
        name.is_some() && !self.has(&|it| it.children().is_empty() && it.numeric_property() != name)
    }
}

/// On a broker, a property that is not a number rejects the message at once. That is wrong where
/// one node is enough, and a later one could have selected it. So comparisons of numbers go last.
fn list(nodes: &[Node], wanted: bool, one_is_enough: bool) -> Option<Vec<Node>> {
    let mut nodes = nodes.to_vec();
    if one_is_enough {
        let can_fail = |node: &Node| node.has(&|it| it.numeric_property().is_some());
        nodes.sort_by_key(can_fail);
        let failing: Vec<_> = nodes.iter().filter(|node| can_fail(node)).cloned().collect();
        if failing.len() > 1 && !Node::Any(failing).tests_one_number() {
            return None;
        }
    }
    nodes.iter().map(|node| node.for_broker(wanted)).collect()
}

/// Writes each number as a float, so that a broker reads the property as one.
fn comparison(left: &Operand, relation: Relation, right: &Operand) -> Option<Node> {
    use Operand::{Double, Long, Property};
    let as_float = |operand: &Operand| operand.as_double().map_or_else(|| operand.clone(), Double);
    match (left, right) {
        // A broker would round both.
        (Property(_), Property(_)) if relation != Relation::Equal => None,
        (Long(number), _) | (_, Long(number)) if (*number as f64).abs() >= INEXACT => None,
        (Property(name), zero) if zero.as_double() == Some(0.0) => Some(with_zero(name, relation)),
        (zero, Property(name)) if zero.as_double() == Some(0.0) => Some(match relation {
            // What is missing on the right is unequal, not unknown.
            Relation::Equal => {
                let is_present = Node::Not(Box::new(Node::IsNull(name.clone())));
                Node::All(vec![is_present, with_zero(name, relation)])
            }
            Relation::Less => with_zero(name, Relation::Greater),
            Relation::LessOrEqual => with_zero(name, Relation::GreaterOrEqual),
            Relation::Greater => with_zero(name, Relation::Less),
            Relation::GreaterOrEqual => with_zero(name, Relation::LessOrEqual),
        }),
        _ => Some(Node::Compare(as_float(left), relation, as_float(right))),
    }
}

fn with_zero(name: &str, relation: Relation) -> Node {
    use Relation::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
    let compare = |relation, number| {
        Node::Compare(Operand::Property(name.to_owned()), relation, Operand::Double(number))
    };
    match relation {
        Equal => Node::All(vec![compare(Greater, -TINY), compare(Less, TINY)]),
        Less => compare(LessOrEqual, -TINY),
        LessOrEqual => compare(Less, TINY),
        Greater => compare(GreaterOrEqual, TINY),
        GreaterOrEqual => compare(Greater, -TINY),
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let join = |nodes: &[Self], word| {
            let texts = nodes.iter().map(|node| match node {
                Self::All(_) | Self::Any(_) => format!("({node})"),
                _ => node.to_string(),
            });
            Vec::from_iter(texts).join(word)
        };
        match self {
            Self::Constant(value) => Operand::Boolean(*value).fmt(f),
            Self::Not(inner) => write!(f, "NOT ({inner})"),
            Self::All(nodes) => f.write_str(&join(nodes, " AND ")),
            Self::Any(nodes) => f.write_str(&join(nodes, " OR ")),
            Self::Compare(left, relation, right) => {
                let sign = match relation {
                    Relation::Equal => "=",
                    Relation::Less => "<",
                    Relation::LessOrEqual => "<=",
                    Relation::Greater => ">",
                    Relation::GreaterOrEqual => ">=",
                };
                write!(f, "{left} {sign} {right}")
            }
            Self::IsNull(property) => write!(f, "{property} IS NULL"),
            Self::In(property, list) => {
                let quoted = list.iter().map(|text| Condition::quote(text));
                write!(f, "{property} IN ({})", Vec::from_iter(quoted).join(", "))
            }
            Self::Search { property, place, text, negated } => {
                let word = match place {
                    Place::Anywhere => "CONTAINS",
                    Place::Start => "STARTSWITH",
                    Place::End => "ENDSWITH",
                };
                let not = if *negated { "NOT " } else { "" };
                write!(f, "{property} {not}{word} {}", Condition::quote(text))
            }
        }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Property(name) => f.write_str(name),
            Self::Text(text) => f.write_str(&Condition::quote(text)),
            Self::Boolean(value) => f.write_str(if *value { "TRUE" } else { "FALSE" }),
            Self::Int(number) => write!(f, "{number}"),
            Self::Long(number) => write!(f, "{number}"),
            // This form always has a fraction or an exponent.
            Self::Double(number) => write!(f, "{number:?}"),
        }
    }
}
