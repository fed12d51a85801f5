//! From TOML text to a tree of untyped values.

use std::error::Error;

use config::{FileFormat, Format, Map, Value};

use super::error::Problem;

pub(super) type Entries = Map<String, Value>;

pub(super) fn parse(text: &str) -> Result<Entries, Problem> {
    FileFormat::Toml.parse(None, text).map_err(|error| locate(text, &*error))
}

/// The parser's own `Display` quotes the line, which may hold a secret.
fn locate(text: &str, error: &(dyn Error + 'static)) -> Problem {
    let Some(error) = error.downcast_ref::<toml::de::Error>() else {
        return Problem::new("TOML", format!("a number does not fit in 64 bits ({error})"));
    };
    let Some((before, after)) = error.span().and_then(|span| text.split_at_checked(span.start))
    else {
        return Problem::new("TOML", error.message());
    };
    let line = before.matches('\n').count() + 1;
    let start = before.rsplit('\n').next().unwrap_or_default().trim_start_matches('\u{feff}');
    let column = start.chars().count() + 1;
    let hint = if start.starts_with("```") {
        "; remove the Markdown fence"
    } else if start.ends_with('\r') && !after.starts_with('\n') {
        "; save the file with LF or CRLF line endings"
    } else {
        after.chars().next().and_then(lookalike).unwrap_or_default()
    };
    Problem::new(
        format!("line {line}, column {column}"),
        format!("this is not valid TOML: {}{hint}", error.message()),
    )
}

/// Characters that come with pasted text, and that the eye takes for others or misses.
fn lookalike(c: char) -> Option<&'static str> {
    Some(match c {
        '“' | '”' | '„' | '‘' | '’' => "; replace the curly quotes with straight ones",
        '\u{a0}' | '\u{202f}' | '\u{3000}' => {
            "; replace the no-break or full-width space with a plain one"
        }
        '\u{200b}' | '\u{feff}' => "; remove the invisible character there",
        '，' | '＝' | '；' | '：' => "; replace the full-width punctuation with ASCII",
        _ => return None,
    })
}
