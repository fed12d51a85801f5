//! The app's outboxes: how they are added, and how they run beside its groups.

use std::any::TypeId;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::App;
use crate::config::Problem;
use crate::exactly_once::{Outbox, OutboxSender, SendLimits};
use crate::{OutboxStatus, Status};

/// What is not sent by then stays in its table, for another process or the next start.
const LAST_SENDS: Duration = Duration::from_secs(3);

impl App {
    /// Runs `outbox` with the app, which then needs no group. `Database::attach` of
    /// `rocketmq-actors-sqlx` calls it.
    pub fn outbox<O: Outbox>(mut self, outbox: O) -> Self {
        outbox.set_limits(SendLimits::of(&self.config));
        self.outboxes.push((TypeId::of::<O>(), Arc::new(outbox)));
        self
    }

    /// States are found by type, so handlers would silently get only the later one.
    pub(super) fn repeated_outbox(&self) -> Option<Problem> {
        let mut kinds = Vec::from_iter(self.outboxes.iter().map(|(kind, _)| kind));
        kinds.sort();
        let text = "two databases of one kind are attached; attach one, or give each its own app";
        kinds
            .windows(2)
            .any(|pair| pair[0] == pair[1])
            .then(|| Problem::new("Database::attach", text))
    }
}

/// Dropping it cancels the outbox at once.
pub(super) struct RunningOutbox {
    outbox: Arc<dyn Outbox>,
    task: AbortOnDropHandle<()>,
    stop: CancellationToken,
    ended: CancellationToken,
}

impl RunningOutbox {
    pub fn start(outbox: Arc<dyn Outbox>, sender: OutboxSender, runtime: &Handle) -> Self {
        let (stop, ended) = (CancellationToken::new(), CancellationToken::new());
        let running = outbox.run(sender, stop.clone().cancelled_owned().boxed());
        let end = ended.clone().drop_guard();
        let task = AbortOnDropHandle::new(runtime.spawn(running.map(|()| drop(end))));
        Self { outbox, task, stop, ended }
    }

    pub async fn stop(&self) {
        self.stop.cancel();
        if timeout(LAST_SENDS, self.ended.cancelled()).await.is_err() {
            self.task.abort();
        }
    }

    pub fn warning(&self) -> Option<String> {
        let OutboxStatus { name, reason, .. } = self.outbox.status();
        Some(format!("outbox {name}: {}", reason?))
    }

    pub fn add_to(&self, status: &mut Status) {
        let own = self.outbox.status();
        if self.ended.is_cancelled() && !self.stop.is_cancelled() {
            status.live = false;
            status.problems.push(format!("outbox {}: its task has ended", own.name));
        }
        status.outboxes.push(own);
    }
}
