//! What the user has asked of a running group: its settings, its pauses, and whether it is a member.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::dispatch::LaneId;
use crate::MessageQueue;
use crate::config::GroupPlan;
use crate::protocol::RETRY_PREFIX;

/// What every actor of a group obeys. Each has a copy, which its parent replaces.
#[derive(Clone)]
pub struct Controls {
    pub plan: Arc<GroupPlan>,
    pub pauses: Pauses,
    /// This lane starts no call, since a direct delivery waits for its turn or has it.
    pub reserved: Option<(MessageQueue, LaneId)>,
    /// A drain ends as if its time were up.
    pub is_hurried: bool,
}

/// What a pause applies to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Group,
    Topic(String),
    Queue(MessageQueue),
}

#[derive(Clone, Default)]
pub struct Pauses {
    scopes: BTreeSet<Scope>,
    /// The brokers that have paused the group. Nothing in this process can end that.
    pub brokers: BTreeSet<String>,
}

impl Pauses {
    pub fn pause(&mut self, scope: Scope) {
        self.scopes.insert(scope);
    }

    /// Resuming the whole group ends every pause.
    pub fn resume(&mut self, scope: &Scope) {
        self.scopes.retain(|paused| *scope != Scope::Group && paused != scope);
    }

    pub fn covers_group(&self) -> bool {
        self.scopes.contains(&Scope::Group)
    }

    /// The retry topic holds messages of every topic, so it is paused when any topic is.
    pub fn covers(&self, queue: &MessageQueue) -> bool {
        self.brokers.contains(queue.broker())
            || self.scopes.iter().any(|scope| match scope {
                Scope::Group => true,
                Scope::Topic(topic) => {
                    topic == queue.topic() || queue.topic().starts_with(RETRY_PREFIX)
                }
                Scope::Queue(paused) => paused == queue,
            })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DesiredState {
    Member,
    /// Out of the group until it is resumed.
    Out,
    #[default]
    ShutDown,
}

/// The default is that of a group that has shut down.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Membership {
    pub desired: DesiredState,
    pub is_member: bool,
    /// A drain that has begun is finished, even if the group is resumed meanwhile.
    pub is_draining: bool,
}

impl Membership {
    /// True if that begins a drain. A shutdown cannot be taken back.
    pub fn desire(&mut self, state: DesiredState) -> bool {
        if self.desired != DesiredState::ShutDown {
            self.desired = state;
        }
        let begins = self.is_member && !self.is_draining && state != DesiredState::Member;
        self.is_draining |= begins;
        begins
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_paused_topic_pauses_the_retries_and_resuming_the_group_ends_every_pause() {
        let queues = ["a", "b", "%RETRY%g"].map(|topic| MessageQueue::new(topic, "broker", 0));
        let mut pauses = Pauses::default();
        pauses.pause(Scope::Topic("a".into()));
        pauses.resume(&Scope::Queue(queues[0].clone()));
        assert_eq!(queues.each_ref().map(|it| pauses.covers(it)), [true, false, true]);
        pauses.resume(&Scope::Group);
        assert!(!queues.iter().any(|it| pauses.covers(it)));
    }

    #[test]
    fn a_resume_stops_neither_a_drain_nor_a_shutdown() {
        use DesiredState::{Member, Out, ShutDown};
        let mut group = Membership { desired: Member, is_member: true, is_draining: false };
        let begins = [Member, Out, Member, ShutDown, Member].map(|state| group.desire(state));
        assert_eq!(begins, [false, true, false, false, false]);
        assert!(group.is_draining && group.desired == ShutDown);
    }
}
