//! Deploys, stops, crashes and slots under skewed, slow and failing loads, on the virtual clock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use harness::{Delivery, Gate, Keys, Recorder, numbers, padded, stock_app};
use rocketmq_actors::testing::{Fault, Member, TestKit, code};
use rocketmq_actors::{Config, MessageQueue, Outcome, Outgoing};
use tokio::time::{Instant, sleep};

const CALL: Duration = Duration::from_millis(20);
const QUICK_STOP: Duration = Duration::from_secs(2);

async fn start(kit: &TestKit, seen: &Recorder, group: &str, more: &str) -> Member {
    let other = if group.contains("record_other") { "topic = 'other'" } else { "enabled = false" };
    let handlers = if group.contains("handlers") { "" } else { "handlers = ['record']" };
    let settings = format!(
        "{more}
         handlers.record.topic = 'orders'
         handlers.record_other.{other}
         handlers.record_batch.enabled = false
         [groups.billing]
         start_from = 'first'
         {handlers}
         {group}"
    );
    kit.start(stock_app(Config::from_toml(settings).unwrap(), seen)).await.unwrap()
}

/// Each key keeps to one of the topic's 4 queues.
async fn publish(kit: &TestKit, keys: &Keys, size: usize) {
    kit.create_topic("orders", 4);
    let message = |(n, key): (usize, &usize)| {
        let queue = MessageQueue::new("orders", "broker-a", *key as u32 % 4);
        Outgoing::new("orders", padded(n, size)).order_key(key.to_string()).queue(queue)
    };
    kit.producer().await.send_batch(keys.0.iter().enumerate().map(message)).await.unwrap();
}

/// Calls take 20 ms, and those of key 0 fail until the gate opens.
fn with_stuck_key(keys: &Keys) -> (Recorder, Gate) {
    let (keys, recovered) = (Arc::new(keys.clone()), Gate::default());
    let gate = recovered.clone();
    let seen = Recorder::with(async move |delivery| {
        sleep(CALL).await;
        let is_stuck = keys.0[delivery.number()] == 0 && !gate.is_open();
        if is_stuck { Outcome::Retry } else { Outcome::Done }
    });
    (seen, recovered)
}

/// Waits for a number of successes. A journal's own wait is too short for these loads.
async fn until_done(seen: &Recorder, count: usize) {
    let began = Instant::now();
    while seen.done.size() < count {
        let done = seen.done.size();
        assert!(began.elapsed() < Duration::from_secs(300), "only {done} of {count} are done");
        sleep(CALL).await;
    }
}

/// Stops a member, and says what fell short: an error, or a stop that took `limit` or longer.
async fn stop_within(member: Member, limit: Duration) -> Option<String> {
    let (began, result) = (Instant::now(), member.stop().await);
    let took = began.elapsed();
    (result.is_err() || took >= limit).then(|| format!("the stop took {took:?}: {result:?}"))
}

