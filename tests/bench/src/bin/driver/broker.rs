//! A name server and one broker that live as long as the benchmark.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rocketmq_actors_bench::wire::Socket;
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

use crate::leases::LEASE;
use crate::workload::{Case, Workload};
use crate::{relay, replay};

pub const VERSION: &str = "5.5.0";
const ROUND_TRIP: Duration = Duration::from_millis(2);
/// In bytes a second, from the broker to the consumer.
pub const THIN_LINK: f64 = 4e6;

const COMMIT: u32 = 15;
const CREATE_GROUP: u32 = 200;
const SET_MODE: u32 = 401;

/// Apache's defaults, where the launcher departs from them.
const SETTINGS: [&str; 3] =
    ["mappedFileSizeCommitLog=1073741824", "enablePropertyFilter=false", "traceTopicEnable=false"];
/// Another one. It costs a third of a core even when idle, which would hide what a message costs.
const TIMER_FLUSH: &str = "timerFlushIntervalMs=1000";

pub struct Broker {
    pub name_server: String,
    /// Where consumers connect in place of the name server.
    pub proxy: Option<String>,
    /// The proxy's gRPC endpoint, if a proxy runs.
    pub grpc: String,
    /// As clients reach it.
    pub address: String,
    pub first_body: relay::FirstBody,
    /// When the leases of the latest run end.
    pub leases_end: Instant,
    folder: TempDir,
    filled: HashSet<String>,
    names: u32,
}

impl Broker {
    pub async fn start(workload: Workload, proxy_settings: &[String]) -> Result<Self> {
        eprintln!("Starting RocketMQ {VERSION}");
        let port = output(Command::new(script("cluster")).arg("free-port")).await?;
        let broker_port = port.parse::<u16>()? + 10;
        let proxy_port = broker_port + 30;
        // Behind a go-between, the broker gives out that one's address as its own.
        let is_hidden =
            matches!(workload, Workload::Distant | Workload::Ceiling | Workload::ThinLink);
        let host = if is_hidden { "127.0.0.2" } else { "127.0.0.1" };
        let broker = Self {
            name_server: format!("127.0.0.1:{port}"),
            proxy: (workload == Workload::Proxy).then(|| format!("127.0.0.1:{proxy_port}")),
            grpc: format!("127.0.0.1:{}", proxy_port + 1),
            address: format!("{host}:{broker_port}"),
            folder: TempDir::with_prefix("rocketmq-benchmark-")?,
            first_body: relay::FirstBody::default(),
            leases_end: Instant::now(),
            filled: HashSet::new(),
            names: 0,
        };
        let behind = format!("127.0.0.1:{broker_port}");
        match workload {
            Workload::Distant => relay::start(&broker.address, behind, ROUND_TRIP)?,
            Workload::Ceiling => replay::start(&broker.address, behind)?,
            Workload::ThinLink => {
                relay::start_thin(&broker.address, behind, THIN_LINK, broker.first_body.clone())?
            }
            _ => {}
        }
        let mut up = broker.command("up");
        up.env("JAVA_OPTS", java_options())
            .args([VERSION, &port, &format!("brokerIP1={host}")])
            .args(SETTINGS);
        output(up.args((workload != Workload::BacklogLeases).then_some(TIMER_FLUSH))).await?;
        if matches!(workload, Workload::Proxy | Workload::BacklogLeases) {
            // Java's PushConsumer leaves its leases to the proxy. These give it the same as the others.
            let lease = [
                format!("defaultInvisibleTimeMills={}", LEASE.as_millis()),
                format!("renewAheadTimeMillis={}", LEASE.as_millis() / 2),
            ];
            output(
                broker
                    .command("proxy")
                    .env("JAVA_OPTS", java_options())
                    .arg(proxy_port.to_string())
                    .args(lease)
                    .args(proxy_settings),
            )
            .await?;
        }
        Ok(broker)
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(script("cluster"));
        command.arg(action).arg(self.folder.path());
        command
    }

