//! The consumer under test: an ordinary program, with default settings apart from the workload's.

use std::time::Duration;

use clap::Parser;
use nix::sys::signal::{Signal, raise};
use rocketmq_actors::middleware::Next;
use rocketmq_actors::{App, Config, Json, Message, Outcome, State, consumer, handlers};
use rocketmq_actors_bench::timer::Timer;
use rocketmq_actors_bench::{Options, Tally, echo, number};
use serde::Deserialize;

struct Work {
    wait: Duration,
    slow_wait: Option<Duration>,
    failing_key: Option<String>,
    echo: bool,
    timer: Timer,
    tally: Tally,
}

#[consumer(topic = "benchmark")]
async fn count(message: Message, State(work): State<&'static Work>) -> Outcome {
    if work.failing_key.is_some() && message.keys().next() == work.failing_key.as_deref() {
        return Outcome::Retry;
    }
    let wait =
        work.slow_wait.filter(|_| number(message.body()).is_multiple_of(100)).unwrap_or(work.wait);
    if !wait.is_zero() {
        work.tally.add_busy(work.timer.wait(wait).await);
    }
    if work.echo {
        echo(message.body())
    } else {
        work.tally.record(number(message.body()))
    }
    Outcome::Done
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "reading the fields is the work that is measured")]
struct Order {
    n: usize,
    at: u64,
    items: Vec<Item>,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "reading the fields is the work that is measured")]
struct Item {
    sku: String,
    name: String,
    quantity: u64,
    cents: u64,
}

impl Work {
    fn count_order(&self, order: &Order) {
        if order.items.iter().map(|item| item.quantity * item.cents).sum::<u64>() > 0 {
            self.tally.record(order.n);
        }
    }
}

#[consumer(topic = "benchmark", tag = "created")]
async fn created(Json(order): Json<Order>, State(work): State<&'static Work>) {
    work.count_order(&order);
}

#[consumer(topic = "benchmark", tag = "paid")]
async fn paid(Json(order): Json<Order>, State(work): State<&'static Work>) {
    work.count_order(&order);
}

#[consumer(topic = "benchmark", tag = "shipped")]
async fn shipped(Json(order): Json<Order>, State(work): State<&'static Work>) {
    work.count_order(&order);
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let Options { name_server, group, topic, .. } = &options;
    let servers = if options.grpc { "grpc" } else { "name_servers" };
    let handlers = match options.typed {
        true => handlers![created, paid, shipped],
        false => handlers![count],
    };
    let names = Vec::from_iter(handlers.iter().map(|handler| handler.name()));
    let mut settings = format!("client.{servers} = [{name_server:?}]\n");
    settings.extend(names.iter().map(|name| format!("handlers.{name}.topic = {topic:?}\n")));
    for number in 0..options.groups {
        let suffix = if number == 0 { String::new() } else { format!("_{number}") };
        settings += &format!("[groups.{group}{suffix}]\nhandlers = {names:?}\n");
        // Over gRPC the driver has stored the group's first offsets.
        settings.extend((!options.grpc).then_some("start_from = 'first'\n"));
        settings.extend(options.pop.then_some("receive = 'pop'\n"));
        settings.extend(options.lease_ms.map(|millis| format!("pop.lease = '{millis}ms'\n")));
        settings.extend(options.orderly.then_some("order = 'key'\norder_key = 'KEYS'\n"));
        settings.extend(options.concurrency.map(|calls| format!("concurrency = {calls}\n")));
    }
    let work: &Work = Box::leak(Box::new(Work {
        wait: Duration::from_millis(options.wait_ms),
        slow_wait: options.slow_ms.map(Duration::from_millis),
        failing_key: options.failing_key.clone(),
        echo: options.echo,
        timer: Timer::default(),
        tally: Tally::new(&options),
    }));

    if options.typed {
        rocketmq_actors::http::install_recorder();
    }
    let mut app = App::new(Config::from_toml(settings)?).state(work).handlers(handlers);
    if options.middleware {
        app = app.middleware(async |_: Message, next: Next| next.run().await);
    }
    std::thread::spawn(|| {
        work.tally.answer_until_end_of_input();
        raise(Signal::SIGTERM)
    });
    Ok(app.run().await?)
}
