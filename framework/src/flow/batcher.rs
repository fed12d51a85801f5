//! The line of deliveries for one handler, cut into batches by count, bytes or age.
//!
//! A handler that takes single messages has batches of one, so a whole [run](super::run) can stand
//! in its line as one piece.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::run::FirstOfRun;
use crate::config::BatchPlan;

/// Names one batch of one batcher.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchId(u64);

impl BatchId {
    /// Nothing can join it.
    pub const NONE: Self = Self(u64::MAX);
}

pub struct Batcher<T> {
    limits: BatchPlan,
    line: VecDeque<Piece<T>>,
    len: usize,
    /// The last batch in line while it still takes items, else the next to begin.
    open: BatchId,
    open_count: usize,
    open_bytes: usize,
    /// When the open batch stops waiting for more.
    due: Option<Instant>,
    sealed: usize,
}

struct Piece<T> {
    batch: BatchId,
    first: T,
    /// If there are several items, each is a batch of its own.
    count: u32,
}

impl<T: FirstOfRun> Batcher<T> {
    pub fn new(limits: BatchPlan) -> Self {
        let (line, open) = (VecDeque::new(), BatchId(0));
        Self { limits, line, len: 0, open, open_count: 0, open_bytes: 0, due: None, sealed: 0 }
    }

    /// The batches that have begun keep the limits under which they did.
    pub fn set_limits(&mut self, limits: BatchPlan) {
        if std::mem::replace(&mut self.limits, limits) != limits {
            self.seal();
        }
    }

    pub fn size(&self) -> usize {
        self.limits.size
    }

