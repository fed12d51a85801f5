//! Mistakes in a configuration, and how they are told.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use rocketmq_actors_syntax::suggest;

/// Every mistake that was found in a configuration, each with its key and its fix.
///
/// `Debug` prints the same text as `Display`, so `main` can return this error as it is.
#[derive(Clone)]
pub struct ConfigError {
    file: Option<PathBuf>,
    section: Option<String>,
    problems: Vec<Problem>,
    source: Option<Arc<io::Error>>,
}

impl ConfigError {
    /// The file, if the settings came from one.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The section of that file, if one was asked for.
    pub fn section(&self) -> Option<&str> {
        self.section.as_deref()
    }

    /// The mistakes. There is at least one.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// Whether the file does not exist. [`source`](Error::source) gives any error of reading it.
    pub fn is_not_found(&self) -> bool {
        self.source.as_ref().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub(super) fn caused_by(self, source: io::Error) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }
}

impl PartialEq for ConfigError {
    fn eq(&self, other: &Self) -> bool {
        (&self.file, &self.section, &self.problems)
            == (&other.file, &other.section, &other.problems)
    }
}

impl Eq for ConfigError {}

/// One mistake of a [`ConfigError`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    key: String,
    variable: Option<String>,
    text: String,
}

impl Problem {
    /// Where it is: a key's path such as `groups.billing.order`, or else a line, a variable or a call.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The environment variable that has set the key, if one has.
    pub fn variable(&self) -> Option<&str> {
        self.variable.as_deref()
    }

    /// The cause and the fix, for people.
    pub fn message(&self) -> &str {
        &self.text
    }

    /// `key` says where the mistake is, and `text` gives its cause and its fix.
    pub(crate) fn new(key: impl Into<String>, text: impl Into<String>) -> Self {
        Self { key: key.into(), variable: None, text: text.into() }
    }

    /// `key` gives a `name` that none of the app's `handlers` has.
    pub(crate) fn unknown_handler(key: &str, name: &str, handlers: &[&str]) -> Self {
        let help = alternatives(name, "registered handlers", handlers);
        Self::new(key, format!("{name:?} was not given to App::handlers; {help}"))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, text) = (Printable(&self.key), Printable(&self.text));
        match &self.variable {
            Some(variable) => write!(f, "{} ({key}): {text}", Printable(variable)),
            None => write!(f, "{key}: {text}"),
        }
    }
}

/// Where the settings came from, so that an error points at what has to be edited.
#[derive(Debug, Clone, Default)]
pub(super) struct Origins {
    pub file: Option<PathBuf>,
    pub section: Option<String>,
    /// For each key that the environment set, and each table that it made, the variable.
    pub variables: BTreeMap<String, String>,
}

impl Origins {
    pub fn error(&self, mut problems: Vec<Problem>) -> ConfigError {
        for problem in &mut problems {
            problem.variable = self.variables.get(&problem.key).cloned();
        }
        let mut seen = BTreeSet::new();
        problems.retain(|problem| seen.insert((problem.key.clone(), problem.text.clone())));
        ConfigError {
            file: self.file.clone(),
            section: self.section.clone(),
            problems,
            source: None,
        }
    }

    pub fn verdict<T>(&self, value: T, problems: Vec<Problem>) -> Result<T, ConfigError> {
        if problems.is_empty() { Ok(value) } else { Err(self.error(problems)) }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the configuration")?;
        if let Some(section) = &self.section {
            write!(f, " under \"{}\"", Printable(section))?;
        }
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

impl Error for ConfigError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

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
