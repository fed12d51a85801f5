//! No member passes over a message that another member has a handler for.
//!
//! That holds only if the other stays long enough to be asked, so it is judged at the end.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::Judge;
use crate::testing::simulation::ledger::RecordNumber;

const TIME_TO_ASK: Duration = Duration::from_secs(35);
/// Five minutes, less the time between two looks.
const REMEMBERED: Duration = Duration::from_secs(298);

#[derive(Default)]
pub struct Deploys {
    /// By member.
    current: BTreeMap<String, Presence>,
    past: Vec<Presence>,
    doubts: Vec<Doubt>,
}

/// A time for which a member of the new release could be reached through every broker.
struct Presence {
    first_record: RecordNumber,
    began: Instant,
    ended: Option<Instant>,
}

/// A member of the old release has passed over a record that it has no handler for.
struct Doubt {
    record: RecordNumber,
    time: Instant,
    awake_since: Instant,
    promise: &'static str,
    detail: String,
}

impl Presence {
    fn forbids(&self, doubt: &Doubt) -> bool {
        let asked = self.began.max(doubt.awake_since) + TIME_TO_ASK;
        self.first_record <= doubt.record
            && self.ended.is_none_or(|ended| asked <= ended && doubt.time <= ended + REMEMBERED)
    }
}

impl Judge {
    pub(super) fn has_no_handler(&self, member: &str, number: RecordNumber) -> bool {
        self.ledger.records[number].is_added && !self.is_new_release(member)
    }

    pub(super) fn look_for_new_release(&mut self) {
        if !self.script.has_deploys() {
            return;
        }
        let lists = self.script.brokers.iter().map(|broker| self.reachable_at(broker));
        let mut present = lists.reduce(|all, more| &all & &more).unwrap_or_default();
        present.retain(|member| self.is_new_release(member));
        let (now, Deploys { current, past, .. }) = (Instant::now(), &mut self.deploys);
        let gone = current.extract_if(.., |member, _| !present.contains(member));
        past.extend(gone.map(|(_, presence)| Presence { ended: Some(now), ..presence }));
        let first_record = self.ledger.records.len();
        for member in present {
            current.entry(member).or_insert(Presence { first_record, began: now, ended: None });
        }
    }

    pub(super) fn doubt(
        &mut self,
        member: &str,
        record: RecordNumber,
        promise: &'static str,
        detail: String,
    ) {
        let (time, awake_since) = (Instant::now(), self.members[member].awake_since());
        self.deploys.doubts.push(Doubt { record, time, awake_since, promise, detail });
    }

    pub(super) fn check_doubts(&mut self) {
        let Deploys { current, past, doubts } = &self.deploys;
        let is_breach = |doubt: &&Doubt| current.values().chain(past).any(|it| it.forbids(doubt));
        if let Some(Doubt { time, promise, detail, .. }) = doubts.iter().find(is_breach) {
            let time = *time - self.began;
            self.breach(promise, format!("at {time:.3?} {detail}, which a new member takes"));
        }
    }
}
