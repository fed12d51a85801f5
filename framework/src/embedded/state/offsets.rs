//! How far each group has consumed each queue.

use std::collections::{BTreeMap, VecDeque};

use tokio::time::Instant;

use super::QueueKey;

/// How many earlier values of an offset a crash can go back to.
const HISTORY: usize = 64;

/// The stored offsets by group and queue. As on a real broker, the queue need not exist.
#[derive(Default)]
pub struct Offsets(BTreeMap<String, BTreeMap<QueueKey, Progress>>);

#[derive(Default)]
struct Progress {
    committed: Option<i64>,
    /// Each change that was written to disk. A restart finds the last.
    flushed: VecDeque<(Instant, Option<i64>)>,
    /// Where the last pull ended. Only statistics show it.
    pulled: i64,
    /// The target of a reset that no pull has reported yet.
    reset: Option<i64>,
}

impl Progress {
    fn on_disk(&self) -> Option<i64> {
        self.flushed.back()?.1
    }
}

impl Offsets {
    pub fn committed(&self, group: &str, queue: &QueueKey) -> Option<i64> {
        let progress = self.get(group, queue)?;
        progress.reset.or(progress.committed)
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

    /// A reset that no pull has reported yet stays.
    pub fn delete_topic(&mut self, topic: &str) {
        let all = self.0.values_mut().flatten();
        all.filter(|((name, _), _)| name == topic).for_each(|(_, it)| it.committed = None);
    }

    pub fn delete_group(&mut self, group: &str) {
        for progress in self.0.get_mut(group).into_iter().flat_map(BTreeMap::values_mut) {
            (progress.committed, progress.pulled, progress.reset) = (None, 0, None);
        }
    }

    pub fn flush(&mut self, now: Instant) {
        for progress in self.0.values_mut().flat_map(BTreeMap::values_mut) {
            if progress.on_disk() != progress.committed {
                if progress.flushed.len() == HISTORY {
                    progress.flushed.pop_front();
                }
                progress.flushed.push_back((now, progress.committed));
            }
        }
    }

    /// Loses all that has happened since the last flush.
    #[cfg(feature = "testing")]
    pub fn crash(&mut self) {
        for progress in self.0.values_mut().flat_map(BTreeMap::values_mut) {
            (progress.committed, progress.reset) = (progress.on_disk(), None);
        }
    }

    /// Undoes the flushes made at or after `since`.
    #[cfg(all(test, feature = "testing"))]
    pub fn lose_flushes(&mut self, since: Instant) {
        for progress in self.0.values_mut().flat_map(BTreeMap::values_mut) {
            progress.flushed.retain(|(time, _)| *time < since);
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
