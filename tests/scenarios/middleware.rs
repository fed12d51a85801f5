//! Code around handlers.

use harness::{Draft, Fixture, Journal, Recorder, bodies, numbers, start, stop};
use rocketmq_actors::middleware::{Deduplicate, Middleware, Next, RecentKeys, SeenStore};
use rocketmq_actors::{App, BoxError, Handler, Message, Outcome};

const QUICK_RETRY: &str = "handlers.record.retry.backoff = '1s'";

/// Notes its name on the way in, and the outcome on the way out.
struct Witness(&'static str, Journal<String>);

impl Middleware for Witness {
    async fn call(&self, _: Message, next: Next) -> Outcome {
        self.1.push(format!("{} {}", self.0, next.handler()));
        let outcome = next.run().await;
        self.1.push(format!("{} {outcome:?}", self.0));
        outcome
    }
}

#[tokio::test]
async fn layers_nest_in_the_order_added_and_apply_only_to_their_handler() {
    let (fixture, notes) = (Fixture::new(1).await, Journal::default());
    let seen = Recorder::with(async |_| Outcome::dead_letter("no"));
    let app = (fixture.app(&seen, ""))
        .middleware(Witness("outer", notes.clone()))
        .middleware_for("record_other", Witness("other", notes.clone()))
        .middleware_for("record", Witness("inner", notes.clone()));
    let app = start(app).await;
    fixture.publish([0]).await;
    fixture.dead_letters(1).await;
    stop(app).await;
    let left = |name| format!("{name} DeadLetter(\"no\")");
    assert_eq!(notes.all(), ["outer record", "inner record", &left("inner"), &left("outer")]);
}

#[tokio::test]
async fn middleware_answers_for_single_messages_of_a_batch_and_may_change_an_outcome() {
    async fn gatekeeper(message: Message, next: Next) -> Outcome {
        match message.body() {
            b"1" => Outcome::Done,
            b"2" => Outcome::dead_letter("refused"),
            b"3" => {
                assert_eq!(next.run().await, Outcome::Retry);
                Outcome::Done
            }
            _ => next.run().await,
        }
    }
    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(
        async |delivery| {
            if delivery.number() == 3 { Outcome::Retry } else { Outcome::Done }
        },
    );
    let app = fixture.app(&seen, "group.handlers = ['record_batch']").middleware(gatekeeper);
    let app = start(app).await;
    fixture.publish(0..6).await;
    fixture.until_committed(6).await;
    assert_eq!(fixture.dead_letters(1).await[0].body, "2");
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [0, 3, 4, 5]);
    assert_eq!(fixture.metric("messages_total", &[("outcome", "retry")]), Some(0.0));
}

#[tokio::test]
async fn nothing_in_an_ordered_batch_overtakes_a_message_that_middleware_retries() {
    let hold_back = async |message: Message, next: Next| match (message.offset(), message.attempt())
    {
        (2, 1) => Outcome::Retry,
        _ => next.run().await,
    };
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    fixture.publish(0..6).await;
    let settings = "group = { handlers = ['record_batch'], order = 'queue', start_from = 'first' }";
    let app = start(fixture.app(&seen, settings).middleware(hold_back)).await;
    fixture.until_committed(6).await;
    stop(app).await;
    assert_eq!(Vec::from_iter(seen.began.all().iter().map(|it| it.offset)), Vec::from_iter(0..6));
}

#[tokio::test]
async fn a_panic_or_a_hang_in_middleware_is_a_retry() {
    async fn faulty(message: Message, next: Next) -> Outcome {
        match (message.body(), message.attempt()) {
            (b"0", 1) => panic!("on purpose"),
            (b"1", 1) => std::future::pending().await,
            _ => next.run().await,
        }
    }
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let settings = "handlers.record = { timeout = '1s', retry.backoff = '1s' }";
    let app = start(fixture.app(&seen, settings).middleware(faulty)).await;
    fixture.publish(0..2).await;
    assert!(seen.done.count(2).await.iter().all(|delivery| delivery.attempt == 2));
    stop(app).await;
}

