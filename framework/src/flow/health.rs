//! Judges a group's health from what its actors report.

use std::collections::BTreeSet;
use std::time::Duration;

use super::control::{DesiredState, Membership};
use crate::status::{GroupState, GroupStatus, QueueStatus, rough};

/// Added to every deadline before a loop that has missed it counts as hung.
pub const MARGIN: Duration = Duration::from_secs(30);

/// One part of a group's status.
pub enum Report {
    Membership(Membership),
    Joined,
    Paused,
    /// The brokers that have paused the group.
    PausedOn(BTreeSet<String>),
    Queue(QueueStatus),
    Warning(String),
    /// Something hangs that a restart would fix.
    Hang(String),
}

impl Report {
    /// A hang, if a rebalance that is due every `interval` has been `silent` for too long.
    pub fn of_rebalance(silent: Duration, interval: Duration) -> Option<Self> {
        let hang = || Self::Hang(format!("the rebalance has not run for {}", rough(silent)));
        (silent > interval * 3 + MARGIN).then(hang)
    }
}

pub struct Health {
    pub status: GroupStatus,
    /// Nothing hangs that a restart would fix.
    pub is_live: bool,
}

impl Health {
    /// `outage` says why the group reaches no server or is denied by one, if that is so.
    pub fn judge(reports: impl IntoIterator<Item = Report>, outage: Option<String>) -> Self {
        let (mut status, mut membership) = (GroupStatus::default(), Membership::default());
        let (mut has_joined, mut is_paused, mut paused_on) = (false, false, BTreeSet::new());
        for report in reports {
            match report {
                Report::Membership(reported) => membership = reported,
                Report::Joined => has_joined = true,
                Report::Paused => is_paused = true,
                Report::PausedOn(brokers) => paused_on = brokers,
                Report::Queue(queue) => status.queues.push(queue),
                Report::Warning(text) => status.warnings.push(text),
                Report::Hang(text) => status.problems.push(text),
            }
        }
        status.queues.sort_by(|left, right| left.queue.cmp(&right.queue));
        is_paused |= !status.queues.is_empty()
            && status.queues.iter().all(|it| {
                paused_on.contains(it.queue.broker())
                    || (it.queue.is_logical() && !paused_on.is_empty())
            });
        status.state = match membership.desired {
            _ if membership.is_draining => GroupState::Draining,
            DesiredState::Out | DesiredState::ShutDown => GroupState::Out,
            DesiredState::Member if !has_joined => GroupState::Joining,
            DesiredState::Member if is_paused => GroupState::Paused,
            DesiredState::Member => GroupState::Running,
        };
        let is_live = status.problems.is_empty();
        status.problems.extend(match (membership.desired, status.state) {
            (DesiredState::ShutDown, _) => Some("it is shutting down".to_owned()),
            (DesiredState::Out, _) => None,
            (_, GroupState::Joining) => Some("it has not joined yet".to_owned()),
            _ => outage,
        });
        Self { status, is_live }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_hang_fails_liveness_and_an_outage_matters_only_to_a_member() {
        let judge = |desired, more: Vec<Report>| {
            let own = Report::Membership(Membership { desired, ..Membership::default() });
            let health = Health::judge([own].into_iter().chain(more), Some("outage".into()));
            (health.status.state, health.is_live, health.status.problems.join(", "))
        };
        let paused = judge(DesiredState::Member, vec![Report::Joined, Report::Paused]);
        assert_eq!(paused, (GroupState::Paused, true, "outage".into()));
        let hung = judge(DesiredState::Member, vec![Report::Hang("hang".into())]);
        assert_eq!(hung, (GroupState::Joining, false, "hang, it has not joined yet".into()));
        assert_eq!(judge(DesiredState::Out, vec![]), (GroupState::Out, true, String::new()));
    }
}
