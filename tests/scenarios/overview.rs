//! What `rmqa lag`, `top`, `status` and `check` say of a group.

mod top;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::join_all;
use harness::{
    BROKER_A, BROKER_B, Call, Draft, Fixture, Recorder, code, eventually, stop, unique,
    until_status,
};
use rocketmq_actors::{AppHandle, Outcome};
use serde_json::{Value, json};

use crate::reload::Mounted;

const CONSUME_STATS: i16 = 208;
const LAG: &str = "lag GROUP --interval 100ms";

async fn report(fixture: &Fixture) -> Value {
    fixture.rmqa(&format!("{LAG} --json")).await.json().remove(0)
}

/// Starts an ordered member that fails on every queue's first message, and names that in `error`.
async fn blocked(fixture: &Fixture, error: &'static str) -> AppHandle {
    let seen = Recorder::with(async move |it| panic!("order {}: {error}", it.body));
    let settings = "group.order = 'key'\nhandlers.record.retry.backoff = '1h'";
    let (app, count) = (fixture.start(&seen, settings).await, fixture.queues.len());
    fixture.publish((0..count).map(|n| Draft::from(n).order_key(&format!("key: {n}")))).await;
    until_status(&app, |it| it.queues().map(|it| it.waiting_retries).sum::<usize>() == count).await;
    app
}

#[tokio::test]
async fn lag_counts_the_messages_of_queues_that_may_not_be_read() {
    let check = async |shape, unread: usize, cause| {
        let (fixture, seen) = (Fixture::new(4).await, Recorder::default());
        let app = fixture.start(&seen, "").await;
        fixture.publish(0..4).await;
        fixture.until_committed(4).await;
        stop(app).await;
        fixture.publish(4..12).await;
        fixture.referee.shape_topic(&fixture.topic, BROKER_A, shape).await;
        let app = fixture.start(&seen, "").await;
        seen.done.count(12 - unread).await;
        fixture.until_committed(12 - unread as u64).await;

        assert_eq!(report(&fixture).await["lag"], unread);
        let text = fixture.rmqa(LAG).await.text();
        assert!(text.contains(cause) && text.contains("not readable"), "{text}");
        stop(app).await;
    };
    tokio::join!(check([4, 4, 2], 8, "its permission is 2"), check([2, 4, 6], 4, "only 2 of"));
}

#[tokio::test]
async fn check_fails_for_a_topic_that_one_of_its_brokers_does_not_let_be_read() {
    let fixture = Fixture::on(&[BROKER_A, BROKER_B], 1).await;
    fixture.referee.shape_topic(&fixture.topic, BROKER_B, [1, 1, 2]).await;
    let file = Mounted::new(&fixture, "");
    let ran = fixture.rmqa(&format!("check --config {}", file.path().display())).await;
    assert!(ran.code == 1 && ran.out.contains("may not be read on broker-b"), "{ran:?}");
}

#[tokio::test]
async fn check_fails_for_a_missing_group_that_its_broker_would_not_create() {
    let fixture = Fixture::new(1).await;
    let file = Mounted::new(&fixture, "");
    let check = format!("check --config {}", file.path().display());
    fixture.rmqa(&check).await.text();

    let (fixture, relay) = fixture.relayed().await;
    relay.show_setting("autoCreateSubscriptionGroup", false);
    let check = format!("{check} -n {}", fixture.name_server);
    let ran = fixture.rmqa(&check).await;
    assert!(ran.code == 1 && ran.out.contains("does not exist on broker-a"), "{ran:?}");
    // The other broker does not have the topic.
    fixture.referee.create_group(&fixture.group, BROKER_A).await;
    fixture.rmqa(&check).await.text();
}

#[tokio::test]
async fn lag_counts_the_members_of_a_group_whose_topic_does_not_exist_and_says_so() {
    let (mut fixture, seen) = (Fixture::new(1).await, Recorder::default());
    fixture.topic = unique("absent");
    let apps = [fixture.start(&seen, "").await, fixture.start(&seen, "").await];
    fixture.until_members(2).await;
    let found = report(&fixture).await;
    assert_eq!(found["members"], 2);
    assert!(found["reason"].as_str().unwrap().contains("does not exist"), "{found}");
    assert_eq!(fixture.rmqa(LAG).await.text().matches("does not exist").count(), 1);
    join_all(apps.map(stop)).await;
}

