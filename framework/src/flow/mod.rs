//! The decisions, without IO: plain structs that are given events and the time.
//!
//! A pull that the [`planner`] asked for is charged to the [`memory`] budget and enters the queue's
//! [`backlog`]. That gives its messages to [`dispatch`], which keeps their order and passes them to
//! the group's [`scheduler`]. There they wait in a [`handler_queue`], which the [`batcher`] cuts
//! into calls. [`retry`] judges the result, and the [`position`] says what may be committed, and
//! with which [`gaps`]. [`handover`] and [`departures`] decide which queues run here at all.
//! [`limits`], [`pace`] and [`concurrency`] apply the flow control, and [`wakeups`] says how many
//! workers to wake. A handler's [`breaker`] stops its calls when most fail, and the
//! [`failure_log`] and [`request_failures`] keep the log short.
//!
//! On this way, messages that fare alike travel as one [`run`]. Ticks and commits fall on a
//! common [`grid`].
//!
//! A group that receives by POP has [`leases`] in place of a backlog and a position.
//!
//! [`control`] and [`resets`] hold what the user has asked for, and [`health`] judges the status.
//! [`fate`] has what an operator can ask and order about one message.

pub mod backlog;
pub mod batcher;
pub mod breaker;
pub mod concurrency;
pub mod control;
pub mod departures;
pub mod dispatch;
pub mod failure_log;
pub mod fate;
pub mod gaps;
pub mod grid;
pub mod handler_queue;
pub mod handover;
pub mod health;
pub mod leases;
pub mod limits;
pub mod memory;
pub mod pace;
pub mod planner;
pub mod position;
pub mod request_failures;
pub mod resets;
pub mod retry;
pub mod run;
pub mod scheduler;
pub mod wakeups;

#[cfg(test)]
mod tests;
