use std::io::ErrorKind;
use std::time::Duration;

use bytes::BytesMut;
use futures::future::{join, join_all};
use tokio::time::{Instant, timeout};

use super::peers::{A, NAME_SERVERS, Peers, TIMEOUT, queue};
use super::{assert_says, consumer};
use crate::client::connection::SILENCE;
use crate::client::{GroupEvent, is_own_kind, read_frame};
use crate::protocol::{Frame, request, response};

#[tokio::test]
async fn a_stream_may_end_between_frames_but_not_inside_one() {
    let frame = Frame::request(request::SEND).with_body(vec![7; 1_000_000]);
    let mut bytes = BytesMut::new();
    frame.encode(&mut bytes);
    frame.encode(&mut bytes);

    let mut stream = &bytes[..];
    for expected in [Some(&frame), Some(&frame), None] {
        assert_eq!(read_frame(&mut stream).await.unwrap().as_ref(), expected);
    }
    for length in [2, 4, 500_000] {
        let error = read_frame(&mut &bytes[..length]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    }
    assert_says(read_frame(&mut &b"HTTP/1.1 400"[..]).await.unwrap_err(), &["remoting port"]);
}

#[tokio::test(start_paused = true)]
async fn connecting_names_every_name_server_that_failed() {
    let peers = Peers::default();
    peers.stop(NAME_SERVERS[0]);
    peers.hang(NAME_SERVERS[1]);
    let error = peers.connect().await.err().unwrap();
    assert_says(error, &["first:1", "refused", "second:1", "no answer within 3s", "NAMESRV_ADDR"]);
}

#[tokio::test(start_paused = true)]
async fn a_silent_name_server_is_waited_for_once_and_counts_again_when_it_answers() {
    let (peers, client) = Peers::start().await;
    peers.ignore(NAME_SERVERS[0], request::ROUTE);
    let start = tokio::time::Instant::now();
    for _ in 0..3 {
        assert!(client.fetch_route("t").await.unwrap().is_some());
    }
    assert_eq!(start.elapsed(), Duration::from_secs(1));

    let route = crate::protocol::json::write(&*client.route("t").unwrap());
    peers.answer(NAME_SERVERS[0], request::ROUTE, Frame::response(0).with_body(route));
    client.fetch_route("t").await.unwrap();
    tokio::time::sleep(Duration::from_millis(1)).await;
    assert!(client.fetch_route("known_to_the_first").await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn the_old_route_outlives_errors_and_denials() {
    let (peers, client) = Peers::start().await;
    let route = client.fetch_route("t").await.unwrap();
    peers.set_topic("t", &[]);
    assert_eq!(client.fetch_route("t").await.unwrap(), None);
    NAME_SERVERS.into_iter().for_each(|server| peers.stop(server));
    assert!(client.fetch_route("t").await.is_err());
    assert!(route.is_some() && client.route("t") == route);
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_share_one_attempt_to_connect() {
    let (peers, client) = Peers::start().await;
    let queue = queue();
    let many = || join_all((0..50).map(|_| client.max_offset(&queue)));
    peers.stop(A);
    assert!(many().await.iter().all(Result::is_err));
    peers.restart(A);
    assert!(many().await.iter().all(Result::is_ok));
    assert_eq!(peers.dials(A), 2);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_spares_a_connection_that_speaks_again() {
    let (peers, client) = Peers::start().await;
    let mut events = client.listen("g");
    peers.ignore(A, request::MIN_OFFSET);
    let error = client.min_offset(&queue()).await.unwrap_err();
    assert_says(&error, &["queue offset request to a:1", "no reply within 3s"]);
    assert_eq!(error.code(), None);

    client.max_offset(&queue()).await.unwrap();
    assert!(timeout(SILENCE * 4, events.recv()).await.is_err());
    assert_eq!(peers.dials(A), 1);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_stays_silent_after_a_timeout_is_replaced() {
    let (peers, client) = Peers::start().await;
    let mut events = client.listen("g");
    peers.ignore(A, request::MIN_OFFSET);
    let start = Instant::now();
    client.min_offset(&queue()).await.unwrap_err();
    let changes = client.connection_changes("a");

    assert_eq!(events.recv().await, Some(GroupEvent::Disconnected { broker: "a".into() }));
    assert_eq!(start.elapsed(), TIMEOUT + SILENCE);
    client.max_offset(&queue()).await.unwrap();
    assert_eq!((peers.dials(A), client.connection_changes("a")), (2, changes + 2));
}

#[tokio::test(start_paused = true)]
async fn a_broken_connection_fails_its_requests_at_once() {
    let (peers, client) = Peers::start().await;
    peers.ignore(A, request::MIN_OFFSET);
    let start = Instant::now();
    let cut = async {
        peers.nth(1, A, request::MIN_OFFSET).await;
        peers.cut(A);
    };
    assert_says(join(client.min_offset(&queue()), cut).await.0.unwrap_err(), &["was lost"]);
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn an_oversized_request_fails_alone() {
    let (peers, client) = Peers::start().await;
    let huge = Frame::request(request::SEND).with_body(vec![0; 16 << 20]);
    let (queue, connection) = (queue(), client.connection(A));
    let (small, huge) = join(client.max_offset(&queue), client.call_on(&connection, huge)).await;
    assert_says(huge.err().unwrap(), &["allows 16 MiB"]);
    assert_eq!((small.unwrap(), peers.dials(A)), (5, 1));
}

#[tokio::test(start_paused = true)]
async fn a_brokers_requests_become_events_or_are_refused() {
    let (peers, client) = Peers::start().await;
    let (mut former, mut events) = (client.listen("g"), client.listen("g"));
    client.max_offset(&queue()).await.unwrap();

    let changed = Frame::request(request::CONSUMERS_CHANGED).one_way();
    let reset = Frame::request(request::RESET_CLIENT_OFFSET).one_way().with("group", "g");
    let table = r#"{"offsetTable":{{"brokerName":"a","queueId":0,"topic":"t"}:9}}"#;
    let mut unknown = Frame::request(999);
    unknown.opaque = 41;
    peers.push(A, changed.clone().with("consumerGroup", "other"));
    peers.push(A, reset.clone().with_body("{"));
    peers.push(A, reset.with_body(table));
    peers.push(A, changed.with("consumerGroup", "g"));
    peers.push(A, unknown.clone().one_way());
    peers.push(A, unknown);

    assert_eq!(events.recv().await, Some(GroupEvent::Reset(vec![(queue(), 9)])));
    assert_eq!(events.recv().await, Some(GroupEvent::MembersChanged));
    assert_eq!(former.recv().await, None);
    assert_eq!(peers.nth(1, A, response::NOT_SUPPORTED).await.frame.opaque, 41);
    client.max_offset(&queue()).await.unwrap();
    assert_eq!(peers.seen(A, response::NOT_SUPPORTED).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_closes_every_connection() {
    let (peers, client) = Peers::start().await;
    assert!(is_own_kind(client.id()) && !is_own_kind("10.0.0.1@4242#1"));
    let mut events = client.listen("other");
    client.register(consumer("g", "t")).unwrap();
    drop(client.clone());
    peers.nth(2, A, request::HEARTBEAT).await;
    drop(client);
    peers.all_closed().await;
    while events.recv().await.is_some() {}
}

#[tokio::test(start_paused = true)]
async fn a_closed_client_refuses_requests_without_connecting() {
    let (peers, client) = Peers::start().await;
    client.close();
    assert_says(client.max_offset(&queue()).await.unwrap_err(), &["has been closed"]);
    peers.all_closed().await;
    assert_eq!(peers.dials(A), 0);
}