#[tokio::test]
async fn a_healthy_queue_that_is_a_little_behind_looks_calm() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..10).await;
    fixture.until_committed(10).await;
    // Each look finds the commit one further on, and the end two beyond that.
    let ((fixture, relay), looks) = (fixture.relayed().await, Arc::new(AtomicU64::new(0)));
    let topic = fixture.topic.clone();
    relay.intercept(async move |call: Call| {
        let is_stats = call.frame.code == CONSUME_STATS && call.frame.field("topic") == topic;
        let reply = call.forward().await?;
        if !is_stats {
            return Some(reply);
        }
        let offset = 10 + looks.fetch_add(1, Ordering::Relaxed);
        let set = |text: String, name, to| {
            text.replace(&format!("{name}Offset\":10"), &format!("{name}Offset\":{to}"))
        };
        let body = set(set(reply.text(), "consumer", offset), "broker", offset + 2);
        Some(reply.with_body(body))
    });
    let text = fixture.rmqa(&format!("{LAG} --topic TOPIC")).await.text();
    assert!(text.contains("keeping up") && !text.contains(['█']), "{text}");
    assert!(!text.contains("losing") && !text.contains("stalled"), "{text}");
    stop(app).await;
}

#[tokio::test]
async fn five_groups_take_a_line_each() {
    let (fixture, seen) = (Fixture::new(8).await, Recorder::default());
    let groups = [(); 5].map(|()| fixture.other_group());
    let apps = join_all(groups.iter().map(|it| it.start(&seen, ""))).await;
    fixture.publish(0..8).await;
    join_all(groups.iter().map(|it| it.until_committed(8))).await;
    let names = groups.map(|it| it.group);
    let lag = format!("lag {} --interval 100ms", names.join(" "));
    let text = fixture.rmqa(&lag).await.text();
    let lines = Vec::from_iter(text.lines().map(|it| Vec::from_iter(it.split_whitespace())));
    assert_eq!(lines.len(), 6, "{text}");
    assert_eq!(lines[0], ["GROUP", "MEMBERS", "LAG", "AGE", "RATE", "RETRIES", "DEAD", "REASON"]);
    for (line, name) in lines[1..].iter().zip(&names) {
        assert_eq!(*line, [name, "1", "0", "-", "0/s", "0", "0", "-"]);
    }
    let text = fixture.rmqa(&format!("{lag} --queues")).await.text();
    assert_eq!(text.matches("broker-a/7").count(), 5, "{text}");
    join_all(apps.into_iter().map(stop)).await;
}

#[tokio::test]
async fn one_error_on_eight_queues_is_said_once() {
    let fixture = Fixture::new(8).await;
    let app = blocked(&fixture, "the database is down").await;
    for command in [LAG, "status GROUP"] {
        let text = fixture.rmqa(command).await.text();
        assert_eq!(text.matches("the database is down").count(), 1, "{text}");
        assert!(text.contains("8 queues"), "{text}");
    }
    let found = report(&fixture).await;
    assert_eq!(json!([found["lag"], found["waiting_retries"]]), json!([8, 8]));
    assert_eq!(found["reasons"][0]["queues"].as_array().unwrap().len(), 8);
    stop(app).await;
}

#[tokio::test]
async fn an_open_breaker_is_the_worst_reason_and_is_said_once_for_all_members() {
    let fixture = Fixture::new(2).await;
    let first = blocked(&fixture, "one bad order").await;
    let second = fixture.start(&Recorder::default(), "group.order = 'key'").await;
    fixture.until_members(2).await;
    let ((fixture, relay), asked) = (fixture.relayed().await, Arc::new(AtomicU64::new(1)));
    relay.intercept(async move |call: Call| {
        let is_status = call.frame.code == code::RUNNING_INFO;
        let reply = call.forward().await?;
        if !is_status {
            return Some(reply);
        }
        let seconds = asked.fetch_add(1, Ordering::Relaxed);
        let reason = format!("the breaker of bill has been open for {seconds}s: no database");
        let open = json!([{ "handler": "bill", "open_seconds": seconds, "reason": reason }]);
        let field = |value| format!("\"open_breakers\":{value}").replace('"', "\\\"");
        let body = reply.text().replace(&field(json!([])), &field(open));
        Some(reply.with_body(body))
    });
    for command in [LAG, "status GROUP"] {
        let text = fixture.rmqa(command).await.text();
        assert_eq!(text.matches("no database").count(), 1, "{text}");
    }
    let text = fixture.rmqa(LAG).await.text();
    assert!(text.lines().nth(1).unwrap().ends_with("breaker open: bill"), "{text}");
    tokio::join!(stop(first), stop(second));
}