    pub fn bytes(&self) -> usize {
        self.limits.bytes
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether an item of `bytes` pushed now would join `batch`.
    pub fn would_join(&self, batch: BatchId, bytes: usize) -> bool {
        batch == self.open && self.open_bytes + bytes <= self.limits.bytes
    }

    #[inline(always)]
    pub fn push(&mut self, item: T, bytes: usize, now: Instant) -> BatchId {
        if !self.would_join(self.open, bytes) {
            self.seal();
        }
        let batch = self.open;
        self.line.push_back(Piece { batch, first: item, count: 1 });
        self.len += 1;
        self.open_count += 1;
        self.open_bytes += bytes;
        if self.open_count >= self.limits.size || self.open_bytes >= self.limits.bytes {
            self.seal();
        } else {
            self.due.get_or_insert(now + self.limits.wait);
        }
        batch
    }

    /// Pushes `count` items, each of so many `bytes`.
    pub fn push_run(&mut self, first: T, count: u32, bytes: impl Fn(&T) -> usize, now: Instant) {
        if self.limits.size > 1 {
            for item in (0..count).map(|distance| first.after(distance)) {
                let bytes = bytes(&item);
                self.push(item, bytes, now);
            }
            return;
        }
        self.line.push_back(Piece { batch: self.open, first, count });
        self.open.0 += 1;
        (self.len, self.sealed) = (self.len + count as usize, self.sealed + count as usize);
    }

    /// Ends the open batch, full or not.
    pub fn seal(&mut self) {
        if self.open_count > 0 {
            self.sealed += 1;
            self.open.0 += 1;
            (self.open_count, self.open_bytes, self.due) = (0, 0, None);
        }
    }

    /// How many batches could be taken now. One past its age keeps filling until it is taken.
    pub fn ripe(&self, now: Instant) -> usize {
        self.sealed + usize::from(self.due.is_some_and(|due| due <= now))
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Each item that stands alone, and the first of each run with the run's length.
    pub fn iter(&self) -> impl Iterator<Item = (&T, u32)> {
        self.line.iter().map(|piece| (&piece.first, piece.count))
    }

    /// Gives `taker` the items of the batch that is next, ripe or not.
    #[inline(always)]
    pub fn take(&mut self, mut taker: impl FnMut(T)) {
        if self.sealed == 0 {
            self.seal();
        }
        let Some(next) = self.line.front_mut() else { return };
        self.sealed -= 1;
        if next.count > 1 {
            let item = next.first.after(0);
            next.first.advance(1);
            (next.count, self.len) = (next.count - 1, self.len - 1);
            return taker(item);
        }
        let batch = next.batch;
        while let Some(piece) = self.line.pop_front_if(|piece| piece.batch == batch) {
            self.len -= 1;
            taker(piece.first);
        }
    }

    /// Makes `items`, of which there is at least one, the batch that is next.
    pub fn put_back(&mut self, items: impl DoubleEndedIterator<Item = T>) {
        // An id only has to differ from that of the batch behind it.
        let BatchId(behind) = self.line.front().map_or(self.open, |piece| piece.batch);
        for first in items.rev() {
            self.line.push_front(Piece { batch: BatchId(behind.wrapping_sub(1)), first, count: 1 });
            self.len += 1;
        }
        self.sealed += 1;
    }

    /// Takes items out of the line, and a run whole. The others stay in their batches.
    pub fn withdraw(&mut self, unwanted: impl Fn(&T) -> bool) {
        if self.line.iter().rev().take(self.open_count).any(|piece| unwanted(&piece.first)) {
            self.seal();
        }
        self.line.retain(|piece| !unwanted(&piece.first));
        self.len = self.line.iter().map(|piece| piece.count as usize).sum();
        let joins = |one: &Piece<T>, next: &Piece<T>| one.batch == next.batch;
        let chunks = self.line.make_contiguous().chunk_by(joins);
        let batches: usize = chunks.map(|chunk| chunk[0].count as usize).sum();
        self.sealed = batches - usize::from(self.open_count > 0);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const WAIT: Duration = Duration::from_millis(500);

    fn filled(sizes: &[u64], now: Instant) -> Batcher<u64> {
        let mut batcher = Batcher::new(BatchPlan { size: 3, bytes: 100, wait: WAIT });
        for bytes in sizes {
            batcher.push(*bytes, *bytes as usize, now);
        }
        batcher
    }

    fn take_ripe(batcher: &mut Batcher<u64>, now: Instant) -> Vec<Vec<u64>> {
        let mut batches = vec![Vec::new(); batcher.ripe(now)];
        batches.iter_mut().for_each(|batch| batcher.take(|item| batch.push(item)));
        batches
    }

    #[test]
    fn a_run_is_taken_one_by_one_or_cut_into_batches() {
        let now = Instant::now();
        let mut batcher = filled(&[], now);
        batcher.push_run(1, 4, |_| 1, now);
        batcher.set_limits(BatchPlan { size: 1, bytes: 100, wait: WAIT });
        [10, 20, 30].into_iter().for_each(|first| batcher.push_run(first, 2, |_| 1, now));
        batcher.withdraw(|first| *first == 20);
        assert_eq!(batcher.len(), 8);
        let expected: [&[u64]; 6] = [&[1, 2, 3], &[4], &[10], &[11], &[30], &[31]];
        assert_eq!(
            (take_ripe(&mut batcher, now), batcher.len()),
            (expected.map(Vec::from).into(), 0)
        );
    }

    #[test]
    fn batches_end_by_count_bytes_or_age() {
        let now = Instant::now();
        let mut batcher = filled(&[1, 2, 3, 60, 50, 500, 4], now);
        assert_eq!(take_ripe(&mut batcher, now), [vec![1, 2, 3], vec![60], vec![50], vec![500]]);
        assert_eq!(batcher.due(), Some(now + WAIT));
        assert_eq!(take_ripe(&mut batcher, now + WAIT), [[4]]);
    }

    #[test]
    fn withdrawing_keeps_the_other_items_in_their_batches() {
        let now = Instant::now();
        let mut batcher = filled(&[1, 1, 1, 2, 1, 3, 4], now);
        batcher.withdraw(|item| *item == 1);
        assert_eq!(take_ripe(&mut batcher, now), [[2, 3]]);
        assert_eq!(take_ripe(&mut batcher, now + WAIT), [[4]]);
    }
}
