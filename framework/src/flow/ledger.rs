//! What this member has committed for a queue, so that it can tell when someone else has.
//!
//! A broker announces a reset to one pull only, which may be a former owner's. Reading the stored
//! offset before each commit finds the reset all the same.

use std::collections::VecDeque;

/// How many unanswered commits are remembered. Any of them may still reach the store.
const DOUBTS: usize = 8;

#[derive(Debug, Clone, Default)]
pub struct Ledger {
    confirmed: Option<u64>,
    /// The count of connection changes to the broker when `confirmed` was seen.
    connections: u64,
    doubts: VecDeque<u64>,
}

impl Ledger {
    pub fn confirmed(&self) -> Option<u64> {
        self.confirmed
    }

    pub fn connections(&self) -> u64 {
        self.connections
    }

    /// The store is known to hold `offset`.
    pub fn confirm(&mut self, offset: Option<u64>, connections: u64) {
        (self.confirmed, self.connections) = (offset, connections);
    }

    /// A commit of `offset` failed, but may have arrived.
    pub fn doubt(&mut self, offset: u64) {
        if !self.doubts.contains(&offset) {
            self.doubts.truncate(DOUBTS - 1);
            self.doubts.push_front(offset);
        }
    }

    /// Whether `stored` was put there by someone else, on purpose.
    pub fn is_foreign(&self, stored: u64, connections: u64) -> bool {
        // A broker that restarted or failed over has lost its latest commits: that is no reset.
        let rolled_back =
            connections != self.connections && self.confirmed.is_some_and(|ours| stored < ours);
        self.confirmed != Some(stored) && !self.doubts.contains(&stored) && !rolled_back
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offset_that_we_cannot_explain_is_a_reset() {
        let mut ledger = Ledger::default();
        ledger.confirm(Some(50), 1);
        ledger.doubt(60);
        assert!(!ledger.is_foreign(50, 1) && !ledger.is_foreign(60, 1));
        assert!(ledger.is_foreign(10, 1) && ledger.is_foreign(90, 1));
        assert!(!ledger.is_foreign(10, 2), "the broker restarted and forgot");
        assert!(ledger.is_foreign(90, 2));
    }
}