#[tokio::test]
async fn a_stopped_groups_line_has_its_age_its_due_retries_and_its_dead_letters() {
    let fixture = Fixture::new(1).await;
    let app = fixture.start(&Recorder::with(async |_| Outcome::dead_letter("no")), "").await;
    fixture.publish(0..2).await;
    fixture.until_committed(2).await;
    fixture.dead_letters(2).await;
    stop(app).await;
    let retries = &fixture.referee.queues(&fixture.retry_topic()).await[0];
    fixture.referee.send(retries, "due").await;
    fixture.publish(2..5).await;

    let found = eventually("the lag", async || report(&fixture).await, |it| it["lag"] == 4).await;
    let figures = json!([found["members"], found["waiting_retries"], found["dead_letters"]]);
    assert_eq!(figures, json!([0, 1, 2]));
    assert!(found["lag_seconds"].as_f64() >= Some(0.1), "{found}");
    assert!(found["reason"].as_str().unwrap().contains("no member"), "{found}");
}

#[tokio::test]
async fn lag_says_when_it_lacks_a_brokers_queues_and_names_a_missing_permission() {
    let fixture = Fixture::on(&[BROKER_A, BROKER_B], 1).await;
    let app = fixture.start(&Recorder::default(), "").await;
    fixture.until_committed(0).await;
    let (fixture, relay) = fixture.relayed().await;
    relay.intercept(async |call: Call| match (&*call.server, call.frame.code) {
        (BROKER_B, CONSUME_STATS) => call.answer(1, "the disk has failed"),
        _ => call.forward().await,
    });
    let found = report(&fixture).await;
    let reason = found["reason"].as_str().unwrap();
    assert!(reason.contains(BROKER_B) && reason.contains("the disk has failed"), "{found}");

    relay.refuse(&[CONSUME_STATS], 16, "no permission");
    let ran = fixture.rmqa(LAG).await;
    assert!(ran.code == 1 && ran.errors.contains("Get on the"), "{ran:?}");
    stop(app).await;
}

#[tokio::test]
async fn every_blocked_queue_is_counted_and_a_second_stuck_message_of_one_is_named() {
    let fixture = Fixture::new(2).await;
    let seen = Recorder::with(async |it| panic!("{}", it.body));
    let settings =
        "group.order = 'key'\nhandlers.record = { retry.backoff = '1h', breaker = false }";
    let app = fixture.start(&seen, settings).await;
    fixture.publish(["frozen", "unknown", "closed"].map(|it| Draft::from(it).order_key(it))).await;
    until_status(&app, |it| it.queues().map(|it| it.waiting_retries).sum::<usize>() == 3).await;
    let text = fixture.rmqa(LAG).await.text();
    assert!(text.contains("2 queues blocked"), "{text}");
    let text = fixture.rmqa("status GROUP").await.text();
    assert!(seen.failed.all().iter().all(|it| text.contains(&it.id)), "{text}");
    stop(app).await;
}

#[tokio::test]
async fn a_pause_in_the_file_is_named_where_the_group_seems_to_have_no_member() {
    let fixture = Fixture::new(1).await;
    stop(fixture.start(&Recorder::default(), "").await).await;
    let file = Mounted::new(&fixture, "group.paused = true");
    for command in [LAG, "status GROUP", "resume GROUP"] {
        let ran = fixture.rmqa(&format!("{command} --config {}", file.path().display())).await;
        assert!(format!("{ran:?}").contains("`paused = true`"), "{ran:?}");
    }
}
