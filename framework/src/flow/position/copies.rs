//! The messages that were lately finished by sending a copy: a retry, a forward or a dead letter.
//!
//! A copy is younger than its original, so a broker can lose it with its tail and keep the original.

use std::time::Duration;

use tokio::time::Instant;

use super::Fingerprint;

/// A copy is taken to be on disk after one to two of these.
const PERIOD: Duration = Duration::from_secs(30);

pub(super) struct RecentCopies {
    /// The lowest original of the last period, and of this one.
    lowest: [Option<Fingerprint>; 2],
    period_ends: Instant,
}

impl RecentCopies {
    pub fn new(now: Instant) -> Self {
        Self { lowest: [None; 2], period_ends: now + PERIOD }
    }

    pub fn note(&mut self, original: Fingerprint) {
        self.lowest[1] = self.lowest[1].into_iter().chain([original]).min_by_key(|it| it.offset);
    }

    /// The broker has been seen to run without a break until `now`.
    pub fn age(&mut self, now: Instant) {
        if now >= self.period_ends {
            (self.lowest, self.period_ends) = ([self.lowest[1], None], now + PERIOD);
        }
    }

    pub fn lowest(&self) -> Option<Fingerprint> {
        self.lowest.into_iter().flatten().min_by_key(|it| it.offset)
    }

    /// `fingerprint`, changed so that its loss takes the queue back to these messages too.
    pub fn backdate(&self, fingerprint: Fingerprint) -> Fingerprint {
        self.lowest().map_or(fingerprint, |lowest| fingerprint.no_later_than(&lowest))
    }
}
