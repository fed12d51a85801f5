//! The unfinished messages that are not in memory, one by one, where code computes the order key.
//!
//! That code can change with a deploy. A record that named lanes would then make the next owner
//! pass over messages that have moved to another lane. So such a record names offsets.

use std::collections::{BTreeMap, BTreeSet};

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
    /// From here on, more were dropped than a record could name.
    unknown_from: Option<u64>,
}

impl Owed {
    pub fn inherit(&mut self, offsets: &[u64]) {
        self.inherited = offsets.iter().copied().collect();
    }

    pub fn note_dropped(&mut self, offset: u64, lane: LaneId) {
        if offset < self.known_until() {
            self.dropped.insert(offset, lane);
        }
        if self.dropped.len() > MOST_OFFSETS {
            self.unknown_from = self.dropped.pop_last().map(|(offset, _)| offset);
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

    /// No cursor is left.
    pub fn forget_dropped(&mut self) {
        (self.dropped, self.unknown_from) = Default::default();
    }

    pub fn contains(&self, offset: u64) -> bool {
        self.inherited.contains(&offset) || self.dropped.contains_key(&offset)
    }

    pub fn lane_of(&self, offset: u64) -> Option<LaneId> {
        self.dropped.get(&offset).copied()
    }

    /// Below this, [`contains`](Self::contains) misses none.
    pub fn known_until(&self) -> u64 {
        self.unknown_from.unwrap_or(u64::MAX)
    }

    pub fn offsets(&self) -> impl Iterator<Item = u64> {
        self.inherited.iter().chain(self.dropped.keys()).copied()
    }

    pub fn bytes(&self) -> usize {
        self.dropped.len() * ENTRY_SIZE
    }
}
