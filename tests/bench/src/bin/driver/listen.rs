//! The runs in which consumers print every message: latency, deploys, a thin link and a stuck key.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{sleep, timeout};

use crate::broker::{Broker, THIN_LINK, output};
use crate::contender::{Contender, Role};
use crate::measure::{PATIENCE, cpu_time, stop, terminate};
use crate::report::Figure;
use crate::workload::Case;

const MEMBERS: usize = 3;
/// The time between the steps of a deploy.
const STEP: Duration = Duration::from_secs(2);
/// The first of the producer's keys has the most messages.
const HOTTEST_KEY: &str = "key-0";
/// After so long without a message, the rest count as held up by the stuck key.
const HELD_UP: Duration = Duration::from_secs(10);
/// Past the 10 s of a first retry, and the 30 s and 20 s in which a peer sees a route and acts on it.
const LAST_STRAGGLER: Duration = Duration::from_secs(75);
/// For the lines that are still in the pipe of a consumer that has ended.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

#[derive(Deserialize)]
struct Body {
    n: usize,
    at: i64,
    /// Empty unless the keys are skewed.
    #[serde(default)]
    key: String,
}

/// A message's first delivery. Times are in microseconds since 1970.
#[derive(Clone, Copy)]
struct Delivery {
    sent: i64,
    handled: i64,
    has_hottest_key: bool,
}

/// What the consumers have printed.
struct Log {
    sender: UnboundedSender<String>,
    lines: UnboundedReceiver<String>,
    /// By the message's number.
    deliveries: Vec<Option<Delivery>>,
    last_of_key: HashMap<String, usize>,
    distinct: usize,
    duplicates: usize,
    /// It means something only for one consumer, since the lines of several can pass each other.
    out_of_order: usize,
}

impl Log {
    fn new(case: &Case) -> Self {
        let (sender, lines) = mpsc::unbounded_channel();
        let (deliveries, last_of_key) = (vec![None; case.messages as usize], HashMap::new());
        Self { sender, lines, deliveries, last_of_key, distinct: 0, duplicates: 0, out_of_order: 0 }
    }

    /// How many messages of keys other than the hottest have come, and over how many seconds.
    fn other_keys(&self) -> (usize, f64) {
        let others = self.deliveries.iter().flatten().filter(|it| !it.has_hottest_key);
        let times = others.map(|it| it.handled);
        let span = times.clone().max().unwrap_or(0) - times.clone().min().unwrap_or(0);
        (times.count(), span as f64 / 1e6)
    }

    fn follow(&self, mut command: Command) -> Result<Child> {
        let mut child = command.arg("--echo").spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let sender = self.sender.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await
                && sender.send(line).is_ok()
            {}
        });
        Ok(child)
    }

    async fn reach(&mut self, count: usize) -> Result<()> {
        self.read_until(count, PATIENCE).await?;
        ensure!(self.distinct >= count, "{} messages are missing", count - self.distinct);
        Ok(())
    }

    /// Reads until `count` messages have come, or nothing has for the length of `silence`.
    async fn read_until(&mut self, count: usize, silence: Duration) -> Result<()> {
        while self.distinct < count
            && let Ok(Some(line)) = timeout(silence, self.lines.recv()).await
        {
            let (now, body) =
                line.split_once(' ').with_context(|| format!("unexpected output {line:?}"))?;
            let Body { n, at, key } = serde_json::from_str(body)?;
            let first = self.deliveries.get_mut(n).context("a number that was never sent")?;
            if first.is_some() {
                self.duplicates += 1;
                continue;
            }
            let has_hottest_key = key == HOTTEST_KEY;
            *first = Some(Delivery { sent: at, handled: now.parse()?, has_hottest_key });
            self.distinct += 1;
            self.out_of_order += usize::from(self.last_of_key.insert(key, n) > Some(n));
        }
        Ok(())
    }
}

/// It covers the second half of the messages, when the JVMs are warm.
pub async fn latency(
    broker: &mut Broker,
    contender: &Contender,
    case: &Case,
) -> Result<Vec<Figure>> {
    let (name, mut log) = (broker.new_name(), Log::new(case));
    broker.create_topic(&name, case.queues).await?;
    let consumer = log.follow(contender.command(broker, case, &name, &name))?;
    let mut producer = broker.producer(&name, case);
    let count = log.deliveries.len();
    let pid = consumer.id().context("the consumer ended at once")?;
    let second_halfs_cpu = async {
        log.reach(count / 2).await?;
        let before = cpu_time(pid)?;
        log.reach(count).await?;
        Ok(cpu_time(pid)? - before)
    };
    let (_, cpu) = tokio::try_join!(output(producer.args(["--rate", "1000"])), second_halfs_cpu)?;
    stop(consumer).await?;

    let second_half = log.deliveries[count / 2..].iter().flatten();
    let mut delays = Vec::from_iter(second_half.map(|it| it.handled - it.sent));
    delays.sort();
    let millis = |percent: usize| delays[delays.len() * percent / 100] as f64 / 1000.0;
    Ok(vec![
        Figure::cost("Median, ms", 2, millis(50)),
        Figure::cost("99th percentile, ms", 2, millis(99)),
        Figure::cost("CPU µs each", 1, cpu.as_secs_f64() * 1e6 / delays.len() as f64),
    ])
}

