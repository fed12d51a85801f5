//! Keeps the texts of errors short, since every message that waits for a retry holds one.

use std::fmt::{self, Display, Write};

/// The most bytes of an error, a panic's text or a reason that are kept.
const LONGEST: usize = 1024;
const LONGEST_QUOTE: usize = 300;
const MARK: &str = "[..]";

/// The text, with its middle cut out if it is longer than [`LONGEST`].
pub(crate) fn shortened(text: impl Display) -> String {
    shortened_to(LONGEST, text)
}

/// The start of the text, quoted and escaped for a status.
pub(crate) fn quoted(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(LONGEST_QUOTE)];
    format!("{kept:?}{}", if kept.len() < text.len() { ".." } else { "" })
}

/// Both ends are kept, because a chain of causes ends with the one that explains most. The whole
/// text is never in memory.
pub(crate) fn shortened_to(longest: usize, text: impl Display) -> String {
    let mut ends = Ends { longest, start: String::new(), end: String::new(), length: 0 };
    // What a faulty `Display` has written before its error is still worth having.
    let _ = write!(ends, "{text}");
    let Ends { mut start, end, length, .. } = ends;
    if length <= longest {
        start.push_str(&end);
    } else {
        start.truncate(start.floor_char_boundary((longest - MARK.len()) / 2));
        start.push_str(MARK);
        start.push_str(last(&end, longest / 2 - MARK.len()));
    }
    start.shrink_to_fit();
    start
}

/// The first half of what may be kept, and the latest bytes after that.
struct Ends {
    longest: usize,
    start: String,
    end: String,
    length: usize,
}

impl Write for Ends {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = (self.longest / 2).saturating_sub(self.length);
        let (early, late) = text.split_at(text.floor_char_boundary(room));
        self.start.push_str(early);
        self.end.push_str(last(late, self.longest));
        if self.end.len() > 2 * self.longest {
            self.end = last(&self.end, self.longest).to_owned();
        }
        self.length = self.length.saturating_add(text.len());
        Ok(())
    }
}

fn last(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_text_is_whole_or_has_lost_only_its_middle(
            parts in prop::collection::vec("[a-z订é]{0,60}", 0..8),
        ) {
            let in_parts = fmt::from_fn(|f| parts.iter().try_for_each(|part| f.write_str(part)));
            let (whole, short) = (parts.concat(), shortened_to(64, in_parts));
            match short.split_once(MARK) {
                None => prop_assert_eq!(&short, &whole),
                Some((start, end)) => {
                    prop_assert!(whole.len() > 64 && start.len().min(end.len()) > 24);
                    prop_assert!(whole.starts_with(start) && whole.ends_with(end));
                }
            }
            prop_assert!(short.capacity() <= 64);
        }
    }
}
