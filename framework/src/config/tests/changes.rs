use super::{BILLING, handler, read};
use crate::config::table::Declaration;
use crate::config::{AppCode, Changes, Config, Declared, Plan, keys};

fn reload(old: &str, new: &str) -> Option<(Changes, Plan, Plan)> {
    let bill = Declared { takes_batch: true, ..handler("bill") };
    let code = AppCode { handlers: vec![bill], ..AppCode::default() };
    let resolve = |config: Config| config.resolve(&code, Vec::new());
    let (old, new) = (read(old).unwrap(), read(new).ok()?);
    let (merged, changes) = old.merged(&new, &code, resolve).ok()?;
    Some((changes, resolve(merged).unwrap(), resolve(new).unwrap()))
}

#[test]
fn every_key_of_the_table_is_applied_or_named_as_needing_a_restart() {
    const VALUES: &str =
        "3 0.5 7s 5/s 3MiB true false h:1 retry first key broadcasting circle x=1 other";
    const OLD: &str = "groups.billing.handlers = ['bill']";
    let (_, before, _) = reload(OLD, OLD).unwrap();
    let mut tried = 0;
    for Declaration { table, name, is_live, .. } in keys::declarations() {
        let table = table.replace("groups.NAME", "groups.billing").replace("NAME", "bill");
        let path = format!("{table}.{name}");
        let reloads =
            VALUES.split(' ').filter_map(|it| reload(OLD, &format!("{OLD}\n{path} = '{it}'")));
        // Some keys are valid only beside others.
        let Some((changes, merged, new)) = reloads.into_iter().find(|it| it.2 != before) else {
            continue;
        };
        let Changes { applied, need_restart } = changes;
        let (named, other, expected) =
            if is_live { (applied, need_restart, &new) } else { (need_restart, applied, &before) };
        assert!(named.len() == 1 && path.starts_with(named.first().unwrap()), "{path}: {named:?}");
        assert!(other.is_empty() && merged == *expected, "{path}");
        tried += 1;
    }
    assert!(tried > 45, "{tried}");
}

#[test]
fn another_spelling_of_the_same_value_is_no_change() {
    let old = format!("{BILLING}drain_timeout = '60s'");
    let new =
        format!("{BILLING}drain_timeout = '1m'\norder = 'NONE'\n[handlers.bill]\ntopic = 'orders'");
    let (changes, ..) = reload(&old, &new).unwrap();
    assert!(changes.applied.is_empty() && changes.need_restart.is_empty(), "{changes:?}");
}

#[test]
fn a_handler_that_leaves_its_group_keeps_its_limits_until_the_restart() {
    let code = AppCode {
        handlers: vec![handler("bill"), Declared::named("old", "t")],
        ..AppCode::default()
    };
    let resolve = |config: Config| config.resolve(&code, Vec::new());
    let old = read("groups.g.handlers = ['bill', 'old']\nhandlers.old.rate_limit = '5/s'").unwrap();
    let new = read("groups.g.handlers = ['bill']\nhandlers.old.enabled = false").unwrap();
    let (merged, changes) = old.merged(&new, &code, resolve).unwrap();
    assert_eq!(Vec::from_iter(changes.need_restart), ["groups.g.handlers"]);
    assert_eq!(resolve(merged).unwrap(), resolve(old).unwrap());
}
