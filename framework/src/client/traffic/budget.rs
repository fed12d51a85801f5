//! How many bytes may be on their way in one direction of a connection.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// What a connection may have on its way when it has carried nothing lately.
pub const LEAST: usize = 128 * 1024;
/// Bytes that arrive within this time share one entry.
const STEP: Duration = Duration::from_millis(5);

/// As much may be on its way as has arrived within the last `horizon`, plus [`LEAST`].
///
/// A full link therefore has about one horizon of bytes waiting, whatever its speed and whoever
/// shares it. On a link with room to spare, the limit doubles with each round trip.
#[derive(Default)]
pub struct Budget {
    pub in_flight: usize,
    arrivals: VecDeque<(Instant, usize)>,
    /// The sum of `arrivals`.
    pub arrived: usize,
}

impl Budget {
    pub fn record(&mut self, bytes: usize, horizon: Duration, now: Instant) {
        self.forget(horizon, now);
        self.arrived += bytes;
        match self.arrivals.back_mut() {
            Some((since, sum)) if now - *since < STEP => *sum += bytes,
            _ => self.arrivals.push_back((now, bytes)),
        }
    }

    pub fn limit(&mut self, horizon: Duration, now: Instant) -> usize {
        self.forget(horizon, now);
        LEAST + self.arrived
    }

    fn forget(&mut self, horizon: Duration, now: Instant) {
        while let Some((_, bytes)) = self.arrivals.pop_front_if(|(at, _)| now - *at > horizon) {
            self.arrived -= bytes;
        }
    }
}
