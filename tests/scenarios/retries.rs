//! What becomes of a message whose handler fails.

use std::time::Duration;

use harness::{
    BROKER_A, BROKER_B, Behaviour, Call, Delivery, Draft, Fixture, Journal, Recorder, Relay,
    Request, Signal, code, numbers, start, stop,
};
use rocketmq_actors::{App, Message, Outcome, State, consumer, handlers};

const QUICK_RETRY: &str = "handlers.record.retry.backoff = '1s'";
/// The requests that hand a message back.
const HAND_BACKS: [i16; 1] = [code::SEND];

async fn fail_once(delivery: Delivery) -> Outcome {
    if delivery.attempt == 1 { Outcome::Retry } else { Outcome::Done }
}

async fn until_send_backs(relay: &Relay, count: usize) {
    let is_send_back = |request: &&Request| HAND_BACKS.contains(&request.frame.code);
    let enough = |requests: &[Request]| requests.iter().filter(is_send_back).count() >= count;
    relay.requests.until("repeated send-backs", enough).await;
}

#[tokio::test]
async fn a_new_groups_first_retry_comes_on_time_as_the_same_message() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(fail_once);
    let app = fixture.start(&seen, QUICK_RETRY).await;
    fixture.publish([Draft::from("order").tag("paid")]).await;

    let [first, second] = &seen.began.count(2).await[..] else { panic!("too many deliveries") };
    let delay = second.began.duration_since(first.began).unwrap();
    // Finding the retry topic only by the periodic refresh would take 20 s or more.
    assert!((900..8000).contains(&delay.as_millis()), "it came back after {delay:?}");
    assert_eq!((first.attempt, second.attempt), (1, 2));
    assert_eq!((&second.id, &second.topic), (&first.id, &fixture.topic));
    assert_eq!((second.body.as_str(), second.tag.as_deref()), ("order", Some("paid")));
    assert_eq!(second.queue.topic(), fixture.retry_topic());
    stop(app).await;
}

#[tokio::test]
async fn a_requested_delay_is_exact_with_a_timer_and_otherwise_rounds_up_to_a_level() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let seen = Recorder::with(async |delivery| match delivery.number() {
        0 => Outcome::retry_after(Duration::from_secs(6)),
        _ => Outcome::retry_after(Duration::from_secs(24 * 3600)),
    });
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..2).await;

    fixture.until_committed(2).await;
    stop(app).await;
    let expected = match harness::is_version_4() {
        true => [("0", "DELAY\u{1}3\u{2}"), ("1", "DELAY\u{1}18\u{2}RMQA_WAIT\u{1}1 1 79200000 0")],
        false => [("0", "TIMER_DELAY_MS\u{1}6000\u{2}"), ("1", "TIMER_DELAY_MS\u{1}86400000\u{2}")],
    };
    let sends = relay.sent(code::SEND);
    for (body, delay) in expected {
        let copy = &sends.iter().find(|send| send.frame.body == body).unwrap().frame;
        assert!(copy.field("i").contains(delay), "{copy:?}");
    }
}

#[consumer(topic = "unset", retry(attempts = 3, backoff = "1s", max_backoff = "1s"))]
async fn decline(message: Message, State(attempts): State<Journal<u32>>) -> Result<(), String> {
    attempts.push(message.attempt());
    Err("the card was declined".into())
}

#[tokio::test]
async fn a_message_that_uses_up_its_attempts_is_dead_lettered_with_the_last_error() {
    let fixture = Fixture::new(1).await;
    let attempts = Journal::<u32>::default();
    let config = fixture.config("group.handlers = ['decline']");
    let app = start(App::new(config).state(attempts.clone()).handlers(handlers![decline])).await;
    fixture.publish([Draft::from("order").tag("paid").property("region", "eu")]).await;

    let letter = fixture.dead_letters(1).await.remove(0);
    stop(app).await;
    assert_eq!(attempts.all(), [1, 2, 3]);
    assert_eq!(letter.body, "order");
    assert!(letter.property("DEAD_LETTER_REASON").contains("the card was declined"), "{letter:?}");
    let kept = ["TAGS", "region", "RETRY_TOPIC"].map(|name| letter.property(name));
    assert_eq!(kept, ["paid", "eu", &fixture.topic]);
    assert_eq!(fixture.committed().await, [Some(1)]);
}

#[tokio::test]
async fn a_dead_letter_that_is_refused_at_first_arrives_whole() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    relay.refuse(&[code::SEND], 16, "sending is forbidden");
    let app = fixture.start(&Recorder::with(async |_| Outcome::dead_letter("fraud")), "").await;
    fixture.publish(["order"]).await;
    until_send_backs(&relay, 4).await;
    assert_eq!(relay.highest_commit(&fixture.topic), Some(0));
    relay.intercept(Call::forward);

    let letter = fixture.dead_letters(1).await.remove(0);
    assert_eq!((&letter.body[..], letter.property("DEAD_LETTER_REASON")), (&b"order"[..], "fraud"));
    fixture.until_committed(1).await;
    fixture.logs().find("the reason", |log| log.warns_of("fraud")).await;
    stop(app).await;
}

