//! Mistakes in a configuration, and how they are told.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use rocketmq_actors_syntax::suggest;

/// Every mistake that was found in a configuration, each with its key and its fix.
///
/// `Debug` prints the same text as `Display`, so `main` can return this error as it is.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    file: Option<PathBuf>,
    problems: Vec<Problem>,
}

/// One mistake.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Problem {
    key: String,
    text: String,
}

impl Problem {
    /// `key` says where the mistake is, and `text` gives its cause and its fix.
    pub fn new(key: impl Into<String>, text: impl Into<String>) -> Self {
        Self { key: key.into(), text: text.into() }
    }

    /// `key` gives a `name` that none of the app's `handlers` has.
    pub fn unknown_handler(key: &str, name: &str, handlers: &[&str]) -> Self {
        let help = alternatives(name, "registered handlers", handlers);
        Self::new(key, format!("{name:?} was not given to App::handlers; {help}"))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", Printable(&self.key), Printable(&self.text))
    }
}

/// Where the settings came from, so that an error points at what has to be edited.
#[derive(Debug, Clone, Default)]
pub(super) struct Origins {
    pub file: Option<PathBuf>,
    /// For each key that the environment set, and each table that it made, the variable.
    pub variables: BTreeMap<String, String>,
}

impl Origins {
    pub fn error(&self, mut problems: Vec<Problem>) -> ConfigError {
        for problem in &mut problems {
            if let Some(variable) = self.variables.get(&problem.key) {
                problem.key = format!("{variable} ({})", problem.key);
            }
        }
        let mut seen = BTreeSet::new();
        problems.retain(|problem| seen.insert((problem.key.clone(), problem.text.clone())));
        ConfigError { file: self.file.clone(), problems }
    }

    pub fn verdict<T>(&self, value: T, problems: Vec<Problem>) -> Result<T, ConfigError> {
        if problems.is_empty() { Ok(value) } else { Err(self.error(problems)) }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the configuration")?;
        if let Some(file) = &self.file {
            write!(f, " in \"{}\"", Printable(&file.to_string_lossy()))?;
        }
        match self.problems.len() {
            1 => f.write_str(" has a mistake:")?,
            count => write!(f, " has {count} mistakes:")?,
        }
        self.problems.iter().try_for_each(|problem| write!(f, "\n  {problem}"))
    }
}

impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for ConfigError {}

/// Escapes control characters and nothing else, so that each mistake keeps to its line.
struct Printable<'a>(&'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_debug()) } else { write!(f, "{c}") }
        })
    }
}

/// The path of `name` within `table`, as TOML writes it.
pub(super) fn key_path(table: &str, name: &str) -> String {
    let dot = if table.is_empty() { "" } else { "." };
    let bare = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if !name.is_empty() && name.chars().all(bare) {
        format!("{table}{dot}{name}")
    } else {
        format!("{table}{dot}{name:?}")
    }
}

/// The end of a message about a wrong name: the likely one, and all that are `allowed`.
pub(super) fn alternatives(typo: &str, plural: &str, allowed: &[&str]) -> String {
    if allowed.is_empty() {
        return format!("there are no {plural}");
    }
    let list = allowed.join(", ");
    match suggest(typo, allowed.iter().copied()) {
        Some(likely) => format!("did you mean {likely:?}? The {plural} are: {list}"),
        None => format!("the {plural} are: {list}"),
    }
}
