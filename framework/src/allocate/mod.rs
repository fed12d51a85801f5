//! How a group's queues are shared among its members.
//!
//! RocketMQ has no coordinator: each member works out its own share from the same two lists.

mod average;
mod check;
mod circle;
mod consistent_hash;
mod even;
mod fixed;
mod machine_room;
mod nearby;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use md5::{Digest, Md5};

pub use average::Average;
pub use check::{StrategyError, check};
pub use circle::Circle;
pub use consistent_hash::ConsistentHash;
pub use even::Even;
pub use fixed::Fixed;
pub use machine_room::MachineRoom;
pub use nearby::Nearby;

use crate::config::StrategyPlan;
use crate::outcome::panic_text;
use crate::protocol::RETRY_PREFIX;
use crate::{BoxError, MessageQueue};

/// Picks this member's queues of one topic.
///
/// Every member of a group must use the same strategy, and it must give each queue to exactly one
/// of them. It runs on the actors' thread, so it must not block.
///
/// ```
/// use rocketmq_actors::{AllocationStrategy, BoxError, GroupView, MessageQueue, allocate};
///
/// /// The first member takes every queue, and the others stand by.
/// struct Standby;
///
/// impl AllocationStrategy for Standby {
///     fn allocate(&self, group: &GroupView<'_>) -> Result<Vec<MessageQueue>, BoxError> {
///         Ok(if group.my_index() == 0 { group.queues().to_vec() } else { Vec::new() })
///     }
/// }
///
/// allocate::check(&Standby, &["host-1@7", "host-2@7"], &["broker-a"]).unwrap();
/// ```
pub trait AllocationStrategy: Send + Sync + 'static {
    /// Called for each topic, the retry topic too, whenever members or queues may have changed.
    ///
    /// # Errors
    ///
    /// After an error or a panic, the last allocation of the topic stays.
    fn allocate(&self, group: &GroupView<'_>) -> Result<Vec<MessageQueue>, BoxError>;
}

/// What a strategy knows of a group and one of its topics.
#[derive(Debug, Clone, Copy)]
pub struct GroupView<'a> {
    pub(crate) group: &'a str,
    pub(crate) topic: &'a str,
    pub(crate) members: &'a [String],
    /// Always within `members`.
    pub(crate) position: usize,
    pub(crate) queues: &'a [MessageQueue],
    /// Of the topics that every member reads, sorted.
    pub(crate) all_queues: &'a [MessageQueue],
}

impl<'a> GroupView<'a> {
    /// A view for testing a strategy. Sort `members`, and `queues`, which are one topic's.
    ///
    /// `None` if `me` is not among the members, or there is no queue: a strategy sees neither.
    pub fn new(
        group: &'a str,
        me: &str,
        members: &'a [String],
        queues: &'a [MessageQueue],
    ) -> Option<Self> {
        let (topic, position) =
            (queues.first()?.topic(), members.iter().position(|member| member == me)?);
        Some(Self { group, topic, members, position, queues, all_queues: queues })
    }

    /// Adds the sorted queues of the group's other topics.
    #[must_use]
    pub fn among(self, queues: &'a [MessageQueue]) -> Self {
        Self { all_queues: queues, ..self }
    }

    /// The consumer group's name.
    pub fn group(&self) -> &'a str {
        self.group
    }

    /// The topic whose queues are being shared.
    pub fn topic(&self) -> &'a str {
        self.topic
    }

    /// This member's client id.
    pub fn me(&self) -> &'a str {
        &self.members[self.position]
    }

    /// This member's index in [`members`](Self::members).
    ///
    /// A broker lists an id twice while it has not noticed that an old connection is dead. The
    /// strategy is then called for each place, so that neither share is left without an owner.
    pub fn my_index(&self) -> usize {
        self.position
    }

    /// The client ids of all members, sorted as Java sorts them.
    pub fn members(&self) -> &'a [String] {
        self.members
    }

    /// The topic's queues, sorted as Java sorts them.
    pub fn queues(&self) -> &'a [MessageQueue] {
        self.queues
    }

    fn is_retry_topic(&self) -> bool {
        self.topic.starts_with(RETRY_PREFIX)
    }

    /// The queues of the other topics that every member reads, sorted.
    pub fn other_queues(&self) -> impl Iterator<Item = &'a MessageQueue> + use<'a> {
        let topic = self.topic;
        self.all_queues.iter().filter(move |queue| queue.topic() != topic)
    }
}

/// Runs `strategy`, which may be the user's, and checks its answer.
pub(crate) fn share(
    strategy: &dyn AllocationStrategy,
    view: &GroupView<'_>,
) -> Result<BTreeSet<MessageQueue>, String> {
    let queues =
        catch_unwind(AssertUnwindSafe(|| strategy.allocate(view).map_err(|e| e.to_string())))
            .map_err(|panic| format!("it panicked: {}", panic_text(&*panic)))??;
    match queues.iter().find(|queue| view.queues.binary_search(queue).is_err()) {
        Some(unknown) => Err(format!("it returned {unknown}, which is not a queue of this topic")),
        None => Ok(queues.into_iter().collect()),
    }
}

/// The strategy that `plan` names. The configuration has checked that a custom one is in `custom`.
pub(crate) fn from_plan(
    plan: &StrategyPlan,
    custom: &BTreeMap<String, Arc<dyn AllocationStrategy>>,
) -> Arc<dyn AllocationStrategy> {
    match plan {
        StrategyPlan::Average => Arc::new(Average),
        StrategyPlan::Circle => Arc::new(Circle),
        StrategyPlan::Even => Arc::new(Even),
        StrategyPlan::Fixed(queues) => Arc::new(Fixed::new(queues.iter().cloned())),
        StrategyPlan::MachineRoom(rooms) => Arc::new(MachineRoom::new(rooms)),
        StrategyPlan::ConsistentHash { virtual_nodes } => {
            Arc::new(ConsistentHash::new(*virtual_nodes))
        }
        StrategyPlan::Nearby { rooms, inner } => {
            let nearby = Nearby::around(from_plan(inner, custom));
            Arc::new(
                rooms.iter().fold(nearby, |nearby, (room, prefixes)| nearby.room(room, prefixes)),
            )
        }
        StrategyPlan::Custom(name) => custom[name].clone(),
    }
}

/// The first 8 bytes of `text`'s MD5, which are the same in every release and on every machine.
fn digest(text: &str) -> u64 {
    (u128::from_be_bytes(Md5::digest(text).into()) >> 64) as u64
}
