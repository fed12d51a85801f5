//! Scenarios that each start an Apache cluster of their own, of the version `RMQA_TEST_VERSION`.

mod access;
mod replica;
mod tls;

use std::path::Path;
use std::process::Command;

use harness::{Recorder, stock_app};
use rocketmq_actors::{App, Config};
use tempfile::TempDir;

/// A name server and `broker-a`, which are killed when this is dropped.
struct OwnCluster {
    folder: TempDir,
    port: u16,
    java_options: String,
}

fn is_version_4() -> bool {
    version().starts_with('4')
}

fn version() -> String {
    std::env::var("RMQA_TEST_VERSION").unwrap_or_else(|_| "5.5.0".to_owned())
}

impl OwnCluster {
    fn new() -> Self {
        let mut cluster =
            Self { folder: tempfile::tempdir().unwrap(), port: 0, java_options: String::new() };
        cluster.port = cluster.launcher(&["free-port"]).trim().parse().unwrap();
        cluster
    }

    fn launcher(&self, arguments: &[&str]) -> String {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/cluster"));
        command
            .args(arguments)
            .env("JAVA_OPTS", format!("-XX:TieredStopAtLevel=1 {}", self.java_options));
        let output = command.output().unwrap();
        assert!(output.status.success() || std::thread::panicking(), "{arguments:?}: {output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn run(&self, command: &str, arguments: &[&str]) -> String {
        self.launcher(&[&[command, self.folder.path().to_str().unwrap()], arguments].concat())
    }

    fn up(&self, settings: &[&str]) {
        self.run("up", &[&[&*version(), &*self.port.to_string()], settings].concat());
    }

    fn mqadmin(&self, arguments: &str) {
        self.run("mqadmin", &Vec::from_iter(arguments.split(' ')));
    }

    /// Writes a file in the cluster's folder, and gives its whole path.
    fn write(&self, name: &str, text: &str) -> String {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap_or(Path::new("."))).unwrap();
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    fn name_server(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The group `billing` on the topic `orders`, with these further dotted keys.
    fn config(&self, keys: &str) -> Config {
        Config::from_toml(format!(
            "client.name_servers = [{:?}]
             groups.billing.handlers = ['record']
             handlers.record.topic = 'orders'
             handlers.record.retry.backoff = '1s'
             handlers.record_other.enabled = false
             handlers.record_batch.enabled = false
             {keys}",
            self.name_server()
        ))
        .unwrap()
    }

    fn app(&self, seen: &Recorder, keys: &str) -> App {
        stock_app(self.config(keys), seen)
    }

    async fn refusal(&self, keys: &str) -> String {
        self.app(&Recorder::default(), keys).start().await.unwrap_err().to_string()
    }
}

impl Drop for OwnCluster {
    fn drop(&mut self) {
        self.run("down", &[]);
    }
}
