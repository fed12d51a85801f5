//! Regular work of all queues falls on the same moments, so that it shares its wakes and writes.

use std::time::Duration;

use tokio::time::Instant;

/// The moments that lie a whole number of intervals after this one.
#[derive(Debug, Clone, Copy)]
pub struct Grid(pub Instant);

impl Grid {
    /// The first such moment after `now`. It is at most one `interval` away.
    pub fn next(self, interval: Duration, now: Instant) -> Instant {
        let past = (now - self.0).as_nanos().checked_rem(interval.as_nanos()).unwrap_or(0);
        now + (interval - Duration::from_nanos_u128(past))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_times_within_an_interval_lead_to_its_end() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let next = |at| Grid(start).next(millis(200), start + millis(at)) - start;
        assert_eq!([0, 199, 200, 1001].map(next), [200, 200, 400, 1200].map(millis));
    }
}
