//! Queue locks. They belong to a client id, not to a connection.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::MessageQueue;

const LIFETIME: Duration = Duration::from_secs(60);

/// The locks by group. As on a real broker, neither the group nor the queue need exist.
#[derive(Default)]
pub struct Locks(BTreeMap<String, BTreeMap<MessageQueue, Lock>>);

struct Lock {
    holder: String,
    renewed: Instant,
}

impl Lock {
    fn is_live(&self, now: Instant) -> bool {
        now - self.renewed <= LIFETIME
    }
}

impl Locks {
    /// Takes or renews a lock, unless another client holds it.
    pub fn lock(&mut self, group: &str, queue: &MessageQueue, client: &str, now: Instant) -> bool {
        let locks = self.0.entry(group.to_owned()).or_default();
        let free = locks.get(queue).is_none_or(|lock| lock.holder == client || !lock.is_live(now));
        if free {
            locks.insert(queue.clone(), Lock { holder: client.to_owned(), renewed: now });
        }
        free
    }

    /// Renews those of the group's locks that `client` was the last to hold.
    pub fn renew(&mut self, group: &str, client: &str, now: Instant) {
        let locks = self.0.get_mut(group).into_iter().flat_map(BTreeMap::values_mut);
        locks.filter(|lock| lock.holder == client).for_each(|lock| lock.renewed = now);
    }

    /// Releases a lock if `client` holds it.
    pub fn unlock(&mut self, group: &str, queue: &MessageQueue, client: &str) {
        if let Some(locks) = self.0.get_mut(group)
            && locks.get(queue).is_some_and(|lock| lock.holder == client)
        {
            locks.remove(queue);
        }
    }

    /// Ends the locks of each client that `is_gone`.
    #[cfg(feature = "testing")]
    pub fn expire(&mut self, is_gone: impl Fn(&str) -> bool) {
        self.0.values_mut().for_each(|locks| locks.retain(|_, lock| !is_gone(&lock.holder)));
    }

    pub fn any_held_by(&self, group: &str, now: Instant) -> bool {
        self.0.get(group).is_some_and(|locks| locks.values().any(|lock| lock.is_live(now)))
    }
}
