//! Names and filter expressions, shared by `rocketmq-actors` and its macros so that the compiler
//! and the configuration reader accept the same text.
//!
//! It is internal to those two crates, and any release may change it.

mod limits;
mod names;
mod placeholder;
mod sql;
mod suggest;
mod tags;
mod units;

pub use limits::{ATTEMPTS, BATCH_SIZE, BREAKER_CALLS, FAILURE_RATE, MAX_DURATION};
pub use names::{check_group, check_topic};
pub use sql::{BrokerCondition, Condition, Mismatch};
pub use suggest::suggest;
pub use tags::TagExpression;
pub use units::{parse_duration, parse_size};

/// Text that was refused. It displays as one line that gives the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);
