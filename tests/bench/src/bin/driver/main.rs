//! Starts a broker, fills a topic, runs the consumers in turn and prints a table for each case.

mod broker;
mod contender;
mod measure;
mod report;
mod workload;

use anyhow::{Context, Result, bail};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::broker::Broker;
use crate::contender::Contender;
use crate::report::Row;
use crate::workload::{Case, Workload};

/// Measures rocketmq-actors beside Apache's Java client, on a RocketMQ broker of its own.
#[derive(Parser)]
#[command(name = "tests/benchmark", bin_name = "tests/benchmark")]
struct Options {
    workload: Workload,
    /// Runs of each consumer, of which the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Messages in the topic, in place of the workload's number
    #[arg(long, value_parser = clap::value_parser!(u64).range(100..1_000_000_000))]
    messages: Option<u64>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // Dropping the benchmark stops the broker and the consumer.
    tokio::select! {
        result = benchmark(&options) => result,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

async fn benchmark(options: &Options) -> Result<()> {
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build: its figures say nothing about speed.");
    }
    let mut broker = Broker::start().await?;
    let contenders = Contender::all()?;
    for mut case in options.workload.cases() {
        case.messages = options.messages.unwrap_or(case.messages);
        let rows = compare(&mut broker, &contenders, &case, options.runs).await?;
        println!("{}", report::table(&case, &rows));
    }
    Ok(())
}

async fn compare(
    broker: &mut Broker,
    contenders: &[Contender],
    case: &Case,
    runs: u32,
) -> Result<Vec<Row>> {
    let mut rows: Vec<_> = contenders.iter().map(|contender| Row::new(contender, case)).collect();
    // Otherwise whoever goes first pays for compiling the broker's pull path.
    eprintln!("{}: warming the broker", case.name);
    measure::run(broker, &contenders[0], case).await.context("the warm-up failed")?;
    for run in 1..=runs {
        for (contender, row) in contenders.iter().zip(&mut rows) {
            let label = format!("{}, run {run} of {runs}, {}", case.name, contender.name);
            let sample = measure::run(broker, contender, case).await.context(label.clone())?;
            eprintln!("{label}: {:.0} messages a second", sample.rate);
            row.samples.push(sample);
        }
    }
    Ok(rows)
}
