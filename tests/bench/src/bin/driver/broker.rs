//! A name server and one broker that live as long as the benchmark.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rocketmq_actors::{Admin, Config};
use tempfile::TempDir;
use tokio::process::Command;

use crate::workload::{BODY_BYTES, KEYS};

pub const VERSION: &str = "5.5.0";

/// Apache's defaults, where the launcher departs from them.
const SETTINGS: [&str; 3] =
    ["mappedFileSizeCommitLog=1073741824", "enablePropertyFilter=false", "traceTopicEnable=false"];

pub struct Broker {
    pub name_server: String,
    folder: TempDir,
    filled: HashSet<String>,
    groups: u32,
}

impl Broker {
    pub async fn start() -> Result<Self> {
        eprintln!("Starting RocketMQ {VERSION}");
        let port = output(Command::new(script("cluster")).arg("free-port")).await?;
        let broker = Self {
            name_server: format!("127.0.0.1:{port}"),
            folder: TempDir::with_prefix("rocketmq-benchmark-")?,
            filled: HashSet::new(),
            groups: 0,
        };
        let mut up = Command::new(script("cluster"));
        output(up.arg("up").arg(broker.folder.path()).args([VERSION, &port]).args(SETTINGS))
            .await?;
        Ok(broker)
    }

    /// The name of a topic of this shape, which Apache's producer fills on first use.
    pub async fn topic(&mut self, messages: u64, queues: u32) -> Result<String> {
        let topic = format!("bench_{messages}_{queues}");
        if !self.filled.insert(topic.clone()) {
            return Ok(topic);
        }
        eprintln!("Sending {messages} messages to {queues} queues");
        let config = Config::from_toml(format!("client.name_servers = [{:?}]", self.name_server))?;
        Admin::connect(&config).await?.create_topic(&topic, queues).await?;

        let mut produce = Command::new(script("java-peer"));
        produce.env("RMQA_TEST_VERSION", VERSION);
        produce.args(["produce", "--name-server", &self.name_server, "--topic", &topic]);
        produce.args(["--count", &messages.to_string(), "--keys", &KEYS.to_string()]);
        produce.args(["--body", r#"{"n":{n},"key":"{key}"}"#, "--size", &BODY_BYTES.to_string()]);
        output(produce.args(["--tag", "created", "--batch", "512", "--quiet"])).await?;
        Ok(topic)
    }

    /// A group with no stored offsets.
    pub fn new_group(&mut self) -> String {
        self.groups += 1;
        format!("bench_{}", self.groups)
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

/// The path of a script in tests/.
pub fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name)
}

async fn output(command: &mut Command) -> Result<String> {
    let label = format!("{:?}", command.as_std());
    let child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn();
    let output = child.with_context(|| format!("cannot run {label}"))?.wait_with_output().await?;
    ensure!(output.status.success(), "{label} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
