//! Reads one TOML table key by key. Asking for a key also declares it: what nobody asked for is
//! unknown, and what was asked for is the reference.

use std::collections::BTreeMap;

use config::{Value, ValueKind};

use super::document::Entries;
use super::error::{Problem, alternatives, key_path};
use super::kinds::{Kind, mismatch};

/// What reading leaves behind, besides the values.
#[derive(Default)]
pub(super) struct Findings {
    pub problems: Vec<Problem>,
    /// Every key that was asked for, in order.
    pub declared: Vec<Declaration>,
    /// Every key that the framework has, to say where a misplaced one belongs.
    pub known: Vec<Declaration>,
}

/// One key of the reference and the schema.
#[cfg_attr(not(test), expect(dead_code, reason = "a test writes the reference"))]
pub(super) struct Declaration {
    pub table: String,
    pub name: &'static str,
    pub expects: String,
    pub schema: serde_json::Value,
    pub default: String,
    pub doc: &'static str,
    /// A reload applies it.
    pub is_live: bool,
}

impl Declaration {
    /// Whether it is `key` of `table`, or lies within that.
    pub fn is_under(&self, table: &str, key: &str) -> bool {
        format!("{}.{}.", self.table, self.name).starts_with(&format!("{table}.{key}."))
    }
}

/// The keys that `read` asks of an empty table.
pub(super) fn keys_of<T>(path: &str, read: impl FnOnce(&mut Table<'_>) -> T) -> Vec<Declaration> {
    let mut findings = Findings::default();
    Table::read(path.to_owned(), None, &mut findings, read);
    findings.declared
}

/// A handler's setting, which its attribute may give too.
#[derive(Debug, Clone)]
pub(super) struct Layered<T> {
    pub configured: Option<T>,
    default: T,
}

impl<T: Clone> Layered<T> {
    pub fn over(&self, attribute: Option<T>) -> T {
        self.configured.clone().or(attribute).unwrap_or_else(|| self.default.clone())
    }
}

pub(super) struct Table<'a> {
    path: String,
    unread: BTreeMap<String, Value>,
    asked: Vec<&'static str>,
    refused: Vec<&'static str>,
    /// Places in `asked`.
    live: Vec<usize>,
    /// Something else stood in the table's place, so its keys are not reported as missing.
    broken: bool,
    findings: &'a mut Findings,
}

