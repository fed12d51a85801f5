//! Variables such as `RMQA__GROUPS__BILLING__CONCURRENCY`, laid over the file's values.
//!
//! The `config` crate's own source lowercases names, which would turn an override for the group
//! `OrderService` into a second group.

use std::collections::BTreeMap;
use std::ffi::OsString;

use config::{Value, ValueKind};

use super::document::Entries;
use super::error::{Problem, alternatives, key_path};
use super::kinds::loose;

const PREFIX: &str = "RMQA";
const SEPARATOR: &str = "__";
/// Far more parts than any key has. It bounds the depth of the tree.
const MAX_PARTS: usize = 16;
pub(super) const NAMESRV_ADDR: &str = "NAMESRV_ADDR";

/// The variables that bear on the configuration. It has no `Debug`, since some are secret.
#[derive(Default)]
pub(super) struct Environment {
    pub name_servers: Option<String>,
    overrides: BTreeMap<String, OsString>,
}

impl Environment {
    pub fn new<K, V>(variables: impl IntoIterator<Item = (K, V)>) -> Self
    where
        K: Into<OsString>,
        V: Into<OsString>,
    {
        let mut environment = Self::default();
        for (name, value) in variables {
            let name = name.into().to_string_lossy().into_owned();
            if name == NAMESRV_ADDR {
                environment.name_servers = Some(value.into().to_string_lossy().into_owned());
            } else if name.to_ascii_uppercase().starts_with("RMQA_") && name.contains(SEPARATOR) {
                // `RMQA_CLIENT__MEMORY` is kept too, to be reported as the slip that it is.
                environment.overrides.insert(name, value.into());
            }
        }
        environment
    }

    pub fn current() -> Self {
        Self::new(std::env::vars_os())
    }

    /// Removes the variables that override keys, and gives their names.
    pub fn take_overrides(&mut self) -> Vec<String> {
        std::mem::take(&mut self.overrides).into_keys().collect()
    }

    /// Sets each variable's key in `root`. Returns the variable behind each key that was set.
    pub fn apply(
        &self,
        root: &mut Entries,
        problems: &mut Vec<Problem>,
    ) -> BTreeMap<String, String> {
        let mut origins = BTreeMap::new();
        for (variable, value) in &self.overrides {
            let parts: Vec<_> = variable.split(SEPARATOR).collect();
            let outcome = match value.to_str() {
                None => Err("the value is not UTF-8; set it again as UTF-8 text".to_owned()),
                Some(_) if !parts[0].eq_ignore_ascii_case(PREFIX) => {
                    Err(format!("write two underscores after {PREFIX}, as between all its parts"))
                }
                Some(_) if parts.len() > MAX_PARTS => Err("no key has so many parts".to_owned()),
                Some(value) => {
                    Override { variable, value, origins: &mut origins }.set(root, "", &parts[1..])
                }
            };
            problems.extend(outcome.err().map(|text| Problem::new(variable, text)));
        }
        origins
    }
}

struct Override<'a> {
    variable: &'a str,
    value: &'a str,
    origins: &'a mut BTreeMap<String, String>,
}

impl Override<'_> {
    fn set(&mut self, table: &mut Entries, path: &str, parts: &[&str]) -> Result<(), String> {
        let (name, rest) = match find(table, parts)? {
            Some(found) => found,
            // Offsets are stored under a group's exact name, so it is never guessed from capitals.
            None if path == "groups" || path == "streams" => {
                return Err(no_such_group(table, parts[0]));
            }
            None => (parts[0].to_lowercase(), &parts[1..]),
        };
        let path = key_path(path, &name);
        if rest.is_empty() {
            table.insert(name, self.value.into());
            return match self.origins.insert(path.clone(), self.variable.to_owned()) {
                Some(other) => Err(format!("{other} sets {path} too; unset one of the two")),
                None => Ok(()),
            };
        }
        let mut inner = match table.get(&name).cloned() {
            Some(Value { kind: ValueKind::Table(inner), .. }) => inner,
            // `strategy = "fixed"` is short for `strategy = { name = "fixed" }`.
            Some(value) if name == "strategy" || name == "inner" => {
                Entries::from([("name".to_owned(), value)])
            }
            // So is `tls = true` for an empty table.
            Some(Value { kind: ValueKind::Boolean(true), .. })
                if name == "tls" || name == "trace" =>
            {
                Entries::new()
            }
            None | Some(Value { kind: ValueKind::Nil, .. }) => Entries::new(),
            Some(_) => return Err(format!("{path} is not a table, so it has no keys to set")),
        };
        self.set(&mut inner, &path, rest)?;
        if table.insert(name, Value::new(None, inner)).is_none() {
            self.origins.insert(path, self.variable.to_owned());
        }
        Ok(())
    }
}

/// The entry that the first of `parts` name, and the parts after those. A name may itself hold the
/// separator, and the closest spelling wins.
fn find<'a>(
    table: &Entries,
    parts: &'a [&'a str],
) -> Result<Option<(String, &'a [&'a str])>, String> {
    let shouted = |name: &str| name.replace(|c: char| !c.is_alphanumeric(), "_").to_uppercase();
    type Spelling = fn(&str) -> String;
    // Without punctuation, `BILL__RETRY` would pass for a name `bill_retry`.
    let spellings: [(Spelling, usize); 3] =
        [(str::to_owned, parts.len()), (shouted, parts.len()), (loose, 1)];
    for (spell, most_parts) in spellings {
        for count in (1..=most_parts).rev() {
            let wanted = spell(&parts[..count].join(SEPARATOR));
            let mut names: Vec<_> = table.keys().filter(|name| spell(name) == wanted).collect();
            names.sort();
            match names[..] {
                [] => {}
                [name] => return Ok(Some((name.clone(), &parts[count..]))),
                _ => {
                    return Err(format!(
                        "it could mean any of {names:?}; spell that part exactly as the file does"
                    ));
                }
            }
        }
    }
    Ok(None)
}

fn no_such_group(groups: &Entries, name: &str) -> String {
    let mut known: Vec<_> = groups.keys().map(String::as_str).collect();
    known.sort_unstable();
    let help = alternatives(name, "groups", &known);
    format!("the file has no group {name:?}, and a variable cannot add one; {help}")
}
