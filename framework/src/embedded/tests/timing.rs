//! What depends on time, on the paused clock.

use tokio::time::{Instant, sleep};

use super::*;
use crate::embedded::state::topics::Topic;
use crate::protocol::request::*;
use crate::protocol::response::*;
use crate::protocol::{ConsumerList, LockReply, OffsetTable, dead_letter_topic, retry_topic};

const BROKER: Server = Server::Broker(0);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn start(settings: &Settings) -> (InMemory, Wire, Names) {
    let servers = InMemory::start(settings);
    servers.0.set_topic("orders", Topic::open(1));
    let wire = servers.connect(BROKER);
    (servers, wire, Names::new("orders", "billing"))
}

/// Long-polls until a message comes.
async fn next_message(wire: &mut Wire, names: &Names, offset: i64) -> Frame {
    for _ in 0..200 {
        let reply = wire.call(names.long_poll(offset, 60)).await;
        if reply.code != PULL_NOT_FOUND {
            return reply;
        }
    }
    panic!("no message came");
}

#[tokio::test(start_paused = true)]
async fn a_held_pull_returns_as_soon_as_a_message_matches() {
    let (_servers, mut wire, n) = start(&Settings::default());
    let began = Instant::now();
    let held = wire.start(n.long_poll(0, 15).with("subscription", "b")).await;
    wire.ok(n.send(&[("TAGS", "a")])).await;
    sleep(seconds(2)).await;
    wire.ok(n.send(&[("TAGS", "b")])).await;
    assert_eq!(n.messages(&wire.finish(held).await)[0].offset(), 1);
    assert_eq!(began.elapsed(), seconds(2));
}

#[tokio::test(start_paused = true)]
async fn a_hold_ends_or_skips_filtered_messages_only_at_the_five_second_check() {
    let (_servers, mut wire, n) = start(&Settings::default());
    let began = Instant::now();
    assert_eq!(wire.call(n.long_poll(0, 6)).await.code, PULL_NOT_FOUND);
    assert_eq!(began.elapsed(), seconds(10));

    let held = wire.start(n.long_poll(0, 15).with("subscription", "b")).await;
    wire.ok(n.send(&[("TAGS", "a")])).await;
    assert_eq!(wire.finish(held).await.code, PULL_RETRY_IMMEDIATELY);
    assert_eq!(began.elapsed(), seconds(15));
}

#[tokio::test(start_paused = true)]
async fn a_message_is_delivered_17_times_on_rocketmqs_schedule_and_then_dead_lettered() {
    let (_servers, mut wire, n) = start(&Settings::default());
    let (retry, dead) = (n.on(retry_topic(&n.group)), n.on(dead_letter_topic(&n.group)));
    wire.ok(n.send(&[])).await;
    let mut pulled = wire.ok(n.pull(0)).await;
    let mut waits = Vec::new();
    for offset in 0..16 {
        let began = Instant::now();
        wire.ok(n.send_back(&pulled, 0, 16)).await;
        pulled = next_message(&mut wire, &retry, offset).await;
        waits.push(began.elapsed().as_secs());
    }
    assert_eq!(
        waits,
        [10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200]
    );
    assert_eq!(retry.messages(&pulled)[0].reconsume_times(), 16);
    wire.ok(n.send_back(&pulled, 0, 16)).await;
    let letter = &dead.messages(&wire.ok(dead.pull(0)).await)[0];
    assert_eq!(letter.property("RETRY_TOPIC"), Some("orders"));
}