impl Table<'_> {
    /// Runs `read` over `value`, then reports the keys that it left.
    pub fn read<T>(
        path: String,
        value: Option<Value>,
        findings: &mut Findings,
        read: impl FnOnce(&mut Table<'_>) -> T,
    ) -> T {
        let (entries, broken) = match value.map(|value| value.kind) {
            None | Some(ValueKind::Nil) => (Entries::new(), false),
            Some(ValueKind::Table(entries)) => (entries, false),
            Some(other) => {
                let text = mismatch(&other, &format!("a table, with its keys under [{path}]"));
                findings.problems.push(Problem::new(&path, text));
                (Entries::new(), true)
            }
        };
        let unread = entries.into_iter().collect();
        let (asked, refused, live) = Default::default();
        let mut table = Table { path, unread, asked, refused, live, broken, findings };
        let first = table.findings.declared.len();
        let result = read(&mut table);
        for key in table.live.iter().filter_map(|place| table.asked.get(*place)) {
            let declared = table.findings.declared[first..].iter_mut();
            declared.filter(|it| it.is_under(&table.path, key)).for_each(|it| it.is_live = true);
        }
        table.report_unread();
        result
    }

    /// Lets a reload apply the key that is asked for next. Any other needs a restart.
    pub fn live(&mut self) -> &mut Self {
        self.live.push(self.asked.len());
        self
    }

    /// A key with a default, which is written as a user would write it.
    pub fn or<T>(
        &mut self,
        name: &'static str,
        kind: Kind<T>,
        default: &str,
        doc: &'static str,
    ) -> T {
        self.take(name, &kind, format!("`{default}`"), doc).unwrap_or_else(|| kind.literal(default))
    }

    /// A key that may be left out. `otherwise` tells the reader of the reference what happens then.
    pub fn optional<T>(
        &mut self,
        name: &'static str,
        kind: Kind<T>,
        otherwise: &str,
        doc: &'static str,
    ) -> Option<T> {
        self.take(name, &kind, otherwise.to_owned(), doc)
    }

    /// A key that must be there. After a mistake the value is a blank that is never used.
    pub fn required<T: Default>(
        &mut self,
        name: &'static str,
        kind: Kind<T>,
        doc: &'static str,
    ) -> T {
        if !self.unread.contains_key(name) && !self.broken {
            self.refuse(name, format!("is missing; give {}", kind.expects));
        }
        self.take(name, &kind, "required".to_owned(), doc).unwrap_or_default()
    }

    /// A key that overrides a handler's attribute, and has a default where both are silent.
    pub fn layered<T>(
        &mut self,
        name: &'static str,
        kind: Kind<T>,
        default: &str,
        doc: &'static str,
    ) -> Layered<T> {
        let configured = self.take(name, &kind, format!("`{default}`"), doc);
        Layered { configured, default: kind.literal(default) }
    }

    /// A nested table. One that is left out reads as empty.
    pub fn table<T>(&mut self, name: &'static str, read: impl FnOnce(&mut Table<'_>) -> T) -> T {
        self.asked.push(name);
        Table::read(key_path(&self.path, name), self.unread.remove(name), self.findings, read)
    }

    /// A nested table that turns something on. Its required keys count only if it is there.
    pub fn optional_table<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut Table<'_>) -> T,
    ) -> Option<T> {
        if self.unread.contains_key(name) {
            return Some(self.table(name, read));
        }
        // It is read all the same, to declare its keys.
        let before = self.findings.problems.len();
        self.table(name, read);
        self.findings.problems.truncate(before);
        None
    }

    /// A key with a default, whose place a table may take.
    pub fn or_table<T>(
        &mut self,
        name: &'static str,
        kind: Kind<T>,
        default: &str,
        doc: &'static str,
        read: impl FnOnce(&mut Table<'_>) -> T,
    ) -> T {
        if matches!(self.unread.get(name), Some(Value { kind: ValueKind::Table(_), .. })) {
            return self.table(name, read);
        }
        let value = self.or(name, kind, default, doc);
        // The table is read all the same, to declare its keys.
        let before = self.findings.problems.len();
        Table::read(key_path(&self.path, name), None, self.findings, read);
        self.findings.problems.truncate(before);
        value
    }

    /// A table of tables whose names the user chooses.
    pub fn each<T>(
        &mut self,
        name: &'static str,
        read: impl Fn(&str, &mut Table<'_>) -> T,
    ) -> BTreeMap<String, T> {
        self.table(name, |outer| {
            let entries = std::mem::take(&mut outer.unread).into_iter();
            entries
                .map(|(name, value)| {
                    let path = key_path(&outer.path, &name);
                    let item = Table::read(path, Some(value), outer.findings, |it| read(&name, it));
                    (name, item)
                })
                .collect()
        })
    }

    /// A key that is a name, or a table of that `name` and the parameters that `read` asks for.
    pub fn parameterised<T>(
        &mut self,
        name: &'static str,
        kind: Kind<String>,
        default: &str,
        doc: &'static str,
        read: impl FnOnce(&str, &mut Table<'_>) -> T,
    ) -> T {
        if matches!(self.unread.get(name), Some(Value { kind: ValueKind::Table(_), .. })) {
            return self.table(name, |table| {
                let chosen = table.required("name", kind, doc);
                if chosen.is_empty() {
                    // Without the name there is no telling which of the other keys are right.
                    table.unread.clear();
                }
                read(if chosen.is_empty() { default } else { &chosen }, table)
            });
        }
        let chosen = self.or(name, kind, default, doc);
        Table::read(key_path(&self.path, name), None, self.findings, |table| read(&chosen, table))
    }

    /// Whether a key that has not been read yet is there.
    pub fn has(&self, name: &str) -> bool {
        self.unread.contains_key(name)
    }

    /// Whether the key was read without a mistake, so that a check may rely on its value.
    pub fn is_sound(&self, name: &str) -> bool {
        !self.refused.contains(&name)
    }

    /// Reports a mistake in one key.
    pub fn refuse(&mut self, name: &'static str, text: impl Into<String>) {
        self.refused.push(name);
        self.findings.problems.push(Problem::new(key_path(&self.path, name), text));
    }

    /// Reports a mistake in the table as a whole.
    pub fn refuse_table(&mut self, text: impl Into<String>) {
        self.findings.problems.push(Problem::new(&self.path, text));
    }

    fn take<T>(
        &mut self,
        name: &'static str,
        kind: &Kind<T>,
        default: String,
        doc: &'static str,
    ) -> Option<T> {
        let (table, expects, schema) =
            (self.path.clone(), kind.expects.clone(), kind.schema.clone());
        self.findings.declared.push(Declaration {
            table,
            name,
            expects,
            schema,
            default,
            doc,
            is_live: false,
        });
        self.asked.push(name);
        let value = self.unread.remove(name)?;
        kind.parse(&value.kind).map_err(|text| self.refuse(name, text)).ok()
    }

    fn report_unread(self) {
        let Findings { problems, known, .. } = self.findings;
        let is_foreign = self.unread.values().any(holds_settings);
        for name in self.unread.keys() {
            // What follows may be a secret.
            if let Some((name, _)) = name.split_once([':', '=']) {
                let text =
                    "is joined to its value; in YAML, write a colon and a space between them";
                problems.push(Problem::new(key_path(&self.path, name.trim()), text));
                continue;
            }
            let help = match home_of(name, &self.path, known) {
                Some(table) => {
                    let here = self.asked.join(", ");
                    format!("it belongs under [{table}]. The keys here are: {here}")
                }
                None if self.path.is_empty() && is_foreign => {
                    let help = alternatives(name, "keys here", &self.asked);
                    format!(
                        "{help}. For one section of a larger file, use `Config::load_section` or `rmqa --section`"
                    )
                }
                None => alternatives(name, "keys here", &self.asked),
            };
            problems.push(Problem::new(key_path(&self.path, name), format!("unknown key; {help}")));
        }
    }
}

/// The table that a misplaced key is most likely meant for: the least nested, and if possible
/// under the same top-level table as `here`.
fn home_of<'a>(name: &str, here: &str, known: &'a [Declaration]) -> Option<&'a str> {
    let homes = known.iter().filter_map(|key| match key.table.rsplit_once('.') {
        _ if key.name == name => Some(key.table.as_str()),
        Some((outer, last)) if last == name => Some(outer),
        _ => None,
    });
    let depth = |table: &str| table.split('.').filter(|part| *part != "NAME").count();
    let area = here.split('.').next();
    homes.min_by_key(|table| (table.split('.').next() != area, depth(table)))
}

/// Whether `value` looks like the section that the user has meant.
fn holds_settings(value: &Value) -> bool {
    let ValueKind::Table(entries) = &value.kind else { return false };
    entries.iter().any(|(key, value)| key == "groups" || key == "client" || holds_settings(value))
}
