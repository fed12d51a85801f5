//! The consumer under test: an ordinary program, with default settings apart from the workload's.

use std::time::{Duration, Instant};

use clap::Parser;
use rocketmq_actors::{App, Config, Message, State, consumer, handlers};
use rocketmq_actors_bench::{Options, Tally, echo};

struct Work {
    wait: Duration,
    echo: bool,
    tally: Tally,
}

#[consumer(topic = "benchmark")]
async fn count(message: Message, State(work): State<&'static Work>) {
    if !work.wait.is_zero() {
        let began = Instant::now();
        tokio::time::sleep(work.wait).await;
        work.tally.add_busy(began.elapsed());
    }
    if work.echo { echo(message.body()) } else { work.tally.record(message.body()) }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let Options { name_server, group, topic, .. } = &options;
    let mut settings =
        format!("client.name_servers = [{name_server:?}]\nhandlers.count.topic = {topic:?}\n");
    for number in 0..options.groups {
        settings +=
            &format!("[groups.{group}_{number}]\nhandlers = ['count']\nstart_from = 'first'\n");
        settings.extend(options.orderly.then_some("order = 'key'\norder_key = 'KEYS'\n"));
        settings.extend(options.concurrency.map(|calls| format!("concurrency = {calls}\n")));
    }
    let work: &Work = Box::leak(Box::new(Work {
        wait: Duration::from_millis(options.wait_ms),
        echo: options.echo,
        tally: Tally::new(&options),
    }));

    let app = App::new(Config::from_toml(settings)?).state(work).handlers(handlers![count]);
    let app = app.start().await?;
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await?;
    Ok(app.shutdown().await?)
}
