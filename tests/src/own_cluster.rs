//! An Apache cluster that one test starts, of the version `RMQA_TEST_VERSION`.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use bytes::{Buf, Bytes};
use rocketmq_actors::{App, Config};
use tempfile::TempDir;

use crate::{Recorder, Signal, Stored, stock_app};

/// A name server and `broker-a`, which are killed when this is dropped.
pub struct OwnCluster {
    folder: TempDir,
    port: u16,
    /// For every JVM that is started from now on.
    pub java_options: String,
}

/// Whether the real broker under test is a 4.x release.
pub fn is_version_4() -> bool {
    version().starts_with('4')
}

fn version() -> String {
    std::env::var("RMQA_TEST_VERSION").unwrap_or_else(|_| "5.5.0".to_owned())
}

impl OwnCluster {
    /// Chooses a folder and ports, and starts nothing.
    pub fn prepare() -> Self {
        let mut cluster =
            Self { folder: tempfile::tempdir().unwrap(), port: 0, java_options: String::new() };
        cluster.port = cluster.launcher(&["free-port"]).trim().parse().unwrap();
        cluster
    }

    fn launcher(&self, arguments: &[&str]) -> String {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/cluster"));
        // Without TLS a server makes up no certificates, which would take half of its start.
        let quick_start = "-XX:TieredStopAtLevel=1 -Dtls.server.mode=disabled";
        command.args(arguments).env("JAVA_OPTS", format!("{quick_start} {}", self.java_options));
        let output = command.output().unwrap();
        assert!(output.status.success() || std::thread::panicking(), "{arguments:?}: {output:?}");
        // Apache's tool reports a failure only here.
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn run(&self, command: &str, arguments: &[&str]) -> String {
        self.launcher(&[&[command, self.folder.path().to_str().unwrap()], arguments].concat())
    }

    /// Starts the servers, the broker with these settings.
    pub fn up(&self, settings: &[&str]) {
        self.run("up", &[&[&*version(), &*self.port.to_string()], settings].concat());
    }

    /// Runs Apache's tool with these arguments, which are split at spaces.
    pub fn mqadmin(&self, arguments: &str) {
        self.run("mqadmin", &Vec::from_iter(arguments.split(' ')));
    }

    /// Starts or restarts a broker, this far above the name server's port.
    pub fn broker(&self, name: &str, above: u16, settings: &[&str]) {
        self.run("broker", &[&[name, &*(self.port + above).to_string()], settings].concat());
    }

    /// Starts or restarts the proxy, and gives the address of its remoting port.
    ///
    /// Its gRPC port is the next one.
    pub fn proxy(&self, settings: &[&str]) -> String {
        let port = (self.port + 40).to_string();
        self.run("proxy", &[&[&*port], settings].concat());
        format!("127.0.0.1:{port}")
    }

    /// Starts a controller, before [`Self::up`], and gives its address.
    pub fn controller(&self, settings: &[&str]) -> String {
        let port = (self.port + 5).to_string();
        self.run("controller", &[&[&*version(), &*port], settings].concat());
        format!("127.0.0.1:{port}")
    }

    /// Restarts the name server.
    pub fn restart_name_server(&self) {
        self.run("name-server", &[]);
    }

    /// Signals a broker, the `proxy`, or the name server as `namesrv`.
    pub fn signal(&self, server: &str, signal: Signal) {
        let id = std::fs::read_to_string(self.folder.path().join(format!("{server}.pid"))).unwrap();
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(id.trim().parse().unwrap()), signal)
            .unwrap();
    }

    /// Kills a broker, and erases what it has stored since `since`, as a power cut would.
    ///
    /// It gives the erased records.
    pub fn lose_tail(&self, broker: &str, since: SystemTime) -> Vec<Stored> {
        self.signal(broker, Signal::SIGKILL);
        let since = since.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis() as u64;
        let (file, records) = self.commit_log(broker);
        let erased = &records[records.partition_point(|(_, it)| (&it[56..]).get_u64() < since)..];
        if let Some((start, _)) = erased.first() {
            let length = file.metadata().unwrap().len();
            file.set_len(*start).and_then(|()| file.set_len(length)).unwrap();
        }
        erased.iter().flat_map(|(_, record)| Stored::parse_all(record.clone())).collect()
    }

    /// Overwrites the magic number of the stored record that contains `text`.
    pub fn damage_record(&self, broker: &str, text: &str) {
        let (file, records) = self.commit_log(broker);
        let has_it = |record: &[u8]| record.windows(text.len()).any(|it| it == text.as_bytes());
        let (start, _) = records.iter().find(|(_, record)| has_it(record)).expect(text);
        file.write_all_at(&[0; 4], start + 4).unwrap();
    }

    /// The last file of a broker's commit log that is in use, and its records with their places.
    fn commit_log(&self, broker: &str) -> (File, Vec<(u64, Bytes)>) {
        let folder = std::fs::read_dir(self.folder.path().join(broker).join("store/commitlog"));
        let paths = BTreeSet::from_iter(folder.unwrap().map(|entry| entry.unwrap().path()));
        let in_use = paths.iter().rev().find_map(|path| {
            let (mut rest, mut records, mut start) =
                (Bytes::from(std::fs::read(path).ok()?), Vec::new(), 0);
            while let size @ 1.. = (&rest[..]).get_u32() {
                records.push((start, rest.split_to(size as usize)));
                start += u64::from(size);
            }
            (!records.is_empty())
                .then(|| (File::options().write(true).open(path).unwrap(), records))
        });
        in_use.expect("a stored message")
    }

    /// The offsets that a broker has written to its disk, as text without spaces.
    pub fn flushed_offsets(&self, broker: &str) -> String {
        let path = self.folder.path().join(broker).join("store/config/consumerOffset.json");
        std::fs::read_to_string(path).unwrap_or_default().split_whitespace().collect()
    }

    /// Gives a replica that has not started its master's topics, which it would copy after a minute.
    pub fn copy_topics(&self, master: &str, replica: &str) {
        let topics = self.folder.path().join(master).join("store/config/topics.json");
        let topics = std::fs::read_to_string(topics).unwrap();
        self.write(&format!("{replica}/store/config/topics.json"), &topics);
    }

    /// Writes a file in the cluster's folder, and gives its whole path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap_or(Path::new("."))).unwrap();
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    /// The name server's address.
    pub fn name_server(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The group `billing` on the topic `orders`, with these further dotted keys.
    pub fn config(&self, keys: &str) -> Config {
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

    /// The stock handlers under [`Self::config`].
    pub fn app(&self, seen: &Recorder, keys: &str) -> App {
        stock_app(self.config(keys), seen)
    }

    /// Why [`Self::app`] does not start.
    pub async fn refusal(&self, keys: &str) -> String {
        self.app(&Recorder::default(), keys).start().await.unwrap_err().to_string()
    }
}

impl Drop for OwnCluster {
    fn drop(&mut self) {
        self.run("down", &[]);
    }
}