#[tokio::test(start_paused = true)]
async fn delayed_messages_come_by_their_time_and_a_high_level_takes_the_last_delay() {
    let delay_levels = vec![Duration::from_millis(20), Duration::from_millis(700)];
    let (_servers, mut wire, n) = start(&Settings { delay_levels, ..Settings::default() });
    let began = Instant::now();
    for property in [("TIMER_DELAY_SEC", "7"), ("DELAY", "18"), ("DELAY", "1")] {
        wire.ok(n.send(&[property])).await;
    }
    for (offset, millis) in (0..).zip([20, 700, 7000]) {
        assert_eq!(n.messages(&next_message(&mut wire, &n, offset).await).len(), 1);
        assert_eq!(began.elapsed().as_millis(), millis);
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_member_is_cut_off_and_the_others_are_not_told() {
    let (servers, mut live, n) = start(&Settings::default());
    let mut silent = servers.connect(BROKER);
    let began = Instant::now();
    silent.ok(n.heartbeat("silent", "*", 1)).await;
    for _ in 0..4 {
        live.ok(n.heartbeat("live", "*", 1)).await;
        sleep(seconds(30)).await;
        silent.call(n.pull(0)).await;
    }
    while silent.receive().await {}
    assert_eq!(began.elapsed(), seconds(125));
    let list: ConsumerList = json::parse(&live.ok(n.ask(CONSUMER_LIST)).await.body).unwrap();
    assert_eq!(list.ids, ["live"]);
    assert_eq!(live.notices.len(), 1, "only its own join");
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_is_closed() {
    let (servers, _, _) = start(&Settings::default());
    let began = Instant::now();
    assert!(!servers.connect(Server::Name).receive().await);
    assert_eq!(began.elapsed(), seconds(125));
}

#[tokio::test(start_paused = true)]
async fn a_lock_outlives_its_connection_until_a_minute_after_its_renewal() {
    let (servers, mut holder, n) = start(&Settings::default());
    holder.ok(n.lock(LOCK, "one")).await;
    sleep(seconds(20)).await;
    holder.ok(n.lock(LOCK, "one")).await;
    drop(holder);
    let mut rival = servers.connect(BROKER);
    for (wait, granted) in [(60, 0), (1, 1)] {
        sleep(seconds(wait)).await;
        let reply: LockReply = json::parse(&rival.ok(n.lock(LOCK, "two")).await.body).unwrap();
        assert_eq!(reply.granted.len(), granted);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_does_not_wake_a_held_pull_and_only_one_pull_reports_it() {
    let (_servers, mut wire, n) = start(&Settings::default());
    wire.ok(n.send(&[])).await;
    let began = Instant::now();
    let held = [wire.start(n.long_poll(1, 15)).await, wire.start(n.long_poll(1, 15)).await];
    wire.ok(n.reset(0)).await;
    assert_eq!(wire.finish(held[0]).await.code, PULL_OFFSET_MOVED);
    assert_eq!(wire.finish(held[1]).await.code, PULL_NOT_FOUND);
    assert_eq!(began.elapsed(), seconds(15));
}

#[tokio::test(start_paused = true)]
async fn a_pull_held_for_a_closed_connection_swallows_a_reset() {
    let (servers, mut owner, n) = start(&Settings::default());
    owner.ok(n.send(&[])).await;
    owner.ok(n.pull(0)).await;
    owner.ok(n.commit(1)).await;
    servers.connect(BROKER).start(n.long_poll(1, 15)).await;
    sleep(seconds(1)).await;
    owner.ok(n.reset(0)).await;
    assert_eq!(owner.call(n.ask(QUERY_OFFSET)).await.field("offset"), Some("0"));
    sleep(seconds(15)).await;
    assert_eq!(owner.call(n.pull(1)).await.code, PULL_NOT_FOUND);
    assert_eq!(owner.call(n.ask(QUERY_OFFSET)).await.field("offset"), Some("0"));
}

#[tokio::test(start_paused = true)]
async fn a_client_side_reset_goes_to_the_members_and_stores_nothing() {
    let (_servers, mut wire, n) =
        start(&Settings { server_side_reset: false, ..Settings::default() });
    for _ in 0..3 {
        wire.ok(n.send(&[])).await;
        sleep(seconds(1)).await;
    }
    let second = &n.messages(&wire.ok(n.pull(1)).await)[0];
    let millis = crate::client::epoch_millis(second.stored_at());
    assert_eq!(wire.call(n.reset(millis)).await.code, SYSTEM_ERROR, "no stored offset");
    wire.ok(n.commit(2)).await;
    assert_eq!(wire.call(n.reset(millis)).await.code, CONSUMER_NOT_ONLINE);
    wire.ok(n.heartbeat("one", "*", 1)).await;
    assert_eq!(wire.notice().await.code, CONSUMERS_CHANGED);

    for (millis, force, offset) in [(millis, false, 1), (-1, false, 2), (-1, true, 3)] {
        wire.ok(n.reset(millis).with("isForce", force)).await;
        let order = wire.notice().await;
        assert!(order.code == RESET_CLIENT_OFFSET && order.is_one_way());
        let table: OffsetTable = json::parse(&order.body).unwrap();
        assert_eq!(table.offsets, [(n.queue(), offset)].into());
    }
    assert_eq!(wire.call(n.ask(QUERY_OFFSET)).await.field("offset"), Some("2"));
}

#[tokio::test(start_paused = true)]
async fn a_one_way_request_counts_although_its_sender_has_gone_and_is_never_answered() {
    let (servers, mut wire, n) = start(&Settings::default());
    let mut leaver = servers.connect(BROKER);
    leaver.start(n.pull(0)).await;
    leaver.start(n.commit(7).one_way()).await;
    drop(leaver);
    wire.start(Frame::request(9999).one_way()).await;
    sleep(seconds(1)).await;
    assert_eq!(wire.call(n.ask(QUERY_OFFSET)).await.field("offset"), Some("7"));
    assert!(wire.replies.is_empty());
}
