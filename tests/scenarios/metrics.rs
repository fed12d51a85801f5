//! What an operator's dashboard shows.

use std::time::Duration;

use harness::{BROKER_A, Draft, Fixture, Gate, Recorder, eventually, start, stop};
use rocketmq_actors::{App, Message, Outcome, consumer, handlers};

#[consumer(topic = "unset", retry(backoff = "1s"))]
async fn judge(message: Message) -> Result<Outcome, &'static str> {
    tokio::time::sleep(Duration::from_millis(50)).await;
    match (message.body(), message.attempt()) {
        (b"flaky", 1) => Err("the bank is closed"),
        (b"fraud", _) => Ok(Outcome::dead_letter("fraud")),
        _ => Ok(Outcome::Done),
    }
}

#[tokio::test]
async fn outcomes_failures_and_time_are_counted_for_each_handler() {
    let fixture = Fixture::new(1).await;
    let config = fixture.config("group.handlers = ['judge']");
    let app = start(App::new(config).handlers(handlers![judge])).await;
    fixture.publish(["good", "good", "flaky", "fraud"]).await;

    let handler = [("topic", fixture.topic.as_str()), ("handler", "judge")];
    let with = |label| [handler[0], handler[1], label];
    for (outcome, count) in [("done", 3.0), ("retry", 1.0), ("dead_letter", 1.0)] {
        fixture.until_metric("messages_total", &with(("outcome", outcome)), count).await;
    }
    stop(app).await;
    assert_eq!(fixture.metric("handler_failures_total", &with(("cause", "error"))), Some(1.0));
    assert_eq!(fixture.metric("handler_failures_total", &handler), Some(1.0));
    let seconds = fixture.metric("handler_duration_seconds", &handler).unwrap();
    assert!((0.25..25.0).contains(&seconds), "five calls of 50 ms took {seconds} s");
}

#[tokio::test]
async fn lag_and_buffered_bytes_rise_behind_a_stuck_handler_and_return_to_zero() {
    let (fixture, gate) = (Fixture::new(1).await, Gate::default());
    let app = fixture.start(&Recorder::holding("stuck", &gate), "group.concurrency = 1").await;
    fixture.publish(["stuck"]).await;
    fixture.publish((0..9).map(|_| Draft::new(vec![b'x'; 1000]))).await;

    let queue = [("topic", fixture.topic.as_str()), ("broker", BROKER_A), ("queue", "0")];
    fixture.until_metric("lag_messages", &queue, 10.0).await;
    let buffered = async || fixture.metric("buffered_bytes", &queue).unwrap_or_default();
    eventually("the buffered bytes", buffered, |bytes| (9000.0..30_000.0).contains(bytes)).await;

    gate.open();
    fixture.until_metric("lag_messages", &queue, 0.0).await;
    fixture.until_metric("buffered_bytes", &queue, 0.0).await;
    stop(app).await;
}
