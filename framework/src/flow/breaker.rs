//! One handler's circuit breaker. When most messages fail, the messages are not the cause.
//!
//! While it is open the handler gets one message at a time, as a probe, and a failure spends no
//! attempt. The [`evidence`] says when it opens, and a success closes it.

mod evidence;

use std::time::Duration;

use tokio::time::Instant;

use self::evidence::Evidence;
pub use self::evidence::{CallNumber, Failure};
use crate::backoff::{Backoff, jitter};
use crate::config::BreakerPlan;

/// A few failures in a row open the breaker after this long, and hold up a dead letter as long.
pub const DOUBT: Duration = Duration::from_secs(5);
const PROBE_PAUSES: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
/// The pause doubles only after this many probes, since it takes several to find a good message.
const PROBES_A_PAUSE: u32 = 3;
/// A probe that hangs must not keep the next one waiting for the handler's whole timeout.
const SLOW_PROBE: Duration = Duration::from_secs(30);
/// With nothing to probe for this long, an open breaker protects nothing and closes.
const IDLE: Duration = Duration::from_secs(60);

/// What the breaker asks of a message that has failed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Closed,
    /// The latest calls have failed, so a dead letter waits for the next results.
    InDoubt {
        /// Those will come soon, so they are worth holding up a lane.
        is_urgent: bool,
    },
    Open {
        /// Its patience is over.
        spends_attempts: bool,
    },
}

pub struct Opening {
    pub since: Instant,
    /// The text of the latest failure.
    pub error: String,
    /// How many probes have begun.
    pub probes: u32,
    /// The success of a later call than this closes the breaker.
    after: CallNumber,
    next_probe: Instant,
    /// When a message last waited for a probe, or failed.
    wanted_at: Instant,
}

#[derive(Default)]
pub struct Breaker {
    /// `None` if it is turned off.
    plan: Option<BreakerPlan>,
    evidence: Evidence,
    /// The text of the latest failure, until an opening takes it.
    error: String,
    opening: Option<Opening>,
    /// How often it has opened.
    pub openings: u64,
}

impl Breaker {
    pub fn tune(&mut self, plan: Option<BreakerPlan>) {
        self.plan = plan;
        if plan.is_none() {
            self.close();
        }
    }

    pub fn is_on(&self) -> bool {
        self.plan.is_some()
    }

    pub fn opening(&self) -> Option<&Opening> {
        self.opening.as_ref()
    }

    /// Whether the breaker is closed, and the latest call that has ended did not fail.
    #[inline(always)]
    pub fn is_at_rest(&self) -> bool {
        self.opening.is_none() && self.evidence.streak().is_none()
    }

    /// `is_busy` says whether calls are running or in line.
    pub fn state(&self, is_busy: bool, now: Instant) -> State {
        match (&self.opening, self.evidence.streak(), self.plan) {
            (Some(opening), _, Some(plan)) => {
                State::Open { spends_attempts: now >= opening.since + plan.patience }
            }
            (_, Some(streak), _) if now < streak.latest + DOUBT => {
                State::InDoubt { is_urgent: is_busy || streak.is_beyond_chance }
            }
            _ => State::Closed,
        }
    }

    #[inline(always)]
    pub fn call_begins(&mut self) -> CallNumber {
        self.evidence.next_call()
    }

    /// The handler has returned an outcome, whichever it is.
    #[inline(always)]
    pub fn call_passed(&mut self, call: CallNumber) {
        self.evidence.pass(call);
        if self.opening.as_ref().is_some_and(|opening| call > opening.after) {
            self.close();
        }
    }

    /// A call without `failures` was cancelled, and proves nothing.
    pub fn call_failed(
        &mut self,
        call: CallNumber,
        failures: &[Failure],
        error: Option<String>,
        now: Instant,
    ) {
        let Some(plan) = self.plan else { return };
        let is_overwhelming = self.evidence.fail(call, failures, &plan, now);
        if let Some(error) = error {
            *self.opening.as_mut().map_or(&mut self.error, |it| &mut it.error) = error;
        }
        self.want_probe(now);
        if is_overwhelming {
            self.open(now);
        }
        self.tick(now);
    }

    /// Opens or closes, where time alone decides that.
    pub fn tick(&mut self, now: Instant) {
        if let Some(opening) = &self.opening {
            if now >= opening.wanted_at.max(opening.next_probe) + IDLE {
                // Nothing has passed, so the same messages must be able to open it again.
                self.evidence.forget_messages();
                self.close();
            }
        } else if self
            .evidence
            .streak()
            .is_some_and(|it| it.is_beyond_chance && now >= it.first + DOUBT)
        {
            self.open(now);
        }
    }

    fn open(&mut self, now: Instant) {
        if self.opening.is_none() {
            self.opening = Some(Opening {
                since: now,
                error: std::mem::take(&mut self.error),
                probes: 0,
                after: self.evidence.last_failed(),
                next_probe: now + PROBE_PAUSES.after(0),
                wanted_at: now,
            });
            self.openings += 1;
        }
    }

    pub fn close(&mut self) {
        self.opening = None;
        self.evidence.forget_calls();
    }

    /// A message waits for a probe. Gives the time of the next.
    pub fn want_probe(&mut self, now: Instant) -> Option<Instant> {
        let opening = self.opening.as_mut()?;
        opening.wanted_at = now;
        Some(opening.next_probe)
    }

    pub fn probe_begins(&mut self, now: Instant) {
        if let Some(opening) = &mut self.opening {
            (opening.probes, opening.next_probe) =
                (opening.probes.saturating_add(1), now + SLOW_PROBE);
        }
    }

    /// The latest probe has ended without a success.
    pub fn probe_ended(&mut self, now: Instant) {
        if let Some(opening) = &mut self.opening {
            let pause = PROBE_PAUSES.after(opening.probes / PROBES_A_PAUSE);
            opening.next_probe = now + pause - jitter(pause / 4);
        }
    }
}

#[cfg(test)]
mod tests;
