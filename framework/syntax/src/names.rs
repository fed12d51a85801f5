//! The names that a broker accepts for topics and consumer groups.

use crate::{SyntaxError, placeholder};

const MAX_TOPIC: usize = 127;
/// The group's retry topic must fit too. If it does not, a broker acknowledges the heartbeat but
/// never registers the member.
const MAX_GROUP: usize = MAX_TOPIC - "%RETRY%".len();

/// Checks that a broker accepts `name` as a topic.
pub fn check_topic(name: &str) -> Result<(), SyntaxError> {
    check_name("topic", name, MAX_TOPIC)
}

/// Checks that a broker accepts `name` as a consumer group, and can give it a retry topic.
pub fn check_group(name: &str) -> Result<(), SyntaxError> {
    if name == "DEFAULT_CONSUMER" {
        return Err(SyntaxError(format!(
            "RocketMQ reserves the group name {name:?}; choose another"
        )));
    }
    check_name("group", name, MAX_GROUP)
}

fn check_name(kind: &str, name: &str, max: usize) -> Result<(), SyntaxError> {
    const ALLOWED: &str = "ASCII letters, digits, `_`, `-`, `%` and `|`";
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-%|".contains(c);
    let problem = if name.is_empty() {
        format!("the {kind} name is empty; give one made of {ALLOWED}")
    } else if placeholder::is_in(name) {
        format!("the {kind} name {name:?} {}", placeholder::ADVICE)
    } else if let Some(c) = name.chars().find(|&c| !allowed(c)) {
        format!("the {kind} name {name:?} contains {c:?}; use only {ALLOWED}")
    } else if name.len() > max {
        format!("the {kind} name has {} characters; shorten it to {max} or fewer", name.len())
    } else {
        return Ok(());
    };
    Err(SyntaxError(problem))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_topics_are_valid_names() {
        assert_eq!(check_topic("%DLQ%billing_eu-1|a"), Ok(()));
    }

    #[test]
    fn a_group_leaves_room_for_its_retry_topic() {
        assert_eq!(check_topic(&"t".repeat(127)), Ok(()));
        assert!(check_topic(&"t".repeat(128)).unwrap_err().0.contains("127 or fewer"));
        assert_eq!(check_group(&"g".repeat(120)), Ok(()));
        assert!(check_group(&"g".repeat(121)).unwrap_err().0.contains("120 or fewer"));
    }

    #[test]
    fn a_bad_name_is_refused_with_its_cause() {
        for (name, cause) in [
            ("", "is empty"),
            ("orders.eu", "contains '.'"),
            ("${shop.group}", "placeholder"),
            ("订单", "contains '订'"),
            ("a\n", r#""a\n" contains '\n'"#),
            ("DEFAULT_CONSUMER", "reserves"),
        ] {
            let error = check_group(name).unwrap_err().0;
            assert!(error.contains(cause), "{error}");
        }
    }
}
