//! Runs `rmqa`.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::process::own_program;
use crate::{Call, Fixture, Process, Relay, within};

const BROKER_CONFIG: i16 = 26;

/// What a run of `rmqa` gave.
#[derive(Debug)]
pub struct Ran {
    /// Its exit code.
    pub code: i32,
    /// Its standard output.
    pub out: String,
    /// Its standard error.
    pub errors: String,
}

impl Ran {
    /// The output of a run that must have succeeded.
    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    /// Each line of that as JSON.
    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// The command with these arguments, which are split at spaces.
pub fn rmqa_command(name_server: &str, arguments: &str) -> Command {
    let mut command = own_program("command");
    command.args(arguments.split(' '));
    command.env("NAMESRV_ADDR", name_server).kill_on_drop(true);
    command
}

/// Runs it with these arguments, which are split at spaces, and this input.
pub async fn rmqa(name_server: &str, arguments: &str, input: &[u8]) -> Ran {
    let mut command = rmqa_command(name_server, arguments);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).await.unwrap();
    let output = within(arguments, child.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        code: output.status.code().unwrap(),
        out: text(output.stdout),
        errors: text(output.stderr),
    }
}

/// Starts it, for a command that goes on until it is stopped.
pub fn spawn_rmqa(name_server: &str, arguments: &str) -> Process {
    Process::spawn(&mut rmqa_command(name_server, arguments), |_| {})
}

impl Fixture {
    /// Runs `rmqa` on this cluster, where `GROUP` and `TOPIC` stand for this fixture's.
    ///
    /// Like an operator, it goes past the proxy when the command fails and asks for that.
    pub async fn rmqa(&self, arguments: &str) -> Ran {
        let arguments = self.fill_in(arguments);
        let ran = rmqa(&self.name_server, &arguments, b"").await;
        match self.referee.has_proxy() && ran.errors.contains("name servers' address") {
            true => rmqa(&self.past_proxy().name_server, &arguments, b"").await,
            false => ran,
        }
    }

    /// Puts this fixture's names in place of `GROUP` and `TOPIC`.
    pub fn fill_in(&self, text: &str) -> String {
        text.replace("GROUP", &self.group).replace("TOPIC", &self.topic)
    }
}

impl Relay {
    /// Has the brokers list this value among their settings. It does not change what they do.
    pub fn show_setting(&self, name: &'static str, value: bool) {
        self.intercept(async move |call: Call| {
            let is_settings = call.frame.code == BROKER_CONFIG;
            let reply = call.forward().await?;
            if !is_settings {
                return Some(reply);
            }
            let text = reply.text();
            let others = Vec::from_iter(text.lines().filter(|line| !line.starts_with(name)));
            Some(reply.with_body(format!("{name}={value}\n{}", others.join("\n"))))
        });
    }
}
