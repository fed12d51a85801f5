//! Retries on brokers with settings of their own. One cluster serves every check.

use std::time::Duration;

use harness::{
    BROKER_A, BROKER_B, Delivery, Fixture, Frame, NAME_SERVER, OwnCluster, Recorder, code,
    eventually, is_version_4, numbers, stop, until_reason,
};
use rocketmq_actors::Outcome;
use serde_json::{Map, json};

const UPDATE_BROKER_CONFIG: i16 = 25;
const QUICK_RETRY: &str = "handlers.record.retry = { backoff = '1s', max_backoff = '1s' }";

async fn fail_once(delivery: Delivery) -> Outcome {
    if delivery.attempt == 1 { Outcome::Retry } else { Outcome::Done }
}

async fn configure(fixture: &Fixture, settings: &'static str) {
    fixture.referee.demand(BROKER_A, Frame::new(UPDATE_BROKER_CONFIG).with_body(settings)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts Apache's broker: run tests/real-broker"]
async fn retries_hold_on_brokers_with_settings_of_their_own() {
    let cluster = OwnCluster::prepare();
    if is_version_4() {
        // Their list is larger than a frame. Only 4.9 has no request for one group.
        let names = (0..60_000).map(|number| format!("somebody-elses-group-{number}"));
        let groups = Map::from_iter(names.map(|name| (name.clone(), json!({ "groupName": name }))));
        let table = json!({ "subscriptionGroupTable": groups }).to_string();
        cluster.write("broker-b/store/config/subscriptionGroup.json", &table);
    }
    cluster.up(&["messageDelayLevel=3s 1s 2s", "timerMaxDelaySec=4"]);
    cluster.broker(BROKER_B, 20, &["messageDelayLevel=90s 5s 10s", "timerWheelEnable=false"]);
    let on = async |brokers| Fixture::at(&cluster.name_server(), brokers, 1).await;
    let (first, second) = (on(&[BROKER_A]).await, on(&[BROKER_B]).await);
    tokio::join!(
        a_retry_is_never_early(first, Duration::from_secs(8)),
        a_retry_is_never_early(second, Duration::from_secs(1)),
    );
    a_copy_that_is_not_replicated_holds_the_offset(on(&[BROKER_A]).await).await;
    a_body_over_the_limit_gets_a_reduced_dead_letter(on(&[BROKER_A]).await).await;
    a_read_only_broker_is_passed_over(on(&[BROKER_A, BROKER_B]).await).await;
}

/// The client is not told the brokers' levels. The test's deadline is shorter than 90 s.
async fn a_retry_is_never_early(fixture: Fixture, delay: Duration) {
    let seen = Recorder::with(async move |delivery| match delivery.attempt {
        1 => Outcome::retry_after(delay),
        _ => Outcome::Done,
    });
    let app = fixture.start(&seen, "").await;
    fixture.publish([0]).await;

    let [first, second] = &seen.began.count(2).await[..] else { panic!("too many deliveries") };
    stop(app).await;
    let waited = second.began.duration_since(first.began).unwrap();
    assert!(waited >= delay, "it came back after {waited:?}");
    assert_eq!((second.attempt, second.queue.topic()), (2, &*fixture.retry_topic()));
}

async fn a_copy_that_is_not_replicated_holds_the_offset(fixture: Fixture) {
    fixture.publish([0]).await;
    configure(&fixture, "brokerRole=SYNC_MASTER\ninSyncReplicas=2\nslaveTimeout=200").await;
    let seen = Recorder::with(async |delivery| match delivery.attempt {
        1..4 => Outcome::Retry,
        _ => Outcome::Done,
    });
    let app = fixture.start(&seen, &format!("{QUICK_RETRY}\ngroup.start_from = 'first'")).await;

    seen.done.count(1).await;
    assert_eq!(fixture.committed().await, [Some(0)]);
    until_reason(&app, "not yet flushed or replicated").await;
    configure(&fixture, "brokerRole=ASYNC_MASTER\ninSyncReplicas=1").await;
    fixture.until_committed(1).await;
    stop(app).await;
    assert_eq!(Vec::from_iter(seen.began.all().iter().map(|it| it.attempt)), [1, 2, 3, 4]);
    assert_eq!(fixture.referee.read(&fixture.retry_topic()).await.len(), 1);
}

async fn a_body_over_the_limit_gets_a_reduced_dead_letter(fixture: Fixture) {
    let body = String::from_iter((0..100_000).map(|_| fastrand::alphanumeric()));
    fixture.publish([body.as_str()]).await;
    configure(&fixture, "maxMessageSize=10000").await;
    let seen = Recorder::with(async |_| Outcome::Retry);
    let settings = "group.start_from = 'first'
                    handlers.record.retry = { attempts = 3, backoff = '200ms' }";
    let app = fixture.start(&seen, settings).await;

    let letter = fixture.dead_letters(1).await.remove(0);
    fixture.until_committed(1).await;
    stop(app).await;
    assert_eq!(Vec::from_iter(seen.began.all().iter().map(|it| it.attempt)), [1, 2, 3]);
    assert_eq!(letter.property("UNIQ_KEY"), seen.began.all()[0].id);
    assert!(letter.property("DEAD_LETTER_REDUCED").contains("body"), "{letter:?}");
}

async fn a_read_only_broker_is_passed_over(fixture: Fixture) {
    fixture.referee.send_all(&fixture.queues[0], &Vec::from_iter((0..40).map(Into::into))).await;
    for broker in [BROKER_A, BROKER_B] {
        fixture.referee.create_topic(&fixture.retry_topic(), broker, 1).await;
    }
    configure(&fixture, "brokerPermission=4").await;
    let request = Frame::new(code::ROUTE).with("topic", fixture.retry_topic());
    let route = async || fixture.referee.demand(NAME_SERVER, request.clone()).await.text();
    eventually("a read-only route", route, |route| route.contains("\"perm\":4")).await;
    let seen = Recorder::with(fail_once);
    let app = fixture.start(&seen, &format!("{QUICK_RETRY}\ngroup.start_from = 'first'")).await;

    let done = seen.done.count(40).await;
    fixture.until_committed(40).await;
    stop(app).await;
    assert_eq!(numbers(&done), Vec::from_iter(0..40));
    assert!(done.iter().all(|it| it.queue.broker() == BROKER_B && it.attempt == 2));
}
