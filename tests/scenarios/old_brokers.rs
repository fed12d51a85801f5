//! Brokers that are older than those which the tests run on, as a relay imitates them.

use harness::{Call, Fixture, Recorder, code, numbers, stop};

const VERSION_5_1_0: i16 = 433;
const RUST: u8 = 12;

#[tokio::test]
async fn a_start_time_is_exact_on_a_broker_that_finds_the_nearest_message() {
    let ((fixture, relay), seen) = (Fixture::new(1).await.relayed().await, Recorder::default());
    let mark = humantime::format_rfc3339_millis(fixture.publish_then_mark(0..3).await);
    relay.intercept(async |call: Call| {
        let is_search = call.frame.code == code::SEARCH_OFFSET;
        let mut reply = call.forward().await?;
        reply.version = reply.version.min(VERSION_5_1_0);
        // The last message is the nearest to any later time.
        Some(if is_search { reply.with("offset", 2) } else { reply })
    });
    let app = fixture.start(&seen, &format!("group.start_from = '{mark}'")).await;
    fixture.publish([3]).await;
    fixture.until_committed(4).await;
    stop(app).await;
    assert_eq!(numbers(&seen.done.all()), [3]);
}

#[tokio::test]
async fn a_group_is_reset_on_a_broker_that_does_not_know_the_language_rust() {
    let ((fixture, relay), seen) = (Fixture::new(1).await.relayed().await, Recorder::default());
    relay.intercept(async |call: Call| match (call.frame.code, call.frame.binary_language) {
        (code::RESET, Some(RUST)) => call.answer(1, "java.lang.NullPointerException"),
        _ => call.forward().await,
    });
    let app = fixture.start(&seen, "").await;
    fixture.publish([0]).await;
    fixture.until_committed(1).await;
    fixture.rmqa("reset GROUP --topic TOPIC --to first --execute").await.text();
    fixture.publish([1]).await;
    seen.done.until("the repeat", |all| all.iter().filter(|it| it.body == "0").count() == 2).await;
    stop(app).await;
}
