//! A group that has used POP leaves retries in topics of their own.
//!
//! `broker-a` names such a topic with `_`, and `broker-b` with `+`.

use harness::{
    BROKER_A, BROKER_B, Delivery, Fixture, Frame, OwnCluster, Recorder, code, eventually, numbers,
    stop,
};
use rocketmq_actors::{MessageQueue, Outcome};

const POP: i32 = 200_050;

/// Leases what the broker has for the group, for a second, and acknowledges none of it.
async fn pop(fixture: &Fixture, broker: &str) {
    let mut request = Frame::new(0)
        .with("consumerGroup", &fixture.group)
        .with("topic", &fixture.topic)
        .with("queueId", -1)
        .with("maxMsgNums", 32)
        .with("invisibleTime", 1000)
        .with("pollTime", 0)
        .with("bornTime", 0)
        .with("initMode", 0);
    request.wide_code = Some(POP);
    fixture.referee.demand(broker, request).await;
}

fn retry_queue(fixture: &Fixture, broker: &str) -> MessageQueue {
    let separator = if broker == BROKER_A { '_' } else { '+' };
    MessageQueue::new(format!("{}{separator}{}", fixture.retry_topic(), fixture.topic), broker, 0)
}

async fn until_retries(fixture: &Fixture, broker: &str, count: u64) {
    let queue = retry_queue(fixture, broker);
    eventually("the retries", async || fixture.referee.end(&queue).await, |it| *it == count).await;
}

pub async fn check(cluster: &OwnCluster) {
    let on = async |brokers| Fixture::at(&cluster.name_server(), brokers, 1).await;
    tokio::join!(
        they_are_read_from_their_offset_beside_a_java_member(on(&[BROKER_A, BROKER_B]).await),
        they_are_found_after_the_start(on(&[BROKER_B]).await),
        another_groups_retries_under_the_same_name_are_left_alone(on(&[BROKER_A]).await),
    );
}

async fn they_are_read_from_their_offset_beside_a_java_member(fixture: Fixture) {
    fixture.publish(0..10).await;
    for broker in [BROKER_A, BROKER_B] {
        pop(&fixture, broker).await;
    }
    for broker in [BROKER_A, BROKER_B] {
        until_retries(&fixture, broker, 5).await;
    }
    // A POP consumer has finished the first of them.
    fixture.referee.commit(&fixture.group, &retry_queue(&fixture, BROKER_A), 1).await;

    // It sorts first, so a strategy would give it every topic of one queue.
    let mut java = fixture.java("consume", &[]);
    fixture.until_members(1).await;
    let lag = async || fixture.rmqa("lag GROUP --json").await.json().remove(0)["lag"].clone();
    eventually("the lag", lag, |lag| *lag == 9).await;
    let seen = Recorder::with(async |it: Delivery| match (it.number(), it.attempt) {
        (9, 2) => Outcome::Retry,
        _ => Outcome::Done,
    });
    let settings = "client.instance = 'z'\nhandlers.record.retry.backoff = '1s'";
    let app = fixture.start(&seen, settings).await;
    let began = seen.began.count(9).await;
    assert_eq!(numbers(&began[..9]), Vec::from_iter(1..10));
    assert!(began[..9].iter().all(|it| it.topic == fixture.topic && it.attempt == 2), "{began:?}");
    for broker in [BROKER_A, BROKER_B] {
        let queue = retry_queue(&fixture, broker);
        let stored = async || fixture.referee.committed(&fixture.group, &queue).await;
        eventually("the offset", stored, |offset| *offset == Some(5)).await;
    }
    // A further failure goes the usual way, where either kind of member can take it.
    let copies = async || fixture.referee.read(&fixture.retry_topic()).await;
    let copy = eventually("the copy", copies, |all| all.len() == 1).await.remove(0);
    assert_eq!((copy.property("RETRY_TOPIC"), copy.reconsume_times), (&*fixture.topic, 2));
    stop(app).await;
    java.stop(harness::Signal::SIGTERM).await;
}

async fn they_are_found_after_the_start(fixture: Fixture) {
    fixture.publish(0..3).await;
    let ((relayed, relay), seen) = (fixture.relayed().await, Recorder::default());
    pop(&fixture, BROKER_B).await;
    let app = relayed.start(&seen, "").await;
    let done = seen.done.count(3).await;
    assert_eq!(numbers(&done), [0, 1, 2]);
    assert!(done.iter().all(|it| it.queue == retry_queue(&fixture, BROKER_B)), "{done:?}");
    assert!(app.status().await.groups[0].warnings.is_empty());
    stop(app).await;

    // The name with `_` never came to exist.
    let missing = retry_queue(&fixture, BROKER_A);
    let lookups = relay.sent(code::ROUTE).into_iter();
    let lookups = lookups.filter(|it| it.frame.field("topic") == missing.topic()).count();
    assert!((1..=4).contains(&lookups), "its route was asked for {lookups} times");
    let warnings = fixture.logs().matching(|log| log.warns_of(""));
    assert!(warnings.is_empty(), "{warnings:?}");
}

/// The group `a` on the topic `b_c` shares the name with the group `a_b` on the topic `c`, and
/// with all retries of the group `a_b_c`.
async fn another_groups_retries_under_the_same_name_are_left_alone(ours: Fixture) {
    let (head, tail) = ours.topic.split_once('_').unwrap();
    let (mut theirs, queue) = (ours.clone(), retry_queue(&ours, BROKER_A));
    (theirs.group, theirs.topic) = (format!("{}_{head}", ours.group), tail.to_owned());
    theirs.referee.create_topic(tail, BROKER_A, 1).await;
    theirs.queues = theirs.referee.queues(tail).await;
    theirs.publish([100]).await;
    pop(&theirs, BROKER_A).await;
    until_retries(&theirs, BROKER_A, 1).await;
    let pulled_retry = harness::Draft::from(200).property("RETRY_TOPIC", &ours.topic);
    ours.referee.send(&queue, pulled_retry).await;
    ours.referee.create_group(&ours.group, BROKER_A).await;

    // A pop would take the other groups' retries too, so it begins after them.
    ours.referee.commit(&ours.group, &queue, 2).await;
    ours.publish([0]).await;
    pop(&ours, BROKER_A).await;
    until_retries(&ours, BROKER_A, 3).await;
    ours.referee.commit(&ours.group, &queue, 0).await;

    let seen = Recorder::default();
    let app = ours.start(&seen, "").await;
    let stored = async || ours.referee.committed(&ours.group, &queue).await;
    eventually("the offset", stored, |offset| *offset == Some(3)).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [0]);
    assert_eq!(ours.referee.committed(&theirs.group, &queue).await, Some(0));
    assert!(ours.referee.read(&format!("%DLQ%{}", ours.group)).await.is_empty());
}
