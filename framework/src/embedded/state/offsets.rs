//! How far each group has consumed each queue.

use std::collections::BTreeMap;

use super::QueueKey;

/// The stored offsets by group and queue.
#[derive(Default)]
pub struct Offsets(BTreeMap<String, BTreeMap<QueueKey, Progress>>);

#[derive(Default)]
struct Progress {
    committed: Option<i64>,
    /// What a restart would find.
    flushed: Option<i64>,
    /// Where the last pull ended. Only statistics show it.
    pulled: i64,
    /// The target of a reset that no pull has reported yet.
    reset: Option<i64>,
}

impl Offsets {
    pub fn committed(&self, group: &str, queue: &QueueKey) -> Option<i64> {
        self.get(group, queue)?.committed
    }

    pub fn pulled(&self, group: &str, queue: &QueueKey) -> i64 {
        self.get(group, queue).map_or(0, |progress| progress.pulled)
    }

    /// Overwrites the offset, backwards too, unless a reset is waiting to be reported.
    pub fn commit(&mut self, group: &str, queue: &QueueKey, offset: i64) {
        let progress = self.entry(group, queue);
        if progress.reset.is_none() {
            progress.committed = Some(offset);
        }
    }

    pub fn record_pull(&mut self, group: &str, queue: &QueueKey, next: i64) {
        self.entry(group, queue).pulled = next;
    }

    /// Stores the offset and leaves a marker for the next pull.
    pub fn reset(&mut self, group: &str, queue: &QueueKey, offset: i64) {
        let progress = self.entry(group, queue);
        progress.committed = Some(offset);
        progress.reset = Some(offset);
    }

    /// Clears the marker of a reset and returns its target.
    pub fn take_reset(&mut self, group: &str, queue: &QueueKey) -> Option<i64> {
        self.0.get_mut(group)?.get_mut(queue)?.reset.take()
    }

    pub fn flush(&mut self) {
        self.0.values_mut().flat_map(BTreeMap::values_mut).for_each(|it| it.flushed = it.committed);
    }

    /// Loses all that has happened since the last flush.
    #[cfg(feature = "testing")]
    pub fn crash(&mut self) {
        for progress in self.0.values_mut().flat_map(BTreeMap::values_mut) {
            (progress.committed, progress.reset) = (progress.flushed, None);
        }
    }

    /// Every stored offset, with its group and queue.
    pub fn all(&self) -> impl Iterator<Item = (&str, &QueueKey, i64)> {
        self.0.iter().flat_map(|(group, queues)| {
            queues.iter().filter_map(|(queue, at)| Some((group.as_str(), queue, at.committed?)))
        })
    }

    fn get(&self, group: &str, queue: &QueueKey) -> Option<&Progress> {
        self.0.get(group)?.get(queue)
    }

    fn entry(&mut self, group: &str, queue: &QueueKey) -> &mut Progress {
        self.0.entry(group.to_owned()).or_default().entry(queue.clone()).or_default()
    }
}