#[tokio::test]
async fn middleware_for_an_unknown_handler_is_an_error_at_start() {
    let app = Fixture::new(1).await.app(&Recorder::default(), "");
    let error = app.middleware_for("recrod", Witness("", Journal::default())).start().await;
    let text = error.unwrap_err().to_string();
    assert!(text.contains("App::middleware_for") && text.contains("\"record\""), "{text}");
}

#[tokio::test]
async fn a_duplicate_is_skipped_but_a_retry_is_not() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(async |delivery| match (delivery.body.as_str(), delivery.attempt) {
        ("flaky", 1) => Outcome::Retry,
        _ => Outcome::Done,
    });
    let once = Deduplicate::by_key(RecentKeys::with_memory(1 << 20));
    let settings = format!("group.concurrency = 1\n{QUICK_RETRY}");
    let app = start(fixture.app(&seen, &settings).middleware(once)).await;
    let keyed = |body: &'static str, key| Draft::new(body).property("KEYS", key);
    let plain = || Draft::new("plain");
    fixture
        .publish([keyed("first", "a"), keyed("copy", "a"), keyed("flaky", "b"), plain(), plain()])
        .await;
    seen.done.count(4).await;
    stop(app).await;
    assert_eq!(bodies(&seen.done.all()), ["first", "flaky", "plain", "plain"]);
}

#[tokio::test]
async fn a_store_that_fails_delays_a_message_and_loses_none() {
    struct Failing(Journal<String>);

    impl SeenStore for Failing {
        async fn contains(&self, key: &str) -> Result<bool, BoxError> {
            self.0.push(key.to_owned());
            if self.0.size() == 1 { Err("down".into()) } else { Ok(false) }
        }

        async fn insert(&self, _: &str) -> Result<(), BoxError> {
            Err("down".into())
        }
    }
    let (fixture, seen, asked) = (Fixture::new(1).await, Recorder::default(), Journal::default());
    let once = Deduplicate::by_id(Failing(asked.clone()));
    let app = start(fixture.app(&seen, QUICK_RETRY).middleware(once)).await;
    fixture.publish([0]).await;
    assert_eq!(seen.done.count(1).await[0].attempt, 2);
    stop(app).await;
    let keys = asked.all();
    assert!(keys.len() == 2 && keys[0] == keys[1], "{keys:?}");
}

#[tokio::test]
async fn what_follows_a_failure_in_an_ordered_batch_is_no_duplicate() {
    let fixture = Fixture::new(1).await;
    fixture.publish(0..2).await;
    let seen = Recorder::with(async |it| {
        if it.number() == 0 && it.attempt == 1 { Outcome::Retry } else { Outcome::Done }
    });
    let settings = "group = { handlers = ['record_batch'], order = 'queue', start_from = 'first' }";
    let app = start(
        fixture
            .app(&seen, settings)
            .middleware(Deduplicate::by_id(RecentKeys::with_memory(1 << 20))),
    )
    .await;
    fixture.until_committed(2).await;
    stop(app).await;
    assert_eq!(Vec::from_iter(seen.began.all().iter().map(|it| it.number())), [0, 1, 0, 1]);
}

#[tokio::test]
async fn the_log_the_metrics_and_the_dead_letter_keep_an_error_whose_retry_middleware_delays() {
    let later = async |_: Message, next: Next| {
        next.try_run().await.unwrap_or(Outcome::retry_after(std::time::Duration::from_secs(1)))
    };
    let (fixture, fails) = (Fixture::new(1).await, async || Err::<(), _>("no database"));
    let logs = fixture.logs();
    let config = fixture.config("handlers.record = { retry.attempts = 2, breaker = false }");
    let app = App::new(config).handlers([Handler::from_fn("record", fails)]).middleware(later);
    let app = start(app).await;
    fixture.publish([0]).await;
    let letter = fixture.dead_letters(1).await.remove(0);
    stop(app).await;
    assert_eq!(letter.property("DEAD_LETTER_REASON"), "gave up at attempt 2: no database");
    assert!(logs.all().iter().any(|it| it.field("reason") == "no database"), "{:?}", logs.all());
    assert_eq!(fixture.metric("handler_failures_total", &[("cause", "error")]), Some(2.0));
}