#[tokio::test(start_paused = true)]
async fn a_deploy_repeats_nothing_with_skewed_keys_and_call_times() {
    const LONG_CALL: Duration = Duration::from_secs(2);
    let (kit, keys, deployed) = (TestKit::new(), Keys::zipf(8000, 1000), Gate::default());
    publish(&kit, &keys, 16).await;
    let is_over = deployed.clone();
    let seen = Recorder::with(async move |delivery| {
        let is_long = fastrand::Rng::with_seed(delivery.number() as u64).u32(..50) == 0;
        if !is_over.is_open() {
            sleep(if is_long { LONG_CALL } else { CALL }).await;
        }
        Outcome::Done
    });
    let (mut member, mut faults) = (start(&kit, &seen, "order = 'key'", "").await, Vec::new());
    for done in [2000, 5000] {
        until_done(&seen, done).await;
        let new = start(&kit, &seen, "order = 'key'", "").await;
        let old = std::mem::replace(&mut member, new);
        faults.extend(stop_within(old, LONG_CALL + QUICK_STOP).await);
    }
    deployed.open();
    kit.settled().await;
    keys.assert_once_and_in_order(&seen.done.all());
    assert_eq!(faults, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_deploy_repeats_nothing_while_half_of_the_calls_fail_and_hand_backs_are_slow() {
    let (kit, keys) = (TestKit::new(), Keys(Vec::from_iter((0..8000).map(|n| n * 4))));
    publish(&kit, &keys, 16).await;
    kit.intercept(|request| match request.code() {
        code::SEND => Fault::Delay(Duration::from_millis(100)),
        _ => Fault::None,
    });
    let seen = Recorder::with(async |delivery| match delivery.attempt {
        1 if delivery.number() % 2 == 0 => Outcome::Retry,
        _ => Outcome::Done,
    });
    let old = start(&kit, &seen, "drain_timeout = '3s'", "").await;
    until_done(&seen, 1000).await;
    start(&kit, &seen, "drain_timeout = '3s'", "").await;
    let fault = stop_within(old, QUICK_STOP).await;
    kit.settled().await;
    keys.assert_once_and_in_order(&seen.done.all());
    assert_eq!(fault, None);
}

#[tokio::test(start_paused = true)]
async fn a_stop_beside_a_stuck_key_is_quick_and_the_next_member_repeats_nothing() {
    let (kit, keys) = (TestKit::new(), Keys::zipf(6000, 1000));
    publish(&kit, &keys, 1000).await;
    let (seen, recovered) = with_stuck_key(&keys);
    let (others, mut faults) = (keys.numbers(|key| key != 0).len(), Vec::new());
    for done in [others / 3, others / 2, others] {
        let member = start(&kit, &seen, "order = 'key'", "client.memory = '512KiB'").await;
        until_done(&seen, done).await;
        faults.extend(stop_within(member, QUICK_STOP).await);
    }
    recovered.open();
    start(&kit, &seen, "order = 'key'", "client.memory = '512KiB'").await;
    kit.settled().await;
    keys.assert_once_and_in_order(&seen.done.all());
    assert_eq!(faults, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_crash_beside_a_key_that_is_stuck_for_long_repeats_only_the_last_seconds() {
    const PER_SECOND: usize = 10;
    let (kit, keys) = (TestKit::new(), Keys(Vec::from_iter((0..600).map(|n| n % 40))));
    let (seen, recovered) = with_stuck_key(&keys);
    let member = start(&kit, &seen, "order = 'key'", "").await;
    for (number, key) in keys.0.iter().enumerate() {
        kit.publish(Outgoing::new("orders", number.to_string()).order_key(key.to_string())).await;
        sleep(Duration::from_secs(1) / PER_SECOND as u32).await;
    }
    assert_eq!(numbers(&seen.done.all()), keys.numbers(|key| key != 0));
    let before = seen.done.size();
    member.crash();

    recovered.open();
    start(&kit, &seen, "order = 'key'", "").await;
    kit.settled().await;
    let after = Vec::from_iter(seen.done.all()[before..].iter().map(Delivery::number));
    let (stuck, repeats): (Vec<_>, Vec<_>) = after.into_iter().partition(|n| keys.0[*n] == 0);
    assert_eq!(stuck, keys.numbers(|key| key == 0));
    let old = repeats.iter().filter(|number| **number < keys.0.len() - 5 * PER_SECOND).count();
    assert_eq!(old, 0, "repeats of messages that were finished over 5 s before the crash");
}

#[tokio::test(start_paused = true)]
async fn a_paused_topic_leaves_the_memory_to_the_others() {
    let kit = TestKit::builder().queues(16).build();
    let producer = kit.producer().await.compression(rocketmq_actors::Compression::Zstd);
    let publish = async |topic: &str| {
        kit.create_topic(topic, 16);
        for number in 0..640 {
            producer.send(Outgoing::new(topic, padded(number, 16 << 10))).await.unwrap();
        }
    };
    publish("other").await;
    let seen = Recorder::with(async |delivery| {
        sleep(if delivery.topic == "other" { Duration::from_secs(1) } else { CALL }).await;
        Outcome::Done
    });
    let group = "handlers = ['record', 'record_other']";
    kit.create_topic("orders", 16);
    let member = start(&kit, &seen, group, "client.memory = '4MiB'").await;
    seen.done.count(1).await;
    member.handle().pause_topic("billing", "other").await.unwrap();

    publish("orders").await;
    let in_topic = |all: &[Delivery], topic| all.iter().filter(|it| it.topic == topic).count();
    let done = seen.done.until("the topic that runs", |all| in_topic(all, "orders") == 640).await;
    assert!(in_topic(&done, "other") <= 128, "the paused topic went on");
    member.handle().resume_topic("billing", "other").await.unwrap();
    kit.settled().await;
    let ids = BTreeSet::from_iter(seen.done.all().into_iter().map(|delivery| delivery.id));
    assert_eq!((ids.len(), seen.done.size()), (1280, 1280));
}

#[tokio::test(start_paused = true)]
async fn the_slots_are_busy_with_slow_calls_and_several_messages_in_a_row_for_each_key() {
    const SLOW_CALL: Duration = Duration::from_secs(10);
    let (kit, keys) = (TestKit::new(), Keys(Vec::from_iter((0..1200).map(|n| n / 3))));
    let seen = Recorder::with(async |_| {
        sleep(SLOW_CALL).await;
        Outcome::Done
    });
    start(&kit, &seen, "order = 'key'", "").await;
    // The member has seen how slow the calls are before the backlog comes.
    publish(&kit, &Keys(Vec::from_iter(0..8)), 16).await;
    kit.settled().await;
    publish(&kit, &keys, 16).await;
    seen.began.count(9).await;
    // For this long, more than 64 keys have a message left.
    sleep(Duration::from_millis(500)).await;
    let mut busy = Vec::new();
    for _ in 0..100 {
        busy.push(seen.began.size() - seen.done.size());
        sleep(Duration::from_secs(1)).await;
    }
    assert!(busy.iter().all(|slots| slots * 100 >= 64 * 95), "of 64 slots: {busy:?}");
    kit.settled().await;
    keys.assert_once_and_in_order(&seen.done.all()[8..]);
}

/// A reply is larger than a queue's share here, and stays in memory until its last call ends.
#[tokio::test(start_paused = true)]
async fn a_hung_call_does_not_stop_its_queue_when_the_shares_are_small() {
    const QUEUES: usize = 100;
    const COUNT: usize = 100 * QUEUES;
    let kit = TestKit::new();
    kit.create_topic("orders", QUEUES as u32);
    let message = |n: usize| {
        let queue = MessageQueue::new("orders", "broker-a", (n % QUEUES) as u32);
        Outgoing::new("orders", padded(n, 500)).queue(queue)
    };
    kit.producer().await.send_batch((0..COUNT).map(message)).await.unwrap();
    let hangs = |n: usize| n < 20 || (COUNT / 2..COUNT / 2 + 20).contains(&n);
    let seen = Recorder::with(async move |delivery| {
        if hangs(delivery.number()) {
            std::future::pending::<()>().await;
        }
        Outcome::Done
    });
    start(&kit, &seen, "", "client.memory = '1MiB'").await;
    until_done(&seen, COUNT - 40).await;
    assert_eq!(numbers(&seen.done.all()), Vec::from_iter((0..COUNT).filter(|n| !hangs(*n))));
}

/// The group's only handler takes batches of 2,000, and waits a minute for one to fill.
async fn start_with_large_batches(kit: &TestKit, seen: &Recorder) -> Member {
    let settings = "client.memory = '24MiB'
         handlers.record.enabled = false
         handlers.record_other.enabled = false
         handlers.record_batch = { topic = 'orders', batch = { size = 2000, wait = '60s' } }
         groups.billing = { handlers = ['record_batch'], start_from = 'first', order = 'key' }";
    kit.start(stock_app(Config::from_toml(settings).unwrap(), seen)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn large_batches_still_fill_when_their_messages_have_to_be_read_again() {
    let (kit, keys) = (TestKit::new(), Keys(Vec::from_iter((0..40_000).map(|n| n % 50 * 4))));
    publish(&kit, &keys, 100).await;
    let seen = Recorder::with(async |_| {
        sleep(Duration::from_millis(1)).await;
        Outcome::Done
    });
    let (_member, began) = (start_with_large_batches(&kit, &seen).await, Instant::now());
    until_done(&seen, 30_000).await;
    assert!(began.elapsed() < Duration::from_secs(60), "a batch waited: {:?}", began.elapsed());
    kit.settled().await;
    keys.assert_once_and_in_order(&seen.done.all());
}

#[tokio::test(start_paused = true)]
async fn status_tells_of_a_message_that_waits_for_its_batch_to_fill() {
    let kit = TestKit::new();
    publish(&kit, &Keys(vec![0]), 16).await;
    let member = start_with_large_batches(&kit, &Recorder::default()).await;
    sleep(Duration::from_secs(30)).await;
    let status = member.handle().status().await;
    let reason = status.groups[0].queues.iter().find_map(|queue| queue.reason.as_ref()).unwrap();
    assert!(reason.contains(r#"for a batch of "record_batch" to fill (`batch.wait`)"#), "{reason}");
}
