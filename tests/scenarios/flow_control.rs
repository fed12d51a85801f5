//! The limits that an operator sets on pulls, buffers and calls.

use std::time::Duration;

use harness::{Draft, Fixture, Gate, Recorder, code, eventually, numbers, stop};
use rocketmq_actors::Outcome;
use tokio::time::sleep;

const LAG: &str = "lag_messages";
const MESSAGES: &str = "messages_total";

#[tokio::test]
async fn pulls_have_the_configured_size_and_interval() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    fixture.publish(0..20).await;
    let settings =
        "group = { start_from = 'first', pull = { batch_size = 5, interval = '200ms' } }";
    let app = fixture.start(&Recorder::default(), settings).await;
    fixture.until_committed(20).await;
    stop(app).await;

    let mut pulls = relay.sent(code::PULL);
    pulls.retain(|pull| pull.frame.field("topic") == fixture.topic);
    let offsets: Vec<_> = pulls.iter().map(|pull| pull.frame.number("queueOffset")).collect();
    assert_eq!(offsets[..4], [0, 5, 10, 15]);
    assert!(pulls[3].at - pulls[0].at >= Duration::from_millis(600));
}

/// Runs `queues` of 100 messages each under `limit` with every call held, and gives how many
/// calls began before all the queues fell back to asking only for their ends.
async fn calls_under(limit: &str, queues: usize) -> usize {
    let (fixture, relay) = Fixture::new(queues as u32).await.relayed().await;
    fixture.publish((0..queues * 100).map(|_| Draft::new(vec![b'x'; 1000]))).await;
    let gate = Gate::default();
    let seen = Recorder::holding_all(&gate);
    let settings =
        format!("[group]\nstart_from = 'first'\nconcurrency = 999\npull.batch_size = 5\n{limit}");
    let app = fixture.start(&seen, &settings).await;
    seen.began.count(1).await;
    let before = relay.sent(code::MAX_OFFSET).len();
    let probes = async || relay.sent(code::MAX_OFFSET).len() - before;
    eventually("the queues to stop pulling", probes, |probes| *probes >= queues).await;
    let calls = seen.began.size();
    assert_eq!(fixture.metric(LAG, &[("topic", &fixture.topic), ("queue", "0")]), Some(100.0));

    gate.open();
    fixture.until_committed(queues as u64 * 100).await;
    stop(app).await;
    calls
}

#[tokio::test]
async fn a_queue_stops_pulling_at_each_limit_and_goes_on_below_it() {
    let (messages, bytes, topic) = tokio::join!(
        calls_under("queue_limits.messages = 20", 2),
        calls_under("queue_limits.bytes = '20KiB'", 1),
        calls_under("topic_limits.messages = 40", 4),
    );
    assert_eq!(messages, 40);
    assert!((5..=20).contains(&bytes), "{bytes}");
    // The queues that start first have a larger share until the others have started.
    assert!((40..=85).contains(&topic), "{topic}");
}

#[tokio::test]
async fn a_slow_handler_has_only_a_few_replies_fetched_ahead() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    fixture.publish(0..2000).await;
    let gate = Gate::default();
    let seen = Recorder::holding_all(&gate);
    let app = fixture.start(&seen, "group = { start_from = 'first', concurrency = 4 }").await;
    seen.began.count(4).await;
    let before = relay.sent(code::MAX_OFFSET).len();
    let probes = async || relay.sent(code::MAX_OFFSET).len();
    eventually("the queue to stop pulling", probes, |probes| *probes > before).await;
    let mut pulls = relay.sent(code::PULL);
    pulls.retain(|pull| pull.frame.field("topic") == fixture.topic);
    let furthest = pulls.iter().map(|pull| pull.frame.number("queueOffset")).max().unwrap();
    assert!((200..400).contains(&furthest), "{furthest}");

    gate.open();
    fixture.until_committed(2000).await;
    stop(app).await;
}

