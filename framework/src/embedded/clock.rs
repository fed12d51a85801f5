//! Time as the servers see it: tokio's clock, tied once to the wall clock.

use std::time::SystemTime;

use tokio::time::Instant;

use crate::client::epoch_millis;

/// One moment, as an instant for waits and as epoch milliseconds for the wire.
#[derive(Debug, Clone, Copy)]
pub(super) struct Now {
    pub instant: Instant,
    pub millis: i64,
}

/// A wall clock that pauses and jumps with tokio's.
#[derive(Debug, Clone, Copy)]
pub(super) struct Clock {
    started: Instant,
    origin: SystemTime,
}

impl Clock {
    pub fn starting_at(origin: SystemTime) -> Self {
        Self { started: Instant::now(), origin }
    }

    pub fn now(&self) -> Now {
        let instant = Instant::now();
        Now { instant, millis: epoch_millis(self.origin + (instant - self.started)) }
    }
}
