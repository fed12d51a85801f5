//! A retry is a copy: it arrives whatever has become of the group, its topics or one broker.

use std::time::Duration;

use harness::{
    BROKER_A, BROKER_B, Call, Delivery, Draft, Fixture, Frame, Recorder, Relay, code, eventually,
    numbers, stop, until_reason,
};
use rocketmq_actors::Outcome;
use serde_json::json;

const QUICK_RETRY: &str = "handlers.record.retry = { backoff = '1s', max_backoff = '1s' }";
const HAND_BACKS: [i16; 2] = [code::SEND_BACK, code::SEND];
const NOT_REPLICATED: i16 = 11;
/// The system flag of a record that enters no queue.
const ROLLED_BACK: u64 = 12;

async fn fail_once(delivery: Delivery) -> Outcome {
    if delivery.attempt == 1 { Outcome::Retry } else { Outcome::Done }
}

fn attempts(seen: &Recorder) -> Vec<u32> {
    seen.began.all().iter().map(|delivery| delivery.attempt).collect()
}

fn copies_sent(relay: &Relay, broker: &str) -> usize {
    let sends = relay.sent(code::SEND).into_iter().filter(|sent| sent.server == broker);
    sends.filter(|sent| sent.frame.number("f") != ROLLED_BACK).count()
}

/// What `rmqa check` says of the group.
async fn check_of(fixture: &Fixture) -> String {
    let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
    std::fs::write(&file, fixture.settings("").to_string()).unwrap();
    fixture.rmqa(&format!("check --config {}", file.path().display())).await.out
}

fn topic_request(topic: &str, queues: u32, permission: u8) -> Frame {
    Frame::new(code::CREATE_TOPIC)
        .with("topic", topic)
        .with("defaultTopic", "TBW102")
        .with("readQueueNums", queues)
        .with("writeQueueNums", queues)
        .with("perm", permission)
        .with("topicFilterType", "SINGLE_TAG")
        .with("order", false)
}

async fn set_retry_topic(fixture: &Fixture, broker: &str, queues: u32, permission: u8) {
    let topic = fixture.retry_topic();
    fixture.referee.demand(broker, topic_request(&topic, queues, permission)).await;
    let request = Frame::new(code::ROUTE).with("topic", &topic);
    let is_routed = async || {
        let reply = fixture.referee.ask(harness::NAME_SERVER, request.clone()).await;
        reply.code == 0
            && reply.json()["queueDatas"].as_array().unwrap().iter().any(|data| {
                data["brokerName"] == broker
                    && data["readQueueNums"] == queues
                    && data["perm"] == permission
            })
    };
    eventually("the retry topic's route", is_routed, |is_routed| *is_routed).await;
}

#[tokio::test]
async fn every_retry_comes_after_an_operator_changes_the_groups_retry_queue_count() {
    let check = async |retry_queues: u32| {
        let fixture = Fixture::new(1).await;
        set_retry_topic(&fixture, BROKER_A, 1, 6).await;
        let settings = json!({ "groupName": fixture.group, "retryQueueNums": retry_queues });
        let update = Frame::new(code::CREATE_GROUP).with_body(settings.to_string());
        fixture.referee.demand(BROKER_A, update).await;
        let seen = Recorder::with(async |delivery| match delivery.attempt {
            1 | 2 => Outcome::Retry,
            _ => Outcome::Done,
        });
        let app = fixture.start(&seen, QUICK_RETRY).await;
        fixture.publish(0..100).await;

        assert_eq!(numbers(&seen.done.count(100).await), Vec::from_iter(0..100));
        stop(app).await;
        assert_eq!(seen.began.all().len(), 300);
        assert!(check_of(&fixture).await.contains("Java members would lose retries"));
    };
    tokio::join!(check(4), check(0));
}

#[tokio::test]
async fn retries_spread_over_the_queues_of_a_larger_retry_topic() {
    let fixture = Fixture::new(1).await;
    set_retry_topic(&fixture, BROKER_A, 4, 6).await;
    let seen = Recorder::with(fail_once);
    let app = fixture.start(&seen, QUICK_RETRY).await;
    fixture.publish(0..4).await;

    let mut queues = Vec::from_iter(seen.done.count(4).await.iter().map(|it| it.queue.id()));
    stop(app).await;
    queues.sort();
    assert_eq!(queues, [0, 1, 2, 3]);
}

