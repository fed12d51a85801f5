//! Keeps the reference in `docs/configuration.md` equal to the key table.

use std::fmt::Write;

use super::table::{Declaration, keys_of};
use super::{Config, keys, strategy};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
const MARK: &str = "<!-- The rest is generated from framework/src/config/keys.rs. -->\n";

fn section(page: &mut String, title: &str, keys: &[(String, &Declaration)]) {
    writeln!(page, "\n### `{title}`\n\n| Key | Value | Default | Effect |\n|---|---|---|---|")
        .unwrap();
    for (name, Declaration { expects, default, doc, .. }) in keys {
        let cells = [&format!("`{name}`"), expects, default, *doc];
        writeln!(page, "| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | ")).unwrap();
    }
    let live = keys.iter().filter(|(_, key)| key.is_live);
    let mut live = Vec::from_iter(live.filter_map(|(name, _)| name.split('.').next()));
    live.dedup();
    if !live.is_empty() {
        writeln!(page, "\nA [reload](operations.md#reloading) applies `{}`.", live.join("`, `"))
            .unwrap();
    }
}

fn reference() -> String {
    let mut page = "\n## Reference\n".to_owned();
    // A nested table's keys are listed with its parent's, as `retry.attempts`.
    let mut tables: Vec<(String, Vec<_>)> = Vec::new();
    let declarations = keys::declarations();
    for key in &declarations {
        let path: Vec<_> = key.table.split('.').chain([key.name]).collect();
        let (table, name) = path.split_at(if path[1] == "NAME" { 2 } else { 1 });
        let title = format!("[{}]", table.join("."));
        if tables.last().is_none_or(|(last, _)| *last != title) {
            tables.push((title, Vec::new()));
        }
        tables.last_mut().unwrap().1.push((name.join("."), key));
    }
    for (title, keys) in &tables {
        section(&mut page, title, keys);
    }
    let stream = keys_of("", |table| keys::stream("NAME", table));
    let mut names: Vec<_> =
        stream.iter().map(|key| if key.table.is_empty() { key.name } else { &key.table }).collect();
    names.dedup();
    page +=
        "\n### `[streams.NAME]`\n\nA [stream](pull-mode.md#streams) takes these keys of a group";
    writeln!(page, ": `{}`.", names.join("`, `")).unwrap();
    for (read, names) in strategy::BUILT_IN {
        let declared = keys_of("", read);
        let keys: Vec<_> = declared.iter().map(|key| (key.name.to_owned(), key)).collect();
        if !keys.is_empty() {
            section(&mut page, &format!("strategy = {{ name = {:?} }}", names[0]), &keys);
        }
    }
    page
}

fn page() -> String {
    std::fs::read_to_string(PAGE).unwrap().replace("\r\n", "\n")
}

pub(super) fn keep_fresh(path: &str, fresh: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, fresh).unwrap();
    }
    let update = "UPDATE_DOCS=1 cargo test -p rocketmq-actors --lib config::";
    let stored = std::fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    assert!(stored == fresh, "{path} is stale; run `{update}`");
}

#[test]
fn the_reference_matches_the_key_table() {
    let page = page();
    let (prose, _) = page.split_once(MARK).expect("the page has the mark");
    keep_fresh(PAGE, &format!("{prose}{MARK}{}", reference()));
}

#[test]
fn the_examples_on_the_page_are_valid() {
    let page = page();
    let examples: Vec<_> = page.split("```toml\n").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        Config::from_toml(example.split_once("```").unwrap().0).unwrap();
    }
}
