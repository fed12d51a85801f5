//! Skips messages that a handler has already finished.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Middleware, Next};
use crate::{BoxError, Message, Outcome};

/// What a key takes in [`RecentKeys`] beside its text.
const KEY_OVERHEAD: usize = 80;

/// Remembers the keys of finished messages for [`Deduplicate`].
pub trait SeenStore: Send + Sync + 'static {
    /// Whether `key` was inserted. After an error the message is retried.
    fn contains(&self, key: &str) -> impl Future<Output = Result<bool, BoxError>> + Send;

    /// Notes that the message with `key` is done. An error is logged, and the message stays done.
    fn insert(&self, key: &str) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// A [`SeenStore`] in this process's memory. When it is full, it forgets the oldest key.
pub struct RecentKeys {
    limit: usize,
    keys: Mutex<Keys>,
}

#[derive(Default)]
struct Keys {
    set: HashSet<Arc<str>>,
    oldest_first: VecDeque<Arc<str>>,
    bytes: usize,
}

impl RecentKeys {
    /// A store that takes about this many bytes at most. A message's id takes some 150.
    pub fn with_memory(bytes: usize) -> Self {
        Self { limit: bytes, keys: Mutex::default() }
    }
}

impl SeenStore for RecentKeys {
    async fn contains(&self, key: &str) -> Result<bool, BoxError> {
        Ok(self.keys.lock().set.contains(key))
    }

    async fn insert(&self, key: &str) -> Result<(), BoxError> {
        let (key, mut keys) = (Arc::<str>::from(key), self.keys.lock());
        if keys.set.insert(key.clone()) {
            keys.bytes += key.len() + KEY_OVERHEAD;
            keys.oldest_first.push_back(key);
        }
        while keys.bytes > self.limit
            && let Some(oldest) = keys.oldest_first.pop_front()
        {
            keys.bytes -= oldest.len() + KEY_OVERHEAD;
            keys.set.remove(&oldest);
        }
        Ok(())
    }
}

impl fmt::Debug for RecentKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecentKeys").field("limit", &self.limit).finish_non_exhaustive()
    }
}

type KeyOf = Box<dyn Fn(&Message) -> Option<&str> + Send + Sync>;

/// Middleware that finishes a message without a call if the same handler of the same group has
/// already finished one of that topic and key.
///
/// A key is stored only after all middleware has given [`Outcome::Done`], so a crash can repeat a
/// message but never lose one. A copy that comes while the first is still running in this process
/// is retried later.
///
/// ```
/// use rocketmq_actors::middleware::{Deduplicate, RecentKeys};
///
/// # fn add(app: rocketmq_actors::App) -> rocketmq_actors::App {
/// app.middleware(Deduplicate::by_id(RecentKeys::with_memory(16 << 20)))
/// # }
/// ```
pub struct Deduplicate<S> {
    store: Arc<S>,
    key_of: KeyOf,
    /// Two messages with one key and different bodies are both handled.
    with_body: bool,
    running: Arc<Mutex<HashSet<String>>>,
}

impl<S: SeenStore> Deduplicate<S> {
    /// By [`Message::id`], which a redelivery and a producer's own retry both keep, and by
    /// the body's checksum, since Java's retries on 4.9 give all the messages of a batch one id.
    pub fn by_id(store: S) -> Self {
        Self { with_body: true, ..Self::by(store, |message| Some(message.id())) }
    }

    /// By the first of [`Message::keys`]. Use it only where that names one event, not one entity.
    pub fn by_key(store: S) -> Self {
        Self::by(store, |message| message.keys().next())
    }

    /// By any part of the message. One for which `key_of` gives `None` is always handled.
    pub fn by(store: S, key_of: impl Fn(&Message) -> Option<&str> + Send + Sync + 'static) -> Self {
        Self {
            store: store.into(),
            key_of: Box::new(key_of),
            with_body: false,
            running: Arc::default(),
        }
    }
}

impl<S: SeenStore> Middleware for Deduplicate<S> {
    const HAS_EPILOGUE: bool = true;

    async fn call(&self, message: Message, next: Next) -> Outcome {
        let Some(key) = (self.key_of)(&message) else { return next.run().await };
        let group = next.group().to_owned();
        // Only the last part can hold a slash.
        let mut key = format!("{group}/{}/{}/{key}", next.handler(), message.topic());
        if self.with_body {
            key += &format!("#{:08x}", crc32fast::hash(message.body()));
        }
        let epilogues = next.epilogues();
        epilogues.iter().for_each(|it| it.remove(&message, &key));
        if !self.running.lock().insert(key.clone()) {
            return next.fail("a duplicate of it is running");
        }
        let running = Running { all: self.running.clone(), key: key.clone() };
        match self.store.contains(&key).await {
            Ok(false) => {}
            Ok(true) => {
                tracing::debug!(group, id = message.id(), "skipped a duplicate");
                return Outcome::Done;
            }
            Err(error) => {
                return next.fail(format_args!("cannot tell whether it is a duplicate: {error}"));
            }
        }
        let outcome = next.run().await;
        if outcome == Outcome::Done {
            let (store, id) = (self.store.clone(), message.id().to_owned());
            let remember = async move {
                if let Err(error) = store.insert(&running.key).await {
                    let what = "cannot note a message as done, so a duplicate would be handled";
                    tracing::warn!(group, id, reason = error.to_string(), "{what}");
                }
                drop(running);
            };
            match epilogues {
                Some(epilogues) => epilogues.add(&message, &key, Box::pin(remember)),
                // A user's own middleware has called this one.
                None => remember.await,
            }
        }
        outcome
    }
}

impl<S> fmt::Debug for Deduplicate<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deduplicate").finish_non_exhaustive()
    }
}

/// Frees the key however the call ends.
struct Running {
    all: Arc<Mutex<HashSet<String>>>,
    key: String,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.all.lock().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn recent_keys_forget_the_oldest_to_stay_within_their_memory() {
        let store = RecentKeys::with_memory(3 * (KEY_OVERHEAD + 1));
        for key in ["a", "b", "b", "c", "d"] {
            store.insert(key).await.unwrap();
        }
        for (key, kept) in [("a", false), ("b", true), ("c", true), ("d", true)] {
            assert_eq!(store.contains(key).await.unwrap(), kept, "{key}");
        }
    }
}
