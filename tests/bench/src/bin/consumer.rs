//! The consumer under test: an ordinary program, with default settings apart from the workload's.

use std::time::{Duration, Instant};

use clap::Parser;
use rocketmq_actors::{App, Config, Message, State, consumer, handlers};
use rocketmq_actors_bench::Tally;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    name_server: String,
    #[arg(long)]
    group: String,
    #[arg(long)]
    topic: String,
    #[arg(long)]
    messages: u64,
    #[arg(long)]
    keys: u64,
    #[arg(long)]
    wait_ms: u64,
    #[arg(long)]
    concurrency: Option<u32>,
    #[arg(long)]
    orderly: bool,
}

struct Work {
    wait: Duration,
    tally: Tally,
}

#[consumer(topic = "benchmark")]
async fn count(message: Message, State(work): State<&'static Work>) {
    if !work.wait.is_zero() {
        let began = Instant::now();
        tokio::time::sleep(work.wait).await;
        work.tally.add_busy(began.elapsed());
    }
    if let Some(progress) = work.tally.record(message.body()) {
        println!("{}", serde_json::json!(progress));
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Options { name_server, group, topic, messages, keys, wait_ms, concurrency, orderly } =
        Options::parse();
    let order = if orderly { "order = 'key'\norder_key = 'KEYS'" } else { "" };
    let concurrency = concurrency.map(|calls| format!("concurrency = {calls}")).unwrap_or_default();
    let config = Config::from_toml(format!(
        "client.name_servers = [{name_server:?}]
         handlers.count.topic = {topic:?}
         [groups.{group:?}]
         handlers = ['count']
         start_from = 'first'
         {order}
         {concurrency}"
    ))?;
    let work: &Work = Box::leak(Box::new(Work {
        wait: Duration::from_millis(wait_ms),
        tally: Tally::new(messages, orderly.then_some(keys)),
    }));

    let app = App::new(config).state(work).handlers(handlers![count]).start().await?;
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await?;
    Ok(app.shutdown().await?)
}