#[tokio::test]
async fn the_span_limit_bounds_how_far_a_queue_runs_past_a_stuck_message() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    fixture.publish(0..200).await;
    let gate = Gate::default();
    let seen = Recorder::holding("3", &gate);
    let settings = "[group]\nstart_from = 'first'\npull.batch_size = 10\nqueue_limits.span = 47";
    let app = fixture.start(&seen, settings).await;
    seen.done.count(49).await;
    let before = relay.sent(code::MAX_OFFSET).len();
    let probes = async || relay.sent(code::MAX_OFFSET).len();
    eventually("the queue to stop pulling", probes, |probes| *probes > before).await;
    assert_eq!(seen.began.size(), 50);
    gate.open();
    fixture.until_committed(200).await;
    stop(app).await;
}

#[tokio::test]
async fn a_varying_concurrency_grows_behind_a_backlog_up_to_its_ceiling() {
    let fixture = Fixture::new(4).await;
    fixture.publish(0..1200).await;
    let seen = Recorder::with(async |_| {
        sleep(Duration::from_millis(100)).await;
        Outcome::Done
    });
    let settings = "group = { start_from = 'first', concurrency = { min = 4, max = 40 } }";
    let app = fixture.start(&seen, settings).await;
    eventually("more calls at once", async || seen.peak(), |peak| *peak >= 16).await;
    stop(app).await;
    assert!(seen.peak() <= 40);
}

#[tokio::test]
async fn a_stuck_handler_keeps_to_its_cap_and_starves_no_other() {
    let fixture = Fixture::new(2).await;
    let other = fixture.other_topic(&[harness::BROKER_A], 2).await;
    let gate = Gate::default();
    let held = gate.clone();
    let seen = Recorder::with(async move |delivery| {
        if delivery.handler == "record" {
            held.pass().await;
        }
        Outcome::Done
    });
    let settings = format!(
        "group = {{ handlers = ['record', 'record_other'], concurrency = 8 }}
         handlers = {{ record.concurrency = 3, record_other.topic = '{}' }}",
        other.topic
    );
    let app = fixture.start(&seen, &settings).await;
    fixture.publish(0..500).await;
    seen.began.count(3).await;
    other.publish(0..500).await;
    seen.done.count(500).await;
    assert_eq!(seen.began.size(), 503);
    gate.open();
    seen.done.count(1000).await;
    stop(app).await;
}

#[tokio::test]
async fn waiting_for_the_rate_limit_does_not_count_against_the_timeout() {
    let fixture = Fixture::new(2).await;
    fixture.publish(0..40).await;
    let seen = Recorder::with(async |_| {
        tokio::task::yield_now().await;
        Outcome::Done
    });
    let settings = "group.start_from = 'first'
                    handlers.record = { rate_limit = '10/s', timeout = '2s' }";
    let began = std::time::Instant::now();
    let app = fixture.start(&seen, settings).await;
    seen.done.count(40).await;
    assert!(began.elapsed() >= Duration::from_millis(3900));
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(0..40));
}

#[tokio::test]
async fn shed_messages_are_committed_counted_and_logged() {
    let fixture = Fixture::new(1).await;
    fixture.publish(0..300).await;
    fixture.until_stored(300).await;
    let (seen, logs) = (Recorder::default(), fixture.logs());
    let app =
        fixture.start(&seen, "group.start_from = 'first'\nhandlers.record.shed.lag = 9").await;
    fixture.until_committed(300).await;
    stop(app).await;

    assert_eq!(numbers(&seen.began.all()), Vec::from_iter(290..300));
    assert_eq!(fixture.metric(MESSAGES, &[("outcome", "shed")]), Some(290.0));
    let reports = logs.matching(|log| log.warns_of("shed messages"));
    let logged = reports.iter().map(|log| log.field("skipped").parse::<u64>().unwrap());
    assert_eq!(logged.sum::<u64>(), 290);
}

#[tokio::test]
async fn a_message_is_shed_by_the_age_that_it_has_when_its_turn_comes() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(async |delivery| {
        if delivery.number() == 0 {
            sleep(Duration::from_secs(6)).await;
        }
        Outcome::Done
    });
    let app = fixture.start(&seen, "group.concurrency = 1\nhandlers.record.shed.age = '5s'").await;
    fixture.publish(0..5).await;
    fixture.until_committed(5).await;
    fixture.publish([5]).await;
    fixture.until_committed(6).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()), [0, 5]);
}
