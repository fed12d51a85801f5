//! A transaction that is lent to the user's code, and that comes back to be committed.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rocketmq_actors::Outgoing;
use tokio::sync::oneshot;

use crate::backend::Backend;
use crate::connections::Transaction;
use crate::store::Store;
use crate::{PublishError, outbox};

/// A handler argument: a transaction that commits if the handler succeeds, and else rolls back.
///
/// Its first write notes the message in the inbox, so a repeat does not reach the handler. It
/// derefs to sqlx's connection: run statements on `&mut *tx`. Outside a handler,
/// [`Database::transaction`](crate::Database::transaction) gives one.
pub struct Tx<DB: Backend> {
    store: Arc<Store<DB>>,
    /// `None` only while it is dropped.
    lent: Option<(Transaction<DB>, oneshot::Sender<Returned<DB>>)>,
    has_published: bool,
}

/// The transaction, and whether it has published.
type Returned<DB> = (Transaction<DB>, bool);

impl<DB: Backend> Tx<DB> {
    pub(crate) fn lend(store: Arc<Store<DB>>, transaction: Transaction<DB>) -> (Self, Lent<DB>) {
        let (sender, returned) = oneshot::channel();
        let lent = Lent { store: store.clone(), returned };
        (Self { store, lent: Some((transaction, sender)), has_published: false }, lent)
    }

    /// Puts `message` in the outbox, to be sent after the commit. Gives the id that it will have.
    ///
    /// Messages with one topic and [order key](Outgoing::order_key) are sent in the order in which
    /// they were published. Across transactions, that needs a lock which both take before this call.
    ///
    /// # Errors
    ///
    /// If no broker would take the message, or the database fails.
    pub async fn publish(&mut self, message: Outgoing) -> Result<String, PublishError> {
        Ok(self.publish_all([message]).await?.swap_remove(0))
    }

    /// Like [`publish`](Self::publish), with one statement for many messages.
    ///
    /// # Errors
    ///
    /// If any of them is invalid, none is published.
    pub fn publish_all<M: IntoIterator<Item = Outgoing>>(
        &mut self,
        messages: M,
    ) -> impl Future<Output = Result<Vec<String>, PublishError>> + Send + use<'_, DB, M> {
        let (store, messages) = (self.store.clone(), Vec::from_iter(messages));
        self.has_published |= !messages.is_empty();
        async move { outbox::publish(&store, self, messages).await }
    }
}

impl<DB: Backend> Deref for Tx<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.lent.as_ref().expect("only its drop takes it").0
    }
}

impl<DB: Backend> DerefMut for Tx<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.lent.as_mut().expect("only its drop takes it").0
    }
}

impl<DB: Backend> Drop for Tx<DB> {
    fn drop(&mut self) {
        // A task of the handler may panic midway without the handler noticing.
        if let Some((transaction, sender)) = self.lent.take().filter(|_| !std::thread::panicking())
        {
            // If the call was cancelled, this drops the transaction, which rolls back.
            drop(sender.send((transaction, self.has_published)));
        }
    }
}

impl<DB: Backend> fmt::Debug for Tx<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}

/// The other end of a [`Tx`]. Dropping it rolls back.
pub struct Lent<DB: Backend> {
    store: Arc<Store<DB>>,
    returned: oneshot::Receiver<Returned<DB>>,
}

impl<DB: Backend> Lent<DB> {
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let (transaction, has_published) = self.returned.try_recv().map_err(|_| {
            let text = "the `Tx` is still in use, or its task has panicked; await all work on it \
                        before returning";
            sqlx::Error::InvalidArgument(text.to_owned())
        })?;
        self.store.connections.commit(transaction).await?;
        if has_published {
            self.store.published.send_modify(|_| ());
        }
        Ok(())
    }
}
