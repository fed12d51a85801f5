//! Delivery at a time or after a delay, and recall.

use std::time::{Duration, SystemTime};

use harness::{BROKER_A, BROKER_B, Fixture, Stored, is_version_4};
use rocketmq_actors::{Outgoing, RecallError, SendError, TopicType};

use crate::topic_types::{configure, typed};

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// By the broker's clock, which is this machine's.
fn delivered_at(stored: &Stored) -> SystemTime {
    const STORE_TIME: std::ops::Range<usize> = 56..64;
    SystemTime::UNIX_EPOCH
        + millis(u64::from_be_bytes(stored.record[STORE_TIME].try_into().unwrap()))
}

fn on(fixture: &Fixture, broker: &str, body: &str) -> Outgoing {
    let queue = fixture.queues.iter().find(|queue| queue.broker() == broker).unwrap();
    Outgoing::new(&fixture.topic, body).queue(queue.clone())
}

#[tokio::test]
async fn a_timed_message_is_never_early_and_is_refused_where_it_would_be() {
    let fixture = typed(TopicType::Delay).await;
    let producer = fixture.producer().await;
    let message = |n: usize| Outgoing::new(&fixture.topic, n.to_string());
    if is_version_4() {
        let single = producer.send(message(0).delay(millis(1500))).await.unwrap_err();
        let batch = producer.send_batch([message(0).deliver_at(SystemTime::now())]).await;
        for error in [single, batch.unwrap_err()] {
            let SendError::Unsupported(text) = &error else { panic!("{error:?}") };
            assert!(text.contains("RocketMQ 4") && text.contains("delay_level"), "{text}");
        }
        producer.send(message(1).delay(millis(1500)).delay_level(1)).await.unwrap();
        let stored = fixture.until_stored(1).await;
        return assert_eq!(Vec::from_iter(stored.iter().map(|it| &it.body)), ["1"]);
    }

    // A broker sorts timers into whole seconds, so these lie on, beside and between two.
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let second = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds + 2);
    let mut due = Vec::from([0, 1, 500, 999].map(|past| second + millis(past)));
    let at_times = due.iter().enumerate().map(|(n, time)| message(n).deliver_at(*time));
    producer.send_batch(at_times).await.unwrap();
    for delay in [1, 700, 1400].map(millis) {
        // A broker's clock has no fractions of a millisecond.
        let sent = SystemTime::now() - millis(1);
        producer.send(message(due.len()).delay_level(18).delay(delay)).await.unwrap();
        due.push(sent + delay);
    }
    let past = producer.send(message(due.len()).deliver_at(SystemTime::UNIX_EPOCH)).await.unwrap();
    due.push(SystemTime::UNIX_EPOCH);
    assert!(matches!(producer.recall(&past).await, Err(RecallError::Invalid(_))));

    for stored in fixture.until_stored(due.len()).await {
        let n: usize = str::from_utf8(&stored.body).unwrap().parse().unwrap();
        assert!(delivered_at(&stored) >= due[n], "{n} was due at {:?}: {stored:?}", due[n]);
    }

    for delay in [Duration::from_secs(4 * 24 * 3600), Duration::MAX] {
        let text = producer.send(message(0).delay(delay)).await.unwrap_err().to_string();
        assert!(text.contains("`timerMaxDelaySec`"), "{text}");
    }
}

#[tokio::test]
async fn a_recalled_message_never_comes_and_a_refused_recall_says_why() {
    let fixture = typed(TopicType::Delay).await;
    let producer = fixture.producer().await;
    let by_level = producer.send(on(&fixture, BROKER_A, "x").delay_level(18)).await.unwrap();
    let text = producer.recall(&by_level).await.unwrap_err().to_string();
    assert!(text.contains("no recall handle") && text.contains("5.3.2"), "{text}");
    let garbage = producer.recall_by_handle("not a handle").await;
    assert!(matches!(garbage, Err(RecallError::Invalid(_))), "{garbage:?}");
    if is_version_4() {
        // `v1 t broker-a 9999999999999 id`
        let error = producer.recall_by_handle("djEgdCBicm9rZXItYSA5OTk5OTk5OTk5OTk5IGlk").await;
        let Err(RecallError::Unsupported(text)) = &error else { panic!("{error:?}") };
        return assert!(text.contains("5.3.2"), "{text}");
    }

    configure(&fixture, BROKER_A, "recallMessageEnable=true").await;
    configure(&fixture, BROKER_B, "recallMessageEnable=false").await;
    let (other, time) = (fixture.producer().await, SystemTime::now() + Duration::from_secs(5));
    let send =
        async |broker, body| producer.send(on(&fixture, broker, body).deliver_at(time)).await;
    let first = send(BROKER_A, "recalled").await.unwrap();
    let handle = send(BROKER_A, "by text").await.unwrap().recall_handle().unwrap().to_owned();
    producer.recall(&first).await.unwrap();
    producer.recall(&first).await.unwrap();
    other.recall_by_handle(&handle).await.unwrap();
    let refused = producer.recall(&send(BROKER_B, "refused").await.unwrap()).await;
    let Err(RecallError::Unsupported(text)) = &refused else { panic!("{refused:?}") };
    assert!(text.contains("`recallMessageEnable=true`"), "{text}");

    // This one is in a later second, so the others would have come before it.
    let last = on(&fixture, BROKER_A, "last").deliver_at(time + Duration::from_secs(1));
    let last = producer.send(last).await.unwrap();
    let stored = fixture.until_stored(2).await;
    assert_eq!(Vec::from_iter(stored.iter().map(|it| &it.body)), ["last", "refused"]);
    let late = producer.recall(&last).await;
    assert!(matches!(&late, Err(RecallError::TooLate(id)) if id == last.id()), "{late:?}");
}