/// A 4.9 broker has no compaction, so there the relay alone rewrites the commit-log offsets.
#[tokio::test]
async fn the_message_that_failed_is_the_one_retried_when_its_commit_log_offset_is_rewritten() {
    let check = async |is_compacted: bool| {
        let plain = Fixture::new(1).await;
        plain.publish(["another topic's message"]).await;
        let mut fixture = plain.clone();
        fixture.topic = harness::unique("topic");
        let policy = if is_compacted { "+cleanup.policy=COMPACTION" } else { "" };
        let create = topic_request(&fixture.topic, 1, 6).with("attributes", policy);
        fixture.referee.demand(BROKER_A, create).await;
        let queues = async || fixture.referee.queues(&fixture.topic).await;
        fixture.queues = eventually("the route", queues, |queues| !queues.is_empty()).await;
        let (fixture, relay) = fixture.relayed().await;
        let other = plain.until_stored(1).await.remove(0).record;
        relay.intercept(async move |call| {
            let is_pull = call.frame.code == code::PULL;
            let reply = call.forward().await?;
            if !is_pull || is_compacted || reply.body.is_empty() {
                return Some(reply);
            }
            let mut records = reply.body.to_vec();
            records[28..36].copy_from_slice(&other[28..36]);
            Some(reply.with_body(records))
        });
        for number in 0..20 {
            let draft = Draft::from(number).property("KEYS", &format!("key-{number}"));
            fixture.referee.send(&fixture.queues[0], draft).await;
        }
        let seen = Recorder::with(fail_once);
        let app = fixture.start(&seen, &format!("{QUICK_RETRY}\ngroup.start_from = 'first'")).await;

        assert_eq!(numbers(&seen.done.count(20).await), Vec::from_iter(0..20));
        stop(app).await;
    };
    tokio::join!(check(true), check(false));
}

#[tokio::test]
async fn a_retry_needs_no_list_of_every_group_and_no_send_back() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    const UNANSWERED: [i16; 3] = [code::ALL_GROUP_CONFIGS, code::GROUP_CONFIG, code::SEND_BACK];
    relay.intercept(async |call| match UNANSWERED.contains(&call.frame.code) {
        true => None,
        false => call.forward().await,
    });
    let seen = Recorder::with(fail_once);
    let app = fixture.start(&seen, QUICK_RETRY).await;
    fixture.publish([0]).await;

    assert_eq!(seen.done.count(1).await[0].queue.topic(), fixture.retry_topic());
    stop(app).await;
    assert!(UNANSWERED.iter().all(|code| relay.sent(*code).is_empty()));
}

#[tokio::test]
async fn retries_go_to_the_other_broker_when_their_own_retry_queue_is_of_no_use() {
    let check = async |queues: u32, permission: u8| {
        let fixture = Fixture::new(1).await;
        set_retry_topic(&fixture, BROKER_A, queues, permission).await;
        set_retry_topic(&fixture, BROKER_B, 1, 6).await;
        let seen = Recorder::with(fail_once);
        let app = fixture.start(&seen, QUICK_RETRY).await;
        fixture.publish(0..40).await;

        let done = seen.done.count(40).await;
        fixture.until_committed(40).await;
        stop(app).await;
        assert_eq!(numbers(&done), Vec::from_iter(0..40));
        assert!(done.iter().all(|it| it.queue.broker() == BROKER_B && it.attempt == 2));
    };
    tokio::join!(check(1, 4), check(1, 2), check(0, 6));
}

#[tokio::test]
async fn only_the_first_retries_wait_for_a_broker_that_refuses_or_is_silent() {
    let check = async |fault: fn(Call) -> Option<Frame>| {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        set_retry_topic(&fixture, BROKER_B, 1, 6).await;
        set_retry_topic(&fixture, BROKER_A, 1, 6).await;
        relay.intercept(async move |call| {
            let is_hit = call.server == BROKER_A && HAND_BACKS.contains(&call.frame.code);
            if is_hit { fault(call) } else { call.forward().await }
        });
        let seen = Recorder::with(fail_once);
        let app = fixture.start(&seen, QUICK_RETRY).await;
        fixture.publish([0]).await;
        seen.done.count(1).await;
        fixture.publish(1..40).await;

        let done = seen.done.count(40).await;
        stop(app).await;
        assert!(done.iter().all(|it| it.queue.broker() == BROKER_B && it.attempt == 2));
        assert_eq!(copies_sent(&relay, BROKER_A), 1);
    };
    tokio::join!(check(|call| call.answer(14, "the disk is full")), check(|_| None));
}

