//! What the benchmark's driver and every consumer under test agree on.
//!
//! A consumer is a program that takes `--name-server`, `--group`, `--topic`, `--messages`, `--keys`
//! and `--wait-ms`, and perhaps `--concurrency` and `--orderly`. Each body starts with `{"n":N,`,
//! and its key is N modulo `--keys`. The consumer prints a [`Progress`] line after its first
//! message, after half of them and after all, and runs until SIGTERM or the end of its standard input.
//! In `backlog-leases` it also prints that line for each line of its standard input.
//! With `--echo` it prints an [`echo`] line for each message instead, and keys may follow any rule.
//! The driver takes times, CPU and memory from outside, so all languages are measured alike.

pub mod timer;
pub mod wire;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// What the driver asks of a consumer.
#[derive(clap::Parser)]
#[expect(missing_docs, reason = "the crate's text describes them")]
pub struct Options {
    #[arg(long)]
    pub name_server: String,
    #[arg(long)]
    pub group: String,
    #[arg(long)]
    pub topic: String,
    #[arg(long)]
    pub messages: u64,
    #[arg(long)]
    pub keys: u64,
    #[arg(long)]
    pub wait_ms: u64,
    /// Each hundredth message takes this long instead.
    #[arg(long)]
    pub slow_ms: Option<u64>,
    /// The messages with this key always fail.
    #[arg(long)]
    pub failing_key: Option<String>,
    #[arg(long)]
    pub concurrency: Option<u32>,
    #[arg(long)]
    pub orderly: bool,
    #[arg(long)]
    pub echo: bool,
    /// Puts middleware that does nothing around the handler.
    #[arg(long)]
    pub middleware: bool,
    /// Reads bodies as JSON, has a handler for each of three tags, and records metrics.
    #[arg(long)]
    pub typed: bool,
    /// Receives by POP.
    #[arg(long)]
    pub pop: bool,
    /// `name_server` is a proxy's gRPC endpoint.
    #[arg(long)]
    pub grpc: bool,
    #[arg(long)]
    pub lease_ms: Option<u64>,
    /// This many groups each read the whole topic, and `messages` counts for them all.
    #[arg(long, default_value_t = 1)]
    pub groups: u8,
}

/// The number that a body starts with.
pub fn number(body: &[u8]) -> usize {
    let digits = body[br#"{"n":"#.len()..].iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |n, digit| n * 10 + usize::from(digit - b'0'))
}

/// Prints the time in microseconds since 1970, and the body without its padding.
pub fn echo(body: &[u8]) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    println!("{now} {}", String::from_utf8_lossy(body.trim_ascii_end()));
}

/// A consumer's totals so far.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Progress {
    /// Messages handled at least once.
    pub distinct: u64,
    /// Deliveries beyond a message's first.
    pub duplicates: u64,
    /// Messages handled after a later one of their key. Counted only under `--orderly`.
    pub out_of_order: u64,
    /// The time that handler calls have spent in their wait, added up.
    pub busy_ns: u64,
}

/// The counts at which a consumer of `messages` prints its progress.
pub fn milestones(messages: u64) -> [u64; 3] {
    [1, messages / 2, messages]
}

/// Keeps a consumer's [`Progress`].
pub struct Tally {
    messages: u64,
    copies: u8,
    seen: Vec<AtomicU8>,
    last_of_key: Option<Vec<AtomicU64>>,
    distinct: AtomicU64,
    duplicates: AtomicU64,
    out_of_order: AtomicU64,
    busy_ns: AtomicU64,
}

impl Tally {
    /// Expects each number once for each group, and checks their order if that is asked for.
    pub fn new(&Options { messages, groups, keys, orderly, .. }: &Options) -> Self {
        Self {
            messages,
            copies: groups,
            seen: (0..messages / u64::from(groups)).map(|_| AtomicU8::new(0)).collect(),
            last_of_key: orderly.then(|| (0..keys).map(|_| AtomicU64::new(0)).collect()),
            distinct: AtomicU64::new(0),
            duplicates: AtomicU64::new(0),
            out_of_order: AtomicU64::new(0),
            busy_ns: AtomicU64::new(0),
        }
    }

    /// Adds to the time spent in handlers.
    pub fn add_busy(&self, time: Duration) {
        self.busy_ns.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Counts a delivery of message `n`, and prints the totals if it reaches one of the [`milestones`].
    pub fn record(&self, n: usize) {
        if let Some(progress) = self.count(n) {
            println!("{}", serde_json::json!(progress));
        }
    }

    /// Prints the totals for each line of standard input. That also ends if the driver is killed.
    pub fn answer_until_end_of_input(&self) {
        for _ in std::io::stdin().lines().map_while(Result::ok) {
            println!("{}", serde_json::json!(self.progress(self.distinct.load(Relaxed))));
        }
    }

    fn count(&self, n: usize) -> Option<Progress> {
        if self.seen[n].fetch_add(1, Relaxed) >= self.copies {
            self.duplicates.fetch_add(1, Relaxed);
            return None;
        }
        if let Some(last) = &self.last_of_key
            && last[n % last.len()].swap(n as u64, Relaxed) > n as u64
        {
            self.out_of_order.fetch_add(1, Relaxed);
        }
        let distinct = self.distinct.fetch_add(1, Relaxed) + 1;
        milestones(self.messages).contains(&distinct).then(|| self.progress(distinct))
    }

    fn progress(&self, distinct: u64) -> Progress {
        Progress {
            distinct,
            duplicates: self.duplicates.load(Relaxed),
            out_of_order: self.out_of_order.load(Relaxed),
            busy_ns: self.busy_ns.load(Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(flags: &str) -> Tally {
        let line = format!(
            "x --name-server n --group g --topic t --messages 4 --keys 2 --wait-ms 0 {flags}"
        );
        Tally::new(&clap::Parser::parse_from(line.split_whitespace()))
    }

    fn reports(tally: &Tally, numbers: &[usize]) -> Vec<Progress> {
        numbers.iter().filter_map(|n| tally.count(*n)).collect()
    }

    #[test]
    fn a_duplicate_does_not_stand_in_for_a_missing_message() {
        let tally = tally("");
        let reached: Vec<_> = reports(&tally, &[0, 1, 1, 2]).iter().map(|at| at.distinct).collect();
        assert_eq!(reached, [1, 2]);
        let end = Progress { distinct: 4, duplicates: 1, ..Progress::default() };
        assert_eq!(reports(&tally, &[3]), [end]);
    }

    #[test]
    fn order_counts_only_within_a_key() {
        assert_eq!(reports(&tally("--orderly"), &[1, 3, 0, 2])[2].out_of_order, 0);
        assert_eq!(reports(&tally("--orderly"), &[3, 1, 0, 2])[2].out_of_order, 1);
    }
}
