use std::time::Duration;

use super::*;
use crate::config::{BatchPlan, Problem, RetryPlan};

fn seconds(count: u64) -> Option<Duration> {
    Some(Duration::from_secs(count))
}

#[test]
fn the_file_overrides_the_attribute_key_by_key() {
    let declared = Declared {
        tag: Some("paid".into()),
        timeout: seconds(9),
        retry: RetryPlan { attempts: Some(5), backoff: seconds(1), max_backoff: None },
        takes_batch: true,
        batch_size: Some(500),
        batch_wait: seconds(2),
        ..handler("bill")
    };
    let text =
        format!("{BILLING}[handlers.bill]\ntopic = 'eu'\nretry.attempts = 3\nbatch.size = 7");
    let bill = join(read(&text), &[declared]).unwrap().groups.remove(0).handlers.remove(0);
    assert_eq!((bill.topics[0].as_str(), bill.tags.to_string().as_str()), ("eu", "paid"));
    assert_eq!(Some(bill.timeout), seconds(9));
    assert_eq!(bill.retry, RetryPlan { attempts: Some(3), backoff: seconds(1), max_backoff: None });
    assert_eq!(
        bill.batch,
        Some(BatchPlan { size: 7, bytes: 4 << 20, wait: Duration::from_secs(2) })
    );
}

#[test]
fn only_a_batch_handler_has_batch_settings() {
    let plan = join(read(BILLING), &[Declared { takes_batch: true, ..handler("bill") }]).unwrap();
    let default = BatchPlan { size: 100, bytes: 4 << 20, wait: Duration::from_millis(200) };
    assert_eq!(plan.groups[0].handlers[0].batch, Some(default));
    assert_eq!(billing("").unwrap().handlers[0].batch, None);
    assert_mistakes(
        billing("[handlers.bill]\nbatch.wait = '1s'"),
        &[("handlers.bill.batch", "a `Batch` argument")],
    );
}

#[test]
fn every_handler_must_be_both_registered_and_in_a_group() {
    let text = "groups.billing.handlers = ['bil']\nhandlers.refnud.timeout = '1s'\n\
                handlers.spare.enabled = false";
    assert_mistakes(
        join(read(text), &["bill", "refund", "spare"].map(handler)),
        &[
            ("handlers.refnud", r#"did you mean "refund"?"#),
            ("handlers.bill", "is in no group"),
            ("handlers.refund", "is in no group"),
            ("groups.billing.handlers", r#"did you mean "bill"?"#),
        ],
    );
}

#[test]
fn the_file_alone_shows_these_mistakes_between_keys() {
    let text = r#"
        groups.billing.handlers = ["bill", "refund", "bill"]
        handlers.bill.enabled = false
        handlers.refund.topic = "%RETRY%billing"
        handlers.refund.retry = { backoff = "1m", max_backoff = "5s" }
    "#;
    assert_mistakes(
        read(text),
        &[
            ("groups.billing.handlers", r#"lists "bill" more than once"#),
            ("handlers.refund.retry.backoff", "backoff (1m) is above max_backoff (5s)"),
            ("handlers.bill.enabled", "would skip its messages for good"),
            ("groups.billing.handlers", "own retry topic"),
        ],
    );
}

#[test]
fn the_attribute_takes_part_in_the_checks() {
    let retry = RetryPlan { backoff: seconds(60), ..RetryPlan::default() };
    let bill = Declared { topics: vec!["%RETRY%billing".into()], retry, ..handler("bill") };
    assert_mistakes(
        join(read(&format!("{BILLING}[handlers.bill]\nretry.max_backoff = '5s'")), &[bill]),
        &[
            ("handlers.bill.retry.max_backoff", "backoff (1m) is above max_backoff (5s)"),
            ("groups.billing.handlers", "own retry topic"),
        ],
    );
}

#[test]
fn tags_may_overlap_only_across_groups_or_topics() {
    let handlers = [
        Declared { tag: Some("created || paid".into()), ..handler("bill") },
        Declared { tag: Some("paid || cancelled".into()), ..handler("audit") },
    ];
    let together = "groups.billing.handlers = ['bill', 'audit']\n";
    assert_mistakes(
        join(read(together), &handlers),
        &[("groups.billing.handlers", r#""bill" and "audit" both take "paid""#)],
    );
    for fix in ["handlers.audit.tag = 'cancelled'", "handlers.audit.topic = 'audit'"] {
        let plan = join(read(&format!("{together}{fix}")), &handlers).unwrap();
        let names: Vec<_> = plan.groups[0].handlers.iter().map(|it| &it.name).collect();
        assert_eq!(names, ["bill", "audit"]);
    }
    let apart =
        "groups.a.handlers = 'bill'\ngroups.b.handlers = 'audit'\ngroups.c.handlers = 'bill'";
    assert_eq!(join(read(apart), &handlers).unwrap().groups.len(), 3);
}

#[test]
fn the_apps_own_mistakes_are_listed_with_the_rest() {
    let config = Config::read("", &Environment::default(), Origins::default()).unwrap();
    let bill = handler("bill");
    let strategies = ["mine", "mine", "even"].map(str::to_owned).to_vec();
    let code = crate::config::AppCode { handlers: vec![bill; 2], strategies, ..Default::default() };
    let more = vec![Problem::new("App::state", "no Db")];
    assert_mistakes(
        config.resolve(&code, more),
        &[
            ("client.name_servers", "is missing"),
            ("groups", r#"add [groups.my_group] with handlers = ["bill"]"#),
            ("App::handlers", r#"two handlers are called "bill""#),
            ("App::strategy", r#"two strategies are called "mine""#),
            ("App::strategy", r#""even" names a built-in strategy"#),
            ("App::state", "no Db"),
        ],
    );
}
