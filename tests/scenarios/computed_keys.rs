//! Order keys that code computes.

use harness::{Fixture, Recorder, numbers, start, stop, until_status};
use rocketmq_actors::{App, Message, Outcome};

const SETTINGS: &str = "group = { order = 'key', start_from = 'first' }
                        handlers.record.retry.backoff = '1h'";

fn app(fixture: &Fixture, seen: &Recorder, key: fn(u64) -> u64) -> App {
    let key = move |message: &Message| message.json().ok().map(key);
    fixture.app(seen, SETTINGS).order_key(&fixture.group, key)
}

#[tokio::test]
async fn a_stuck_key_holds_only_itself_and_a_deploy_that_changes_the_keys_loses_and_repeats_nothing()
 {
    let fixture = Fixture::new(1).await;
    fixture.publish(0..100).await;
    let old =
        Recorder::with(async |it| if it.number() == 3 { Outcome::Retry } else { Outcome::Done });
    let member = start(app(&fixture, &old, |number| number % 10)).await;
    old.done.count(90).await;
    let names_key = |reason: &String| reason.contains("key \"3\"");
    until_status(&member, |it| it.queues().any(|it| it.reason.as_ref().is_some_and(names_key)))
        .await;
    let group = &fixture.group;
    let found =
        fixture.rmqa(&format!("find --key 3 --topic {} --group {group}", fixture.topic)).await;
    assert!(found.out.contains("asked for a retry"), "{found:?}");
    stop(member).await;

    // The stuck message keeps its key, and those behind it get others.
    let new = Recorder::default();
    let member = start(app(&fixture, &new, |number| number % 7)).await;
    fixture.until_committed(100).await;
    stop(member).await;
    assert_eq!(numbers(&new.done.all()), Vec::from_iter((3..100).step_by(10)));
    assert_eq!(old.done.size(), 90);
}

#[tokio::test]
async fn messages_whose_key_panics_or_is_missing_run_one_at_a_time_under_a_warning() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let logs = fixture.logs();
    fixture.publish(0..5).await;
    let member = start(app(&fixture, &seen, |_| panic!("on purpose"))).await;
    seen.done.count(5).await;
    logs.find("the warning", |it| it.warns_of("`App::order_key` gave none, or panicked")).await;
    stop(member).await;
    assert_eq!(seen.peak(), 1);
}

#[tokio::test]
async fn a_key_that_would_have_no_effect_is_an_error_at_start() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    for (group, settings, cause) in [
        ("other", SETTINGS, "no group is named \"other\""),
        (&fixture.group, "", "order: must be \"key\""),
        (&fixture.group, "group = { order = 'key', order_key = 'KEYS' }", "has no effect"),
    ] {
        let app = fixture.app(&seen, settings).order_key(group, |_| Some(1));
        let error = app.start().await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
