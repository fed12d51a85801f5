//! The actors: a [`Consumer`](consumer::Consumer) for each group, over a
//! [`Rebalance`](rebalance::Rebalance), over a [`ProcessQueue`](process_queue::ProcessQueue) for
//! each queue. They carry out what the structs in [`flow`](crate::flow) decide.

/// Logs at `$level` with the fields that name a group's queue.
macro_rules! queue_event {
    ($level:ident, $group:expr, $queue:expr, $($rest:tt)+) => {
        tracing::$level!(
            group = $group.name(),
            topic = $queue.topic(),
            broker = $queue.broker(),
            queue = $queue.id(),
            $($rest)+
        )
    };
}

mod allocation;
mod consumer;
mod control;
mod drive;
mod group;
mod health;
mod peers;
mod process_queue;
mod rebalance;
mod report;
mod resets;
#[cfg(all(test, feature = "testing"))]
pub(crate) mod sabotage;
mod supervise;

pub(crate) use consumer::run_group;
pub(crate) use control::Scope;
pub(crate) use group::{Group, GroupParts};
