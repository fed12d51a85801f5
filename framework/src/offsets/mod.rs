//! Where a group's offsets are kept, and where a queue without one starts.

mod broker;
mod start;

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

pub(crate) use broker::BrokerStore;
pub(crate) use start::StartPositions;

use crate::{BoxError, MessageQueue};

/// Keeps, for each group and queue, the offset of the next message to handle.
///
/// A call that fails is made again later. A queue has at most one call in progress.
pub trait OffsetStore: Send + Sync + 'static {
    /// The stored offset. `None` must mean that there is none, never that it could not be read.
    fn load(
        &self,
        group: &str,
        queue: &MessageQueue,
    ) -> impl Future<Output = Result<Option<u64>, BoxError>> + Send;

    /// Replaces the stored offset. After a reset it may be lower than the last.
    fn save(
        &self,
        group: &str,
        queue: &MessageQueue,
        offset: u64,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Whether any of `queues`, which are those of one topic, has an offset.
    ///
    /// `start_from` applies only to a topic that has none.
    fn has_any(
        &self,
        group: &str,
        queues: &[MessageQueue],
    ) -> impl Future<Output = Result<bool, BoxError>> + Send {
        async move {
            any_of(join_all(queues.iter().map(|queue| self.load(group, queue))).await, |_| true)
        }
    }
}

/// Whether some loaded offset `counts`. A failure matters only if no other queue gives the answer.
fn any_of(
    loaded: Vec<Result<Option<u64>, BoxError>>,
    counts: impl Fn(u64) -> bool,
) -> Result<bool, BoxError> {
    let found = loaded.iter().flatten().flatten().any(|offset| counts(*offset));
    match loaded.into_iter().find_map(Result::err) {
        Some(error) if !found => Err(error),
        _ => Ok(found),
    }
}

type Pending<'a, T> = BoxFuture<'a, Result<T, BoxError>>;

/// An [`OffsetStore`] with its type erased.
pub(crate) trait AnyStore: Send + Sync {
    fn load<'a>(&'a self, group: &'a str, queue: &'a MessageQueue) -> Pending<'a, Option<u64>>;
    fn save<'a>(&'a self, group: &'a str, queue: &'a MessageQueue, offset: u64) -> Pending<'a, ()>;
    fn has_any<'a>(&'a self, group: &'a str, queues: &'a [MessageQueue]) -> Pending<'a, bool>;
}

impl<S: OffsetStore> AnyStore for S {
    fn load<'a>(&'a self, group: &'a str, queue: &'a MessageQueue) -> Pending<'a, Option<u64>> {
        OffsetStore::load(self, group, queue).boxed()
    }

    fn save<'a>(&'a self, group: &'a str, queue: &'a MessageQueue, offset: u64) -> Pending<'a, ()> {
        OffsetStore::save(self, group, queue, offset).boxed()
    }

    fn has_any<'a>(&'a self, group: &'a str, queues: &'a [MessageQueue]) -> Pending<'a, bool> {
        OffsetStore::has_any(self, group, queues).boxed()
    }
}

/// A group's store.
#[derive(Clone)]
pub(crate) struct Offsets {
    pub store: Arc<dyn AnyStore>,
    /// Operators reset offsets on the broker, so only there is another's write taken as a reset.
    pub on_broker: bool,
}
