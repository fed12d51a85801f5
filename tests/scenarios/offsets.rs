//! Where a group starts, and what it commits.

use std::time::{Duration, Instant};

use harness::{BROKER_A, BROKER_B, Call, Fixture, Gate, Recorder, Request, code, numbers, stop};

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
