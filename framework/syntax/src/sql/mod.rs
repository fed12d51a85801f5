//! SQL92 conditions on a message's properties, such as `region = 'eu' AND total > 100`.
//!
//! A [`Condition`] compares numbers by value. A broker reads a property as the type of the number
//! beside it, as a [`BrokerCondition`] does. So a broker is sent a [rewritten](rewrite) condition.

mod evaluate;
mod numbers;
mod parse;
mod rewrite;
#[cfg(test)]
mod tests;
mod tokens;

use std::cell::Cell;
use std::fmt;

use self::tokens::Token;
use crate::{SyntaxError, placeholder};

const MAX_LENGTH: usize = 32 * 1024;
const MAX_DEPTH: usize = 64;

/// A parsed condition. It displays as it was written.
#[derive(Debug, Clone)]
pub struct Condition {
    text: String,
    root: Node,
}

/// A condition with the meaning that Apache's broker gives it.
#[derive(Debug, Clone)]
pub struct BrokerCondition(Node);

/// A message was not selected, and a property that was compared with a number is not a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a property is compared with a number, but it is not a number")]
pub struct Mismatch;

#[derive(Debug, Clone, PartialEq)]
enum Node {
    Constant(bool),
    Not(Box<Node>),
    All(Vec<Node>),
    Any(Vec<Node>),
    Compare(Operand, Relation, Operand),
    IsNull(String),
    In(String, Vec<String>),
    /// A missing property fails it, negated or not.
    Search {
        property: String,
        place: Place,
        text: String,
        negated: bool,
    },
}

/// On a broker, a number's type decides how a property is read.
#[derive(Debug, Clone, PartialEq)]
enum Operand {
    Property(String),
    Text(String),
    Boolean(bool),
    Int(i32),
    Long(i64),
    Double(f64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Relation {
    Equal,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    Anywhere,
    Start,
    End,
}

impl Condition {
    /// Parses a condition of at most 32 KiB, with parentheses at most 64 deep.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        let text = text.trim();
        let root = read(text, |token| match token {
            Token::Text(text) if placeholder::is_in(text) => Some(tokens::PLACEHOLDER),
            _ => None,
        })?;
        let lacks_quotes = |node: &Node| match node {
            Node::Compare(Operand::Property(left), _, Operand::Property(_)) => left == "TAGS",
            _ => false,
        };
        if root.has(&lacks_quotes) {
            let fix = "put the tag in single quotes, as in TAGS = 'paid'";
            return Err(SyntaxError(format!("the condition compares TAGS with a property; {fix}")));
        }
        Ok(Self { text: text.to_owned(), root })
    }

    /// Whether the message with these properties is selected.
    ///
    /// A comparison of a number with something else is unknown, like one with a missing property.
    pub fn matches<'a>(
        &self,
        property: impl Fn(&str) -> Option<&'a str>,
    ) -> Result<bool, Mismatch> {
        let has_mismatch = Cell::new(false);
        let rank = |value: &str, other: &Operand| {
            let ordering = numbers::by_value(value, other);
            has_mismatch.set(has_mismatch.get() || ordering.is_none());
            Ok(ordering)
        };
        let is_selected = self.root.evaluate(&property, &rank)? == Some(true);
        if !is_selected && has_mismatch.get() { Err(Mismatch) } else { Ok(is_selected) }
    }

    /// The text for which every broker selects all that this condition selects, if there is one.
    pub fn for_broker(&self) -> Option<String> {
        let root = self.root.for_broker(true)?;
        // Members of other clients compare the text with their own.
        let text = if root == self.root { self.text.clone() } else { root.to_string() };
        BrokerCondition::parse(&text).is_ok().then_some(text)
    }

    /// Whether it does more than compare properties with each other.
    pub(crate) fn tests_values(&self) -> bool {
        self.root.has(&|node| match node {
            Node::Compare(Operand::Property(_), _, Operand::Property(_)) => false,
            other => other.children().is_empty(),
        })
    }

    /// `text` as a string in SQL.
    pub fn quote(text: &str) -> String {
        format!("'{}'", text.replace('\'', "''"))
    }
}

impl BrokerCondition {
    /// Parses a condition as [`Condition::parse`] does, but refuses `0.0` as a broker does.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        let root = read(text.trim(), |token| match token {
            Token::Number(digits) if digits != "0" && digits.parse() == Ok(0.0) => {
                Some("brokers refuse 0.0")
            }
            _ => None,
        })?;
        Ok(Self(root))
    }

    /// Whether a broker selects the message. A number that it cannot read rejects the message.
    pub fn matches<'a>(&self, property: impl Fn(&str) -> Option<&'a str>) -> bool {
        let rank = |value: &str, other: &Operand| numbers::as_a_broker(value, other).map(Some);
        self.0.evaluate(&property, &rank) == Ok(Some(true))
    }
}

impl Node {
    fn children(&self) -> &[Self] {
        match self {
            Self::Not(inner) => std::slice::from_ref(inner),
            Self::All(nodes) | Self::Any(nodes) => nodes,
            _ => &[],
        }
    }

    /// Whether this node or one below it passes `test`.
    fn has(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.children().iter().any(|child| child.has(test))
    }
}

/// Parses `text`, unless `objection` finds a problem with one of its tokens.
fn read(text: &str, objection: fn(Token<'_>) -> Option<&'static str>) -> Result<Node, SyntaxError> {
    if text.len() > MAX_LENGTH {
        let problem = format!("the SQL condition is over {MAX_LENGTH} bytes long; shorten it");
        return Err(SyntaxError(problem));
    }
    let parsed = tokens::split(text).and_then(|tokens| {
        let mistake = |&(token, rest)| Some(Mistake { rest, problem: objection(token)? });
        tokens.iter().find_map(mistake).map_or_else(|| parse::condition(&tokens), Err)
    });
    parsed.map_err(|Mistake { rest, problem }| {
        let near: String = rest.chars().take(24).collect();
        SyntaxError(match rest {
            "" => format!("the SQL condition ends too soon: {problem}"),
            _ => format!("the SQL condition has a mistake at {near:?}: {problem}"),
        })
    })
}

impl PartialEq for Condition {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

struct Mistake<'a> {
    /// The text from the mistake on.
    rest: &'a str,
    problem: &'static str,
}
