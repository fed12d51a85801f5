//! Takes the terminal over, and gives it back however the command ends.

use std::io::{self, IsTerminal};

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::{DefaultTerminal, Frame};
use tokio::sync::mpsc;

pub struct Terminal {
    screen: DefaultTerminal,
    inputs: mpsc::UnboundedReceiver<io::Result<Input>>,
}

pub enum Input {
    Quit,
    Key(KeyCode),
    /// Such as a new size, which needs only a redraw.
    Other,
}

impl Terminal {
    pub fn exists() -> bool {
        io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
    }

    pub fn enter() -> io::Result<Self> {
        let (sender, inputs) = mpsc::unbounded_channel();
        #[cfg(unix)]
        quit_on_signals(&sender)?;
        // This also sets a panic hook that restores the terminal.
        let screen = ratatui::try_init().inspect_err(|_| drop(ratatui::try_restore()))?;
        // A read cannot be cancelled, and the runtime would wait for one of its own threads.
        std::thread::spawn(move || while sender.send(event::read().map(Input::from)).is_ok() {});
        Ok(Self { screen, inputs })
    }

    pub fn draw(&mut self, render: impl FnOnce(&mut Frame<'_>)) -> io::Result<()> {
        self.screen.draw(render).map(drop)
    }

    pub async fn input(&mut self) -> io::Result<Input> {
        self.inputs.recv().await.unwrap_or(Ok(Input::Quit))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = ratatui::try_restore();
    }
}

impl From<Event> for Input {
    fn from(event: Event) -> Self {
        let Some(key) = event.as_key_press_event() else { return Self::Other };
        match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Char('q'), _) | (KeyCode::Char('c' | 'd'), true) => Self::Quit,
            (code, _) => Self::Key(code),
        }
    }
}

/// These would otherwise end the process with the terminal still raw.
#[cfg(unix)]
fn quit_on_signals(sender: &mpsc::UnboundedSender<io::Result<Input>>) -> io::Result<()> {
    use tokio::signal::unix::{SignalKind as Kind, signal};

    for kind in [Kind::interrupt(), Kind::terminate(), Kind::hangup(), Kind::quit()] {
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move { signals.recv().await.map(|()| sender.send(Ok(Input::Quit))) });
    }
    Ok(())
}
