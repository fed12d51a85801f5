//! The client's life with its servers.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use harness::{
    BROKER_A, Call, Fixture, Journal, NAME_SERVER, Recorder, Relay, code, numbers, stop,
};

#[tokio::test]
async fn groups_of_one_app_share_a_client_and_each_get_every_message() {
    let (fixture, relay) = Fixture::new(2).await.relayed().await;
    let other = fixture.other_group();
    let seen = Recorder::default();
    let app =
        fixture.start(&seen, &format!("groups.{}.handlers = ['record_other']", other.group)).await;
    fixture.publish(0..10).await;
    fixture.until_committed(10).await;
    other.until_committed(10).await;

    assert_eq!(fixture.until_members(1).await, other.until_members(1).await);
    let heartbeats = relay.sent(code::HEARTBEAT).into_iter().filter(|beat| beat.server == BROKER_A);
    assert_eq!(heartbeats.map(|beat| beat.connection).collect::<BTreeSet<_>>().len(), 1);
    stop(app).await;
    for handler in ["record", "record_other"] {
        let deliveries = seen.began.matching(|delivery| delivery.handler == handler);
        assert_eq!(numbers(&deliveries), Vec::from_iter(0..10));
    }
}

#[tokio::test]
async fn a_member_rejoins_and_goes_on_after_its_connections_are_cut() {
    let (fixture, relay) = Fixture::new(2).await.relayed().await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, "client.heartbeat_interval = '1m'").await;
    let members = fixture.until_members(1).await;

    for round in 0..3 {
        relay.cut(NAME_SERVER);
        relay.cut(BROKER_A);
        fixture.publish(round * 10..round * 10 + 10).await;
        fixture.until_committed(round as u64 * 10 + 10).await;
        assert_eq!(fixture.until_members(1).await, members);
    }
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(0..30));
}

#[tokio::test]
async fn a_broker_that_has_lost_the_subscription_gets_a_heartbeat_and_a_new_pull_at_once() {
    for (refusal, remark) in [(24, "subscription not exist"), (25, "subscription not latest")] {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        let seen = Recorder::default();
        let app = fixture.start(&seen, "client.heartbeat_interval = '1m'").await;

        // Like a broker, the relay refuses pulls until a heartbeat follows a refusal.
        let (refused, healed) = (Journal::default(), Journal::default());
        let (refusals, heartbeats) = (refused.clone(), healed.clone());
        relay.intercept(async move |call: Call| {
            match call.frame.code {
                code::PULL if heartbeats.all().is_empty() => {
                    refusals.push(Instant::now());
                    return call.answer(refusal, remark);
                }
                code::HEARTBEAT if !refusals.all().is_empty() => heartbeats.push(()),
                _ => {}
            }
            call.forward().await
        });
        // The first message ends the long poll that was sent before the fault.
        fixture.publish([0]).await;
        let refused_at = refused.count(1).await[0];
        fixture.publish([1]).await;

        seen.done.count(2).await;
        assert!(!healed.all().is_empty());
        let took = refused_at.elapsed();
        assert!(took < Duration::from_secs(5), "code {refusal} took {took:?}");
        stop(app).await;
    }
}

#[tokio::test]
async fn servers_are_reached_over_ipv6() {
    let mut fixture = Fixture::new(1).await;
    let relay = Relay::start(&fixture.referee, Ipv6Addr::LOCALHOST.into()).await;
    fixture.name_server = relay.address(NAME_SERVER).to_string();
    let seen = Recorder::default();
    let app = fixture.start(&seen, "").await;

    fixture.publish(0..3).await;
    assert_eq!(numbers(&seen.done.count(3).await), [0, 1, 2]);
    assert!(!relay.sent(code::PULL).is_empty());
    stop(app).await;
}

#[tokio::test]
async fn new_messages_at_the_offsets_of_lost_ones_are_not_skipped() {
    for order in ["none", "queue"] {
        // The second topic stands for the broker after its crash: the same start, and another tail.
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        let (after, seen) = (fixture.other_topic(&[BROKER_A], 1).await, Recorder::default());
        let app = fixture.start(&seen, &format!("group.order = '{order}'")).await;
        after.publish_then_mark(0..5).await;
        fixture.publish_then_mark(0..10).await;
        fixture.until_committed(10).await;
        after.publish(100..120).await;

        let (before, topic) = (fixture.topic.clone(), after.topic.clone());
        relay.intercept(async move |mut call: Call| {
            if [code::PULL, code::SEARCH_OFFSET].contains(&call.frame.code)
                && call.frame.field("topic") == before
            {
                call.frame = call.frame.with("topic", topic);
            }
            call.forward().await
        });
        relay.cut(BROKER_A);
        fixture.until_committed(25).await;
        stop(app).await;
        assert_eq!(numbers(&seen.done.all()), Vec::from_iter((0..10).chain(100..120)));
    }
}
