//! Where a group starts, and what it commits.

use std::time::{Duration, Instant};

use futures::future::join_all;
use harness::{
    BROKER_A, BROKER_B, Call, Fixture, Frame, Gate, Journal, Recorder, Request, code, numbers, stop,
};
use serde_json::json;

use crate::offset_file::OffsetFile;

#[tokio::test]
async fn a_new_group_that_starts_from_first_gets_the_whole_backlog() {
    let fixture = Fixture::on(&[BROKER_A, BROKER_B], 2).await;
    fixture.publish(0..100).await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, "group.start_from = 'first'").await;

    fixture.until_committed(100).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(0..100));
}

#[tokio::test]
async fn a_new_group_gets_only_what_is_sent_after_its_start() {
    let fixture = Fixture::on(&[BROKER_A, BROKER_B], 2).await;
    fixture.publish(0..100).await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, "").await;
    assert_eq!(fixture.committed().await, [Some(25); 4]);

    fixture.publish(100..108).await;
    fixture.until_committed(108).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(100..108));
}

#[tokio::test]
async fn a_restarted_group_resumes_at_its_stored_offsets_whatever_start_from_says() {
    for start_from in ["first", "last"] {
        let fixture = Fixture::new(2).await;
        let (seen, settings) = (Recorder::default(), format!("group.start_from = '{start_from}'"));
        let app = fixture.start(&seen, &settings).await;
        fixture.publish(0..10).await;
        seen.done.count(10).await;
        stop(app).await;

        fixture.publish(10..20).await;
        let app = fixture.start(&seen, &settings).await;
        fixture.until_committed(20).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter(0..20), "from {start_from}");
    }
}

#[tokio::test]
async fn the_lowest_unfinished_offset_is_committed_promptly() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let gate = Gate::default();
    let seen = Recorder::holding("3", &gate);
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..10).await;

    seen.done.count(9).await;
    fixture.until_committed(3).await;
    assert_eq!(relay.highest_commit(&fixture.topic), Some(3));

    let released = Instant::now();
    gate.open();
    fixture.until_committed(10).await;
    assert!(released.elapsed() < Duration::from_secs(4), "took {:?}", released.elapsed());
    stop(app).await;
}

#[tokio::test]
async fn an_offset_query_that_fails_is_repeated_and_never_replaced_by_a_guess() {
    let faults: [fn(Call) -> _; 2] = [|_| None, |call| call.answer(1, "the store is not ready")];
    for fault in faults {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        let seen = Recorder::default();
        stop(fixture.start(&seen, "").await).await;
        fixture.publish(0..10).await;
        fixture.referee.commit(&fixture.group, &fixture.queues[0], 4).await;
        let earlier = relay.requests.all().len();

        relay.intercept(async move |call| match call.frame.code {
            code::QUERY_OFFSET | code::ALL_OFFSETS => fault(call),
            _ => call.forward().await,
        });
        let heal = async {
            let is_query = |code| matches!(code, code::QUERY_OFFSET | code::ALL_OFFSETS);
            let asked_again = |all: &[Request]| {
                all[earlier..].iter().filter(|request| is_query(request.frame.code)).count() >= 4
            };
            let requests = relay.requests.until("repeated offset queries", asked_again).await;
            let acts_on_offset = |request: &&Request| {
                matches!(request.frame.code, code::PULL | code::COMMIT)
                    && request.frame.field("topic") == fixture.topic
            };
            let guess = requests[earlier..].iter().find(acts_on_offset);
            assert!(guess.is_none(), "{guess:?}");
            relay.intercept(Call::forward);
        };
        let (app, ()) = tokio::join!(fixture.start(&seen, "client.request_timeout = '1s'"), heal);

        fixture.until_committed(10).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter(4..10));
    }
}

#[tokio::test]
async fn a_commit_that_fails_is_sent_again() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let app = fixture.start(&Recorder::default(), "").await;
    relay.refuse(&[code::COMMIT], 1, "the disk is full");
    fixture.publish([0]).await;
    relay.replies.find("a refused commit", |(_, reply)| reply.remark == "the disk is full").await;

    relay.intercept(Call::forward);
    fixture.until_committed(1).await;
    stop(app).await;
}

#[tokio::test]
async fn last_means_the_moment_of_the_start_even_if_the_broker_answers_only_later() {
    let (fixture, relay) = Fixture::new(2).await.relayed().await;
    relay.refuse(&[code::QUERY_OFFSET], 1, "not ready");
    let seen = Recorder::default();
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..4).await;

    relay.intercept(Call::forward);
    assert_eq!(numbers(&seen.done.count(4).await), [0, 1, 2, 3]);
    stop(app).await;
}

