//! Why an app did not start, did not obey, or did not stop cleanly.
//!
//! `main` prints a returned error with `Debug`, so that gives the same text as `Display`.

use std::{fmt, io};

use crate::{BoxError, ConfigError, MessageQueue, RequestError, Shortfall, ShortfallKind};

/// Why an app did not start.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The settings, the handlers and the state do not fit together.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The cluster cannot be reached, or refuses this client.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// A broadcasting group's offset file is in use or not understood, or its import failed.
    #[error("{0}")]
    OffsetFile(#[source] BoxError),
    /// The server lacks what a handler needs.
    #[error("{0}")]
    Unsupported(String),
    /// A thread, a runtime, a port or a signal handler could not be had.
    #[error("cannot start: {0}")]
    System(#[source] io::Error),
}

/// A drain that left something undone. No message is lost by that, but some will come again.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("the drain was not complete:\n  {}", Vec::from_iter(.0.iter().map(Shortfall::to_string)).join("\n  "))]
pub struct DrainError(Vec<Shortfall>);

/// Why [`App::run`](crate::App::run) failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// The app did not start.
    #[error(transparent)]
    Start(#[from] StartError),
    /// The app ran, but did not stop cleanly.
    #[error(transparent)]
    Drain(#[from] DrainError),
}

/// Why a running app or stream did not do what it was asked.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// It has stopped.
    #[error("the consumer has stopped")]
    Stopped,
    /// There is no such group, topic, queue or offset here. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// The new settings have a mistake. Nothing was changed.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A server failed or refused.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// The group has left, but some messages will come again.
    #[error(transparent)]
    Drain(#[from] DrainError),
    /// These queues were lost, or their store failed. Commits of those that remain are tried again.
    #[error(
        "the offsets of {} are not stored, so their messages may come again; the status says why",
        .0.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    )]
    NotCommitted(Vec<MessageQueue>),
}

impl DrainError {
    /// What was left undone. There is at least one.
    pub fn shortfalls(&self) -> &[Shortfall] {
        &self.0
    }

    /// Whether any of it is because the drain ran out of time.
    pub fn is_timeout(&self) -> bool {
        self.0.iter().any(|shortfall| shortfall.kind() == ShortfallKind::TimedOut)
    }

    pub(super) fn thread_ended() -> Self {
        let text = "the actors' thread ended before the drain".to_owned();
        Self(vec![Shortfall { group: None, queue: None, kind: ShortfallKind::Failed, text }])
    }

    pub(super) fn unless_empty(shortfalls: Vec<Shortfall>) -> Result<(), Self> {
        if shortfalls.is_empty() { Ok(()) } else { Err(Self(shortfalls)) }
    }
}

macro_rules! debug_as_display {
    ($($error:ty),+) => {$(
        impl fmt::Debug for $error {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )+};
}

debug_as_display!(StartError, DrainError, RunError, ControlError);
