//! Who is measured. Another client is one more entry in [`Contender::all`].

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;

use crate::broker::{Broker, VERSION, script};
use crate::workload::{Case, Workload};

const OTHER_BUILD: &str = "The other build";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ours,
    /// Ours with an option, to show what that costs.
    Variant,
    Peer,
    Floor,
}

pub struct Contender {
    pub name: String,
    pub role: Role,
    program: PathBuf,
    arguments: Vec<&'static str>,
}

/// A label, and the options that set it.
type Tuning = (&'static str, &'static [&'static str]);

const DEFAULTS: Tuning = ("", &[]);
const BATCHES: Tuning = (", batches of 32", &["--batch", "32"]);
const BUFFERS: Tuning = (", large buffers", &["--queue-messages", "10000"]);
const BOTH: Tuning =
    (", batches of 32, large buffers", &["--batch", "32", "--queue-messages", "10000"]);
const FRUGAL: Tuning = (", small buffers", &["--topic-mib", "20"]);
/// Go's client has no such setting, and runs with its defaults instead.
const GRACE: Tuning = (", 30 s to shut down", &["--grace-ms", "30000"]);

impl Contender {
    /// Ours first, then the peers with their defaults and each tuning that may help, then the floor.
    pub fn all(case: &Case) -> Result<Vec<Self>> {
        let beside = |name| std::env::current_exe().map(|path| path.with_file_name(name));
        let go = std::env::var_os("GO_PEER").context("run this through tests/benchmark")?;
        let (tunings, floor_depths): (&[Tuning], &[&str]) = match case.workload {
            Workload::Backlog => (&[DEFAULTS, BATCHES, BOTH], &["8", "32"]),
            Workload::Proxy => (&[DEFAULTS, BATCHES, BOTH], &[]),
            Workload::Distant => (&[DEFAULTS, BATCHES, BOTH], &["16", "32"]),
            Workload::Waiting if case.ordered => (&[DEFAULTS, BATCHES], &[]),
            Workload::Waiting => (&[DEFAULTS, BUFFERS, BOTH], &[]),
            Workload::Latency => (&[DEFAULTS], &["1"]),
            Workload::Large => (&[DEFAULTS, FRUGAL], &[]),
            Workload::Rolling | Workload::RollingUnordered => (&[GRACE], &[]),
            Workload::ThinLink | Workload::StuckKey => (&[DEFAULTS], &[]),
            Workload::Ceiling if !case.ordered => (&[], &["8"]),
            Workload::Ceiling | Workload::Scale => (&[], &[]),
        };
        let mut all = Vec::new();
        let mut add =
            |name, role, program, arguments| all.push(Self { name, role, program, arguments });
        add("rocketmq-actors".into(), Role::Ours, beside("consumer")?, Vec::new());
        if case.workload == Workload::Ceiling {
            let name = "rocketmq-actors, with middleware".into();
            add(name, Role::Variant, beside("consumer")?, vec!["--middleware"]);
        }
        for &(label, options) in tunings {
            let java = [&["bench"], options].concat();
            add(format!("Java{label}"), Role::Peer, script("java-peer"), java);
            if case.workload == Workload::Proxy {
                continue;
            }
            let (label, options) =
                if (label, options) == GRACE { DEFAULTS } else { (label, options) };
            add(format!("Go{label}"), Role::Peer, PathBuf::from(&go), options.to_vec());
        }
        for depth in floor_depths {
            let name = format!("The floor, depth {depth}");
            add(name, Role::Floor, beside("floor")?, vec!["--depth", depth]);
        }
        Ok(all)
    }

    /// It counts as a peer, so that the report gives the ratio to it.
    pub fn other_build(program: PathBuf) -> Self {
        Self { name: OTHER_BUILD.into(), role: Role::Peer, program, arguments: Vec::new() }
    }

    /// A peer keeps order with one call at a time on each queue. That steady rate would take
    /// over five minutes a run, so it gets a shorter topic.
    pub fn share_of(&self, case: &Case) -> Case {
        let is_apaches = self.role == Role::Peer && self.name != OTHER_BUILD;
        let most = if is_apaches && case.ordered { 8192 } else { u64::MAX };
        Case { messages: case.messages.min(most), ..case.clone() }
    }

    pub fn command(&self, broker: &Broker, case: &Case, topic: &str, group: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.env("RMQA_TEST_VERSION", VERSION).args(&self.arguments);
        let mut option =
            |name: &str, value: &dyn ToString| _ = command.args([name, &value.to_string()]);
        option("--name-server", broker.proxy.as_ref().unwrap_or(&broker.name_server));
        option("--topic", &topic);
        option("--group", &group);
        option("--messages", &case.messages);
        option("--keys", &case.keys);
        option("--wait-ms", &case.wait_ms);
        if let Some(calls) = case.concurrency {
            option("--concurrency", &calls);
        }
        if let Some(millis) = case.slow_ms {
            option("--slow-ms", &millis);
        }
        if case.groups > 1 {
            option("--groups", &case.groups);
        }
        if self.role == Role::Floor {
            option("--broker", &broker.address);
            option("--queues", &case.queues);
        }
        command.args(case.ordered.then_some("--orderly"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        command
    }
}
