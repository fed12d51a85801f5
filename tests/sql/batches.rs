//! A transaction beside a batch.

use harness::{Draft, Fixture, Journal, start, stop};
use rocketmq_actors::{
    App, Batch, BoxError, Handler, Json, Message, Outcome, State, consumer, handlers,
};
use rocketmq_actors_sqlx::Tx;
use sqlx::Sqlite;

use crate::books::{Books, Kind, app, book};

on_each_database!(
    repeats_and_undecodable_messages_are_taken_out_before_the_call,
    messages_that_are_done_commit_without_those_that_are_not,
    nothing_commits_before_an_earlier_message_of_its_key,
);

/// Books each number, and notes each call. `judge` is given a number and its attempt.
fn booking<DB: Kind>(calls: &Journal<Vec<i64>>, judge: fn(i64, u32) -> Outcome) -> Handler {
    let calls = calls.clone();
    let handler = async move |batch: Batch<(Message, Json<i64>)>, mut tx: Tx<DB>| {
        calls.push(batch.iter().map(|(_, Json(number))| *number).collect());
        let mut outcomes = Vec::new();
        for (message, Json(number)) in batch {
            book::<DB>(&mut tx, number).await?;
            outcomes.push(judge(number, message.attempt()));
        }
        Ok::<_, sqlx::Error>(outcomes)
    };
    Handler::from_fn("book", handler)
}

async fn repeats_and_undecodable_messages_are_taken_out_before_the_call<DB: Kind>() {
    let (fixture, books, calls) =
        (Fixture::new(1).await, Books::<DB>::create().await, Journal::default());
    let settings = "group.concurrency = 1\nhandlers.book.batch = { size = 4, wait = '1h' }";
    let app = app(&fixture, booking::<DB>(&calls, |_, _| Outcome::Done), settings)
        .inbox_key("book", |message| Some(message.body()[0]));
    // The undecodable message has the key of 4, and must leave no row that would drop it.
    fixture.publish(["1", "2", "1", "4x", "2", "3", "4", "1", "4", "3", "2", "1"]).await;
    let member = start(books.database().await.attach(app)).await;
    fixture.until_committed(12).await;
    stop(member).await;
    assert_eq!(calls.all(), [[1, 2], [3, 4]]);
    assert_eq!(books.booked().await, [1, 2, 3, 4]);
    assert_eq!(fixture.metric("inbox_repeats_total", &[]), Some(7.0));
    assert_eq!(fixture.dead_letters(1).await[0].body, "4x");
}

fn two_retries_once_and_four_dies(number: i64, attempt: u32) -> Outcome {
    match (number, attempt) {
        (2, 1) => Outcome::Retry,
        (4, _) => Outcome::dead_letter("fraud"),
        _ => Outcome::Done,
    }
}

async fn messages_that_are_done_commit_without_those_that_are_not<DB: Kind>() {
    let (fixture, books, calls) =
        (Fixture::new(1).await, Books::<DB>::create().await, Journal::default());
    fixture.publish(1..=5).await;
    let settings = "handlers.book = { batch = { size = 5, wait = '1s' }, retry.backoff = '1s' }";
    let handler = booking::<DB>(&calls, two_retries_once_and_four_dies);
    let member = books.start(&fixture, handler, settings).await;
    books.until_count("booked", 4).await;
    stop(member).await;
    assert_eq!(calls.all(), [vec![1, 2, 3, 4, 5], vec![1, 3, 5], vec![2]]);
    assert_eq!((books.booked().await, books.count("rmqa_inbox").await), (vec![1, 3, 5, 2], 4));
    assert_eq!(fixture.dead_letters(1).await.len(), 1);
}

async fn nothing_commits_before_an_earlier_message_of_its_key<DB: Kind>() {
    let (fixture, books, calls) =
        (Fixture::new(1).await, Books::<DB>::create().await, Journal::default());
    fixture.publish((1..=6).map(|number| Draft::new(number.to_string()).order_key("a"))).await;
    let settings = "group.order = 'key'
        handlers.book = { batch = { size = 6, wait = '100ms' }, retry.backoff = '10ms' }";
    let handler = booking::<DB>(&calls, two_retries_once_and_four_dies);
    let member = books.start(&fixture, handler, settings).await;
    fixture.until_committed(6).await;
    stop(member).await;
    assert_eq!(books.booked().await, [1, 2, 3, 5, 6], "{:?}", calls.all());
    assert_eq!(fixture.dead_letters(1).await.len(), 1);
}

#[consumer(topic = "unset", batch(size = 2, wait = "1h"), retry(backoff = "1s"))]
async fn annotated(
    mut tx: Tx<Sqlite>,
    batch: Batch<Json<i64>>,
    State(calls): State<Journal<usize>>,
) -> Result<(), BoxError> {
    calls.push(batch.len());
    for Json(number) in batch {
        book::<Sqlite>(&mut tx, number).await?;
    }
    Ok(())
}

#[tokio::test]
async fn middleware_that_fails_after_the_commit_does_not_repeat_it() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let calls = Journal::<usize>::default();
    let app =
        App::new(fixture.config("group = { handlers = ['annotated'], start_from = 'first' }"))
            .state(calls.clone())
            .handlers(handlers![annotated])
            .middleware(async |message: Message, next: rocketmq_actors::middleware::Next| {
                let outcome = next.run().await;
                if message.attempt() == 1 { Outcome::Retry } else { outcome }
            });
    fixture.publish([1, 2]).await;
    let member = start(books.database().await.attach(app)).await;
    fixture.until_metric("inbox_repeats_total", &[], 2.0).await;
    stop(member).await;
    assert_eq!((calls.all(), books.booked().await), (vec![2], vec![1, 2]));
}

#[tokio::test]
async fn a_panic_in_the_key_fails_only_its_own_message() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let calls = Journal::default();
    let settings = "handlers.book = { batch = { size = 3, wait = '1h' }, retry.attempts = 1 }";
    let app = app(&fixture, booking::<Sqlite>(&calls, |_, _| Outcome::Done), settings);
    let app = app.inbox_key("book", |message| Some(6 / message.json::<i64>().ok()?));
    fixture.publish([1, 0, 2]).await;
    let member = start(books.database().await.attach(app)).await;
    assert_eq!(fixture.dead_letters(1).await[0].body, "0");
    stop(member).await;
    assert_eq!(books.booked().await, [1, 2]);
}
