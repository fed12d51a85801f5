//! The unfinished messages that are not in memory, one by one, where code computes the order key.
//!
//! That code can change with a deploy. A record that named lanes would then make the next owner
//! pass over messages that have moved to another lane. So such a record names offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::flow::dispatch::LaneId;
use crate::flow::gaps::MOST_OFFSETS;

/// What one of them takes in memory.
const ENTRY_SIZE: usize = 32;

#[derive(Default)]
pub(super) struct Owed {
    /// From the last owner's record. The first read has yet to bring them.
    inherited: BTreeSet<u64>,
    /// Those that a cursor stands for.
    dropped: BTreeMap<u64, LaneId>,
    /// In this range, more were dropped than a record could name.
    unknown: Option<RangeInclusive<u64>>,
}

impl Owed {
    pub fn inherit(&mut self, offsets: &[u64]) {
        self.inherited = offsets.iter().copied().collect();
    }

    pub fn note_dropped(&mut self, offset: u64, lane: LaneId) {
        if self.unknown.as_ref().is_none_or(|unknown| !unknown.contains(&offset)) {
            self.dropped.insert(offset, lane);
        }
        if self.dropped.len() > MOST_OFFSETS
            && let Some((last, _)) = self.dropped.pop_last()
        {
            let (start, end) = self.unknown.take().map_or((last, last), RangeInclusive::into_inner);
            self.unknown = Some(start.min(last)..=end.max(last));
        }
    }

    /// The message is in memory again, or needs no call.
    pub fn note_taken(&mut self, offset: u64) {
        self.dropped.remove(&offset);
    }

    pub fn note_first_read(&mut self, frontier: u64) {
        if self.inherited.first().is_some_and(|first| *first < frontier) {
            self.inherited = self.inherited.split_off(&frontier);
        }
    }

    /// No cursor stands for a message below the lowest one.
    pub fn forget_below(&mut self, lowest_cursor: Option<u64>) {
        let lowest = lowest_cursor.unwrap_or(u64::MAX);
        if self.dropped.first_key_value().is_some_and(|(first, _)| *first < lowest) {
            self.dropped = self.dropped.split_off(&lowest);
        }
        self.unknown.take_if(|unknown| *unknown.end() < lowest);
    }

    pub fn contains(&self, offset: u64) -> bool {
        self.inherited.contains(&offset) || self.dropped.contains_key(&offset)
    }

    pub fn lane_of(&self, offset: u64) -> Option<LaneId> {
        self.dropped.get(&offset).copied()
    }

    /// Below this, [`contains`](Self::contains) misses none.
    pub fn known_until(&self) -> u64 {
        self.unknown.as_ref().map_or(u64::MAX, |unknown| *unknown.start())
    }

    pub fn offsets(&self) -> impl Iterator<Item = u64> {
        self.inherited.iter().chain(self.dropped.keys()).copied()
    }

    pub fn bytes(&self) -> usize {
        self.dropped.len() * ENTRY_SIZE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_its_limit_it_claims_nothing_until_the_cursors_have_passed() {
        let (mut owed, most) = (Owed::default(), MOST_OFFSETS as u64);
        (0..most + 50).for_each(|offset| owed.note_dropped(offset, 7));
        assert_eq!((owed.known_until(), owed.offsets().count()), (most, MOST_OFFSETS));
        owed.forget_below(Some(most + 10));
        owed.note_dropped(most + 90, 8);
        assert_eq!(owed.known_until(), most);
        owed.forget_below(Some(most + 90));
        assert_eq!(
            (owed.known_until(), Vec::from_iter(owed.offsets())),
            (u64::MAX, vec![most + 90])
        );
    }
}
