//! A static topic's queues move to another broker, and half of them move back.

use std::collections::BTreeSet;
use std::time::SystemTime;

use harness::{
    BROKER_A, BROKER_B, Delivery, Fixture, Gate, OwnCluster, Recorder, eventually, numbers, stop,
    unique, until_status, within,
};
use rocketmq_actors::pull::{Filter, PullClient};
use rocketmq_actors::{MessageQueue, Outcome, Position, Receipt, Status};

use super::traffic::{KEYS, Traffic, until_all_done};

/// The broker name of every queue of a static topic.
const LOGICAL: &str = "__syslo__global__";

pub async fn check(cluster: &OwnCluster) {
    let mut fixture = Fixture::at(&cluster.name_server(), &[BROKER_A], 1).await;
    fixture.topic = unique("static");
    place(cluster, &fixture, "updateStaticTopic -qn 4 -b broker-a", [4, 0]).await;

    let unordered = Recorder::with(async |it: Delivery| match (it.number() % 25, it.attempt) {
        (0, 1) => Outcome::Retry,
        _ => Outcome::Done,
    });
    let [by_key, by_queue] = std::array::from_fn(|_| Recorder::default());
    let (keyed, absent) = (fixture.other_group(), fixture.other_group());
    let apps = [
        fixture.start(&unordered, "handlers.record.retry.backoff = '1s'").await,
        fixture.start(&unordered, "handlers.record.retry.backoff = '1s'").await,
        keyed.start(&by_key, "group.order = 'key'").await,
        keyed.start(&by_key, "group.order = 'key'").await,
        fixture.other_group().start(&by_queue, "group.order = 'queue'").await,
    ];
    stop(absent.start(&Recorder::default(), "").await).await;
    keyed.until_members(2).await;

    let traffic = Traffic::start(&fixture).await;
    until_all_done(&by_key, traffic.until_more(50).await).await;
    place(cluster, &fixture, "remappingStaticTopic -b broker-b", [0, 4]).await;
    let (early, moved) = (traffic.until_more(50).await, SystemTime::now());
    until_all_done(&by_key, early).await;
    place(cluster, &fixture, "remappingStaticTopic -b broker-a,broker-b", [2, 2]).await;
    traffic.until_more(50).await;
    let receipts = traffic.stop().await;
    let sent = receipts.len();

    for seen in [&unordered, &by_key, &by_queue] {
        until_all_done(seen, sent).await;
    }
    by_key.assert_in_order(KEYS);
    by_queue.assert_in_order(KEYS);
    for app in apps {
        until_status(&app, |status| lag(status) == 0).await;
        stop(app).await;
    }
    each_key_kept_its_queue(&receipts, &by_queue);
    let last = &receipts[sent - 1];
    let found = keyed.rmqa(&format!("find --topic TOPIC --id {}", last.id())).await.text();
    let place = format!("{LOGICAL}/{} @{}", last.queue().id(), last.offset());
    assert!(found.contains(&place), "{found}");
    tokio::join!(
        a_stopped_group_has_its_backlog_and_can_go_back(&absent, sent),
        a_new_group_starts_where_it_is_told(fixture.other_group(), moved, early, sent),
        what_is_finished_beyond_a_stuck_message_is_recorded(fixture.other_group(), sent),
        a_stream_reads_it_all(fixture.other_group(), sent),
    );
}

/// Runs Apache's tool until the two brokers host this many queues. It gives up on a slow broker.
async fn place(cluster: &OwnCluster, fixture: &Fixture, command: &str, counts: [usize; 2]) {
    let hosted = async || {
        cluster.mqadmin(&format!("{command} -t {}", fixture.topic));
        let mappings =
            fixture.referee.route(&fixture.topic).await["topicQueueMappingByBroker"].take();
        [BROKER_A, BROKER_B]
            .map(|it| mappings[it]["currIdMap"].as_object().map_or(0, |ids| ids.len()))
    };
    eventually(command, hosted, |hosted| *hosted == counts).await;
}

fn lag(status: &Status) -> u64 {
    status.queues().map(|queue| queue.lag).sum()
}