/// Each member gets a successor, and SIGTERM one step later.
///
/// A message that a peer misses is a figure. One that ours misses fails the run.
pub async fn rolling(
    broker: &mut Broker,
    contender: &Contender,
    case: &Case,
) -> Result<Vec<Figure>> {
    let (topic, group, mut log) =
        (broker.full_topic(case).await?, broker.new_name(), Log::new(case));
    let (count, member) =
        (log.deliveries.len(), || contender.command(broker, case, &topic, &group));
    let old = (0..MEMBERS).map(|_| log.follow(member())).collect::<Result<Vec<_>>>()?;
    let (mut new, mut stops) = (Vec::new(), Vec::new());
    log.reach(1).await?;
    for predecessor in old {
        sleep(STEP).await;
        new.push(log.follow(member())?);
        sleep(STEP).await;
        stops.push(terminate(predecessor).await?);
    }
    log.read_until(count, LAST_STRAGGLER).await?;
    for successor in new {
        stop(successor).await?;
    }
    log.read_until(usize::MAX, LAST_OUTPUT).await?;
    let missing = count - log.distinct;
    ensure!(missing == 0 || contender.role == Role::Peer, "{missing} messages are missing");
    Ok(vec![
        Figure::plain("Duplicates", 0, log.duplicates as f64),
        Figure::plain("Missing", 0, missing as f64),
        Figure::cost("Longest stop, s", 2, stops.iter().map(|it| it.seconds).fold(0.0, f64::max)),
        Figure::plain("Failed stops", 0, stops.iter().filter(|it| !it.is_clean).count() as f64),
    ])
}

/// The share of the link that carries bodies which reach the handler for the first time.
///
/// It covers the whole backlog, or as much as comes in one and a half times what the link needs.
pub async fn thin_link(
    broker: &mut Broker,
    contender: &Contender,
    case: &Case,
) -> Result<Vec<Figure>> {
    let (topic, group, mut log) =
        (broker.full_topic(case).await?, broker.new_name(), Log::new(case));
    let take_first_body = || broker.first_body.lock().ok().and_then(|mut first| first.take());
    take_first_body();
    let mut consumer = log.follow(contender.command(broker, case, &topic, &group))?;
    let (count, each) = (log.deliveries.len(), case.body_bytes as f64 / THIN_LINK);
    let longest = Duration::from_secs_f64(1.5 * each * count as f64);
    log.reach(1).await?;
    timeout(longest, log.reach(count)).await.unwrap_or(Ok(()))?;
    let seconds =
        take_first_body().context("no body came through the relay")?.elapsed().as_secs_f64();
    // A peer that is still behind could take minutes to stop.
    consumer.kill().await?;
    let share = 100.0 * each * log.distinct as f64 / seconds;
    Ok(vec![
        Figure { better: Some(f64::max), ..Figure::plain("Of the link, %", 1, share) },
        Figure::plain("Not handled in time", 0, (count - log.distinct) as f64),
    ])
}

/// Drains the topic twice: with nothing stuck, and with a hottest key that always fails.
pub async fn stuck_key(
    broker: &mut Broker,
    contender: &Contender,
    case: &Case,
) -> Result<Vec<Figure>> {
    let (topic, group, mut free) =
        (broker.full_topic(case).await?, broker.new_name(), Log::new(case));
    let consumer = free.follow(contender.command(broker, case, &topic, &group))?;
    free.reach(free.deliveries.len()).await?;
    stop(consumer).await?;
    let (others, free_seconds) = free.other_keys();

    let (group, mut stuck) = (broker.new_name(), Log::new(case));
    let mut command = contender.command(broker, case, &topic, &group);
    command.args(["--failing-key", HOTTEST_KEY]);
    let consumer = stuck.follow(command)?;
    stuck.reach(1).await?;
    stuck.read_until(others, HELD_UP).await?;
    let stop = terminate(consumer).await?;
    let out_of_order = free.out_of_order + stuck.out_of_order;
    ensure!(out_of_order == 0, "{out_of_order} messages came out of their key's order");

    let (handled, seconds) = stuck.other_keys();
    let seconds = seconds + if handled < others { HELD_UP.as_secs_f64() } else { 0.0 };
    let (free_rate, rate) = (others as f64 / free_seconds, handled as f64 / seconds);
    Ok(vec![
        Figure::plain("Other keys a second, nothing stuck", 0, free_rate),
        Figure::plain("Beside the stuck key", 0, rate),
        Figure {
            better: Some(f64::max),
            ..Figure::plain("Of that rate, %", 1, 100.0 * rate / free_rate)
        },
        Figure::plain("Held up", 0, others.saturating_sub(handled) as f64),
        Figure::plain("Stop, s", 2, stop.seconds),
        Figure::plain("Failed stops", 0, f64::from(u8::from(!stop.is_clean))),
    ])
}