    /// The name of a topic of this shape, which Apache's producer fills on first use.
    pub async fn full_topic(&mut self, case: &Case) -> Result<String> {
        let Case { queues, keys, body_bytes, .. } = *case;
        let messages = case.messages / u64::from(case.groups);
        let topic = format!("bench_{messages}_{queues}_{keys}_{body_bytes}");
        if self.filled.insert(topic.clone()) {
            eprintln!("Sending {messages} messages to {queues} queues");
            self.create_topic(&topic, queues).await?;
            let batch = ((2 << 20) / body_bytes).min(512).to_string();
            // Apache's producer does not compress batches.
            let packing = match case.workload {
                Workload::Compressed => ["--compression", "zlib"],
                _ => ["--batch", &batch],
            };
            output(self.producer(&topic, case).args(packing)).await?;
        }
        Ok(topic)
    }

    pub async fn create_topic(&self, topic: &str, queues: u32) -> Result<()> {
        let (mut create, queues) = (self.command("mqadmin"), queues.to_string());
        create.args([
            "updateTopic",
            "-c",
            "DefaultCluster",
            "-t",
            topic,
            "-r",
            &queues,
            "-w",
            &queues,
        ]);
        output(&mut create).await.map(drop)
    }

    /// Creates a group that starts at the topic's first messages, and in which Java's client pops.
    pub fn create_pop_group(&self, group: &str, topic: &str, queues: u32) -> Result<()> {
        let mut socket = Socket::connect(&self.address)?;
        socket.demand(CREATE_GROUP, &[], &json!({"groupName": group}).to_string())?;
        let mode = json!({"topic": topic, "consumerGroup": group, "mode": "POP"});
        socket.demand(SET_MODE, &[], &mode.to_string())?;
        for queue in (0..queues).map(|id| id.to_string()) {
            let place = [("topic", topic), ("queueId", &queue), ("commitOffset", "0")];
            socket.demand(COMMIT, &[&place[..], &[("consumerGroup", group)]].concat(), "")?;
        }
        Ok(())
    }

    /// The process id of `broker-a` or the `proxy`.
    pub fn pid(&self, server: &str) -> Result<u32> {
        let file = self.folder.path().join(format!("{server}.pid"));
        Ok(std::fs::read_to_string(file)?.trim().parse()?)
    }

    pub fn producer(&self, topic: &str, case: &Case) -> Command {
        let mut produce = Command::new(script("java-peer"));
        produce.env("RMQA_TEST_VERSION", VERSION);
        produce.args(["produce", "--name-server", &self.name_server, "--topic", topic]);
        produce.args(["--count", &(case.messages / u64::from(case.groups)).to_string()]);
        produce.args(["--keys", &case.keys.to_string(), "--size", &case.body_bytes.to_string()]);
        let body = match case.workload {
            Workload::Typed | Workload::Compressed => {
                r#"{"n":{n},"at":{micros},"items":[{items}]}"#
            }
            _ if case.skewed => r#"{"n":{n},"at":{micros},"key":"{key}"}"#,
            _ => r#"{"n":{n},"at":{micros}}"#,
        };
        let tags =
            if case.workload == Workload::Typed { "created,paid,shipped" } else { "created" };
        produce.args(["--body", body, "--tag", tags, "--quiet"]);
        produce.args(case.skewed.then_some("--skewed"));
        produce
    }

    /// A name that no group or topic has had.
    pub fn new_name(&mut self) -> String {
        self.names += 1;
        format!("bench_{}", self.names)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let folder = self.folder.path();
        let down = std::process::Command::new(script("cluster")).arg("down").arg(folder).status();
        if !down.is_ok_and(|status| status.success()) {
            eprintln!("The broker in {} could not be stopped", folder.display());
            self.folder.disable_cleanup(true);
        }
    }
}

/// By default a JVM ends its idle compiler threads, whose CPU time could then not be told apart.
pub fn java_options() -> String {
    let given = std::env::var("JAVA_OPTS").unwrap_or_default();
    format!("-XX:-UseDynamicNumberOfCompilerThreads {given}")
}

/// The path of a script in tests/.
pub fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name)
}

pub async fn output(command: &mut Command) -> Result<String> {
    let label = format!("{:?}", command.as_std());
    let child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn();
    let output = child.with_context(|| format!("cannot run {label}"))?.wait_with_output().await?;
    ensure!(output.status.success(), "{label} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
