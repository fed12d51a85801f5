use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, timeout};

use super::peers::{A, Peers, TIMEOUT, queue, refusal};
use super::{assert_says, consumer, pull};
use crate::MessageQueue;
use crate::client::PullStatus;
use crate::protocol::{Frame, request, response};

fn pull_reply(code: i32, remark: &str) -> Frame {
    let fields = ["nextBeginOffset", "minOffset", "maxOffset", "suggestWhichBrokerId"];
    fields.into_iter().zip(1..).fold(refusal(code, remark), |reply, (key, n)| reply.with(key, n))
}

#[tokio::test(start_paused = true)]
async fn a_pull_tells_a_reset_from_an_illegal_offset_and_never_commits() {
    let (peers, client) = Peers::start().await;
    for (code, remark, status) in [
        (0, "FOUND", PullStatus::Found),
        (19, "OFFSET_OVERFLOW_ONE", PullStatus::NoNewMessage),
        (20, "NO_MATCHED_MESSAGE", PullStatus::NoMatchedMessage),
        (21, "OFFSET_TOO_SMALL", PullStatus::OffsetIllegal),
        (21, "OFFSET_RESET", PullStatus::OffsetReset),
    ] {
        peers.answer(A, request::PULL, pull_reply(code, remark));
        let got = pull(&client, "g", &queue(), 0, None).await.unwrap();
        assert_eq!((got.status, got.from_master), (status, true));
        assert_eq!([got.next, got.min, got.max, got.suggested_broker], [1, 2, 3, 4]);
    }
    assert_eq!(peers.seen(A, request::PULL)[0].frame.field("sysFlag"), Some("4"));

    peers.answer(A, request::PULL, pull_reply(0, "FOUND").with("nextBeginOffset", -1));
    let error = pull(&client, "g", &queue(), 0, None).await.unwrap_err();
    assert_says(error, &["malformed", "nextBeginOffset"]);
}

#[tokio::test(start_paused = true)]
async fn a_long_poll_follows_a_look_for_a_backlog_and_outwaits_the_brokers_hold() {
    let (peers, client) = Peers::start().await;
    let at_end = pull_reply(19, "OFFSET_OVERFLOW_ONE").with("nextBeginOffset", 3);
    peers.script(A, request::PULL, move |pull| {
        (pull.field("sysFlag") == Some("4")).then(|| at_end.clone())
    });
    let start = Instant::now();
    pull(&client, "g", &queue(), 3, Some(Duration::from_secs(15))).await.unwrap_err();
    assert_eq!(start.elapsed(), Duration::from_secs(20) + TIMEOUT);
    let pulls = peers.seen(A, request::PULL);
    assert!(pulls.iter().map(|it| it.frame.field("sysFlag")).eq([Some("4"), Some("6")]));
}

#[tokio::test(start_paused = true)]
async fn a_pull_that_is_dropped_while_it_waits_for_its_turn_is_never_sent() {
    let (peers, client) = Peers::start().await;
    peers.ignore(A, request::PULL);
    let queue = queue();
    let pulls = join_all((0..10).map(|offset| pull(&client, "g", &queue, offset, None)));
    timeout(Duration::from_millis(100), pulls).await.unwrap_err();
    peers.answer(A, request::PULL, pull_reply(0, "FOUND"));
    pull(&client, "g", &queue, 77, None).await.unwrap();
    let pulls = peers.seen(A, request::PULL);
    assert!(pulls.iter().map(|it| it.frame.field("queueOffset")).eq([Some("0"), Some("77")]));
}

#[tokio::test(start_paused = true)]
async fn a_replica_serves_pulls_and_commits_but_no_locks() {
    let (peers, client) = Peers::start().await;
    peers.set_broker("a", &[(1, "replica:1")]);
    peers.answer("replica:1", request::PULL, pull_reply(0, "FOUND"));
    client.fetch_route("t").await.unwrap();

    assert!(!pull(&client, "g", &queue(), 0, None).await.unwrap().from_master);
    client.commit_offset("g", &queue(), 3).await.unwrap();
    assert_says(client.lock("g", "a", &[queue()]).await.unwrap_err(), &["has no master"]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_is_given_only_the_offsets_of_queues_that_run_here() {
    let (peers, client) = Peers::start().await;
    peers.set_broker("a", &[(0, A), (1, "replica:1")]);
    peers.answer(A, request::QUERY_OFFSET, Frame::response(0).with("offset", 5));
    client.fetch_route("t").await.unwrap();
    client.register(consumer("g", "t")).unwrap();
    let [foreign, left, restarted] = [0, 1, 2].map(|id| MessageQueue::new("t", "a", id));
    for queue in [&left, &restarted, &restarted] {
        client.pass_on_stored("g", queue);
    }
    client.forget_stored("g", &restarted);
    for queue in [&foreign, &left, &restarted] {
        client.query_offset("g", queue).await.unwrap();
    }
    client.forget_stored("g", &left);

    // They go in the order of their queues, so the others would come first.
    let first = peers.nth(1, "replica:1", request::UPDATE_OFFSET).await.frame;
    assert_eq!((first.field("queueId"), first.field("commitOffset")), (Some("2"), Some("5")));
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_never_taken_for_no_members_or_no_offset() {
    let (peers, client) = Peers::start().await;
    let denied = refusal(response::SYSTEM_ERROR, "AclException: no permission");
    peers.answer(A, request::CONSUMER_LIST, denied.clone());
    peers.answer(A, request::QUERY_OFFSET, denied);
    assert_eq!(client.members("g", "a").await.unwrap_err().code(), Some(1));
    assert_eq!(client.query_offset("g", &queue()).await.unwrap_err().code(), Some(1));

    let twice = Frame::response(0).with_body(r#"{"consumerIdList":["x","x"]}"#);
    peers.answer(A, request::CONSUMER_LIST, twice);
    peers.answer(A, request::QUERY_OFFSET, Frame::response(response::QUERY_NOT_FOUND));
    assert_eq!(client.members("g", "a").await.unwrap(), ["x", "x"]);
    assert_eq!(client.query_offset("g", &queue()).await.unwrap(), None);
}