#[tokio::test]
async fn three_members_that_start_at_once_get_none_of_the_old_messages() {
    let fixture = Fixture::on(&[BROKER_A, BROKER_B], 2).await;
    fixture.publish(0..100).await;
    let seen = Recorder::default();
    let apps = join_all((0..3).map(|_| fixture.start(&seen, ""))).await;

    fixture.publish(100..120).await;
    fixture.until_committed(120).await;
    join_all(apps.into_iter().map(stop)).await;
    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(100..120));
}

#[tokio::test]
async fn queues_that_were_added_while_the_group_was_down_are_read_from_their_beginning() {
    let file = OffsetFile::new();
    // A group that has only stored zeros is as established as any.
    for (old, settings) in [(0, String::new()), (4, String::new()), (4, file.settings(""))] {
        let (mut fixture, seen) = (Fixture::new(2).await, Recorder::default());
        fixture.publish(0..old).await;
        stop(fixture.start(&seen, &settings).await).await;

        fixture.referee.create_topic(&fixture.topic, BROKER_A, 4).await;
        fixture.referee.create_topic(&fixture.topic, BROKER_B, 2).await;
        fixture.queues = fixture.referee.queues(&fixture.topic).await;
        fixture.publish(100..118).await;
        let app = fixture.start(&seen, &settings).await;
        seen.done.count(18).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter(100..118));
    }
}

#[tokio::test]
async fn a_new_group_starts_from_a_time_before_between_or_after_the_messages() {
    let topic = Fixture::on(&[BROKER_A, BROKER_B], 1).await;
    let before = topic.publish_then_mark(0..0).await;
    let between = topic.publish_then_mark(0..10).await;
    let after = topic.publish_then_mark(10..20).await;
    for (time, first) in [(before, 0), (between, 10), (after, 20)] {
        let (fixture, seen) = (topic.other_group(), Recorder::default());
        let settings = format!("group.start_from = '{}'", humantime::format_rfc3339_millis(time));
        let app = fixture.start(&seen, &settings).await;
        fixture.until_committed(20).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter(first..20));
    }
}

#[tokio::test]
async fn an_offset_past_the_end_moves_back_to_the_last_message_that_is_known_to_be_handled() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..5).await;
    seen.done.count(5).await;
    stop(app).await;
    fixture.publish(5..8).await;
    // Another client's group has no fingerprint, so it begins again.
    for (fixture, first) in [(fixture.clone(), 5), (fixture.other_group(), 0)] {
        fixture.referee.create_group(&fixture.group, BROKER_A).await;
        fixture.referee.commit(&fixture.group, &fixture.queues[0], 1000).await;
        let seen = Recorder::default();
        let app = fixture.start(&seen, "").await;

        let log = fixture.logs().find("the warning", |log| log.warns_of("going back")).await;
        assert_eq!(
            [log.field("offset"), log.field("back")],
            [first, 1000 - first].map(|it| it.to_string())
        );
        fixture.until_committed(8).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter(first..8));
    }
}

#[tokio::test]
async fn an_offset_whose_message_has_expired_moves_on_to_the_oldest_with_a_warning() {
    expire_below_6(6).await;
}

/// It names the minimum of the local disk, and serves only what it has uploaded.
#[tokio::test]
async fn so_does_one_that_tiered_storage_calls_too_small_above_its_own_minimum() {
    expire_below_6(0).await;
}

async fn expire_below_6(named_minimum: u64) {
    let ((fixture, relay), seen) = (Fixture::new(1).await.relayed().await, Recorder::default());
    fixture.publish(0..2).await;
    stop(fixture.start(&seen, "").await).await;
    fixture.publish(2..10).await;
    // A broker deletes only whole files of its log, so the relay plays the expiry.
    let topic = fixture.topic.clone();
    relay.intercept(async move |call| {
        let is_pull = call.frame.code == code::PULL && call.frame.field("topic") == topic;
        if !is_pull || call.frame.number("queueOffset") >= 6 {
            return call.forward().await;
        }
        let reply = call.answer(21, "OFFSET_TOO_SMALL")?.with("nextBeginOffset", 6);
        Some(
            reply
                .with("minOffset", named_minimum)
                .with("maxOffset", 10)
                .with("suggestWhichBrokerId", 0),
        )
    });
    let app = fixture.start(&seen, "").await;

    fixture.until_committed(10).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [6, 7, 8, 9]);
    let log = fixture.logs().find("the warning", |log| log.warns_of("has deleted messages")).await;
    assert_eq!(log.field("skipped"), "4");
    assert_eq!(fixture.metric("expired_messages_total", &[]), Some(4.0));
}

