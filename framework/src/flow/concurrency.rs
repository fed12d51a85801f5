//! How many handler calls a group makes at once, where that may vary.
//!
//! The limit climbs towards the point at which more calls stop giving more successes, and then
//! circles it, so that it notices when that point moves. Throughput is taken from Little's law,
//! as calls at once over the time of a call, which is steadier than counting over a short period.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::Concurrency;

const SHORTEST_TRIAL: Duration = Duration::from_millis(200);
const FEWEST_CALLS: usize = 16;
const STEP: f64 = 1.15;
const RETREAT: f64 = 0.7;
/// More calls are worth it while 1% more of them give at least this many percent more successes.
const WORTHWHILE: f64 = 0.3;
/// Above this gain, calls barely slow each other, and the limit may double.
const UNHINDERED: f64 = 0.8;

#[derive(Debug)]
pub struct Governor {
    range: Concurrency,
    limit: usize,
    trial: Trial,
    last: Option<Finding>,
    /// No trial has met resistance since the backlog began.
    doubling: bool,
}

/// The calls that began under the current limit.
#[derive(Debug, Default)]
struct Trial {
    since: Option<Instant>,
    calls: usize,
    /// Calls at whose end others were waiting for a slot.
    contended: usize,
    successes: f64,
    time: Duration,
}

#[derive(Debug, Clone, Copy)]
struct Finding {
    limit: f64,
    call_time: f64,
    success: f64,
}

/// A finished call.
pub struct Sample {
    pub started: Instant,
    pub took: Duration,
    /// The share of its messages that need no retry.
    pub success: f64,
    pub contended: bool,
}

impl Governor {
    pub fn new(range: Concurrency) -> Self {
        Self { range, limit: range.min, trial: Trial::default(), last: None, doubling: true }
    }

    pub fn set_range(&mut self, range: Concurrency) {
        if range != self.range {
            *self = Self { limit: self.limit.clamp(range.min, range.max), ..Self::new(range) };
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn is_fixed(&self) -> bool {
        self.range.min == self.range.max
    }

    pub fn observe(&mut self, call: &Sample) {
        let (trial, now) = (&mut self.trial, call.started + call.took);
        let since = *trial.since.get_or_insert(call.started);
        if call.started < since {
            return;
        }
        trial.calls += 1;
        trial.contended += usize::from(call.contended);
        trial.successes += call.success;
        trial.time += call.took;
        if trial.calls >= FEWEST_CALLS.max(self.limit * 2) && now - since >= SHORTEST_TRIAL {
            let factor = self.judge();
            let scaled = self.limit as f64 * factor;
            let limit = if factor > 1.0 { scaled.ceil() } else { scaled.floor() } as usize;
            self.limit = limit.clamp(self.range.min, self.range.max);
            self.trial = Trial { since: Some(now), ..Trial::default() };
        }
    }

    /// The factor by which the limit should change.
    fn judge(&mut self) -> f64 {
        let Trial { calls, contended, successes, time, .. } = self.trial;
        let now = Finding {
            limit: self.limit as f64,
            call_time: (time.as_secs_f64() / calls as f64).max(1e-9),
            success: successes / calls as f64,
        };
        let last = self.last.replace(now);
        let is_worse = |last: Finding| {
            let slowed = now.call_time > last.call_time * 1.5 * (now.limit / last.limit).max(1.0);
            slowed || now.success < last.success - 0.2
        };
        if now.success < 0.5 || last.is_some_and(is_worse) {
            (self.doubling, self.last) = (false, None);
            return RETREAT;
        }
        if contended * 2 < calls {
            (self.doubling, self.last) = (true, None);
            return 1.0 / STEP;
        }
        let up = if self.doubling { 2.0 } else { STEP };
        let Some(last) = last.filter(|last| last.limit != now.limit) else {
            // With nothing to compare, try a neighbour.
            return if self.limit < self.range.max { up } else { 1.0 / STEP };
        };
        let gain = (now.throughput() / last.throughput()).ln() / (now.limit / last.limit).ln();
        self.doubling &= gain >= UNHINDERED;
        match gain >= WORTHWHILE {
            true if self.doubling => up,
            true => STEP,
            false => 1.0 / STEP,
        }
    }
}

impl Finding {
    fn throughput(&self) -> f64 {
        self.limit * self.success / self.call_time
    }
}

#[cfg(test)]
mod tests;
