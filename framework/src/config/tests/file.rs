use std::path::PathBuf;

use config::Value;
use proptest::prelude::*;

use super::*;
use crate::config::table::{Findings, Table};
use crate::config::{document, kinds};

/// Loads a file with these bytes.
fn load(bytes: &[u8]) -> Result<Config, ConfigError> {
    let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
    std::fs::write(&file, bytes).unwrap();
    Config::load_in(file.path(), None, &Environment::default())
}

#[test]
fn every_mistake_is_told_at_once() {
    let text = r#"
        [client]
        memory = 64
        [groups.billing]
        handlers = ["bill"]
        order = "keys"
        order_key = "KEYS"
        concurency = 8
        [handlers.bill]
        timeout = 30
        attempts = 3
        [group.archive]
    "#;
    assert_mistakes(
        read(text),
        &[
            ("client.memory", "only 64 bytes; give a size of 64KiB or more"),
            ("groups.billing.order", r#"did you mean "key"? The choices are: none, key, queue"#),
            ("groups.billing.concurency", r#"did you mean "concurrency"? The keys here are: "#),
            ("handlers.bill.timeout", r#"has no unit; write "30s""#),
            ("handlers.bill.attempts", "belongs under [handlers.NAME.retry]"),
            ("group", r#"did you mean "groups"?"#),
        ],
    );
}

#[test]
fn debug_prints_the_readable_text() {
    let error = read("[groups.billing]").unwrap_err();
    let text = "the configuration has a mistake:\n  \
                groups.billing.handlers: is missing; give a list of handlers' names";
    assert_eq!([format!("{error}"), format!("{error:?}")], [text, text]);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let text = format!("# Équipe\n{BILLING}concurrency = 8\n");
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let [clean, saved] = [text, saved].map(|text| load(text.as_bytes()).unwrap());
    assert_eq!(saved.settings.groups["billing"].plan.concurrency.max, 8);
    assert_eq!(format!("{:?}", clean.settings), format!("{:?}", saved.settings));
}

#[test]
fn a_file_that_cannot_be_read_is_named_with_the_cause() {
    let utf16: Vec<_> = "\u{feff}[client]".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_mistakes(load(&utf16), &[("the file", "save it as UTF-8")]);

    let missing = PathBuf::from("no-such-file.toml");
    let tried = std::path::absolute(&missing).unwrap().display().to_string();
    assert_mistakes(Config::load(missing), &[("the file", &tried)]);
}

#[test]
fn a_syntax_error_gives_its_place_but_not_its_line() {
    for (line, place, cause) in [
        ("id = hunter2", "line 2, column 6", "must be quoted"),
        ("id = \"hunter2", "line 2, column 14", "expected `\"`"),
        ("id = “hunter2”", "line 2, column 6", "curly quotes"),
        ("```toml", "line 2, column 8", "Markdown fence"),
        ("id = 'hunter2'\r#", "line 2, column 16", "line endings"),
        ("id = 'a'\nid = 'hunter2'", "line 3, column 1", "duplicate key"),
        ("id = 99999999999999999999 # hunter2", "TOML", "does not fit"),
    ] {
        let result = read(&format!("[client]\n{line}"));
        assert!(!format!("{result:?}").contains("hunter2"), "{result:?}");
        assert_mistakes(result, &[(place, cause)]);
    }
}

#[test]
fn a_byte_order_mark_takes_no_column() {
    assert_mistakes(read("\u{feff}id = x"), &[("line 1, column 6", "must be quoted")]);
}

#[test]
fn a_tag_with_an_unseen_character_is_refused() {
    for tag in ["order\u{a0}paid", "paid\u{200b}"] {
        let text = format!("handlers.bill.tag = '{tag}'");
        assert_mistakes(read(&text), &[("handlers.bill.tag", "no-break or zero-width space")]);
    }
}

#[test]
fn a_value_in_a_tables_place_is_one_mistake() {
    assert_mistakes(read("[groups]\nbilling = ['bill']"), &[("groups.billing", "give a table")]);
    assert_mistakes(read("[[groups]]\nname = 'a'"), &[("groups", "is a list")]);
}

#[test]
fn control_characters_are_escaped() {
    assert_mistakes(
        read("[groups.\"a\\nb\\u001b\"]\nhandlers = ['bill']"),
        &[(r#"groups."a\nb\u{1b}""#, r"contains '\n'")],
    );
}

#[test]
fn a_secret_in_an_optional_table_is_required_only_with_it_and_never_shown() {
    let read = |text| {
        let mut findings = Findings::default();
        let root = Some(Value::new(None, document::parse(text).unwrap()));
        let key = Table::read(String::new(), root, &mut findings, |table| {
            table.optional_table("login", |table| table.required("key", kinds::secret(), ""))
        });
        assert_eq!(findings.declared.len(), 1);
        let result = Origins::default().verdict(key, findings.problems);
        assert!(!format!("{result:?}").contains("4711"), "{result:?}");
        result
    };
    assert_eq!(read("").unwrap(), None);
    assert_eq!(read("login.key = '4711'").unwrap().unwrap().expose(), "4711");
    assert_mistakes(read("login.key = 4711"), &[("login.key", "in quotes")]);
    assert_mistakes(read("login.kye = '4711'"), &[("login.key", "missing"), ("login.kye", "mean")]);
}

#[test]
fn deep_nesting_is_refused_without_exhausting_the_stack() {
    assert!(read(&format!("a = {}", "[".repeat(100_000))).is_err());
    assert!(read(&format!("{}a = 1", "a.".repeat(100_000))).is_err());
    let variable = format!("RMQA{}", "__A".repeat(10_000));
    assert_mistakes(read_in("", &[(&variable, "1")]), &[(&variable, "so many parts")]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_value_for_any_key_gives_a_plan_or_names_its_variable(
        key in any::<prop::sample::Index>(),
        value in "[-+0-9a-zT Z:.,;/|\\[\\]'é\n]{0,24}|2025-0[0-9]-[0-3]1T[0-2]3:00[-+0-9:.Zé ]{0,12}",
    ) {
        let keys = crate::config::keys::declarations();
        let key = key.get(&keys);
        let table = key.table.replace("groups.NAME", "groups.billing").replace("NAME", "bill");
        let variable = format!("RMQA.{table}.{}", key.name).replace('.', "__").to_uppercase();
        let bill = Declared { takes_batch: true, ..handler("bill") };
        if let Err(error) = join(read_in(BILLING, &[(&variable, &value)]), &[bill]) {
            // A key may also be right, and lack its companion.
            let error = error.to_string();
            prop_assert!(error.contains(&variable) || error.contains("is missing"), "{error}");
        }
    }
}
