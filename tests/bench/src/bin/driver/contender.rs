//! Who is measured. Another client is one more entry in [`Contender::all`].

use std::path::PathBuf;

use tokio::process::Command;

use crate::broker::{VERSION, script};
use crate::workload::{Case, KEYS};

pub struct Contender {
    pub name: &'static str,
    pub is_peer: bool,
    program: PathBuf,
    arguments: &'static [&'static str],
}

impl Contender {
    /// Ours first, then each peer with its defaults and with its best tuning.
    pub fn all() -> std::io::Result<Vec<Self>> {
        let ours = std::env::current_exe()?.with_file_name("consumer");
        let java =
            |name, arguments| Self { name, is_peer: true, program: script("java-peer"), arguments };
        Ok(vec![
            Self { name: "rocketmq-actors", is_peer: false, program: ours, arguments: &[] },
            java("Java", &["bench"]),
            java("Java, batches of 32", &["bench", "--batch", "32"]),
        ])
    }

    /// A peer keeps order with one call at a time on each queue. That steady rate would take
    /// over five minutes a run, so it gets a shorter topic.
    pub fn messages(&self, case: &Case) -> u64 {
        if self.is_peer && case.ordered && case.wait_ms > 0 {
            case.messages.min(16_384)
        } else {
            case.messages
        }
    }

    pub fn command(&self, case: &Case) -> Command {
        let mut command = Command::new(&self.program);
        command.env("RMQA_TEST_VERSION", VERSION).args(self.arguments);
        command.args(["--messages", &self.messages(case).to_string()]);
        command.args(["--keys", &KEYS.to_string(), "--wait-ms", &case.wait_ms.to_string()]);
        if let Some(calls) = case.concurrency {
            command.args(["--concurrency", &calls.to_string()]);
        }
        command.args(case.ordered.then_some("--orderly"));
        command
    }
}
