//! A wait that lasts as long on average as it is asked to, however coarse the runtime's timer is.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Each wait corrects the lead by this fraction of its error.
const SMOOTHING: i64 = 256;
/// No timer is later than this. Further lateness comes from a lack of CPU, and must show.
const LONGEST_LEAD_NANOS: i64 = 2_000_000;

/// The peers have the same in `Tally.java` and `main.go`.
#[derive(Default)]
pub struct Timer {
    /// How much less it asks of the runtime, since that wakes it late.
    lead_nanos: AtomicI64,
}

impl Timer {
    /// Gives the time that it has really taken.
    pub async fn wait(&self, wanted: Duration) -> Duration {
        let (lead, began) = (self.lead_nanos.load(Relaxed), Instant::now());
        tokio::time::sleep(wanted.saturating_sub(Duration::from_nanos(lead.unsigned_abs()))).await;
        let took = began.elapsed();
        let step = (took.as_nanos() as i64 - wanted.as_nanos() as i64) / SMOOTHING;
        self.lead_nanos.update(Relaxed, Relaxed, |lead| (lead + step).clamp(0, LONGEST_LEAD_NANOS));
        took
    }
}
