//! What a member tells its user about its queues and about the other members.

use harness::{BROKER_A, Call, Fixture, Gate, Journal, Recorder, code, numbers, start, stop};
use rocketmq_actors::{App, MessageQueue, QueueChange};

const MISMATCH: &str = "members disagree";

type Changes = Journal<(&'static str, QueueChange)>;

fn noting(app: App, changes: &Changes) -> App {
    let note = |what| {
        let changes = changes.clone();
        move |change| {
            changes.push((what, change));
            async {}
        }
    };
    app.on_queue_gained(note("gained")).on_queue_lost(note("lost"))
}

#[tokio::test]
async fn each_queue_is_lost_by_one_member_before_another_gains_it() {
    let (fixture, seen, changes) = (Fixture::new(4).await, Recorder::default(), Changes::default());
    let first = start(noting(fixture.app(&seen, ""), &changes)).await;
    changes.count(4).await;
    let second = start(noting(fixture.app(&seen, ""), &changes)).await;
    changes.count(8).await;
    stop(first).await;
    changes.count(12).await;
    stop(second).await;

    assert_eq!(changes.all().len(), 16);
    for queue in &fixture.queues {
        let history = changes.matching(|(_, change)| change.queue() == queue);
        assert!(history.iter().all(|(_, it)| it.group() == fixture.group && !it.is_abrupt()));
        let kinds: Vec<_> = history.iter().map(|(kind, _)| *kind).collect();
        assert_eq!(kinds, ["gained", "lost", "gained", "lost"], "{queue}");
    }
}

#[tokio::test]
async fn no_handler_runs_before_the_gain_is_over_and_the_lock_outlasts_the_loss() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    fixture.publish([0]).await;
    let (called, warm, flushed) = (Journal::default(), Gate::default(), Gate::default());
    let waiting_for = |gate: &Gate| {
        let (called, gate) = (called.clone(), gate.clone());
        move |_| {
            called.push(());
            let gate = gate.clone();
            async move { gate.pass().await }
        }
    };
    let app = fixture.app(&seen, "group.start_from = 'first'");
    let app = app.on_queue_gained(waiting_for(&warm)).on_queue_lost(waiting_for(&flushed));
    let app = start(app).await;
    called.count(1).await;
    assert!(fixture.referee.is_locked(&fixture.retry_topic(), &fixture.queues[0]).await);
    assert!(seen.began.all().is_empty());
    warm.open();
    seen.done.count(1).await;

    let check = async {
        called.count(2).await;
        assert_eq!(fixture.committed().await, [Some(1)]);
        assert!(fixture.referee.is_locked(&fixture.retry_topic(), &fixture.queues[0]).await);
        flushed.open();
    };
    tokio::join!(stop(app), check);
}

#[tokio::test]
async fn a_callback_that_panics_or_hangs_is_reported_and_stops_nothing() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let app = fixture.app(&seen, "group.drain_timeout = '1s'");
    let app = app.on_queue_gained(async |_| panic!("no cache"));
    let app = start(app.on_queue_gained(|_| std::future::pending())).await;
    fixture.publish([0]).await;

    assert_eq!(numbers(&seen.done.count(1).await), [0]);
    for cause in ["no cache", "was cancelled"] {
        fixture.logs().find(cause, |log| log.warns_of(cause)).await;
    }
    stop(app).await;
}

#[tokio::test]
async fn a_deploy_that_adds_a_tag_is_named_by_old_and_new_members_alike() {
    let (fixture, seen) = (Fixture::new(4).await, Recorder::default());
    let old = fixture.start(&seen, "handlers.record.tag = 'paid || created'").await;
    let new = fixture.start(&seen, "handlers.record.tag = 'created || paid || lost'").await;

    for app in [&old, &new] {
        let names = |log: &harness::Log| log.field("member") == app.client_id();
        let warning =
            fixture.logs().find("a warning", |it| it.warns_of(MISMATCH) && names(it)).await;
        let reason = warning.field("reason");
        assert!(reason.contains(&fixture.topic) && reason.contains("created || lost"), "{reason}");
    }
    tokio::join!(stop(old), stop(new));
}

