//! One run of one consumer, observed from outside through its output and /proc.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use rocketmq_actors_bench::{Progress, milestones};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};
use tokio::time::{sleep, timeout};

use crate::broker::Broker;
use crate::contender::Contender;
use crate::report::Figure;
use crate::workload::Case;

/// How long a consumer may take to its next milestone before messages count as missing.
pub const PATIENCE: Duration = Duration::from_secs(300);

const LAST_COMMITS: Duration = Duration::from_secs(2);

/// The name of the thread on which our actors run.
const ACTORS: &str = "rocketmq-actors";

struct Mark {
    progress: Progress,
    at: Instant,
    cpu: Duration,
    actors_cpu: Duration,
}

/// Rate, CPU and busy calls cover the second half of the run, when a JVM is warm.
pub async fn drain(broker: &mut Broker, contender: &Contender, case: &Case) -> Result<Vec<Figure>> {
    let case = &contender.share_of(case);
    let (topic, group) = (broker.full_topic(case).await?, broker.new_name());

    let began = Instant::now();
    let mut child = contender.command(broker, case, &topic, &group).spawn()?;
    let pid = child.id().context("the consumer ended at once")?;
    let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
    let [first, half, all] = milestones(case.messages);
    let first = reach(first, &mut lines, pid).await?;
    let half = reach(half, &mut lines, pid).await?;
    let all = reach(all, &mut lines, pid).await?;

    let Progress { duplicates, out_of_order, .. } = all.progress;
    ensure!(out_of_order == 0, "{out_of_order} messages came out of their key's order");
    let counted = (all.progress.distinct - half.progress.distinct) as f64;
    let seconds = (all.at - half.at).as_secs_f64();
    let micros_each = |time: Duration| time.as_secs_f64() * 1e6 / counted;
    let mut figures = vec![
        Figure { better: Some(f64::max), ..Figure::plain("A second", 0, counted / seconds) },
        Figure::cost("CPU µs each", 2, micros_each(all.cpu - half.cpu)),
        Figure::plain(
            "Of that, the actors' thread",
            2,
            micros_each(all.actors_cpu - half.actors_cpu),
        ),
        Figure::cost("Peak MiB", 0, peak_kib(pid)? / 1024.0),
        Figure::plain("First after, s", 2, (first.at - began).as_secs_f64()),
        Figure::plain("Duplicates", 0, duplicates as f64),
    ];
    if let Some(calls) = case.concurrency {
        let busy = all.progress.busy_ns.saturating_sub(half.progress.busy_ns) as f64 / 1e9;
        figures.push(Figure::plain("True wait, ms", 2, 1e3 * busy / counted));
        figures.push(Figure::plain("Calls busy, %", 1, 100.0 * busy / seconds / f64::from(calls)));
    }
    if let Some(idle) = case.idle {
        sleep(LAST_COMMITS).await;
        let before = cpu_time(pid)?;
        sleep(idle).await;
        let share = (cpu_time(pid)? - before).div_duration_f64(idle);
        figures.push(Figure::plain("Idle CPU, %", 2, 100.0 * share));
    }
    stop(child).await?;
    Ok(figures)
}

/// Waiting closes the consumer's input, which tells it to stop.
pub async fn stop(mut child: Child) -> Result<()> {
    let status = timeout(PATIENCE, child.wait()).await.context("the consumer does not stop")??;
    ensure!(status.success(), "the consumer ended with {status}");
    Ok(())
}

/// How a consumer took SIGTERM.
pub struct Stop {
    pub seconds: f64,
    pub is_clean: bool,
}

pub async fn terminate(mut child: Child) -> Result<Stop> {
    // It stays open, so that only the signal stops the consumer.
    let _input = child.stdin.take();
    let (pid, began) = (child.id().context("the consumer has ended")?, Instant::now());
    kill(Pid::from_raw(pid.try_into()?), Signal::SIGTERM)?;
    let status = timeout(PATIENCE, child.wait()).await.context("the consumer does not stop")??;
    Ok(Stop { seconds: began.elapsed().as_secs_f64(), is_clean: status.success() })
}

async fn reach(count: u64, lines: &mut Lines<BufReader<ChildStdout>>, pid: u32) -> Result<Mark> {
    let line = timeout(PATIENCE, lines.next_line())
        .await
        .with_context(|| format!("fewer than {count} messages arrived in {PATIENCE:?}"))??
        .with_context(|| format!("the consumer ended before {count} messages had arrived"))?;
    let at = Instant::now();
    let progress: Progress =
        serde_json::from_str(&line).with_context(|| format!("unexpected output {line:?}"))?;
    ensure!(progress.distinct == count, "milestones came out of turn: use more --messages");
    Ok(Mark { progress, at, cpu: cpu_time(pid)?, actors_cpu: threads_cpu_time(pid, ACTORS)? })
}

/// A process's CPU time without that of a JVM's compilers, which rest in a long life.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let all: Duration = clock_getcpuclockid(Pid::from_raw(pid.try_into()?))?.now()?.into();
    Ok(all.saturating_sub(threads_cpu_time(pid, " CompilerThre")?))
}

/// The CPU time of the process's living threads whose names contain `name`.
fn threads_cpu_time(pid: u32, name: &str) -> Result<Duration> {
    let mut nanos = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let thread = thread?.path();
        // A thread may end while the others are read.
        if fs::read_to_string(thread.join("comm")).is_ok_and(|own| own.contains(name)) {
            let times = fs::read_to_string(thread.join("schedstat"))?;
            nanos += times.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
    }
    Ok(Duration::from_nanos(nanos))
}

pub fn peak_kib(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.context("no VmHWM in /proc/PID/status")?.trim().parse()?)
}
