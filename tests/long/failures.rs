//! Hand-backs keep up with a flood of failures. Run it alone, with `--release`.
//!
//! `FAILURES_PER_SECOND` (10,000) and `FAILURE_SECONDS` (60) set its size. It installs no logger.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use harness::{BROKER_A, Draft, Referee, start, stop, unique};
use rocketmq_actors::embedded::Cluster;
use rocketmq_actors::{App, Config, Outcome, State, consumer, handlers};
use tokio::time::{Instant, interval_at};

const QUEUES: u32 = 8;
const SECOND: Duration = Duration::from_secs(1);

#[consumer(topic = "unset")]
async fn decline(State(failures): State<Arc<AtomicU64>>) -> Outcome {
    failures.fetch_add(1, Ordering::Relaxed);
    Outcome::retry_after(Duration::from_secs(3600))
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the machine to itself"]
async fn hand_backs_keep_up_with_a_flood_of_failures() {
    let (rate, seconds) = (setting("FAILURES_PER_SECOND", 10_000), setting("FAILURE_SECONDS", 60));
    let embedded = Cluster::builder().start().await.unwrap();
    let name_server = std::env::var("RMQA_TEST_NAME_SERVER").unwrap_or(embedded.name_server());
    let (referee, topic) = (Referee::connect(&name_server).await, unique("topic"));
    referee.create_topic(&topic, BROKER_A, QUEUES).await;
    let share = (rate * (seconds + 5)).div_ceil(QUEUES.into());
    let drafts = vec![Draft::new(vec![b'x'; 256]); share as usize];
    for queue in referee.queues(&topic).await {
        referee.send_all(&queue, &drafts).await;
    }

    let config = Config::from_toml(format!(
        "client.name_servers = [{name_server:?}]
         groups.{} = {{ handlers = ['decline'], start_from = 'first' }}
         handlers.decline = {{ topic = {topic:?}, rate_limit = '{rate}/s' }}",
        unique("group")
    ));
    let failures = Arc::new(AtomicU64::new(0));
    let app = App::new(config.unwrap()).state(failures.clone()).handlers(handlers![decline]);
    let app = start(app).await;

    // A queue's position passes a message only once a broker has its copy.
    let (mut ticks, mut samples) = (interval_at(Instant::now() + SECOND, SECOND), Vec::new());
    for second in 1..=seconds {
        ticks.tick().await;
        let taken: u64 = app.status().await.queues().filter_map(|queue| queue.position).sum();
        let waiting = failures.load(Ordering::Relaxed) - taken;
        println!("second {second}: {taken} handed back, {waiting} waiting");
        samples.push((Instant::now(), taken, waiting));
    }
    stop(app).await;

    // The first half warms the broker up. On two cores a new JVM needs about 20 s for that.
    let steady = &samples[samples.len() / 2..];
    let (first, last) = (steady[0], steady[steady.len() - 1]);
    let measured = (last.1 - first.1) as f64 / (last.0 - first.0).as_secs_f64();
    let deepest = steady.iter().map(|sample| sample.2).max().unwrap();
    println!("{measured:.0} handed back a second, and at most {deepest} waiting");
    assert!(measured >= rate as f64 * 0.95, "the rate falls short of {rate}");
    assert!(deepest < rate / 4, "more than a quarter of a second's failures wait");
}
