//! What the inbox and the outbox of one database share.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use parking_lot::RwLock;
use rocketmq_actors::exactly_once::SendLimits;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::backend::{Backend, Dialect};
use crate::connections::Connections;

pub struct Store<DB: Backend> {
    pub connections: Connections<DB>,
    pub names: Names,
    pub retention: Duration,
    pub max_message_size: usize,
    /// Those of the app that it was last attached to.
    pub limits: RwLock<SendLimits>,
    /// It changes when this process has published. The value is when it last did so in a
    /// transaction whose commit it will not see.
    pub published: watch::Sender<Option<Instant>>,
}

/// The names of the tables and their indexes.
pub struct Names {
    /// Only letters, digits and `_`.
    pub prefix: String,
    pub dialect: Dialect,
}

impl Names {
    pub fn plain(&self, part: &str) -> String {
        format!("{}_{part}", self.prefix)
    }

    pub fn quoted(&self, part: &str) -> String {
        self.dialect.quoted(&self.plain(part))
    }

    pub fn inbox(&self) -> String {
        self.quoted("inbox")
    }

    /// Only PostgreSQL has it.
    pub fn inbox_function(&self) -> String {
        self.quoted("inbox_note")
    }

    pub fn outbox(&self) -> String {
        self.quoted("outbox")
    }
}

/// A number that no other writer will choose.
pub fn random_token() -> i64 {
    RandomState::new().hash_one(0).cast_signed()
}

pub fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}
