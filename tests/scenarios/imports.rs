//! The framework's modules import each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The code of a file, or of all files in a folder, without comments.
fn code_of(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| code_of(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_none_or(|it| it != "rs") => String::new(),
        Err(_) => {
            let text = fs::read_to_string(path).unwrap();
            text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
        }
    }
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../framework/src").join(path)
}

#[test]
fn the_modules_of_the_actors_form_no_circle() {
    let paths = fs::read_dir(source("actors")).unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let mut modules = BTreeMap::from_iter(paths.map(|path| (name(&path), code_of(&path))));
    modules.remove("mod");
    let imports = |code: &str, other: &str| {
        [format!("super::{other}::"), format!("actors::{other}::")]
            .iter()
            .any(|it| code.contains(it))
    };
    assert!(imports(&modules["consumer"], "rebalance"));
    for (name, code) in &modules {
        // What `mod.rs` exports again would hide the module that it comes from.
        let prefix = if source("actors").join(name).is_dir() { "actors::" } else { "super::" };
        let is_direct = |rest: &str| rest.starts_with(char::is_lowercase);
        assert!(code.split(prefix).skip(1).all(is_direct), "{name} must name the modules it uses");
    }
    // A module that imports none of the rest is in no circle.
    loop {
        let rest = BTreeSet::from_iter(modules.keys().cloned());
        modules.retain(|name, code| rest.iter().any(|other| other != name && imports(code, other)));
        if modules.len() == rest.len() {
            return assert!(rest.is_empty(), "there is a circle among {rest:?}");
        }
    }
}

#[test]
fn the_worker_does_not_import_its_pool_nor_the_protocol_a_message() {
    assert!(code_of(&source("workers/pool.rs")).contains("worker::Worker"));
    let worker = code_of(&source("workers/worker.rs")) + &code_of(&source("workers/shared.rs"));
    assert!(!worker.contains("pool::") && !mentions(&worker, "Pool"));

    let paths = fs::read_dir(source("protocol")).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.file_stem().is_some_and(|name| name != "tests")) {
        let code = code_of(&path);
        assert!(!code.contains("crate::message") && !mentions(&code, "Message"), "{path:?}");
    }
}

fn mentions(code: &str, name: &str) -> bool {
    code.split(|it: char| !it.is_alphanumeric() && it != '_').any(|word| word == name)
}
