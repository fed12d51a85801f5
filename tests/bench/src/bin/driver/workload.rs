//! What is measured.

use std::time::Duration;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// Drain 2,097,152 messages from 16 queues; the handler only counts
    Backlog,
    /// 1,048,576 orders of 1 KiB, read as JSON by three handlers, with Prometheus metrics
    Typed,
    /// 262,144 orders of 16 KiB, compressed with zlib; the handler only counts
    Compressed,
    /// A backlog by pull, POP and gRPC, with the CPU of the broker and the proxy
    BacklogLeases,
    /// The first backlog through the remoting port of the proxy, beside Java alone
    Proxy,
    /// 524,288 messages on 4 queues, with 2 ms of round trip to the broker
    Distant,
    /// 262,144 messages on 4 queues; 256 calls at once that wait 5 ms; in key order, then in any
    Waiting,
    /// The time from send to handler, at 1,000 messages a second
    Latency,
    /// Peak memory behind 2 GiB of 256 KiB messages and a slow handler
    Large,
    /// Duplicates and the time of a stop while each of three members is replaced, in key order
    Rolling,
    /// The same without order
    RollingUnordered,
    /// How much of a 4 MB/s link is used behind a backlog on 128 queues
    ThinLink,
    /// The rate of the other keys while the hottest always fails, behind 500 MB in key order
    StuckKey,
    /// Our cost for each message as queues, groups, keys and the backlog grow
    Scale,
    /// Our rate with the broker out of the way: pulls are answered from memory
    Ceiling,
}

/// One table of the report: the same task for every consumer.
#[derive(Clone)]
pub struct Case {
    pub workload: Workload,
    pub name: String,
    /// For all groups together.
    pub messages: u64,
    pub queues: u32,
    /// Each stays on one queue.
    pub keys: u64,
    /// The k-th key has 1/k of the first one's messages.
    pub skewed: bool,
    pub body_bytes: u64,
    pub groups: u8,
    pub wait_ms: u64,
    /// What each hundredth message waits instead.
    pub slow_ms: Option<u64>,
    /// Handler calls at once. Without it each consumer keeps its default.
    pub concurrency: Option<u32>,
    pub ordered: bool,
    /// How long to watch the consumer once it has nothing to do.
    pub idle: Option<Duration>,
    /// When a run of `backlog-leases` ends, counted from its first message.
    pub time_limit: Duration,
}

impl Workload {
    /// Whether its figures depend on how fast the broker is.
    pub fn needs_warm_broker(self) -> bool {
        !matches!(self, Self::Large | Self::Rolling | Self::RollingUnordered | Self::ThinLink)
    }

    pub fn cases(self) -> Vec<Case> {
        let case = |name: &str, messages, queues| Case {
            workload: self,
            name: name.to_owned(),
            messages,
            queues,
            keys: 1024,
            skewed: false,
            body_bytes: 256,
            groups: 1,
            wait_ms: 0,
            slow_ms: None,
            concurrency: None,
            ordered: false,
            idle: None,
            time_limit: Duration::from_secs(24),
        };
        let slow = |wait_ms, calls, case| Case { wait_ms, concurrency: Some(calls), ..case };
        let uneven =
            |calls, case| Case { skewed: true, slow_ms: Some(1000), ..slow(20, calls, case) };
        match self {
            Self::Backlog => vec![case("backlog", 2_097_152, 16)],
            Self::Typed => vec![Case { body_bytes: 1024, ..case("typed", 1_048_576, 16) }],
            Self::Compressed => {
                vec![Case { body_bytes: 16 << 10, ..case("compressed", 262_144, 16) }]
            }
            Self::BacklogLeases => vec![case("backlog by pull, POP and gRPC", 12_582_912, 16)],
            Self::Proxy => vec![case("backlog through the proxy", 2_097_152, 16)],
            Self::Distant => vec![case("distant", 524_288, 4)],
            Self::Waiting => vec![
                slow(5, 256, Case { ordered: true, ..case("waiting, in key order", 262_144, 4) }),
                slow(5, 256, case("waiting, in any order", 262_144, 4)),
            ],
            Self::Latency => vec![case("latency", 40_000, 4)],
            Self::Large => {
                vec![slow(50, 4, Case { body_bytes: 256 << 10, ..case("large", 8192, 16) })]
            }
            Self::Rolling => vec![uneven(6, Case { ordered: true, ..case("rolling", 5000, 16) })],
            Self::RollingUnordered => vec![uneven(20, case("rolling-unordered", 40_000, 16))],
            Self::ThinLink => vec![Case { body_bytes: 8192, ..case("thin-link", 12_000, 128) }],
            Self::StuckKey => {
                let case = case("stuck-key", 500_000, 4);
                vec![Case { skewed: true, ordered: true, body_bytes: 1024, ..case }]
            }
            Self::Ceiling => vec![
                case("ceiling", 2_097_152, 16),
                Case { ordered: true, ..case("ceiling, in key order", 2_097_152, 16) },
            ],
            Self::Scale => {
                let named = |name: String| case(&name, 1_024_000, 16);
                let queues = [16, 160, 1600].map(|queues| Case {
                    queues,
                    keys: 1600,
                    idle: (queues == 1600).then_some(Duration::from_secs(30)),
                    ..named(format!("{queues} queues"))
                });
                let groups =
                    [10, 100].map(|groups| Case { groups, ..named(format!("{groups} groups")) });
                let keys = [1000, 1_000_000].map(|keys| Case {
                    keys,
                    ordered: true,
                    ..named(format!("{keys} keys"))
                });
                let longer = case("ten times the backlog", 10_240_000, 16);
                [&queues[..], &groups, &keys, &[longer]].concat()
            }
        }
    }
}
