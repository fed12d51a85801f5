//! What is measured.

/// Distinct keys in every topic. Each stays on one queue.
pub const KEYS: u64 = 1024;
pub const BODY_BYTES: u32 = 256;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    /// Drain 2,097,152 messages from 16 queues; the handler only counts
    Backlog,
    /// 262,144 messages on 4 queues; 256 calls at once that wait 5 ms; in key order, then in any
    Waiting,
}

/// One table of the report: the same task for every consumer.
pub struct Case {
    pub name: &'static str,
    pub messages: u64,
    pub queues: u32,
    pub wait_ms: u64,
    /// Handler calls at once. Without it each consumer keeps its default.
    pub concurrency: Option<u32>,
    pub ordered: bool,
}

impl Workload {
    pub fn cases(self) -> Vec<Case> {
        match self {
            Self::Backlog => vec![Case {
                name: "backlog",
                messages: 2_097_152,
                queues: 16,
                wait_ms: 0,
                concurrency: None,
                ordered: false,
            }],
            Self::Waiting => [("waiting, in key order", true), ("waiting, in any order", false)]
                .map(|(name, ordered)| Case {
                    name,
                    messages: 262_144,
                    queues: 4,
                    wait_ms: 5,
                    concurrency: Some(256),
                    ordered,
                })
                .into(),
        }
    }
}
