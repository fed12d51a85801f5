//! A reset takes effect: what lies after its offset comes again, and what lies before does not.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Judge;
use crate::MessageQueue;
use crate::testing::simulation::ledger::{Fate, RecordNumber};

/// A broker writes offsets to disk within this time.
const FLUSHED: Duration = Duration::from_secs(6);
/// An idle member reads its offsets every 15 s, and a request or two may fail.
const NOTICED: Duration = Duration::from_secs(45);

pub struct Reset {
    offset: usize,
    time: Instant,
    /// The number of the last call before it.
    last_call: usize,
    /// The queue's end at the time.
    end: usize,
    /// On 4.9, the members that were told and have the queue. Only they know of it at first.
    pub keepers: BTreeSet<String>,
}

impl Judge {
    pub fn reset(&mut self, queue: &MessageQueue, offset: u64) {
        self.catch_up();
        self.note(format_args!("{queue} is reset to {offset}"));
        let (offset, end) = (offset as usize, self.ledger.queue(queue).len());
        self.skipped.extend(self.ledger.queue(queue).iter().take(offset));
        self.starts.rewound.insert(queue.clone());
        self.resets.remove(queue);
        let mut keepers = BTreeSet::new();
        if self.script.is_version_4 {
            keepers = self.reachable_at(queue.broker());
            keepers.retain(|name| self.members[name].queues.contains(queue));
            if keepers.is_empty() {
                return;
            }
        }
        let (time, last_call) = (Instant::now(), self.calls.count);
        self.resets.insert(queue.clone(), Reset { offset, time, last_call, end, keepers });
    }

    /// On 4.9 nobody can say when a member has stored it.
    pub(super) fn forget_unflushed_resets(&mut self, broker: &str) {
        let is_flushed = |reset: &Reset| reset.keepers.is_empty() && reset.time.elapsed() > FLUSHED;
        self.resets.retain(|queue, reset| queue.broker() != broker || is_flushed(reset));
    }

    pub(super) fn check_reset(&mut self, name: &str, number: RecordNumber) {
        let (record, member) = (&self.ledger.records[number], &self.members[name]);
        let Some(reset) = self.resets.get(&record.queue) else { return };
        let must_know = reset.time.max(member.awake_since()).elapsed() > NOTICED
            || (reset.keepers.is_empty() && member.started > reset.time);
        if must_know && record.fate == Fate::Held && record.offset < reset.offset as u64 {
            let detail = format!("{name} begins {record} after a reset to {}", reset.offset);
            self.breach("a reset holds", detail);
        }
    }

    /// Names a record that a reset should have brought back, and has not.
    pub(super) fn ignored_reset(&self) -> Option<String> {
        self.resets.iter().find_map(|(queue, reset)| {
            let again = self.ledger.queue(queue).get(reset.offset..reset.end)?;
            let missed = again.iter().find(|number| {
                let record = &self.ledger.records[**number];
                let is_owed = record.fate == Fate::Held && !record.is_added;
                is_owed && self.calls.latest.get(number).is_none_or(|call| *call <= reset.last_call)
            })?;
            let record = &self.ledger.records[*missed];
            Some(format!("{record} has not come since the reset to {}", reset.offset))
        })
    }
}
