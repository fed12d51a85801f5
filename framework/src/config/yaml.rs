//! From YAML text to a tree of untyped values.

use std::collections::HashMap;

use config::{FileFormat, Format};
use yaml_rust2::parser::{Event, Parser};

use super::document::Entries;
use super::error::Problem;

const DEEPEST: usize = 64;
const MOST_VALUES: usize = 100_000;

pub(super) fn parse(text: &str) -> Result<Entries, Problem> {
    let text = text.trim_start_matches('\u{feff}');
    let refuse = |cause: &str| Problem::new("the file", format!("cannot be read as YAML: {cause}"));
    check_size(text).map_err(|cause| refuse(&cause))?;
    FileFormat::Yaml.parse(None, text).map_err(|error| {
        // The errors that end with a place or a count are the ones that quote no value.
        match error.to_string() {
            text if text.ends_with(|c: char| c.is_ascii_digit()) => refuse(&text),
            text if text.ends_with("expected a map") => {
                refuse("it has no keys; write each as `key: value`")
            }
            _ => refuse("put a value such as `{{ name }}` or `.inf` in quotes"),
        }
    })
}

/// The reader recurses, and copies what an alias stands for. So a small file could use up the stack
/// or the memory. A syntax error is left to the reader.
fn check_size(text: &str) -> Result<(), String> {
    let mut parser = Parser::new_from_str(text);
    // For each anchor its values and depth. For each open list or table, its anchor, the values
    // before it, and its depth so far.
    let (mut anchors, mut open, mut values) = (HashMap::new(), Vec::new(), 0);
    while let Ok((event, _)) = parser.next_token() {
        let (count, depth) = match event {
            Event::StreamEnd => break,
            Event::Scalar(..) => (1, 0),
            Event::Alias(anchor) => anchors.get(&anchor).copied().unwrap_or((1, 0)),
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((anchor, values, 0));
                (1, 0)
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let (anchor, before, depth) = open.pop().unwrap_or_default();
                anchors.insert(anchor, (values - before, depth + 1));
                (0, depth + 1)
            }
            _ => continue,
        };
        values += count;
        open.last_mut().into_iter().for_each(|(.., deepest)| *deepest = depth.max(*deepest));
        if open.len() + depth > DEEPEST || values > MOST_VALUES {
            return Err(format!(
                "with its aliases, it has more than {DEEPEST} levels or {MOST_VALUES} values; \
                 move these settings to a file of their own"
            ));
        }
    }
    Ok(())
}
