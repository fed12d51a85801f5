//! Tag expressions, such as `created || paid`.

/// Which tags a subscription takes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TagExpression {
    /// Every message, tagged or not: `*`.
    All,
    /// Messages with one of these tags, in the order written, without repeats.
    AnyOf(Vec<String>),
}

impl TagExpression {
    /// Whether a message with this tag is taken.
    pub fn matches(&self, tag: Option<&str>) -> bool {
        match self {
            Self::All => true,
            Self::AnyOf(tags) => tag.is_some_and(|tag| tags.iter().any(|wanted| wanted == tag)),
        }
    }
}
