//! A group's messages as a stream.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use futures::Stream;
use parking_lot::Mutex;

use crate::actors::Scope;
use crate::outcome::Verdict;
use crate::workers::StreamReader;
use crate::{
    AppHandle, ControlError, DrainError, Message, MessageQueue, Outcome, Position, Status,
};

const DONE: Verdict = Verdict::Returned(Outcome::Done);

/// Marks a [`MessageStream`] that finishes a message when the next one is asked for.
#[derive(Debug)]
pub enum Automatic {}

/// Marks a [`MessageStream`] that leaves it to you to finish messages.
#[derive(Debug)]
pub enum Explicit {}

/// The messages of a member's queues, each queue's in order.
///
/// By default it finishes a message when the [next](Self::next) one is asked for. That form is no
/// [`Stream`], because an adaptor that reads ahead would finish messages that are still being
/// handled. With [`explicit_commit`](super::StreamBuilder::explicit_commit) it is a `Stream`.
///
/// Failures of the cluster are retried, logged and shown in the [`status`](Self::status), so it
/// yields no errors. End it with `close`. Dropping it leaves the group too, but
/// whatever it has yielded and not finished comes again.
///
/// ```no_run
/// use futures::StreamExt;
/// use rocketmq_actors::pull::{Filter, PullClient};
///
/// # async fn example(client: PullClient) -> Result<(), rocketmq_actors::BoxError> {
/// let audit = client.stream("audit").subscribe("orders", Filter::all());
/// let mut orders = audit.explicit_commit().start().await?;
/// if let Some(message) = orders.next().await {
///     println!("{}", message.id());
///     orders.commit().await?;
/// }
/// orders.close().await?;
/// # Ok(()) }
/// ```
#[must_use = "dropping a stream leaves its group"]
pub struct MessageStream<Commit = Automatic> {
    reader: Arc<Mutex<StreamReader>>,
    handle: AppHandle,
    group: String,
    commit: PhantomData<fn() -> Commit>,
}

/// Finishes the messages of an explicit [`MessageStream`] one by one. Cloning it is cheap.
///
/// ```no_run
/// use futures::StreamExt;
/// use rocketmq_actors::pull::{Explicit, MessageStream};
///
/// # async fn store(_: &rocketmq_actors::Message) {}
/// # async fn example(mut orders: MessageStream<Explicit>) {
/// let finisher = orders.finisher();
/// let handle = async |message| {
///     store(&message).await;
///     finisher.finish(&message);
/// };
/// orders.by_ref().for_each_concurrent(10, handle).await;
/// # }
/// ```
#[derive(Clone)]
pub struct Finisher(Weak<Mutex<StreamReader>>);

impl Finisher {
    /// Finishes a message that the stream has yielded. The stored offset passes it once all before
    /// it in its queue are finished too.
    ///
    /// It does nothing for a message that is finished already, or after the stream has ended.
    pub fn finish(&self, message: &Message) {
        if let Some(reader) = self.0.upgrade() {
            reader.lock().settle_one(message, &DONE);
        }
    }
}

impl MessageStream<Automatic> {
    /// Finishes the last message, and waits for the next. `None` once the group has ended.
    ///
    /// Dropping the future loses no message, so it can be a branch of `select!`.
    #[expect(clippy::should_implement_trait, reason = "it stands in for `StreamExt::next`")]
    pub fn next(&mut self) -> impl Future<Output = Option<Message>> + Send + Unpin {
        poll_fn(|cx| {
            let mut reader = self.reader.lock();
            reader.settle(&DONE);
            reader.poll_next(cx)
        })
    }

    /// Finishes the last message, stores the offsets and leaves the group.
    pub async fn close(self) -> Result<(), DrainError> {
        self.reader.lock().settle(&DONE);
        self.leave().await
    }
}

impl MessageStream<Explicit> {
    /// A handle that finishes single messages, also while an adaptor borrows the stream.
    pub fn finisher(&self) -> Finisher {
        Finisher(Arc::downgrade(&self.reader))
    }

    /// Stores the offsets and leaves the group. What is not finished comes again.
    pub async fn close(self) -> Result<(), DrainError> {
        self.leave().await
    }
}

impl<Commit> MessageStream<Commit> {
    pub(super) fn new(reader: StreamReader, handle: AppHandle, group: String) -> Self {
        Self { reader: Arc::new(Mutex::new(reader)), handle, group, commit: PhantomData }
    }

    /// Finishes every message that has been yielded, and waits until the offsets are stored.
    ///
    /// So call it only when all of those have been handled. Otherwise use a [`Finisher`].
    pub async fn commit(&mut self) -> Result<(), ControlError> {
        let (group, mut lost) = (self.group.clone(), self.reader.lock().cancelled());
        self.reader.lock().settle(&DONE);
        let commit = self.handle.ask(async move |app| {
            let commits = app.group(&group)?.commit().await;
            commits.iter().for_each(|(queue, _)| _ = lost.remove(queue));
            let failed = commits.into_iter().filter(|(_, is_stored)| !is_stored);
            Ok(Vec::from_iter(failed.map(|(queue, _)| queue).chain(lost)))
        });
        let failed = commit.await?;
        if failed.is_empty() { Ok(()) } else { Err(ControlError::NotCommitted(failed)) }
    }

    /// Moves a queue, and gives its new offset, which is stored without a commit.
    ///
    /// The queue's next message comes from there. Moving on skips messages for good.
    pub async fn seek(
        &self,
        queue: &MessageQueue,
        position: Position,
    ) -> Result<u64, ControlError> {
        self.handle.seek_queue(&self.group, queue, position).await
    }

    /// Yields no more of `queue` until it is resumed.
    pub async fn pause(&self, queue: &MessageQueue) -> Result<(), ControlError> {
        self.handle.set_paused(&self.group, Scope::Queue(queue.clone()), true).await
    }

    /// Undoes [`pause`](Self::pause).
    pub async fn resume(&self, queue: &MessageQueue) -> Result<(), ControlError> {
        self.handle.set_paused(&self.group, Scope::Queue(queue.clone()), false).await
    }

    /// The member's health, its queues, and how far each has come.
    pub async fn status(&self) -> Status {
        self.handle.status().await
    }

    async fn leave(self) -> Result<(), DrainError> {
        let handle = self.handle.clone();
        drop(self);
        handle.shutdown().await
    }
}

impl Stream for MessageStream<Explicit> {
    type Item = Message;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Message>> {
        self.reader.lock().poll_next(cx)
    }
}

impl<Commit> Drop for MessageStream<Commit> {
    /// Nobody takes calls any more, so the drain must not wait for any.
    fn drop(&mut self) {
        drop(self.handle.set_paused(&self.group, Scope::Group, true));
    }
}

impl fmt::Debug for Finisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finisher").finish_non_exhaustive()
    }
}

impl<Commit> fmt::Debug for MessageStream<Commit> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageStream").field("group", &self.group).finish_non_exhaustive()
    }
}
