//! Whether a handler's failures are too many to blame on its messages.
//!
//! Calls are taken in the order in which they began, since failures often end sooner or later than
//! successes do. A message counts at its first failure only. Successes are not stored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tokio::time::Instant;

use crate::config::BreakerPlan;

/// The fewest failures in a row that can open a breaker.
const FEW: u64 = 3;
/// A streak that is less likely than this, at the handler's usual failure rate, is no chance.
const CHANCE: f64 = 1e-6;
/// The usual failure rate is taken over this many calls.
const HISTORY: u64 = 200;
const MOST_MARKS: usize = 2048;
const MOST_KNOWN: usize = 4096;

/// Counts a handler's calls as they begin.
pub type CallNumber = u64;

/// One message that has failed.
#[derive(Debug, Clone, Copy)]
pub struct Failure {
    /// A hash of where it was first stored.
    pub message: u64,
    /// A hash of its order key, or else `message`.
    pub key: u64,
    /// It has failed before, maybe in another member, and the handler has succeeded since.
    pub is_old: bool,
}

/// The first failures since the latest call that has passed.
#[derive(Debug, Clone, Copy)]
pub struct Streak {
    pub first: Instant,
    pub latest: Instant,
    pub is_beyond_chance: bool,
}

/// A call that has ended without a success.
struct Mark {
    /// Of messages that had not failed before. With none, the call does not count at all.
    failures: u64,
    keys: Keys,
    ended: Instant,
}

/// One stuck key is no outage, however many of its messages fail.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keys {
    None,
    One(u64),
    Several,
}

impl Keys {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, keys) | (keys, Self::None) => keys,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

#[derive(Default)]
pub struct Evidence {
    calls: CallNumber,
    /// One past the latest call that has passed.
    passed_until: CallNumber,
    /// Nothing is known of earlier calls.
    known_from: CallNumber,
    marks: BTreeMap<CallNumber, Mark>,
    streak: Option<Streak>,
    /// The settings at the last failure.
    plan: Option<BreakerPlan>,
    /// The messages that have failed lately, and the same from the oldest on.
    failed: (BTreeSet<u64>, VecDeque<u64>),
}

impl Evidence {
    #[inline(always)]
    pub fn next_call(&mut self) -> CallNumber {
        self.calls += 1;
        self.calls - 1
    }

    #[inline(always)]
    pub fn streak(&self) -> Option<&Streak> {
        self.streak.as_ref()
    }

    pub fn last_failed(&self) -> CallNumber {
        let failed = self.marks.iter().rfind(|(_, mark)| mark.failures > 0);
        failed.map_or(0, |(call, _)| *call)
    }

    #[inline(always)]
    pub fn pass(&mut self, call: CallNumber) {
        self.passed_until = self.passed_until.max(call + 1);
        if self.streak.is_some() {
            self.find_streak();
        }
    }

    /// True if `failure_rate` of `min_calls` calls in a row have now failed.
    pub fn fail(
        &mut self,
        call: CallNumber,
        failures: &[Failure],
        plan: &BreakerPlan,
        now: Instant,
    ) -> bool {
        let mut mark = Mark { failures: 0, keys: Keys::None, ended: now };
        for failure in failures {
            if self.is_new(failure.message) && !failure.is_old {
                (mark.failures, mark.keys) =
                    (mark.failures + 1, mark.keys.and(Keys::One(failure.key)));
            }
        }
        if call < self.known_from {
            return false;
        }
        let counts = mark.failures > 0;
        self.marks.insert(call, mark);
        let kept_from = self.passed_until.saturating_sub(HISTORY.max(2 * plan.min_calls));
        while let Some((&oldest, _)) = self.marks.first_key_value()
            && (oldest < kept_from || self.marks.len() > MOST_MARKS)
        {
            self.marks.pop_first();
            self.known_from = oldest + 1;
        }
        self.plan = Some(*plan);
        self.find_streak();
        // Calls that end late say nothing of the present if many later ones have passed.
        counts && call + plan.min_calls >= self.passed_until && self.is_overwhelming(call, plan)
    }

    /// The failures of an outage must not pass for the handler's usual ones.
    pub fn forget_calls(&mut self) {
        self.known_from = self.marks.last_key_value().map_or(self.known_from, |(call, _)| call + 1);
        (self.marks, self.streak) = (BTreeMap::new(), None);
    }

    pub fn forget_messages(&mut self) {
        self.failed = Default::default();
    }

    fn is_new(&mut self, message: u64) -> bool {
        let (set, oldest_first) = &mut self.failed;
        if !set.insert(message) {
            return false;
        }
        oldest_first.push_back(message);
        if let Some(oldest) = oldest_first.pop_front_if(|_| set.len() > MOST_KNOWN) {
            set.remove(&oldest);
        }
        true
    }

    /// Looks at each stretch of calls that holds `call`. One that still runs has not failed.
    fn is_overwhelming(&self, call: CallNumber, plan: &BreakerPlan) -> bool {
        let needed = ((plan.min_calls as f64 * plan.failure_rate - 1e-9).ceil() as u64).max(1);
        let earlier = self.marks.range(..=call).rev().filter(|(_, mark)| mark.failures > 0);
        earlier.take(needed as usize).any(|(&first, _)| {
            let (mut failures, mut keys) = (0, Keys::None);
            let marks = (first..).zip(self.marks.range(first..));
            let close = marks.take_while(|(without_passes, (number, _))| {
                *number - without_passes <= plan.min_calls - needed
            });
            close.into_iter().any(|(_, (number, mark))| {
                (failures, keys) = (failures + mark.failures, keys.and(mark.keys));
                *number >= call && failures >= needed && (keys == Keys::Several || needed == 1)
            })
        })
    }

    fn find_streak(&mut self) {
        let from = self.passed_until.max(self.known_from);
        let (mut failures, mut keys, mut running) = (0, Keys::None, 0);
        self.streak = None;
        for (without_running, (number, mark)) in (from..).zip(self.marks.range(from..)) {
            if mark.failures > 0 {
                (failures, keys) = (failures + mark.failures, keys.and(mark.keys));
                running = number - without_running;
                let (first, latest) = self.streak.map_or((mark.ended, mark.ended), |streak| {
                    (streak.first.min(mark.ended), streak.latest.max(mark.ended))
                });
                self.streak = Some(Streak { first, latest, is_beyond_chance: false });
            }
        }
        let Some(plan) = self.plan.filter(|_| failures >= FEW && keys == Keys::Several) else {
            return;
        };
        let is_beyond_chance = failures as f64 >= plan.failure_rate * (failures + running) as f64
            && self.usual_rate(from).powf(failures as f64) <= CHANCE;
        self.streak.iter_mut().for_each(|streak| streak.is_beyond_chance = is_beyond_chance);
    }

    /// The share of first failures among the calls before `until`.
    fn usual_rate(&self, until: CallNumber) -> f64 {
        let from = until.saturating_sub(HISTORY).max(self.known_from);
        let marks = self.marks.range(from..until);
        let (count, failures) =
            marks.fold((0, 0), |(count, all), (_, it)| (count + 1, all + it.failures));
        failures as f64 / (until - from - count + failures).max(1) as f64
    }
}