#[tokio::test]
async fn a_group_without_any_retry_queue_retries_in_memory_and_still_gets_its_dead_letter() {
    let fixture = Fixture::new(1).await;
    set_retry_topic(&fixture, BROKER_A, 0, 6).await;
    let seen = Recorder::with(async |_| Outcome::Retry);
    let retry = "handlers.record.retry = { attempts = 3, backoff = '200ms' }";
    let app = fixture.start(&seen, retry).await;
    fixture.publish(["order"]).await;

    assert_eq!(fixture.dead_letters(1).await[0].body, "order");
    fixture.until_committed(1).await;
    stop(app).await;
    assert_eq!(attempts(&seen), [1, 2, 3]);
    fixture.logs().find("the fix", |log| log.warns_of("mqadmin updateTopic")).await;
    assert!(check_of(&fixture).await.contains("takes no retries on broker-a"));
}

#[tokio::test]
async fn a_retry_comes_after_the_retry_topic_was_deleted() {
    const DELETE_TOPIC: i16 = 215;
    const DELETE_ROUTE: i16 = 216;
    let fixture = Fixture::new(1).await;
    set_retry_topic(&fixture, BROKER_A, 4, 6).await;
    let seen = Recorder::with(fail_once);
    let app = fixture.start(&seen, QUICK_RETRY).await;
    fixture.until_committed(0).await;
    for (server, code) in [(BROKER_A, DELETE_TOPIC), (harness::NAME_SERVER, DELETE_ROUTE)] {
        fixture.referee.demand(server, Frame::new(code).with("topic", fixture.retry_topic())).await;
    }
    fixture.publish(0..8).await;

    assert_eq!(numbers(&seen.done.count(8).await), Vec::from_iter(0..8));
    app.shutdown().await.ok();
}

#[tokio::test]
async fn the_offset_waits_until_a_copy_is_replicated_and_copies_do_not_multiply() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    relay.intercept(async |call| {
        let is_send = call.frame.code == code::SEND;
        let mut reply = call.forward().await?;
        if is_send {
            reply.code = NOT_REPLICATED;
        }
        Some(reply)
    });
    let seen = Recorder::with(async |delivery| match delivery.attempt {
        1..5 => Outcome::Retry,
        _ => Outcome::Done,
    });
    let app = fixture.start(&seen, QUICK_RETRY).await;
    fixture.publish([0]).await;

    seen.done.count(1).await;
    assert_eq!(relay.highest_commit(&fixture.topic), Some(0));
    until_reason(&app, "not yet flushed or replicated").await;

    relay.intercept(Call::forward);
    fixture.until_committed(1).await;
    stop(app).await;
    assert_eq!(attempts(&seen), [1, 2, 3, 4, 5]);
    assert_eq!(fixture.referee.read(&fixture.retry_topic()).await.len(), 1);
}

/// A member of the group's ordered past has died, and its lock has not expired yet.
#[tokio::test]
async fn a_lock_in_the_groups_own_name_turns_no_retry_into_a_dead_letter() {
    let check = async |delay: Duration| {
        let fixture = Fixture::new(1).await;
        assert!(fixture.referee.lock(&fixture.group, &fixture.queues[0], "ordered").await);
        let seen = Recorder::with(async move |delivery| match delivery.attempt {
            1 | 2 => Outcome::retry_after(delay),
            _ => Outcome::Done,
        });
        let app = fixture.start(&seen, "").await;
        fixture.publish(0..10).await;

        assert_eq!(numbers(&seen.done.count(10).await), Vec::from_iter(0..10));
        stop(app).await;
        assert_eq!(seen.began.all().len(), 30);
        assert!(fixture.referee.read(&format!("%DLQ%{}", fixture.group)).await.is_empty());
    };
    // The first is a delay level, and the second needs the timer.
    tokio::join!(check(Duration::from_secs(1)), check(Duration::from_millis(1500)));
}

