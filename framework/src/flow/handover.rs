//! Which queues run here, and the broker's locks that pass them from one member to the next.
//!
//! The new owner locks a queue and then reads its offset. The old owner drains, commits and then
//! unlocks. One lock or unlock request is in flight for each broker, so they cannot overtake.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::scheduler::Permit;
use crate::MessageQueue;
use crate::backoff::Backoff;
use crate::config::{GroupPlan, Model, Order, Reader};

const RENEW_AFTER: Duration = Duration::from_secs(10);
/// Half of the broker's 60 s, as in Java, counted from when the request was sent.
const STALE_AFTER: Duration = Duration::from_secs(30);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_millis(100);
const RETRY_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// Added to the longest hand-over, for the old owner to notice the change and to commit.
const PATIENCE_MARGIN: Duration = Duration::from_secs(5);
const RESTART: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    /// Broadcasting, or a stream with assigned queues: nothing is shared out.
    None,
    /// Unordered: the lock only prevents duplicates, so it is not worth a stall.
    Advisory,
    /// Ordered: nothing runs without it.
    Strict,
}

impl Locking {
    pub fn of(plan: &GroupPlan) -> Self {
        match (plan.model, plan.order) {
            _ if matches!(plan.reader, Reader::Assignee(_)) => Self::None,
            (Model::Broadcasting, _) => Self::None,
            (Model::Clustering, Order::None) => Self::Advisory,
            (Model::Clustering, _) => Self::Strict,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Answer with [`Handover::locked`].
    Lock {
        broker: String,
        queues: Vec<MessageQueue>,
    },
    /// Answer with [`Handover::unlocked`].
    Unlock {
        broker: String,
        queues: Vec<MessageQueue>,
    },
    /// Answer with [`Handover::stopped`], once the queue has.
    Start(MessageQueue, Permit),
    Permit(MessageQueue, Permit),
    Drain(MessageQueue),
    /// Stop at once and commit nothing: another member may be running the queue.
    Abort(MessageQueue),
    /// The queue goes on without its lock.
    Waived(MessageQueue),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle { until: Instant },
    Running,
    Draining,
    Aborting,
    Unlocking,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Lock {
    Missing,
    Held {
        asked: Instant,
    },
    /// Held until the connection broke.
    Doubted,
    Waived,
}

struct Claim {
    /// The broker that keeps its lock.
    host: String,
    wanted: bool,
    phase: Phase,
    lock: Lock,
    /// What the running queue was last told.
    permit: Permit,
    ask_at: Instant,
    refused_since: Option<Instant>,
    started: Instant,
    drain_began: Instant,
    restart: Backoff,
}

pub struct Handover {
    locking: Locking,
    patience: Duration,
    renew_after: Duration,
    claims: BTreeMap<MessageQueue, Claim>,
    /// Brokers with a request in flight, and whether their connection has broken since it left.
    busy: BTreeMap<String, bool>,
    actions: Vec<Action>,
}

impl Handover {
    /// `longest` is the time that an old owner may take for its drain and its callbacks.
    pub fn new(locking: Locking, longest: Duration) -> Self {
        let (claims, busy) = Default::default();
        Self {
            locking,
            patience: longest + PATIENCE_MARGIN,
            renew_after: RENEW_AFTER,
            claims,
            busy,
            actions: Vec::new(),
        }
    }

    /// Renews this often, though never so seldom that an ordered queue would have to stop.
    pub fn renewing_after(self, interval: Duration) -> Self {
        let longest = match self.locking {
            Locking::Strict => STALE_AFTER - PATIENCE_MARGIN,
            Locking::Advisory | Locking::None => Duration::MAX,
        };
        Self { renew_after: interval.min(longest), ..self }
    }

    pub fn set_longest(&mut self, longest: Duration) {
        self.patience = longest + PATIENCE_MARGIN;
    }

    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    /// Whether the queue is allocated here, or is still being handed over.
    pub fn has_claim(&self, queue: &MessageQueue) -> bool {
        self.claims.contains_key(queue)
    }

    /// Whether the next owner of a queue that has drained will wait for it `until` then.
    pub fn is_waited_for(&self, queue: &MessageQueue, until: Instant) -> bool {
        self.claims.get(queue).is_some_and(|claim| match (self.locking, claim.lock) {
            (Locking::None, _) | (Locking::Strict, Lock::Held { .. }) => true,
            (Locking::Advisory, Lock::Held { .. }) => until <= claim.drain_began + self.patience,
            _ => false,
        })
    }

    /// The queues that are allocated here but do not run, with the time since a lock was refused.
    pub fn waiting(&self) -> impl Iterator<Item = (&MessageQueue, Option<Instant>)> {
        let idle =
            self.claims.iter().filter(|(_, claim)| matches!(claim.phase, Phase::Idle { .. }));
        idle.filter(|(_, claim)| claim.wanted).map(|(queue, claim)| (queue, claim.refused_since))
    }

    /// Replaces the set of queues that this member should run.
    pub fn allocate(&mut self, queues: &BTreeSet<MessageQueue>, now: Instant) {
        for (queue, claim) in &mut self.claims {
            claim.wanted = queues.contains(queue);
        }
        for queue in queues {
            self.claims
                .entry(queue.clone())
                .or_insert_with(|| Claim::new(queue.broker(), self.locking, now));
        }
    }

    /// Takes the brokers that host the queues. A lock does not move with a static topic's queue.
    pub fn follow_hosts(&mut self, host_of: impl Fn(&MessageQueue) -> String, now: Instant) {
        for (queue, claim) in self.claims.iter_mut().filter(|(queue, _)| queue.is_logical()) {
            let host = host_of(queue);
            if host != claim.host {
                (claim.host, claim.ask_at) = (host, now);
                if let Lock::Held { .. } = claim.lock {
                    claim.lock = Lock::Doubted;
                }
            }
        }
    }

    /// Takes the answer to a lock request sent at `asked`: `None` if the request itself failed.
    pub fn locked(
        &mut self,
        broker: &str,
        queues: &[MessageQueue],
        granted: Option<&BTreeSet<MessageQueue>>,
        asked: Instant,
        now: Instant,
    ) {
        let broken = self.busy.remove(broker).unwrap_or_default();
        for queue in queues {
            let Some(claim) = self.claims.get_mut(queue).filter(|it| it.host == broker) else {
                continue;
            };
            let give_up = match granted.map(|granted| granted.contains(queue)) {
                // The broker that granted this may be gone, and its locks with it.
                Some(true) if broken => false,
                Some(true) => {
                    (claim.lock, claim.refused_since) = (Lock::Held { asked }, None);
                    claim.ask_at = asked + self.renew_after;
                    false
                }
                _ if claim.lock == Lock::Waived => {
                    claim.ask_at = now + RENEW_AFTER / 10;
                    false
                }
                Some(false) => {
                    (claim.lock, claim.ask_at) = (Lock::Missing, now + RETRY_AFTER_REFUSAL);
                    now - *claim.refused_since.get_or_insert(now) >= self.patience
                }
                None => {
                    // The request may have failed because the broker has a new master.
                    claim.ask_at =
                        now + if broken { RETRY_AFTER_REFUSAL } else { RETRY_AFTER_FAILURE };
                    !matches!(claim.lock, Lock::Held { .. })
                }
            };
            if give_up && self.locking == Locking::Advisory {
                claim.lock = Lock::Waived;
                self.actions.push(Action::Waived(queue.clone()));
            }
        }
    }

    pub fn unlocked(&mut self, broker: &str, queues: &[MessageQueue], now: Instant) {
        self.busy.remove(broker);
        for queue in queues {
            if let Some(claim) = self.claims.remove(queue).filter(|claim| claim.wanted) {
                self.claims.insert(queue.clone(), Claim::new(&claim.host, self.locking, now));
            }
        }
    }

    /// The queue's actor has ended and its calls are over.
    pub fn stopped(&mut self, queue: &MessageQueue, now: Instant) {
        let Some(claim) = self.claims.get_mut(queue) else { return };
        if now - claim.started > STALE_AFTER {
            claim.restart.reset();
        }
        let failed = claim.phase == Phase::Running;
        claim.phase = Phase::Idle { until: if failed { now + claim.restart.fail() } else { now } };
    }

    /// The connection to `broker`'s master broke. If the broker restarted, its locks are gone.
    pub fn disconnected(&mut self, broker: &str, now: Instant) {
        if let Some(broken) = self.busy.get_mut(broker) {
            *broken = true;
        }
        for claim in self.claims.values_mut().filter(|claim| claim.host == broker) {
            if let Lock::Held { .. } = claim.lock {
                (claim.lock, claim.ask_at) = (Lock::Doubted, now);
            }
        }
    }

    /// `broker` lists no other member, so whoever holds a lock there is not coming back for it.
    pub fn alone_on(&mut self, broker: &str) {
        for (queue, claim) in self.claims.iter_mut().filter(|(_, claim)| claim.host == broker) {
            let refused = claim.lock == Lock::Missing && claim.refused_since.is_some();
            if refused && self.locking == Locking::Advisory {
                claim.lock = Lock::Waived;
                self.actions.push(Action::Waived(queue.clone()));
            }
        }
    }

    /// What to do now.
    pub fn poll(&mut self, now: Instant) -> Vec<Action> {
        let mut actions = std::mem::take(&mut self.actions);
        for (queue, claim) in &mut self.claims {
            actions.extend(claim.advance(queue, self.locking, now));
        }
        if self.locking == Locking::None {
            self.claims.retain(|_, claim| !claim.is_released());
            return actions;
        }
        for (broker, queues) in self.pick(Claim::is_released) {
            for queue in &queues {
                self.claims.entry(queue.clone()).and_modify(|claim| claim.phase = Phase::Unlocking);
            }
            actions.push(Action::Unlock { broker, queues });
        }
        let due = self.pick(|claim| claim.ask_at <= now);
        actions.extend(due.into_iter().map(|(broker, queues)| Action::Lock { broker, queues }));
        actions
    }

    /// The chosen queues of the brokers that are free, which are busy from now on.
    fn pick(&mut self, chosen: impl Fn(&Claim) -> bool) -> BTreeMap<String, Vec<MessageQueue>> {
        let mut by_broker = BTreeMap::<_, Vec<_>>::new();
        for (queue, claim) in self.claims.iter().filter(|(_, claim)| chosen(claim)) {
            if !self.busy.contains_key(&claim.host) {
                by_broker.entry(claim.host.clone()).or_default().push(queue.clone());
            }
        }
        self.busy.extend(by_broker.keys().map(|broker| (broker.clone(), false)));
        by_broker
    }

    /// When time alone next gives [`Self::poll`] something to do.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let times = self.claims.values().flat_map(|claim| {
            let restart = if let Phase::Idle { until } = claim.phase { Some(until) } else { None };
            let stale = if let Permit::Until(stale) = claim.permit { Some(stale) } else { None };
            [restart, stale, (self.locking != Locking::None).then_some(claim.ask_at)]
        });
        times.flatten().filter(|time| *time > now).min()
    }
}