#[tokio::test]
async fn a_message_that_the_broker_will_not_take_back_survives_a_crash() {
    let fixture = Fixture::new(1).await;
    let (relayed, relay) = fixture.relayed().await;
    relay.refuse(&HAND_BACKS, 1, "the disk is full");
    let before = Recorder::default();
    let failing =
        Behaviour { failures: u32::MAX, failing_body: Some("3".into()), ..Behaviour::default() };
    let mut member = relayed.member(&before, QUICK_RETRY, failing);
    fixture.until_committed(0).await;
    fixture.publish(0..10).await;

    before.done.count(9).await;
    until_send_backs(&relay, 4).await;
    fixture.until_committed(3).await;
    let id = fixture.until_members(1).await.remove(0);
    member.stop(Signal::SIGKILL).await;
    assert_eq!(relay.highest_commit(&fixture.topic), Some(3));

    // No member saw the crash, so the next one would wait for this lock.
    fixture.referee.unlock(&fixture.retry_topic(), &fixture.queues[0], &id).await;
    let after = Recorder::default();
    let app = fixture.start(&after, "").await;
    fixture.until_committed(10).await;
    stop(app).await;
    assert_eq!(numbers(&after.done.all()), Vec::from_iter(3..10));
}

#[tokio::test]
async fn a_message_is_kept_until_the_broker_confirms_that_it_took_it_back() {
    let check = async |outcome: Outcome, fault: fn(Call) -> _| {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        let first_outcome = outcome.clone();
        let seen =
            Recorder::with(async |d| if d.attempt == 1 { first_outcome } else { Outcome::Done });
        // Long enough that the retry is not made in memory meanwhile.
        let settings = "handlers.record.retry.backoff = '10s'\nclient.request_timeout = '1s'";
        let app = fixture.start(&seen, settings).await;
        relay.intercept(async move |call| {
            if HAND_BACKS.contains(&call.frame.code) { fault(call) } else { call.forward().await }
        });
        fixture.publish(["order"]).await;

        until_send_backs(&relay, 2).await;
        fixture.logs().find("a warning", |log| log.warns_of(BROKER_A)).await;
        assert_eq!(relay.highest_commit(&fixture.topic), Some(0));

        relay.intercept(Call::forward);
        fixture.until_committed(1).await;
        match outcome {
            Outcome::Retry => assert_eq!(seen.done.count(1).await[0].body, "order"),
            _ => assert_eq!(fixture.dead_letters(1).await[0].body, "order"),
        }
        stop(app).await;
    };
    let refuse = |call: Call| call.answer(1, "the disk is full");
    tokio::join!(
        check(Outcome::Retry, refuse),
        check(Outcome::Retry, |_| None),
        check(Outcome::dead_letter("fraud"), refuse),
        check(Outcome::dead_letter("fraud"), |_| None),
    );
}

/// Behind the relay, the store address in each message is not the one in the route.
#[tokio::test]
async fn retries_and_dead_letters_go_by_the_route_to_the_broker_that_holds_the_message() {
    let (fixture, relay) = Fixture::on(&[BROKER_A, BROKER_B], 1).await.relayed().await;
    for broker in [BROKER_A, BROKER_B] {
        fixture.referee.create_topic(&fixture.retry_topic(), broker, 1).await;
    }
    let seen = Recorder::with(async |_| Outcome::Retry);
    let app =
        fixture.start(&seen, "handlers.record.retry = { attempts = 2, backoff = '1s' }").await;
    fixture.publish([BROKER_A, BROKER_B]).await;

    let letters = fixture.dead_letters(2).await;
    stop(app).await;
    assert_eq!(Vec::from_iter(letters.iter().map(|letter| &letter.body)), [BROKER_A, BROKER_B]);
    assert!(seen.began.all().iter().all(|delivery| delivery.body == delivery.queue.broker()));
    for request in HAND_BACKS {
        let mut servers = Vec::from_iter(relay.sent(request).into_iter().map(|sent| sent.server));
        servers.sort();
        servers.dedup();
        assert_eq!(servers, [BROKER_A, BROKER_B], "request {request}");
    }
}

#[tokio::test]
async fn a_handler_that_times_out_is_cancelled_and_then_retried_once() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let seen = Recorder::with(async |delivery| {
        if delivery.attempt == 1 { std::future::pending().await } else { Outcome::Done }
    });
    let cancelled_at_send_back = Journal::default();
    let (notes, cancelled) = (cancelled_at_send_back.clone(), seen.failed.clone());
    relay.intercept(async move |call| {
        if HAND_BACKS.contains(&call.frame.code) {
            notes.push(cancelled.all().len());
        }
        call.forward().await
    });
    let app =
        fixture.start(&seen, &format!("{QUICK_RETRY}\nhandlers.record.timeout = '300ms'")).await;
    fixture.publish([0]).await;

    seen.done.count(1).await;
    stop(app).await;
    assert_eq!(cancelled_at_send_back.all(), [1]);
    assert!(seen.failed.all()[0].took >= Duration::from_millis(250));
    assert_eq!(Vec::from_iter(seen.began.all().iter().map(|d| d.attempt)), [1, 2]);
    assert_eq!(fixture.metric("handler_failures_total", &[("cause", "timeout")]), Some(1.0));
}

#[tokio::test]
async fn a_panic_fails_only_its_own_message() {
    let fixture = Fixture::new(2).await;
    let seen = Recorder::with(async |delivery| {
        if delivery.attempt == 1 && delivery.number() % 10 == 0 {
            // Unlike `panic!`, this prints nothing from a thread that the test does not capture.
            std::panic::resume_unwind(Box::new("out of stock"));
        }
        Outcome::Done
    });
    // There are more panics than workers, so none may cost a worker.
    let app = fixture.start(&seen, &format!("{QUICK_RETRY}\ngroup.concurrency = 2")).await;
    fixture.publish(0..100).await;

    assert_eq!(numbers(&seen.done.count(100).await), Vec::from_iter(0..100));
    stop(app).await;
    assert_eq!(numbers(&seen.failed.all()), Vec::from_iter((0..100).step_by(10)));
    assert_eq!(fixture.metric("handler_failures_total", &[("cause", "panic")]), Some(10.0));
    fixture.logs().find("the panic's text", |log| log.warns_of("out of stock")).await;
}