#[tokio::test]
async fn a_single_retry_under_the_groups_own_lock_arrives_or_fails_aloud() {
    let fixture = Fixture::new(1).await;
    fixture.publish(["order"]).await;
    let (group, queue) = (&fixture.group, &fixture.queues[0]);
    assert!(fixture.referee.lock(group, queue, "ordered").await);
    let client = crate::pulling::client(&fixture, "").await;
    let message = client.pull(group, queue, 0).await.unwrap().messages.remove(0);
    let retry = async || client.retry_after(group, &message, Duration::from_secs(1)).await;

    if !harness::is_version_4() {
        assert!(retry().await.unwrap_err().to_string().contains("holds a lock"));
        fixture.referee.unlock(group, queue, "ordered").await;
    }
    eventually("the retry to be taken", retry, Result::is_ok).await.unwrap();
    let retries = async || fixture.referee.read(&fixture.retry_topic()).await;
    assert_eq!(eventually("the retry", retries, |all| !all.is_empty()).await.len(), 1);
    assert!(fixture.referee.read(&format!("%DLQ%{group}")).await.is_empty());
}

#[tokio::test]
async fn a_message_with_a_wrong_checksum_leaves_a_dead_letter_that_cannot_be_replayed() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let topic = fixture.topic.clone();
    relay.intercept(async move |call| {
        let is_hit = call.frame.code == code::PULL && call.frame.field("topic") == topic;
        let reply = call.forward().await?;
        let mut records = reply.body.to_vec();
        if let Some(checksum) = records.get_mut(11).filter(|_| is_hit) {
            *checksum ^= 1;
        }
        Some(reply.with_body(records))
    });
    let seen = Recorder::default();
    let app = fixture.start(&seen, "").await;
    fixture.publish(["order"]).await;

    let letter = fixture.dead_letters(1).await.remove(0);
    fixture.until_committed(1).await;
    stop(app).await;
    assert!(seen.began.all().is_empty());
    assert!(letter.property("DEAD_LETTER_REASON").contains("checksum"), "{letter:?}");
    let replay = fixture.rmqa("dlq replay GROUP --all").await;
    assert!(replay.code == 1 && replay.out.contains("its body is damaged"), "{replay:?}");
}

#[tokio::test]
async fn a_wrong_checksum_amid_a_reply_keeps_only_that_message_from_the_handler() {
    for order in ["none", "queue"] {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        fixture.publish(["0", "1", "rotten", "3", "4"]).await;
        let topic = fixture.topic.clone();
        relay.intercept(async move |call| {
            let is_hit = call.frame.code == code::PULL && call.frame.field("topic") == topic;
            let reply = call.forward().await?;
            let mut records = reply.body.to_vec();
            let body = records.windows(6).position(|it| it == b"rotten");
            body.filter(|_| is_hit).into_iter().for_each(|at| records[at] ^= 1);
            Some(reply.with_body(records))
        });
        let seen = Recorder::default();
        let settings = format!("group = {{ start_from = 'first', order = '{order}' }}");
        let app = fixture.start(&seen, &settings).await;

        let letter = fixture.dead_letters(1).await.remove(0);
        fixture.until_committed(5).await;
        stop(app).await;
        assert_eq!(seen.began.size(), 4);
        assert!(letter.property("DEAD_LETTER_REASON").contains("checksum"), "{letter:?}");
    }
}

#[tokio::test]
async fn a_copy_is_the_stored_message_with_its_first_place_and_none_of_its_old_delays() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(async |delivery| match delivery.attempt {
        1 | 2 => Outcome::retry_after(Duration::from_millis(1500)),
        _ => Outcome::dead_letter("fraud"),
    });
    let app = fixture.start(&seen, "").await;
    let outgoing = rocketmq_actors::Outgoing::new(&fixture.topic, "order ".repeat(2000));
    let producer = fixture.producer().await.compression(rocketmq_actors::Compression::Lz4);
    producer.send(outgoing).await.unwrap();

    let letter = fixture.dead_letters(1).await.remove(0);
    stop(app).await;
    let original = fixture.until_stored(1).await.remove(0);
    assert_eq!((&letter.body, letter.flags), (&original.body, original.flags));
    assert_eq!(letter.record[40..48], original.record[40..48], "the time of birth");
    assert_eq!(letter.property("RMQA_ORIGIN"), format!("1 0 0 {} {BROKER_A}", fixture.topic));
    assert!(!letter.properties.keys().any(|name| name.starts_with("TIMER_")), "{letter:?}");
    for pair in seen.began.all().windows(2) {
        assert!(pair[1].began.duration_since(pair[0].began).unwrap().as_millis() >= 1500);
    }
}

