//! Placeholders such as `${shop.tag}`, which Spring and template engines fill in.

pub(crate) const ADVICE: &str = "has a placeholder that nothing has filled in; write its value, or \
                                 set the key with an environment variable";

pub(crate) fn is_in(text: &str) -> bool {
    ["${", "#{"].iter().any(|opening| text.contains(opening))
        || (text.starts_with("{{") && text.ends_with("}}"))
}
