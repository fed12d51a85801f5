//! From text to a tree of untyped values.

use std::error::Error;
use std::fmt;
use std::path::Path;

use config::{FileFormat, Format, Map, Value, ValueKind};

use super::error::{Problem, alternatives, key_path};
use super::kinds::mismatch;
#[cfg(feature = "yaml")]
use super::yaml::parse as parse_yaml;

pub(super) type Entries = Map<String, Value>;

/// A whole tree. `Debug` does not show it, since it may hold secrets.
#[derive(Clone)]
pub(super) struct Document(pub Entries);

impl fmt::Debug for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<document>")
    }
}

/// The file's name gives the format.
pub(super) fn parse_file(file: Option<&Path>, text: &str) -> Result<Entries, Problem> {
    let extension = file.and_then(Path::extension).unwrap_or_default();
    let is_yaml = ["yaml", "yml"].iter().any(|it| extension.eq_ignore_ascii_case(it));
    if is_yaml {
        return parse_yaml(text);
    }
    parse(text).map_err(|problem| match file.is_none() || extension.eq_ignore_ascii_case("toml") {
        true => problem,
        false => {
            let hint = "Only a file that is named *.yaml or *.yml is read as YAML";
            Problem::new(problem.key(), format!("{}. {hint}", problem.message()))
        }
    })
}

pub(super) fn parse(text: &str) -> Result<Entries, Problem> {
    FileFormat::Toml.parse(None, text).map_err(|error| locate(text, &*error))
}

#[cfg(not(feature = "yaml"))]
fn parse_yaml(_: &str) -> Result<Entries, Problem> {
    Err(Problem::new("the file", format!("is YAML, which {}", super::needs_feature("yaml"))))
}

/// The table at the dotted `path`, or all of `root` if there is no path.
pub(super) fn section(mut root: Entries, path: Option<&str>) -> Result<Entries, Problem> {
    let (Some(mut rest), mut above) = (path, String::new()) else { return Ok(root) };
    loop {
        // A key may itself hold dots, as Spring's often do.
        let (name, below) = match rest.split_once('.').filter(|_| !root.contains_key(rest)) {
            Some((name, below)) => (name, Some(below)),
            None => (rest, None),
        };
        let is_section = |value: &Value| matches!(value.kind, ValueKind::Table(_) | ValueKind::Nil);
        let Some(value) = root.remove(name).filter(is_section) else {
            let sections = root.iter().filter(|(_, value)| is_section(value));
            let mut names = Vec::from_iter(sections.map(|(name, _)| key_path(&above, name)));
            names.sort();
            let (wanted, names) =
                (key_path(&above, name), Vec::from_iter(names.iter().map(|it| &**it)));
            let help = alternatives(
                &wanted,
                if above.is_empty() { "sections" } else { "sections there" },
                &names,
            );
            return Err(Problem::new("the file", format!("has no section {wanted:?}; {help}")));
        };
        (root, above) = (value.into_table().unwrap_or_default(), key_path(&above, name));
        let Some(below) = below else { return Ok(root) };
        rest = below;
    }
}

/// The tree that a serde format has given.
pub(super) fn root(value: Value) -> Result<Entries, Problem> {
    match with_plain_times(value).kind {
        ValueKind::Table(entries) => Ok(entries),
        ValueKind::Nil => Ok(Entries::new()),
        other => Err(Problem::new("the section", mismatch(&other, "a table of keys"))),
    }
}

/// Serde has no type for a time, so the `toml` crate passes one as a table with this one key.
fn with_plain_times(value: Value) -> Value {
    let ValueKind::Table(mut entries) = value.kind else { return Value::new(None, value.kind) };
    entries.remove("$__toml_private_datetime").unwrap_or_else(|| {
        let entries = entries.into_iter().map(|(key, value)| (key, with_plain_times(value)));
        Value::new(None, Entries::from_iter(entries))
    })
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
