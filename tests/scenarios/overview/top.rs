//! `rmqa top`, on a pseudo-terminal.

use std::process::ExitStatus;

use harness::{Call, Fixture, Gate, Signal, rmqa_command, stop, within};
use nix::sys::signal::kill;
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;
use pty_process::{Command, Pty, Size};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::time::timeout;

use super::blocked;

struct Terminal {
    pty: Pty,
    child: Child,
    parser: vt100::Parser,
}

impl Terminal {
    fn run(fixture: &Fixture, arguments: &str) -> Self {
        let (pty, pts) = pty_process::open().unwrap();
        pty.resize(Size::new(24, 80)).unwrap();
        let piped = rmqa_command(&fixture.name_server, &fixture.fill_in(arguments));
        let command = Command::new(piped.as_std().get_program()).args(piped.as_std().get_args());
        let command = command.env("NAMESRV_ADDR", &fixture.name_server).kill_on_drop(true);
        Self { child: command.spawn(pts).unwrap(), pty, parser: vt100::Parser::default() }
    }

    /// False once the command has closed the terminal.
    async fn read(&mut self) -> bool {
        let mut bytes = [0; 4096];
        let length = self.pty.read(&mut bytes).await.unwrap_or(0);
        self.parser.process(&bytes[..length]);
        length > 0
    }

    async fn until(&mut self, text: &str) -> String {
        let read =
            async { while !self.parser.screen().contents().contains(text) && self.read().await {} };
        let _ = timeout(harness::DEADLINE, read).await;
        let screen = self.parser.screen().contents();
        assert!(screen.contains(text), "no {text:?} in:\n{screen}");
        screen
    }

    async fn press(&mut self, keys: &str) {
        self.pty.write_all(keys.as_bytes()).await.unwrap();
    }

    fn resize(&mut self, rows: u16, columns: u16) {
        self.parser.screen_mut().set_size(rows.try_into().unwrap(), columns.try_into().unwrap());
        self.pty.resize(Size::new(rows, columns)).unwrap();
    }

    /// Waits for the end, which must leave the terminal as it was.
    async fn exit(mut self) -> ExitStatus {
        within("the end", async { while self.read().await {} }).await;
        let screen = self.parser.screen();
        assert!(!screen.alternate_screen() && !screen.hide_cursor());
        let flags = tcgetattr(&self.pty).unwrap().local_flags;
        assert!(flags.contains(LocalFlags::ECHO | LocalFlags::ICANON));
        self.child.wait().await.unwrap()
    }
}

#[tokio::test]
async fn top_shows_the_groups_and_on_enter_one_of_them_with_its_text_escaped() {
    let fixture = Fixture::new(2).await;
    let app = blocked(&fixture, "\u{1b}[2Jwiped").await;
    let mut top = Terminal::run(&fixture, "top GROUP --interval 100ms");
    top.until("2 queues blocked").await;
    top.until("[2Jwiped").await;
    top.until("▁▁").await;
    top.press("\r").await;
    top.until("broker-a/1").await;
    top.until("MEMBER ").await;

    top.resize(3, 12);
    top.until("↑↓ scroll").await;
    top.resize(40, 120);
    top.until("Esc back").await;
    top.press("j\u{1b}[6~").await;
    top.press("\u{1b}[D").await;
    top.until("Enter").await;
    top.press("q").await;
    assert!(top.exit().await.success());
    stop(app).await;
}

#[tokio::test]
async fn top_obeys_keys_and_signals_while_no_broker_answers() {
    let fixture = Fixture::new(1).await;
    let app = blocked(&fixture, "no").await;
    let (fixture, relay) = fixture.relayed().await;
    relay.intercept(async |call: Call| {
        if call.server != harness::NAME_SERVER {
            Gate::default().pass().await;
        }
        call.forward().await
    });
    for signal in [None, Some(Signal::SIGTERM), Some(Signal::SIGINT), Some(Signal::SIGHUP)] {
        let mut top = Terminal::run(&fixture, "top GROUP");
        top.until("asking").await;
        top.press("\r").await;
        top.until("Esc").await;
        match signal {
            Some(signal) => kill(Pid::from_raw(top.child.id().unwrap() as i32), signal).unwrap(),
            None => top.press("\u{3}").await,
        }
        assert!(top.exit().await.success());
    }
    stop(app).await;
}