impl Claim {
    fn new(host: &str, locking: Locking, now: Instant) -> Self {
        Self {
            host: host.to_owned(),
            wanted: true,
            phase: Phase::Idle { until: now },
            lock: if locking == Locking::None { Lock::Waived } else { Lock::Missing },
            permit: Permit::Suspended,
            ask_at: now,
            refused_since: None,
            started: now,
            drain_began: now,
            restart: RESTART,
        }
    }

    fn is_released(&self) -> bool {
        !self.wanted && matches!(self.phase, Phase::Idle { .. })
    }

    /// What the lock allows, or `None` if the queue must not run.
    fn permit(&self, locking: Locking, now: Instant) -> Option<Permit> {
        match (self.lock, locking) {
            (Lock::Held { asked }, Locking::Strict) => {
                Some(Permit::Until(asked + STALE_AFTER)).filter(|permit| permit.allows(now))
            }
            (Lock::Held { .. } | Lock::Waived, _) => Some(Permit::Always),
            (Lock::Doubted, Locking::Advisory) => Some(Permit::Suspended),
            (Lock::Doubted | Lock::Missing, _) => None,
        }
    }

    fn advance(&mut self, queue: &MessageQueue, locking: Locking, now: Instant) -> Vec<Action> {
        let mut actions = Vec::new();
        match (self.phase, self.permit(locking, now)) {
            (Phase::Idle { until }, Some(permit))
                if self.wanted && until <= now && permit.allows(now) =>
            {
                (self.phase, self.permit, self.started) = (Phase::Running, permit, now);
                actions.push(Action::Start(queue.clone(), permit));
            }
            (Phase::Running | Phase::Draining, None) => {
                self.phase = Phase::Aborting;
                actions.push(Action::Abort(queue.clone()));
            }
            (Phase::Running | Phase::Draining, Some(permit)) => {
                if self.phase == Phase::Running && !self.wanted {
                    (self.phase, self.drain_began) = (Phase::Draining, now);
                    actions.push(Action::Drain(queue.clone()));
                }
                if std::mem::replace(&mut self.permit, permit) != permit {
                    actions.push(Action::Permit(queue.clone(), permit));
                }
            }
            _ => {}
        }
        actions
    }
}

#[cfg(test)]
mod tests;