/// Apache's broker can lose a commit that races with the group's first one for the topic.
#[tokio::test]
async fn the_first_commit_to_a_broker_goes_alone_until_it_succeeds() {
    let (fixture, relay) = Fixture::new(8).await.relayed().await;
    let events = Journal::default();
    let (noted, topic) = (events.clone(), fixture.topic.clone());
    relay.intercept(async move |call: Call| {
        if call.frame.code != code::COMMIT || call.frame.field("topic") != topic {
            return call.forward().await;
        }
        noted.push("asked");
        let reply = if noted.size() == 1 { call.answer(1, "unwell") } else { call.forward().await };
        noted.push("answered");
        reply
    });
    let app = fixture.start(&Recorder::default(), "").await;
    assert_eq!(events.count(16).await[..4], ["asked", "answered", "asked", "answered"]);
    stop(app).await;
}

#[tokio::test]
async fn a_new_group_that_starts_paused_misses_nothing_whatever_its_clock_says() {
    let (fixture, relay) = Fixture::on(&[BROKER_A, BROKER_B], 1).await.relayed().await;
    // To the brokers, this member's clock is three minutes ahead.
    relay.intercept(async |mut call: Call| {
        if call.frame.code == code::SEARCH_OFFSET {
            let ahead = call.frame.number("timestamp") + 180_000;
            call.frame = call.frame.with("timestamp", ahead);
        }
        call.forward().await
    });
    fixture.publish(0..4).await;
    let seen = Recorder::default();
    let paused = fixture.start(&seen, "group.paused = true").await;
    fixture.publish(4..8).await;
    assert!(relay.sent(code::HEARTBEAT).is_empty());
    stop(paused).await;

    // Even another process finds the start.
    let app = fixture.start(&seen, "").await;
    fixture.until_committed(8).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [4, 5, 6, 7]);
}

#[tokio::test]
async fn a_paused_group_without_retry_queues_stores_its_start_too() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let settings = json!({ "groupName": fixture.group, "retryQueueNums": 0 });
    let update = Frame::new(code::CREATE_GROUP).with_body(settings.to_string());
    fixture.referee.demand(BROKER_A, update).await;
    fixture.publish(0..4).await;
    let paused = fixture.start(&seen, "group.paused = true").await;
    fixture.until_members(0).await;
    stop(paused).await;
    fixture.publish(4..8).await;

    let app = fixture.start(&seen, "").await;
    fixture.until_committed(8).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [4, 5, 6, 7]);
}

#[tokio::test]
async fn a_start_that_one_broker_missed_holds_there_too_when_another_process_takes_over() {
    let direct = Fixture::on(&[BROKER_A, BROKER_B], 1).await;
    let ((fixture, relay), seen) = (direct.relayed().await, Recorder::default());
    direct.publish(0..4).await;
    direct.until_history().await;
    relay.intercept(async |call: Call| match call.server == BROKER_B {
        true => call.answer(1, "unwell"),
        false => call.forward().await,
    });
    let first = fixture.start(&seen, "").await;
    direct.publish(4..8).await;
    first.shutdown().await.ok();
    direct.until_history().await;

    let app = direct.start(&seen, "").await;
    direct.until_committed(8).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [4, 5, 6, 7]);
}

#[tokio::test]
async fn a_start_needs_neither_the_brokers_clock_nor_its_search() {
    let ((fixture, relay), seen) = (Fixture::new(2).await.relayed().await, Recorder::default());
    relay.refuse(&[28, code::SEARCH_OFFSET, code::MAX_OFFSET], 16, "no permission");
    let time = humantime::format_rfc3339_millis(fixture.publish_then_mark(0..20).await);
    fixture.publish(20..24).await;
    let app = fixture.start(&seen, &format!("group.start_from = '{time}'")).await;
    fixture.until_committed(24).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [20, 21, 22, 23]);
}

#[tokio::test]
async fn a_start_asks_for_no_table_of_other_groups() {
    let ((fixture, relay), seen) = (Fixture::new(2).await.relayed().await, Recorder::default());
    stop(fixture.start(&seen, "").await).await;
    stop(fixture.start(&seen, "").await).await;
    assert!(relay.sent(code::ALL_OFFSETS).is_empty());
}

#[tokio::test]
async fn a_topic_that_appears_between_two_runs_of_a_group_is_read_from_its_beginning() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let topic = harness::unique("later");
    let settings = format!("handlers.record.topic = '{topic}'");
    stop(fixture.start(&seen, &settings).await).await;

    fixture.referee.create_topic(&topic, BROKER_B, 1).await;
    let mut later = fixture.clone();
    (later.queues, later.topic) = (fixture.referee.queues(&topic).await, topic);
    later.publish(0..3).await;
    let app = later.start(&seen, "").await;
    later.until_committed(3).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [0, 1, 2]);
}
