//! Other processes: members built on the framework, the Java peer and `mqadmin`.

use std::env;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use crate::{Delivery, Fixture, Journal, Recorder, within};

/// What the handlers of a `member` process do with each message.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Behaviour {
    /// How long each delivery takes.
    pub work: Duration,
    /// How many attempts at a message ask for a retry.
    pub failures: u32,
    /// If set, only messages with this body fail.
    pub failing_body: Option<String>,
    /// Prints only a [`Span`](crate::Span) for each delivery, which a long run can afford.
    pub brief: bool,
}

impl Behaviour {
    /// Takes this many milliseconds, then succeeds.
    pub fn working(milliseconds: u64) -> Self {
        Self { work: Duration::from_millis(milliseconds), ..Self::default() }
    }
}

/// A child that prints a JSON object on each line. Dropping it kills it.
pub struct Process {
    /// What it has printed.
    pub events: Journal<Value>,
    /// The lines of its standard error, which also go to the test's output.
    pub log: Journal<String>,
    child: Child,
    readers: JoinSet<()>,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command, on_event: impl Fn(&Value) + Send + 'static) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let spawned = command.kill_on_drop(true).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (events, log, mut readers) = (Journal::default(), Journal::default(), JoinSet::new());
        let (printed, logged, pid) = (events.clone(), log.clone(), child.id().unwrap());
        readers.spawn(each_line(child.stdout.take().unwrap(), move |line| {
            let event = serde_json::from_str(&line).unwrap_or(Value::String(line));
            on_event(&event);
            printed.push(event);
        }));
        readers.spawn(each_line(child.stderr.take().unwrap(), move |line| {
            eprintln!("[{pid}] {line}");
            logged.push(line);
        }));
        Self { events, log, child, readers }
    }

    /// Starts `tests/java-peer` with exactly these arguments.
    pub fn java(arguments: &[&str]) -> Self {
        real_cluster("RMQA_TEST_VERSION");
        let mut peer = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/java-peer"));
        Self::spawn(peer.args(arguments), |_| {})
    }

    /// Starts the Spring Boot program that sends with a `RocketMQTemplate`.
    pub fn spring(name_server: &str, topic: &str) -> Self {
        let mut peer = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/spring-peer"));
        Self::spawn(peer.args([name_server, topic]), |_| {})
    }

    /// Starts the member for long runs.
    pub fn steady(settings: &str) -> Self {
        Self::spawn(own_program("steady").arg(settings), |_| {})
    }

    /// Starts the member that books payments, with its settings, its database and its events' topic.
    pub fn bookkeeper(arguments: &[String; 3]) -> Self {
        Self::spawn(own_program("bookkeeper").args(arguments), |_| {})
    }

    /// Starts the member that reports its heap. Its calls take `work`, and fail with an error of
    /// `error_bytes` unless that is 0.
    pub fn measured(settings: &str, work: Duration, error_bytes: usize) -> Self {
        let numbers = [work.as_millis().to_string(), error_bytes.to_string()];
        Self::spawn(own_program("measured").arg(settings).args(numbers), |_| {})
    }

    /// Writes a line to its standard input.
    pub async fn tell(&mut self, line: &str) {
        let (input, line) = (self.child.stdin.as_mut().expect("an open pipe"), format!("{line}\n"));
        within("a process to read", input.write_all(line.as_bytes())).await.expect("a live child");
    }

    /// Its process id, as in [`Delivery::process`].
    pub fn id(&self) -> u32 {
        self.child.id().expect("a process that has not been waited for")
    }

    /// Sends it a signal. After SIGSTOP it waits until all threads have stopped, since some run on.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.id() as i32);
        kill(pid, signal).expect("our own child");
        if signal == Signal::SIGSTOP {
            let status = waitpid(pid, Some(WaitPidFlag::WUNTRACED));
            assert_eq!(status, Ok(WaitStatus::Stopped(pid, signal)));
        }
    }

    /// Waits until it has ended and all that it printed has been read.
    pub async fn exit(&mut self) -> ExitStatus {
        let ending = async {
            while self.readers.join_next().await.is_some() {}
            self.child.wait().await.expect("our own child")
        };
        within("a process to exit", ending).await
    }

    /// Sends it a signal and waits for its end.
    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.exit().await
    }

    /// The most memory that it has had resident, in bytes.
    #[cfg(target_os = "linux")]
    pub fn peak_memory(&self) -> usize {
        self.memory_figure("VmHWM:")
    }

    /// The memory that it has resident and that no file backs, in bytes.
    #[cfg(target_os = "linux")]
    pub fn heap(&self) -> usize {
        self.memory_figure("RssAnon:")
    }

    /// How many sockets it has open.
    #[cfg(target_os = "linux")]
    pub fn sockets(&self) -> usize {
        let files = std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().flatten();
        let targets = files.filter_map(|file| std::fs::read_link(file.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    }

    #[cfg(target_os = "linux")]
    fn memory_figure(&self, label: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let figure = status.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        figure.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024
    }
}

async fn each_line(pipe: impl AsyncRead + Unpin, take: impl Fn(String)) {
    let mut lines = BufReader::new(pipe).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        take(line);
    }
}

/// Cargo puts test programs in a folder beside the package's own programs.
pub(crate) fn own_program(name: &str) -> Command {
    Command::new(env::current_exe().unwrap().parent().unwrap().with_file_name(name))
}

fn real_cluster(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run tests/real-broker"))
}

impl Fixture {
    /// Starts a process that runs the stock handlers under `snippet` until a signal stops it.
    ///
    /// Its deliveries go to the journals of `recorder`, which several members may share.
    pub fn member(&self, recorder: &Recorder, snippet: &str, behaviour: Behaviour) -> Process {
        let mut command = own_program("member");
        command.arg(self.stock_settings(snippet).to_string());
        command.arg(serde_json::to_string(&behaviour).unwrap());
        let recorder = recorder.clone();
        Process::spawn(&mut command, move |event| {
            let journal = match event["event"].as_str() {
                Some("began") => &recorder.began,
                Some("done") => &recorder.done,
                Some("failed") => &recorder.failed,
                _ => return,
            };
            journal.push(Delivery::deserialize(&event["delivery"]).expect("a delivery"));
        })
    }

    /// Starts `tests/java-peer COMMAND` on this topic, and for `consume` in this group.
    pub fn java(&self, command: &str, options: &[&str]) -> Process {
        let mut arguments =
            vec![command, "--name-server", &self.name_server, "--topic", &self.topic];
        if command == "consume" {
            arguments.extend(["--group", &self.group]);
        }
        Process::java(&[&arguments, options].concat())
    }
}

/// Runs Apache's admin tool against the real cluster, and returns what it printed.
pub async fn mqadmin(arguments: &[&str]) -> String {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/cluster"));
    command.args(["mqadmin", &real_cluster("RMQA_TEST_CLUSTER")]).args(arguments);
    let output = within("mqadmin", command.kill_on_drop(true).output()).await.expect("a launcher");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "mqadmin {arguments:?}: {text}");
    text
}
