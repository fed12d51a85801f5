//! Who is measured. Another client is one more entry in [`Contender::all`].

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;

use crate::broker::{Broker, VERSION, java_options, script};
use crate::leases::LEASE;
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

/// How a consumer gets its messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Receive {
    Pull,
    Pop,
    Grpc,
}

pub struct Contender {
    pub name: String,
    pub role: Role,
    pub receive: Receive,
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
        let go = std::env::var_os("GO_PEER").context("run this through tests/benchmark")?;
        let (tunings, floor_depths): (&[Tuning], &[&str]) = match case.workload {
            Workload::Backlog => (&[DEFAULTS, BATCHES, BOTH], &["8", "32"]),
            Workload::Typed | Workload::Compressed => (&[DEFAULTS, BATCHES, BOTH], &[]),
            Workload::BacklogLeases => return Self::of_leases(),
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
        let mut add = |name, role, program, arguments| {
            all.push(Self { name, role, receive: Receive::Pull, program, arguments });
        };
        add("rocketmq-actors".into(), Role::Ours, beside("consumer")?, Vec::new());
        if case.workload == Workload::Ceiling {
            let name = "rocketmq-actors, with middleware".into();
            add(name, Role::Variant, beside("consumer")?, vec!["--middleware"]);
        }
        for &(label, options) in tunings {
            let command: &[_] =
                if case.workload == Workload::Typed { &["typed", "bench"] } else { &["bench"] };
            let java = [command, options].concat();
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

    /// Java's buffers are large enough never to hold it back.
    fn of_leases() -> Result<Vec<Self>> {
        use {Receive::*, Role::*};
        let (ours, floor, java) = (beside("consumer")?, beside("pop_floor")?, script("java-peer"));
        let all = [
            ("rocketmq-actors by pull", Ours, Pull, &ours, ""),
            ("rocketmq-actors by POP", Ours, Pop, &ours, "--pop"),
            ("The floor by POP, depth 8", Floor, Pop, &floor, "--depth 8"),
            ("Java by POP", Peer, Pop, &java, "bench --pop --batch 32 --queue-messages 10000"),
            ("rocketmq-actors over gRPC", Ours, Grpc, &ours, "--grpc"),
            (
                "Java's PushConsumer over gRPC",
                Peer,
                Grpc,
                &java,
                "grpc bench --queue-messages 4096",
            ),
            (
                "Java's SimpleConsumer over gRPC, 8 threads",
                Peer,
                Grpc,
                &java,
                "grpc bench --simple --concurrency 8",
            ),
        ];
        let contender =
            |(name, role, receive, program, line): (&str, _, _, &PathBuf, &'static str)| {
                let arguments = line.split_whitespace().collect();
                Self { name: name.to_owned(), role, receive, program: program.clone(), arguments }
            };
        Ok(all.map(contender).into())
    }

    /// It counts as a peer, so that the report gives the ratio to it.
    pub fn other_build(program: PathBuf) -> Self {
        let (role, receive) = (Role::Peer, Receive::Pull);
        Self { name: OTHER_BUILD.into(), role, receive, program, arguments: Vec::new() }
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
        command.env("RMQA_TEST_VERSION", VERSION).env("JAVA_OPTS", java_options());
        command.args(&self.arguments);
        let mut option =
            |name: &str, value: &dyn ToString| _ = command.args([name, &value.to_string()]);
        let remoting = broker.proxy.as_ref().unwrap_or(&broker.name_server);
        option(
            "--name-server",
            if self.receive == Receive::Grpc { &broker.grpc } else { remoting },
        );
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
        }
        match self.receive {
            Receive::Pull if self.role == Role::Floor => option("--queues", &case.queues),
            Receive::Pull => {}
            Receive::Pop | Receive::Grpc => option("--lease-ms", &LEASE.as_millis()),
        }
        // Java's is a program of its own.
        let is_typed = case.workload == Workload::Typed && !self.arguments.contains(&"typed");
        command.args(is_typed.then_some("--typed"));
        command.args(case.ordered.then_some("--orderly"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        command
    }
}

/// Another program of this package.
fn beside(name: &str) -> std::io::Result<PathBuf> {
    std::env::current_exe().map(|path| path.with_file_name(name))
}
