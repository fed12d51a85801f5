//! SQL92 conditions on a message's properties, such as `region = 'eu' AND total > 100`.
//!
//! What is accepted here means the same as on a broker. What a broker would misread is refused.

mod evaluate;
mod parse;
#[cfg(test)]
mod tests;
mod tokens;

use std::fmt;

use crate::SyntaxError;

const MAX_LENGTH: usize = 32 * 1024;
const MAX_DEPTH: usize = 64;

/// A parsed condition. It displays as it was written.
#[derive(Debug, Clone)]
pub struct Condition {
    text: String,
    root: Node,
    is_portable: bool,
}

/// A property is not the number that a condition compares it with, which fails the whole condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "a property is not the kind of number that it is compared with; to allow for fractions and \
     large numbers, write 100.0 rather than 100"
)]
pub struct Mismatch;

#[derive(Debug, Clone)]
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

/// A number's type decides how a property is read, as in Java.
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

#[derive(Debug, Clone, Copy)]
enum Place {
    Anywhere,
    Start,
    End,
}

impl Condition {
    /// Parses a condition of at most 32 KiB, with parentheses at most 64 deep.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        let text = text.trim();
        if text.len() > MAX_LENGTH {
            let problem = format!("the SQL condition is over {MAX_LENGTH} bytes long; shorten it");
            return Err(SyntaxError(problem));
        }
        match tokens::split(text).and_then(|tokens| parse::condition(&tokens)) {
            Ok((root, is_portable)) => Ok(Self { text: text.to_owned(), root, is_portable }),
            Err(Mistake { rest: "", problem }) => {
                Err(SyntaxError(format!("the SQL condition ends too soon: {problem}")))
            }
            Err(Mistake { rest, problem }) => {
                let near: String = rest.chars().take(24).collect();
                Err(SyntaxError(format!("the SQL condition has a mistake at {near:?}: {problem}")))
            }
        }
    }

    /// Whether the message with these properties is selected.
    pub fn matches<'a>(
        &self,
        property: impl Fn(&str) -> Option<&'a str>,
    ) -> Result<bool, Mismatch> {
        Ok(self.root.evaluate(&property)? == Some(true))
    }

    /// Whether every broker understands it. Older ones select nothing for `CONTAINS` and its kin.
    pub fn is_portable(&self) -> bool {
        self.is_portable
    }

    /// `text` as a string in SQL.
    pub fn quote(text: &str) -> String {
        format!("'{}'", text.replace('\'', "''"))
    }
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