#[tokio::test]
async fn the_same_tags_in_another_order_are_no_disagreement() {
    let ((fixture, relay), seen) = (Fixture::new(2).await.relayed().await, Recorder::default());
    let first = fixture.start(&seen, "handlers.record.tag = 'a || b'").await;
    let second = fixture.start(&seen, "handlers.record.tag = 'b||a'").await;
    // Each question passes the relay twice: to the broker, and from there to the member.
    let is_answer =
        |(request, _): &&(harness::Request, _)| request.frame.code == code::RUNNING_INFO;
    relay.replies.until("answers", |all| all.iter().filter(is_answer).count() >= 4).await;
    tokio::join!(stop(first), stop(second));
    assert!(fixture.logs().matching(|log| log.warns_of(MISMATCH)).is_empty());
}

#[tokio::test]
async fn a_disagreement_shows_even_where_members_may_not_ask_each_other() {
    let ((fixture, relay), seen) = (Fixture::new(2).await.relayed().await, Recorder::default());
    relay.refuse(&[code::RUNNING_INFO], 16, "no permission");
    let old = fixture.start(&seen, "handlers.record.tag = 'a'").await;
    let new = fixture.start(&seen, "handlers.record.tag = 'b'").await;
    fixture.logs().find("a warning", |log| log.warns_of("some member")).await;
    tokio::join!(stop(old), stop(new));
}

#[tokio::test]
async fn a_comparison_that_failed_is_made_again() {
    let ((fixture, relay), seen) = (Fixture::new(2).await.relayed().await, Recorder::default());
    relay.refuse(&[code::RUNNING_INFO, code::CONNECTIONS], 2, "busy");
    let settings = |tag| format!("group.rebalance_interval = '1s'\nhandlers.record.tag = '{tag}'");
    let old = fixture.start(&seen, &settings("a")).await;
    let new = fixture.start(&seen, &settings("b")).await;
    let asked = async || relay.sent(code::CONNECTIONS).len();
    harness::eventually("more than one question each", asked, |count| *count > 2).await;
    relay.intercept(harness::Call::forward);
    fixture.logs().find("a warning", |log| log.warns_of(MISMATCH)).await;
    tokio::join!(stop(old), stop(new));
}

#[tokio::test]
async fn a_member_that_may_be_javas_is_asked_only_under_the_groups_lock() {
    let (direct, seen, asked) = (Fixture::new(2).await, Recorder::default(), Journal::default());
    let stranger = direct.start(&seen, "client.id = 'stranger'").await;
    let ((fixture, relay), noted) = (direct.relayed().await, asked.clone());
    relay.intercept(async move |call: Call| {
        // The stranger's own question passes here too.
        if call.frame.code == code::RUNNING_INFO && call.frame.field("clientId") == "stranger" {
            let turn = MessageQueue::new(direct.retry_topic(), BROKER_A, i32::MAX as u32);
            noted.push(direct.referee.is_locked(&direct.retry_topic(), &turn).await);
        }
        call.forward().await
    });
    let app = fixture.start(&seen, "").await;
    assert!(asked.count(1).await[0]);
    stop(app).await;
    stop(stranger).await;
}

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn a_java_member_with_other_tags_is_named() {
    let (fixture, seen) = (Fixture::new(2).await, Recorder::default());
    let java = fixture.java("consume", &["--tags", "b"]);
    let started = java.events.find("its start", |event| event["event"] == "started").await;
    let app = fixture.start(&seen, "handlers.record.tag = 'a'").await;

    let warning = fixture.logs().find("a warning", |log| log.warns_of(MISMATCH)).await;
    assert_eq!(started["client_id"], warning.field("member"));
    // The proxy shows a subscription, but not whose it is.
    let who = if fixture.referee.has_proxy() { "some member" } else { "that member" };
    assert!(warning.field("reason").ends_with(&format!("{who} \"b")), "{warning:?}");
    stop(app).await;
}
