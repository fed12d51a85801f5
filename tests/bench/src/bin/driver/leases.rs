//! The runs of `backlog-leases`. Its consumers differ a hundredfold in rate, so a run has a set time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rocketmq_actors_bench::Progress;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;
use tokio::time::{interval, sleep, sleep_until, timeout};

use crate::broker::Broker;
use crate::contender::{Contender, Receive, Role};
use crate::measure::{cpu_time, peak_kib};
use crate::report::Figure;
use crate::workload::Case;

/// The shortest that the proxy grants. A broker does part of its work when a lease ends, so a run
/// must last over two leases for its second half to include that work.
pub const LEASE: Duration = Duration::from_secs(10);

const SAMPLING: Duration = Duration::from_millis(100);
const FIRST_MESSAGE: Duration = Duration::from_secs(60);
/// A broker that takes less than this share of a core has nothing left to do.
const QUIET: f64 = 0.25;
/// How long after the last lease a broker may go on with its work before the next run starts.
const LONGEST_BACKLOG: Duration = Duration::from_secs(10);

struct Sample {
    progress: Progress,
    at: Instant,
    /// Of the consumer, the broker and the proxy.
    cpu: Vec<Duration>,
}

/// Has the servers compile each way to consume, so that whoever goes first does not pay for that.
pub async fn warm(broker: &mut Broker, case: &Case, contenders: &[Contender]) -> Result<()> {
    let others = contenders.iter().filter(|it| it.role != Role::Ours);
    for contender in others.chain(contenders.iter().filter(|it| it.receive == Receive::Pull)) {
        // Two JVMs have to compile the way over gRPC.
        let share = if contender.receive == Receive::Grpc { 0.75 } else { 0.25 };
        run(broker, contender, case, case.time_limit.mul_f64(share)).await?;
    }
    Ok(())
}

/// The figures cover the second half of the run's time, when a JVM is warm.
pub async fn drain(broker: &mut Broker, contender: &Contender, case: &Case) -> Result<Vec<Figure>> {
    // The way over gRPC takes the JVMs longest to compile.
    let limit = case.time_limit * if contender.receive == Receive::Grpc { 2 } else { 1 };
    if limit / 2 < LEASE + LONGEST_BACKLOG {
        until_quiet(broker).await?;
    }
    let (samples, peak_kib) = run(broker, contender, case, limit).await?;
    let (first, last) = samples.first().zip(samples.last()).context("no message arrived")?;
    let middle = first.at + (last.at - first.at) / 2;
    let half = samples.iter().rfind(|it| it.at <= middle).unwrap_or(first);
    let counted = last.progress.distinct.saturating_sub(half.progress.distinct) as f64;
    ensure!(counted > 0.0, "no message arrived in the second half of the run");
    let each =
        |part: usize| last.cpu[part].saturating_sub(half.cpu[part]).as_secs_f64() * 1e6 / counted;
    let rate = counted / (last.at - half.at).as_secs_f64();
    Ok(vec![
        Figure { better: Some(f64::max), ..Figure::plain("A second", 0, rate) },
        Figure::cost("Client, CPU µs each", 2, each(0)),
        Figure::cost("Broker, CPU µs each", 1, each(1)),
        Figure::plain("Proxy, CPU µs each", 1, each(2)),
        Figure::cost("Peak MiB", 0, peak_kib / 1024.0),
        Figure::plain("Messages", 0, last.progress.distinct as f64),
        Figure::plain("Duplicates", 0, last.progress.duplicates as f64),
    ])
}

/// Samples a consumer from its first message until it has them all, or until the `limit`.
async fn run(
    broker: &mut Broker,
    contender: &Contender,
    case: &Case,
    limit: Duration,
) -> Result<(Vec<Sample>, f64)> {
    let (topic, group) = (broker.full_topic(case).await?, broker.new_name());
    if contender.receive != Receive::Pull {
        broker.create_pop_group(&group, &topic, case.queues)?;
    }
    let mut child = contender.command(broker, case, &topic, &group).spawn()?;
    let pid = child.id().context("the consumer ended at once")?;
    let pids = [pid, broker.pid("broker-a")?, broker.pid("proxy")?];
    let samples = timeout(FIRST_MESSAGE + limit, watch(&mut child, pids, case.messages, limit));
    let samples = samples.await.context("no message arrived")??;
    let peak_kib = peak_kib(pid)?;
    // A stop is not measured here, and Java's would first work off its buffers.
    child.kill().await?;
    if contender.receive != Receive::Pull {
        broker.leases_end = Instant::now() + LEASE;
    }
    Ok((samples, peak_kib))
}

async fn watch(
    child: &mut Child,
    pids: [u32; 3],
    messages: u64,
    limit: Duration,
) -> Result<Vec<Sample>> {
    let input = child.stdin.as_mut().context("no input")?;
    let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
    let (mut samples, mut ticks) = (Vec::<Sample>::new(), interval(SAMPLING));
    loop {
        let line = tokio::select! {
            line = lines.next_line() => line?.context("the consumer ended")?,
            _ = ticks.tick(), if !samples.is_empty() => {
                input.write_all(b"\n").await?;
                continue;
            }
        };
        let at = Instant::now();
        let progress: Progress =
            serde_json::from_str(&line).with_context(|| format!("unexpected output {line:?}"))?;
        let cpu = pids.into_iter().map(cpu_time).collect::<Result<_>>()?;
        samples.push(Sample { progress, at, cpu });
        if progress.distinct == messages || at - samples[0].at >= limit {
            return Ok(samples);
        }
    }
}

/// Otherwise a consumer would pay for the end of the last one's leases.
async fn until_quiet(broker: &Broker) -> Result<()> {
    sleep_until(broker.leases_end.into()).await;
    let pid = broker.pid("broker-a")?;
    let (began, step) = (Instant::now(), Duration::from_secs(1));
    while began.elapsed() < LONGEST_BACKLOG {
        let before = cpu_time(pid)?;
        sleep(step).await;
        if cpu_time(pid)?.saturating_sub(before).div_duration_f64(step) < QUIET {
            return Ok(());
        }
    }
    eprintln!("The broker is still busy, so the next run may be slowed");
    Ok(())
}