fn each_key_kept_its_queue(receipts: &[Receipt], seen: &Recorder) {
    for delivery in seen.done.all() {
        let (receipt, first) = (&receipts[delivery.number()], &receipts[delivery.number() % KEYS]);
        assert_eq!((&delivery.queue, receipt.queue()), (first.queue(), first.queue()));
        assert!(
            [delivery.offset, u64::MAX].contains(&receipt.offset()),
            "{receipt:?} {delivery:?}"
        );
    }
    let queues = BTreeSet::from_iter(receipts.iter().map(|it| it.queue().clone()));
    let topic = receipts[0].queue().topic();
    assert_eq!(queues, (0..4).map(|id| MessageQueue::new(topic, LOGICAL, id)).collect());
    // Each move leaves out offsets up to the next 10,000.
    assert!(receipts.iter().any(|it| (20_000..30_000).contains(&it.offset())), "none moved twice");
}

async fn a_stopped_group_has_its_backlog_and_can_go_back(fixture: &Fixture, sent: usize) {
    let reported = async || fixture.rmqa("lag GROUP --json").await.json().remove(0)["lag"].clone();
    assert_eq!(reported().await, sent);
    let gate = Gate::default();
    let seen = Recorder::holding_all(&gate);
    let app = fixture.start(&seen, "group.queue_limits.messages = 8").await;
    until_status(&app, |status| lag(status) == sent as u64).await;
    gate.open();
    assert_eq!(numbers(&seen.done.count(sent).await), Vec::from_iter(0..sent));

    // A broker would go on reporting the offset that it holds for the queue's latest broker.
    eventually("the commits", reported, |lag| *lag == 0).await;
    app.pause(&fixture.group).await.unwrap();
    app.seek(&fixture.group, &fixture.topic, Position::First).await.unwrap();
    stop(app).await;
    assert_eq!(reported().await, sent);

    let app = fixture.start(&seen, "").await;
    seen.done.count(2 * sent).await;
    fixture.rmqa("reset GROUP --topic TOPIC --to first --execute").await.text();
    let done = seen.done.count(3 * sent).await;
    stop(app).await;
    assert_eq!(numbers(&done[2 * sent..]), Vec::from_iter(0..sent));
}

/// The first `early` messages were stored before `time`.
async fn a_new_group_starts_where_it_is_told(
    fixture: Fixture,
    time: SystemTime,
    early: usize,
    sent: usize,
) {
    let seen = Recorder::default();
    let settings = format!("group.start_from = '{}'", humantime::format_rfc3339_millis(time));
    let app = fixture.start(&seen, &settings).await;
    seen.done.count(sent - early - 1).await;
    until_status(&app, |status| status.queues().filter(|it| it.end.is_some()).count() >= 4).await;
    until_status(&app, |status| lag(status) == 0).await;
    stop(app).await;
    let handled = numbers(&seen.done.all());
    // One message may have been stored on either side of that time.
    assert!((early - 1..=early + 1).contains(&handled[0]), "{early} {handled:?}");
    assert_eq!(handled, Vec::from_iter(handled[0]..sent));

    let (last, seen) = (fixture.other_group(), Recorder::default());
    stop(last.start(&seen, "").await).await;
    assert_eq!(last.rmqa("lag GROUP --json").await.json()[0]["lag"], 0);
    assert_eq!(seen.began.size(), 0);
}

async fn what_is_finished_beyond_a_stuck_message_is_recorded(fixture: Fixture, sent: usize) {
    let settings = "group = { order = 'key', start_from = 'first' }";
    let stuck = Recorder::with(async |it: Delivery| match it.number() {
        0 => Outcome::Retry,
        _ => Outcome::Done,
    });
    let app = fixture.start(&stuck, settings).await;
    let of_that_key = Vec::from_iter((0..sent).step_by(KEYS));
    stuck.done.count(sent - of_that_key.len()).await;
    stop(app).await;

    let seen = Recorder::default();
    let app = fixture.start(&seen, settings).await;
    seen.done.count(of_that_key.len()).await;
    stop(app).await;
    assert_eq!(numbers(&seen.done.all()), of_that_key);
}

async fn a_stream_reads_it_all(fixture: Fixture, sent: usize) {
    let config = fixture.config(&fixture.fill_in("streams.s_GROUP.start_from = 'first'"));
    let client = PullClient::connect(&config).await.unwrap();
    let stream = client.stream(fixture.fill_in("s_GROUP"));
    let mut stream = stream.subscribe(&fixture.topic, Filter::all()).start().await.unwrap();
    let mut bodies = BTreeSet::new();
    for _ in 0..sent {
        bodies.insert(within("a message", stream.next()).await.unwrap().body().to_vec());
    }
    stream.close().await.unwrap();
    assert_eq!(bodies.len(), sent);
}
