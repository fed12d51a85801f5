//! A drain finishes, commits, unlocks and leaves.

use harness::{Behaviour, Fixture, Gate, Recorder, Signal, code, numbers, start, stop, within};

#[tokio::test]
async fn sigterm_under_load_finishes_commits_unlocks_and_leaves_with_no_duplicates() {
    let fixture = Fixture::new(4).await;
    let (relayed, relay) = fixture.relayed().await;
    fixture.publish(0..200).await;
    let seen = Recorder::default();
    let settings = "group = { start_from = 'first', concurrency = 8 }";
    let mut member = relayed.member(&seen, settings, Behaviour::working(2000));
    seen.began.count(8).await;

    assert!(member.stop(Signal::SIGTERM).await.success());
    let finished = numbers(&seen.done.all());
    assert_eq!(finished, numbers(&seen.began.all()));
    assert_eq!(
        fixture.committed().await.into_iter().sum::<Option<u64>>(),
        Some(finished.len() as u64)
    );
    let last = |code| relay.sent(code).pop().unwrap_or_else(|| panic!("no request {code}")).at;
    assert!([code::COMMIT, code::UNLOCK, code::UNREGISTER].map(last).is_sorted());
    assert!(fixture.members().await.is_empty());
    for queue in &fixture.queues {
        assert!(!fixture.referee.is_locked(&fixture.retry_topic(), queue).await, "{queue}");
    }

    let successor = fixture.start(&seen, "").await;
    fixture.until_committed(200).await;
    stop(successor).await;
    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(0..200));
}

#[tokio::test]
async fn sigint_drains_too() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    fixture.publish(0..3).await;
    let mut member = fixture.member(&seen, "group.start_from = 'first'", Behaviour::working(1000));
    seen.began.count(3).await;

    assert!(member.stop(Signal::SIGINT).await.success());
    assert_eq!(numbers(&seen.done.all()), [0, 1, 2]);
    assert_eq!(fixture.committed().await, [Some(3)]);
}

#[tokio::test]
async fn only_dropping_the_last_handle_drains() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let gate = Gate::default();
    let seen = Recorder::holding("1", &gate);
    let app = fixture.start(&seen, "").await;
    drop(app.clone());
    fixture.publish(0..3).await;
    seen.done.count(2).await;

    drop(app);
    fixture.until_committed(1).await;
    gate.open();
    relay.replies.find("it to leave", |(request, _)| request.frame.code == code::UNREGISTER).await;
    assert_eq!(numbers(&seen.done.all()), [0, 1, 2]);
    assert_eq!(fixture.committed().await, [Some(3)]);
}

#[tokio::test]
async fn a_drain_that_times_out_cancels_commits_what_is_safe_and_is_an_error() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::holding("2", &Gate::default());
    let app = fixture.start(&seen, "group.drain_timeout = '1s'").await;
    fixture.publish(0..5).await;
    seen.done.count(4).await;

    let error = within("the drain", app.shutdown()).await.expect_err("a handler is stuck");
    assert!(error.to_string().contains(&fixture.group), "{error}");
    assert_eq!(numbers(&seen.failed.count(1).await), [2]);
    assert_eq!(fixture.committed().await, [Some(2)]);
    assert!(!fixture.referee.is_locked(&fixture.retry_topic(), &fixture.queues[0]).await);
    fixture.until_members(0).await;
}

#[tokio::test]
async fn run_returns_an_error_when_its_drain_times_out() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    fixture.publish([0]).await;
    let settings = "group = { start_from = 'first', drain_timeout = '1s' }";
    let mut member = fixture.member(&seen, settings, Behaviour::working(600_000));
    seen.began.count(1).await;

    assert_eq!(member.stop(Signal::SIGTERM).await.code(), Some(1));
    assert_eq!(fixture.committed().await, [Some(0)]);
}

#[tokio::test]
async fn a_drain_ends_even_if_the_broker_has_stopped_answering() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let seen = Recorder::default();
    let settings = "group.drain_timeout = '1s'\nclient.request_timeout = '1s'";
    let app = fixture.start(&seen, settings).await;
    fixture.until_committed(0).await;
    relay.refuse(&[code::COMMIT], 1, "the disk is full");
    fixture.publish([0]).await;
    seen.done.count(1).await;
    relay.intercept(async |_| None);

    within("the drain", app.shutdown()).await.expect_err("the last offset was not stored");
}

#[tokio::test]
async fn a_member_whose_handlers_runtime_has_ended_leaves_its_queues_to_the_others() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let app = start(fixture.app(&seen, "").runtime(runtime.handle().clone())).await;
    runtime.shutdown_background();
    fixture.publish([0]).await;

    let error = within("the app to stop", app.stopped()).await.expect_err("nothing was handled");
    assert!(error.to_string().contains("runtime has shut down"), "{error}");
    assert!(fixture.members().await.is_empty());
    assert_eq!(fixture.committed().await, [Some(0)]);
}
