//! The ranges that the attribute and the configuration file both enforce.

use std::ops::RangeInclusive;
use std::time::Duration;

/// How many deliveries a retry policy may allow. The broker counts them in a Java `int`.
pub const ATTEMPTS: RangeInclusive<u32> = 1..=i32::MAX as u32;

/// How many messages a batch may hold.
pub const BATCH_SIZE: RangeInclusive<usize> = 1..=100_000;

/// The share of failures at which a breaker may open.
pub const FAILURE_RATE: RangeInclusive<f64> = 0.1..=1.0;

/// Over how many calls a breaker may take that share.
pub const BREAKER_CALLS: RangeInclusive<u64> = 2..=1000;

/// The longest duration of any setting, so that adding one to an instant cannot overflow.
pub const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);