#[tokio::test]
async fn a_message_whose_properties_leave_no_room_is_retried_in_memory_and_then_reduced() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(async |_| Outcome::Retry);
    let retry = "handlers.record.retry = { attempts = 3, backoff = '200ms' }";
    let app = fixture.start(&seen, retry).await;
    let draft = Draft::from("order").tag("paid").property("huge", &"x".repeat(32_600));
    fixture.referee.send(&fixture.queues[0], draft).await;

    let letter = fixture.dead_letters(1).await.remove(0);
    fixture.until_committed(1).await;
    stop(app).await;
    assert_eq!(attempts(&seen), [1, 2, 3]);
    assert_eq!((&letter.body[..], letter.property("TAGS")), (&b"order"[..], "paid"));
    assert_eq!(letter.property("UNIQ_KEY"), seen.began.all()[0].id);
    assert_eq!(letter.property("RMQA_ORIGIN"), format!("1 0 0 {} {BROKER_A}", fixture.topic));
    assert!(letter.property("DEAD_LETTER_REASON").contains("attempt 3"), "{letter:?}");
    assert!(letter.property("DEAD_LETTER_REDUCED").contains("properties"), "{letter:?}");

    let replay = fixture.rmqa("dlq replay GROUP --all").await;
    let place = fixture.fill_in("topic TOPIC, broker broker-a, queue 0, offset 0");
    assert!(replay.code == 1 && replay.out.contains(&place), "{replay:?}");
    assert!(replay.out.contains("Replayed 0 dead letters"), "{replay:?}");
}

#[tokio::test]
async fn a_body_that_the_broker_refuses_is_retried_in_memory_and_then_named_by_a_dead_letter() {
    let check = async |refusal: i16| {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        relay.intercept(async move |call| match call.frame.code {
            code::SEND if call.frame.body.len() > 1000 => call.answer(refusal, "not this one"),
            code::SEND_BACK => call.answer(1, "MESSAGE_ILLEGAL"),
            _ => call.forward().await,
        });
        let seen = Recorder::with(async |_| Outcome::Retry);
        let retry = "handlers.record.retry = { attempts = 3, backoff = '200ms' }";
        let app = fixture.start(&seen, retry).await;
        fixture.publish(["x".repeat(2000).as_str()]).await;

        let letter = fixture.dead_letters(1).await.remove(0);
        fixture.until_committed(1).await;
        stop(app).await;
        assert_eq!(attempts(&seen), [1, 2, 3]);
        let note = String::from_utf8_lossy(&letter.body);
        let names = [&seen.began.all()[0].id, &fixture.topic, BROKER_A, "offset 0"];
        assert!(names.iter().all(|name| note.contains(name)), "{note}");
        assert!(letter.property("DEAD_LETTER_REDUCED").contains("body"), "{letter:?}");
    };
    // The second is the code of any exception, which does not say that the message is the cause.
    tokio::join!(check(13), check(1));
}

#[tokio::test]
async fn an_empty_body_is_retried_and_dead_lettered() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(async |_| Outcome::Retry);
    let retry = "handlers.record.retry = { attempts = 2, backoff = '1s' }";
    let app = fixture.start(&seen, retry).await;
    // Only a batch can bring one.
    fixture.publish([""]).await;

    let letter = fixture.dead_letters(1).await.remove(0);
    fixture.until_committed(1).await;
    stop(app).await;
    assert_eq!(attempts(&seen), [1, 2]);
    assert!(seen.began.all().iter().all(|delivery| delivery.body.is_empty()));
    assert_eq!(letter.property("UNIQ_KEY"), seen.began.all()[0].id);
    assert!(letter.property("DEAD_LETTER_REASON").contains("attempt 2"), "{letter:?}");
}

#[tokio::test]
async fn a_group_that_reads_dead_letters_has_all_of_its_own_attempts() {
    let fixture = Fixture::new(1).await;
    let retry = "handlers.record.retry = { attempts = 3, backoff = '1s', max_backoff = '1s' }";
    let app = fixture.start(&Recorder::with(async |_| Outcome::Retry), retry).await;
    fixture.publish(["order"]).await;
    fixture.dead_letters(1).await;
    stop(app).await;

    let mut reader = fixture.other_group();
    reader.topic = format!("%DLQ%{}", fixture.group);
    let seen = Recorder::with(async |_| Outcome::Retry);
    let app = reader.start(&seen, &format!("{retry}\ngroup.start_from = 'first'")).await;
    reader.dead_letters(1).await;
    stop(app).await;
    assert_eq!(attempts(&seen), [1, 2, 3]);
    assert!(seen.began.all().iter().all(|delivery| delivery.topic == reader.topic));
}
