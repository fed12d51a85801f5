//! A database as one app uses it: the inbox of its handlers, and the tasks of its outbox.

use std::sync::Arc;

use futures::future::{BoxFuture, join};
use rocketmq_actors::exactly_once::{
    Begun, Identity, Inbox, InboxArgument, Outbox, OutboxSender, SendLimits,
};
use rocketmq_actors::{App, BoxError, OutboxStatus};
use tokio::sync::Semaphore;

use crate::backend::Backend;
use crate::outbox::{Relay, Report, keep_watch};
use crate::store::Store;
use crate::tx::Lent;
use crate::{Tx, inbox};

/// No other crate can name it, so no app has the inbox without the outbox.
pub struct Attached<DB: Backend> {
    store: Arc<Store<DB>>,
    report: Arc<Report>,
}

impl<DB: Backend> Attached<DB> {
    pub(crate) fn add(store: Arc<Store<DB>>, app: App) -> App {
        let attached = Self { report: Report::new(store.names.plain("outbox")).into(), store };
        app.state(attached.clone()).outbox(attached)
    }
}

impl<DB: Backend> Clone for Attached<DB> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), report: self.report.clone() }
    }
}

impl<DB: Backend> InboxArgument for Tx<DB> {
    type Inbox = Attached<DB>;

    const HOW_TO_ADD: &'static str = "give the app that database with `Database::attach`";
}

impl<DB: Backend> Inbox for Attached<DB> {
    type Argument = Tx<DB>;
    type Transaction = Lent<DB>;

    fn permits(&self) -> Arc<Semaphore> {
        self.store.connections.calls.clone()
    }

    async fn begin(
        &self,
        group: &str,
        handler: &str,
        messages: &[Identity<'_>],
    ) -> Result<Begun<Self>, BoxError> {
        let mut transaction = self.store.connections.begin_patiently().await?;
        let is_repeat =
            inbox::note(&self.store, &mut transaction, (group, handler), messages).await?;
        let (argument, transaction) = Tx::lend(self.store.clone(), transaction);
        Ok(Begun { argument, transaction, is_repeat })
    }

    async fn commit(&self, transaction: Lent<DB>) -> Result<(), BoxError> {
        Ok(transaction.commit().await?)
    }
}

impl<DB: Backend> Outbox for Attached<DB> {
    fn set_limits(&self, limits: SendLimits) {
        *self.store.limits.write() = limits;
    }

    fn run(&self, sender: OutboxSender, stop: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
        let Self { store, report } = self.clone();
        Box::pin(async move {
            tokio::select! {
                () = Relay::new(&store, sender, &report).run(stop) => {}
                _ = join(keep_watch(&store, &report), inbox::keep_removing_old_rows(&store)) => {}
            }
            if let OutboxStatus { name, reason: Some(reason), .. } = report.status() {
                tracing::warn!(table = name, reason, "the outbox stops, and may leave messages");
            }
        })
    }

    fn status(&self) -> OutboxStatus {
        self.report.status()
    }
}
