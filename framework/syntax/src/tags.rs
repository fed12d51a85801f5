//! Tag expressions, such as `created || paid`.

use std::collections::BTreeSet;
use std::fmt;

use crate::{Condition, SyntaxError, placeholder};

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
    /// It is stricter than a broker, which takes `order*`, `a | b` or `${shop.tag}` as one literal
    /// tag and then silently matches nothing.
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

    /// Advice for a tag that could be real, but was more likely meant as an expression.
    pub fn doubt(tag: &str) -> Option<&'static str> {
        let has_word = |word: &str| tag.split(' ').any(|it| it.eq_ignore_ascii_case(word));
        if tag.contains([',', ';', '，', '；', '、']) || (tag.contains(' ') && has_word("or")) {
            Some("it is read as one tag; separate several tags with `||`")
        } else if tag.starts_with('!') || (tag.contains(['=', '<', '>']) && is_condition(tag)) {
            Some("it is read as a tag; if it is a condition, give it as `sql`")
        } else {
            None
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
    } else if placeholder::is_in(tag) {
        Some(placeholder::ADVICE)
    } else if tag.strip_prefix("sql:").is_some_and(|it| it.starts_with('(') || is_condition(it)) {
        Some("is an SQL condition; remove `sql:` and give it as `sql`, not as a tag")
    } else if tag.contains([' ', '\'']) && Condition::parse(tag).is_ok_and(|it| it.tests_values()) {
        Some("is an SQL condition; give it as `sql`, not as a tag")
    } else if tag.contains('|') {
        Some("has a single `|`; separate tags with `||`")
    } else if tag.contains("｜｜") {
        Some("has a full-width `｜｜`; separate tags with `||`")
    } else if tag.contains("&&") {
        Some("has `&&`, but a message has only one tag; separate tags with `||`")
    } else if is_quoted(tag) {
        Some("has quotes around a tag; remove them, as in \"a || b\"")
    } else if tag.starts_with('(') && !tag.contains(')') {
        Some("has parentheses around its tags; remove them")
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

fn is_condition(text: &str) -> bool {
    Condition::parse(text).is_ok()
}

/// Whether it has the form of `'a'`, `"a"` or `["a", "b"]`.
fn is_quoted(tag: &str) -> bool {
    let inner = tag.trim_matches(['[', ']', '(', ')', ' ']);
    let quotes = ['\'', '"', '‘', '’', '“', '”'];
    inner.strip_prefix(quotes).is_some_and(|rest| rest.ends_with(quotes))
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
            ("a｜｜b", "separate tags with `||`"),
            ("a && b", "only one tag"),
            ("sql:(n > 1)", "remove `sql:`"),
            ("sql:n>1", "remove `sql:`"),
            ("n > 1", "give it as `sql`"),
            ("TAGS in ('a', 'b')", "give it as `sql`"),
            ("a is not null || b", "give it as `sql`"),
            ("${shop.tag:*}", "placeholder"),
            ("a || #{tag}", "placeholder"),
            ("{{ .Values.tag }}", "placeholder"),
            ("'a' || 'b'", "quotes"),
            ("“paid”", "quotes"),
            (r#"["a", "b"]"#, "quotes"),
            ("(a || b)", "parentheses"),
            ("a\u{1}b", r#""a\u{1}b" has a control character"#),
        ] {
            let error = TagExpression::parse(text).unwrap_err().0;
            assert!(error.contains(fix), "{error}");
        }
    }

    #[test]
    fn tags_that_could_be_real_are_at_most_doubted() {
        for tag in ["sql:insert", "$SYS", "it's", "order paid", "a:b", "TRUE", "(new)", "OR", "#1"]
        {
            assert_eq!((tags(tag).to_string(), TagExpression::doubt(tag)), (tag.to_owned(), None));
        }
        for tag in ["a,b", "a; b", "a，b", "cash or card", "type=order", "Home > Garden", "!a"] {
            assert_eq!(tags(tag).to_string(), tag);
            assert!(TagExpression::doubt(tag).is_some(), "{tag}");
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
