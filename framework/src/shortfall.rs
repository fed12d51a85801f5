//! What a drain has left undone.

use std::fmt;

use crate::MessageQueue;

/// One thing that a drain has left undone. `Display` says where, what and why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shortfall {
    pub(crate) group: Option<String>,
    pub(crate) queue: Option<MessageQueue>,
    pub(crate) kind: ShortfallKind,
    pub(crate) text: String,
}

/// Why a drain has left something undone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ShortfallKind {
    /// The `drain_timeout` ran out, or a second SIGINT cut the drain short.
    TimedOut,
    /// An offset, a reset or the record of the gaps was not stored.
    NotStored,
    /// The queue's lock was lost first.
    LockLost,
    /// An actor failed, or the handlers' runtime had shut down.
    Failed,
}

impl Shortfall {
    /// The group's name, with any namespace, unless it is about the whole app.
    pub fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    /// The queue, unless it is about the whole group.
    pub fn queue(&self) -> Option<&MessageQueue> {
        self.queue.as_ref()
    }

    /// Why it happened.
    pub fn kind(&self) -> ShortfallKind {
        self.kind
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.group.iter().try_for_each(|group| write!(f, "group {group}: "))?;
        self.queue.iter().try_for_each(|queue| write!(f, "{queue}: "))?;
        f.write_str(&self.text)
    }
}
