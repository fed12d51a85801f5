use std::time::Duration;

use futures::future::{join, join_all};
use tokio::time::{Instant, timeout};

use super::peers::{A, B, NAME_SERVERS, Peers, Seen, TIMEOUT, queue, refusal};
use super::{assert_says, consumer};
use crate::client::{Client, GroupEvent};
use crate::protocol::request::{HEARTBEAT, ROUTE, UNREGISTER};
use crate::protocol::{Heartbeat, json, response};

const MOMENT: Duration = Duration::from_millis(500);

fn groups(seen: &Seen) -> Vec<String> {
    let heartbeat: Heartbeat = json::parse(&seen.frame.body).unwrap();
    heartbeat.consumers.into_iter().map(|consumer| consumer.group).collect()
}

/// Group `g` on both brokers, at their second heartbeat.
async fn joined() -> (Peers, Client) {
    let (peers, client) = Peers::start().await;
    client.register(consumer("g", "t")).unwrap();
    peers.nth(2, A, HEARTBEAT).await;
    peers.nth(2, B, HEARTBEAT).await;
    (peers, client)
}

#[tokio::test(start_paused = true)]
async fn every_server_of_every_route_gets_heartbeats_and_a_dead_one_delays_none() {
    let (peers, client) = Peers::start().await;
    peers.set_broker("b", &[(0, B), (1, "replica:1")]);
    peers.set_broker("c", &[(0, "retry-only:1")]);
    peers.set_topic("%RETRY%g", &["a", "b", "c"]);
    peers.hang(A);
    let start = Instant::now();
    client.register(consumer("g", "t")).unwrap();
    assert_says(client.register(consumer("g", "t")).unwrap_err(), &["already running"]);

    for server in [B, "replica:1", "retry-only:1"] {
        assert_eq!(peers.nth(1, server, HEARTBEAT).await.at, start);
        let second = peers.nth(2, server, HEARTBEAT).await;
        assert_eq!(second.at - start, client.plan().heartbeat_interval);
        assert_eq!(groups(&second), ["g"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_hears_only_of_the_groups_whose_routes_it_is_in() {
    let (peers, client) = joined().await;
    peers.set_topic("u", &["b"]);
    client.register(consumer("h", "u")).unwrap();
    assert_eq!(groups(&peers.nth(3, B, HEARTBEAT).await), ["g", "h"]);
    assert_eq!(groups(&peers.nth(3, A, HEARTBEAT).await), ["g"]);
}

#[tokio::test(start_paused = true)]
async fn a_lost_connection_is_reported_and_membership_restored_promptly() {
    let (peers, client) = joined().await;
    let (mut events, start) = (client.listen("g"), Instant::now());
    client.heartbeat("a").await.unwrap();
    peers.cut(A);
    assert_eq!(events.recv().await, Some(GroupEvent::Disconnected { broker: "a".into() }));
    assert!(peers.nth(4, A, HEARTBEAT).await.at - start < MOMENT);
}

#[tokio::test(start_paused = true)]
async fn a_dead_broker_is_dialled_with_backoff_and_any_reconnect_brings_a_heartbeat() {
    let (peers, client) = joined().await;
    let mut events = client.listen("g");
    peers.stop(A);
    events.recv().await;
    assert!(timeout(Duration::from_secs(60), events.recv()).await.is_err());
    assert!((30..40).contains(&peers.dials(A)), "{}", peers.dials(A));

    peers.restart(A);
    let start = Instant::now();
    client.max_offset(&queue()).await.unwrap();
    assert_eq!(peers.nth(3, A, HEARTBEAT).await.at, start);
}

#[tokio::test(start_paused = true)]
async fn a_failover_is_followed_within_seconds() {
    let (peers, client) = joined().await;
    let (mut events, start) = (client.listen("g"), Instant::now());
    peers.stop(A);
    events.recv().await;
    let changes = client.connection_changes("a");
    peers.set_broker("a", &[(0, "heir:1")]);

    assert!(peers.nth(1, "heir:1", HEARTBEAT).await.at - start < MOMENT);
    assert_eq!(events.recv().await, Some(GroupEvent::Disconnected { broker: "a".into() }));
    assert_eq!(events.recv().await, Some(GroupEvent::RouteChanged));
    assert!(client.connection_changes("a") > changes);
    let dials = peers.dials(A);
    peers.nth(3, "heir:1", HEARTBEAT).await;
    assert_eq!(peers.dials(A), dials);
}

#[tokio::test(start_paused = true)]
async fn routes_are_polled_fast_only_until_the_retry_topic_is_on_every_broker() {
    let (peers, client) = Peers::start().await;
    peers.set_topic("%RETRY%g", &["a"]);
    let (mut events, start) = (client.listen("g"), Instant::now());
    client.register(consumer("g", "t")).unwrap();
    peers.nth(4, NAME_SERVERS[0], ROUTE).await;
    while events.try_recv().is_ok() {}
    peers.set_topic("%RETRY%g", &["a", "b"]);
    assert_eq!(events.recv().await, Some(GroupEvent::RouteChanged));
    assert!(start.elapsed() < MOMENT);

    let polls = peers.seen(NAME_SERVERS[0], ROUTE).len();
    let next = peers.nth(polls + 1, NAME_SERVERS[0], ROUTE).await;
    assert_eq!(next.at - start, client.plan().route_interval);
}

#[tokio::test(start_paused = true)]
async fn a_group_stays_on_a_live_broker_that_the_name_server_forgot() {
    let (peers, client) = joined().await;
    for topic in ["t", "%RETRY%g"] {
        peers.set_topic(topic, &["b"]);
        client.fetch_route(topic).await.unwrap();
    }
    assert_eq!(groups(&peers.nth(4, A, HEARTBEAT).await), ["g"]);
    client.unregister("g").await;
    assert_eq!(peers.seen(A, UNREGISTER).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn heartbeats_on_demand_are_shared_and_report_refusals() {
    let (peers, client) = joined().await;
    assert!(join_all((0..20).map(|_| client.heartbeat("a"))).await.iter().all(Result::is_ok));
    assert_eq!(peers.seen(A, HEARTBEAT).len(), 3);

    peers.answer(A, HEARTBEAT, refusal(response::NO_PERMISSION, "who\nare you"));
    let error = client.heartbeat("a").await.unwrap_err();
    assert_says(&error, &["heartbeat request to a:1", r"who\nare you", "Sub on the group"]);
    assert_eq!(error.code(), Some(response::NO_PERMISSION));
    assert_says(client.heartbeat("z").await.unwrap_err(), &["knows no broker \"z\""]);
}

#[tokio::test(start_paused = true)]
async fn leaving_waits_for_a_heartbeat_in_flight_and_none_follows() {
    let (peers, client) = joined().await;
    peers.ignore(A, HEARTBEAT);
    peers.ignore(A, UNREGISTER);
    let in_flight = peers.nth(3, A, HEARTBEAT).await;
    let (left_b, ()) = join(peers.nth(1, B, UNREGISTER), client.unregister("g")).await;

    assert_eq!((left_b.at, left_b.frame.field("consumerGroup")), (in_flight.at, Some("g")));
    assert_eq!(peers.seen(A, UNREGISTER)[0].at - in_flight.at, TIMEOUT);
    assert_eq!(in_flight.at.elapsed(), TIMEOUT * 2);
    let sent = [A, B].map(|server| peers.seen(server, HEARTBEAT).len());
    // The broker that never confirmed forgets us with the connection.
    assert!(client.listen("g").recv().await.is_some());
    tokio::time::advance(Duration::from_secs(100)).await;
    client.max_offset(&queue()).await.unwrap();
    assert_eq!([A, B].map(|server| peers.seen(server, HEARTBEAT).len()), sent);
}

#[tokio::test(start_paused = true)]
async fn a_group_can_join_again_after_leaving() {
    let (peers, client) = joined().await;
    client.unregister("g").await;
    client.register(consumer("g", "t")).unwrap();
    client.heartbeat("a").await.unwrap();
    assert_eq!((peers.seen(A, UNREGISTER).len(), peers.seen(A, HEARTBEAT).len()), (1, 3));
}
