//! Groups with members of both kinds: Apache's Java client and the framework.

use std::collections::BTreeMap;

use harness::{
    BROKER_A, BROKER_B, Crowd, Fixture, Handled, Recorder, Signal, eventually, numbers, stop,
};
use rocketmq_actors::Outcome;
use serde_json::Value;

const BOTH: [&str; 2] = [BROKER_A, BROKER_B];

/// The framework's `order`, and Java's options for the same mode.
type Mode = (&'static str, &'static [&'static str]);
const UNORDERED: Mode = ("none", &[]);
const ORDERLY: Mode = ("queue", &["--orderly"]);

/// Takes the steps, such as `+java1` and `-rust1`, with 12 queues on two brokers under traffic.
/// After each, every queue must come to have the one owner that the default strategy gives it.
async fn come_and_go((order, options): Mode, steps: &str) -> Vec<Handled> {
    let fixture = Fixture::on(&BOTH, 6).await;
    let mut crowd = Crowd::on(&fixture, &fixture.queues).with_java(&fixture, options);
    let mut members = BTreeMap::new();
    for (sign, name) in steps.split_whitespace().map(|step| step.split_at(1)) {
        if sign == "-" {
            crowd.leave(name).await;
            members.retain(|_, member| *member != name);
        } else if name.starts_with("java") {
            members.insert(crowd.join_java(name).await, name);
        } else {
            // Java's ids begin with an address, so these sort on both sides of them.
            let instance = if name.ends_with(['1', '3']) { "0" } else { "z" };
            let snippet = format!(
                "client.instance = '{instance}'
                 group = {{ order = '{order}', start_from = 'first' }}"
            );
            members.insert(crowd.join(name, |seen| fixture.app(seen, &snippet)).await, name);
        }
        let share = |index| 12 / members.len() + usize::from(index < 12 % members.len());
        let blocks = members.values().enumerate().map(|(index, name)| vec![*name; share(index)]);
        crowd.until_owners(&Vec::from_iter(blocks.flatten())).await;
    }
    crowd.until_none_missed().await;
    let handled = crowd.handled();
    crowd.disperse().await;
    handled
}

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn each_queue_has_one_owner_in_a_mixed_group_of_one_to_nine() {
    come_and_go(UNORDERED, "+java1 +rust1 +java2 +rust2 +java3 +rust3 +java4 +rust4 +rust5").await;
}

const TURNOVER: &str = "+rust1 +java1 +rust2 +java2 -rust1 -java1 -java2";

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn an_unordered_group_misses_nothing_while_either_kind_joins_and_leaves() {
    come_and_go(UNORDERED, TURNOVER).await;
}

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn an_orderly_group_misses_nothing_and_keeps_order_while_either_kind_joins_and_leaves() {
    let mut next = [0; 12];
    for handled in come_and_go(ORDERLY, TURNOVER).await {
        // Java may commit after it has unlocked, so a queue may step back, but never skip ahead.
        assert!(handled.round <= next[handled.queue], "{handled:?} came too soon");
        next[handled.queue] = next[handled.queue].max(handled.round + 1);
    }
}

fn is_delivery(event: &Value) -> bool {
    event["event"] == "delivery"
}

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn a_message_that_fails_in_one_kind_is_retried_by_the_other_with_the_next_attempt() {
    // By circle, Rust gets queue 0 of both brokers and the first broker's retry queue.
    let fixture = Fixture::on(&BOTH, 2).await;
    let mut java = fixture.java("consume", &["--strategy", "circle", "--fail-attempts", "2"]);
    let retry_queues = async || fixture.referee.queues(&fixture.retry_topic()).await;
    eventually("both retry queues", retry_queues, |queues| queues.len() == 2).await;
    // Java takes its queues one by one, so at first it has half of them too.
    let owned = |events: &[Value]| {
        events.iter().rev().find_map(|it| it["queues"].as_array()).map_or(0, Vec::len)
    };
    java.events.until("Java to take every queue", |events| owned(events) == 4).await;
    let seen = Recorder::with(async |delivery| match delivery.attempt {
        1 | 2 => Outcome::Retry,
        _ => Outcome::Done,
    });
    let snippet = "client.instance = '0'
                   group = { strategy = 'circle', start_from = 'first' }
                   handlers.record.retry = { backoff = '1s', max_backoff = '1s' }";
    let app = fixture.start(&seen, snippet).await;
    java.events.until("Java to keep half", |events| owned(events) == 2).await;
    let took = |log: &harness::Log| log.field("message") == "took over the queue";
    fixture
        .logs()
        .until("Rust's share", |all| all.iter().filter(|log| took(log)).count() >= 3)
        .await;
    fixture.publish(0..4).await;

    let attempts = async || {
        let ours = [seen.failed.all(), seen.done.all()].concat().into_iter();
        let mut all = Vec::from_iter(ours.map(|d| (d.body, d.attempt, "rust", d.topic)));
        for event in java.events.matching(is_delivery) {
            let text = |key: &str| event[key].as_str().unwrap().to_owned();
            let attempt = event["reconsume_times"].as_u64().unwrap() as u32 + 1;
            all.push((text("body"), attempt, "java", text("topic")));
        }
        all.sort();
        all
    };
    let attempts = eventually("three attempts at each", attempts, |all| all.len() >= 12).await;
    let paths = ["rust rust rust", "java rust rust", "rust java java", "java java java"];
    let mut expected = Vec::new();
    for (body, path) in paths.iter().enumerate() {
        for (attempt, kind) in (1..).zip(path.split(' ')) {
            expected.push((body.to_string(), attempt, kind, fixture.topic.clone()));
        }
    }
    assert_eq!(attempts, expected);
    stop(app).await;
    assert!(java.stop(Signal::SIGTERM).await.success());
}

async fn resumes_from_java((order, options): Mode) {
    let fixture = Fixture::on(&BOTH, 2).await;
    fixture.publish(0..40).await;
    let mut java = fixture.java("consume", options);
    let all_done = |events: &[Value]| events.iter().filter(|e| is_delivery(e)).count() >= 40;
    java.events.until("Java's deliveries", all_done).await;
    // A broker can lose one of a group's first commits, and only a running Java client repeats it.
    fixture.until_committed(40).await;
    assert!(java.stop(Signal::SIGTERM).await.success());
    fixture.publish(40..80).await;

    // `start_from` is "last", which would skip these if Java's offsets did not count.
    let (seen, snippet) = (Recorder::default(), format!("group.order = '{order}'"));
    let apps = [fixture.start(&seen, &snippet).await, fixture.start(&seen, &snippet).await];
    fixture.until_committed(80).await;
    futures::future::join_all(apps.map(stop)).await;
    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(40..80));
}

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn rust_members_resume_where_an_unordered_java_group_stopped() {
    resumes_from_java(UNORDERED).await;
}

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn rust_members_resume_where_an_orderly_java_group_stopped() {
    resumes_from_java(ORDERLY).await;
}
