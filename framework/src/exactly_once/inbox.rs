//! A database that notes each handled message in the handler's own transaction.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::Identity;
use crate::BoxError;

/// A handler argument that is a transaction, alone or beside a [`Batch`](crate::Batch).
pub trait InboxArgument: Sized + Send + 'static {
    /// The state that makes it.
    type Inbox: Inbox<Argument = Self>;

    /// What to do if the app lacks that state. It ends an error at start.
    const HOW_TO_ADD: &'static str;
}

/// Begins and commits the transaction of each call. It is one of the app's states.
pub trait Inbox: Send + Sync + 'static {
    /// What the handler is given.
    type Argument: Send + 'static;
    /// What the framework keeps meanwhile. Dropping it must roll back.
    type Transaction: Send + 'static;

    /// Each call takes a permit first. Its timeout begins only then.
    fn permits(&self) -> Arc<Semaphore>;

    /// Begins a transaction, and notes the messages in it. No two of them are equal.
    ///
    /// If another transaction has noted one of them and is still open, it waits for that one's end.
    fn begin(
        &self,
        group: &str,
        handler: &str,
        messages: &[Identity<'_>],
    ) -> impl Future<Output = Result<Begun<Self>, BoxError>> + Send;

    /// Commits, after the handler has succeeded. After an error the messages are retried.
    fn commit(
        &self,
        transaction: Self::Transaction,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// A transaction that has noted its messages.
pub struct Begun<I: Inbox + ?Sized> {
    /// For the handler.
    pub argument: I::Argument,
    /// For [`Inbox::commit`].
    pub transaction: I::Transaction,
    /// For each message, whether a committed transaction had noted it before.
    pub is_repeat: Vec<bool>,
}
