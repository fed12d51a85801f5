//! A header's fields, in two allocations however many there are.

use std::fmt::{Display, Write};

#[derive(Clone, Default)]
pub(super) struct Fields {
    /// Keys and values, back to back.
    text: String,
    entries: Vec<Entry>,
}

#[derive(Clone)]
struct Entry {
    key: usize,
    value: usize,
    end: usize,
}

impl Entry {
    #[inline]
    fn has_key(&self, text: &str, key: &str) -> bool {
        self.value - self.key == key.len()
            && text.as_bytes()[self.key..self.value] == *key.as_bytes()
    }
}

impl Fields {
    /// Adds a field, unless its value is empty.
    pub(super) fn push(&mut self, key: &str, value: impl Display) {
        self.push_with(key, |text| write!(text, "{value}").is_ok());
    }

    /// The same, without the cost of formatting.
    pub(super) fn push_str(&mut self, key: &str, value: &str) {
        self.push_with(key, |text| text.write_str(value).is_ok());
    }

    fn push_with(&mut self, key: &str, write_value: impl FnOnce(&mut String) -> bool) {
        if self.entries.is_empty() {
            // Enough for a pull or its reply.
            self.text.reserve(256);
            self.entries.reserve(12);
        }
        let start = self.text.len();
        self.text.push_str(key);
        let middle = self.text.len();
        if write_value(&mut self.text) && self.text.len() > middle {
            self.entries.push(Entry { key: start, value: middle, end: self.text.len() });
        }
    }

    pub(super) fn remove(&mut self, key: &str) {
        if self.get(key).is_some() {
            self.entries.retain(|entry| !entry.has_key(&self.text, key));
        }
    }

    /// If a peer repeats a key, the last value counts, as in Java.
    pub(super) fn get(&self, key: &str) -> Option<&str> {
        let entry = self.entries.iter().rfind(|entry| entry.has_key(&self.text, key))?;
        Some(&self.text[entry.value..entry.end])
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        let pair = |entry: &Entry| {
            (&self.text[entry.key..entry.value], &self.text[entry.value..entry.end])
        };
        self.entries.iter().map(pair)
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Fields {}
