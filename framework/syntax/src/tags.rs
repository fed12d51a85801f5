//! Tag expressions, such as `created || paid`.

use std::collections::BTreeSet;
use std::fmt;

use crate::SyntaxError;

/// Which tags a subscription takes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TagExpression {
    /// Every message, tagged or not: `*`.
    All,
    /// Messages with one of these tags, in the order written, without repeats.
    AnyOf(Vec<String>),
}

impl TagExpression {
    /// Parses `*`, or tags separated by `||`.
    ///
    /// It is stricter than a broker, which takes `order*` or `a | b` as one literal tag and then
    /// silently matches nothing.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        let refuse = |problem| Err(SyntaxError(format!("the tag expression {text:?} {problem}")));
        match text.trim() {
            "*" => return Ok(Self::All),
            "" => return refuse("is empty; write \"*\" to take every message"),
            _ => {}
        }
        let tags = || text.split("||").map(str::trim);
        match tags().find_map(problem_with) {
            Some(problem) => refuse(problem),
            None => Ok(Self::any_of(tags())),
        }
    }

    /// Whether a message with this tag is taken.
    pub fn matches(&self, tag: Option<&str>) -> bool {
        match self {
            Self::All => true,
            Self::AnyOf(tags) => tag.is_some_and(|tag| tags.iter().any(|wanted| wanted == tag)),
        }
    }

    /// The expression that takes what either of the two takes.
    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::AnyOf(ours), Self::AnyOf(theirs)) => {
                Self::any_of(ours.iter().chain(theirs).map(String::as_str))
            }
            _ => Self::All,
        }
    }

    /// The expression that takes what both take, or `None` if no message matches both.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let Self::AnyOf(ours) = self else { return Some(other.clone()) };
        let shared: Vec<_> = ours.iter().filter(|tag| other.matches(Some(tag))).cloned().collect();
        (!shared.is_empty()).then_some(Self::AnyOf(shared))
    }

    fn any_of<'a>(tags: impl Iterator<Item = &'a str>) -> Self {
        let mut seen = BTreeSet::new();
        Self::AnyOf(tags.filter(|&tag| seen.insert(tag)).map(str::to_owned).collect())
    }
}

fn problem_with(tag: &str) -> Option<&'static str> {
    if tag.is_empty() {
        Some("has a `||` with no tag beside it; remove that `||`")
    } else if tag.contains('|') {
        Some("has a single `|`; separate tags with `||`")
    } else if tag == "*" {
        Some("has `*` among other tags; write \"*\" alone to take every message, or remove it")
    } else if tag.contains('*') {
        Some("has a wildcard, but RocketMQ matches whole tags; list each one, as in \"a || b\"")
    } else if tag.contains(char::is_control) {
        Some("has a control character in a tag; remove it")
    } else {
        None
    }
}

/// The canonical text: `*` or `a || b`.
impl fmt::Display for TagExpression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.pad("*"),
            Self::AnyOf(tags) => f.pad(&tags.join(" || ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tags(text: &str) -> TagExpression {
        TagExpression::parse(text).unwrap()
    }

    #[test]
    fn spacing_and_repeats_leave_the_canonical_text() {
        assert_eq!(tags(" * ").to_string(), "*");
        assert_eq!(tags("b||a ||\n b|| 已付款").to_string(), "b || a || 已付款");
        assert_eq!(tags(&"x".repeat(500)).to_string(), "x".repeat(500));
    }

    #[test]
    fn text_that_would_match_nothing_is_refused_with_the_fix() {
        for (text, fix) in [
            ("", "write \"*\""),
            ("order*", "list each one"),
            ("a || *", "alone"),
            ("a | b", "separate tags with `||`"),
            ("a ||| b", "separate tags with `||`"),
            ("a ||", "remove that `||`"),
            ("a\u{1}b", r#""a\u{1}b" has a control character"#),
        ] {
            let error = TagExpression::parse(text).unwrap_err().0;
            assert!(error.contains(fix), "{error}");
        }
    }

    #[test]
    fn only_the_star_takes_untagged_messages() {
        assert!(tags("*").matches(None));
        assert!(!tags("a").matches(None));
        assert!(tags("a || b").matches(Some("b")));
        assert!(!tags("a").matches(Some("A")));
    }

    #[test]
    fn a_union_takes_what_either_takes() {
        assert_eq!(tags("a || b").union(&tags("b || c")), tags("a || b || c"));
        assert_eq!(tags("a").union(&tags("*")), tags("*"));
    }

    #[test]
    fn an_overlap_names_what_both_take() {
        assert_eq!(tags("a || b").overlap(&tags("b || c")), Some(tags("b")));
        assert_eq!(tags("a").overlap(&tags("*")), Some(tags("a")));
        assert_eq!(tags("*").overlap(&tags("a")), Some(tags("a")));
        assert_eq!(tags("*").overlap(&tags("*")), Some(tags("*")));
        assert_eq!(tags("a").overlap(&tags("b")), None);
    }
}
