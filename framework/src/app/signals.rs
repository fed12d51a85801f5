//! The signals that ask a process to stop.

use std::io;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Interrupt,
    Terminate,
}

pub struct Signals {
    #[cfg(unix)]
    streams: (tokio::signal::unix::Signal, tokio::signal::unix::Signal),
    #[cfg(windows)]
    streams: (tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlShutdown),
}

impl Signals {
    /// From now on the signals are kept for [`Self::next`], and no longer end the process.
    pub fn listen() -> io::Result<Self> {
        #[cfg(unix)]
        let streams = {
            use tokio::signal::unix::{SignalKind, signal};
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
        };
        #[cfg(windows)]
        let streams = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_shutdown()?);
        Ok(Self { streams })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            biased;
            _ = self.streams.0.recv() => Signal::Interrupt,
            _ = self.streams.1.recv() => Signal::Terminate,
        }
    }
}
