//! Lets a call that no worker makes count as a call of a queue, so that a hand-over waits for it.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::time::sleep;

use super::shared::Shared;
use crate::flow::scheduler::{EpochId, Scheduler};

const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Counts as a running call of a queue, until it is dropped.
pub(crate) struct Turn {
    pool: Arc<Shared>,
    epoch: EpochId,
}

impl Turn {
    pub(super) fn new(pool: &Arc<Shared>, scheduler: &mut Scheduler, epoch: EpochId) -> Self {
        scheduler.begin_direct_call(epoch);
        Self { pool: pool.clone(), epoch }
    }

    /// Whether the queue's calls have been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.pool.state.lock().scheduler.has_ended(self.epoch)
    }

    pub async fn cancelled(&self) {
        while !self.is_cancelled() {
            sleep(CHECK_INTERVAL).await;
        }
    }
}

impl Clone for Turn {
    fn clone(&self) -> Self {
        Self::new(&self.pool, &mut self.pool.state.lock().scheduler, self.epoch)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let scheduler = &mut self.pool.state.lock().scheduler;
        scheduler.end_direct_call(self.epoch);
        scheduler.wakers.drain(..).for_each(Waker::wake);
        self.pool.quieted.notify_waiters();
    }
}
