//! A queue's status, with the reason in plain words if it is not moving.

use tokio::time::Instant;

use super::epoch::QueueEpoch;
use super::puller::Obstacle;
use super::{ProcessQueue, QueueContext, Stage};
use crate::actors::blockade::{Blockade, STILL_AFTER, full_buffer};
use crate::status::{QueueStatus, rough};

impl ProcessQueue {
    /// The status, and what hangs.
    pub(super) fn report(&mut self, now: Instant) -> (QueueStatus, Option<String>) {
        let QueueContext { group, queue, account, trouble, .. } = &*self.context;
        let mut status = QueueStatus::new(queue.clone(), None);
        let (mut reasons, mut hang) = (Vec::new(), None);
        let outage = group.outage(&self.context.host());
        if self.paused {
            reasons.push(self.context.pause_reason());
        } else if !self.permit.allows(now) {
            reasons.push("waiting for the broker to confirm its lock".to_owned());
        }
        if self.context.controls.borrow().reserved.as_ref().is_some_and(|(it, _)| it == queue) {
            reasons.push("one lane is reserved for a replay or a direct delivery".to_owned());
        }
        if self.drain_deadline.is_some() {
            reasons.push("being handed over".to_owned());
        }
        let mut failures = Vec::from_iter(trouble.borrow().summary(now));
        match (&mut self.stage, &mut self.position) {
            (Stage::Locating(_), _) | (_, None) => {
                reasons.push("finding where to start".to_owned())
            }
            (Stage::Settling(_), _) => {
                reasons.push("waiting for cancelled calls to end".to_owned())
            }
            (Stage::Closing(_), _) => {}
            (Stage::Running(epoch), Some(position)) => {
                epoch.collect(position, now);
                if position.is_rewinding() {
                    reasons.push(
                        "finishing messages that the broker has lost, before it goes back"
                            .to_owned(),
                    );
                } else if position.is_doubted() {
                    reasons.push("verifying its offset with the broker".to_owned());
                }
                (status.end, status.lag) = (Some(epoch.end()), epoch.lag());
                status.lag_seconds = epoch.lag_time().as_secs_f64();
                status.buffered_messages = epoch.backlog.dispatch.window().len();
                status.in_flight = epoch.running();
                status.waiting_retries = epoch.backlog.dispatch.delayed();
                if !self.paused {
                    reasons.extend(hindrances(&self.context, epoch, now));
                }
                let pullers = epoch.reads.first.iter().chain(&epoch.reads.second);
                let trouble = pullers.filter_map(|puller| puller.trouble(now)).next();
                failures.extend(trouble.map(|it| format!("cannot pull: {it}")));
                if let Some(puller) = &epoch.reads.first {
                    hang = puller
                        .hang(now)
                        .map(|it| format!("{queue} has not pulled for {}", rough(it)));
                }
            }
        }
        failures
            .extend(self.verifier.trouble.summary(now).map(|it| format!("cannot verify: {it}")));
        failures.extend(self.committer.trouble.text().map(|it| format!("cannot commit: {it}")));
        reasons.extend(outage.map_or(failures, |outage| vec![outage]));
        if let Some(position) = &self.position {
            (status.position, status.committed) = (Some(position.offset()), position.stored());
        }
        status.buffered_bytes = account.used();
        status.reason = (!reasons.is_empty()).then(|| reasons.join("; "));
        (status, hang)
    }
}

fn hindrances(
    context: &QueueContext,
    epoch: &QueueEpoch,
    now: Instant,
) -> impl Iterator<Item = String> {
    let still = epoch.still_for(now);
    let (lowest, dispatch) = (epoch.backlog.lowest(), &epoch.backlog.dispatch);
    let (group, plan) = (&*context.group, &*context.plan());
    let head = Blockade { group, plan, dispatch, epoch: epoch.id, still }.describe(lowest, now);
    let obstacle = epoch.reads.obstacle().filter(|_| still >= STILL_AFTER);
    let limit = obstacle.and_then(Obstacle::key).map(full_buffer);
    let is_waiting = still >= STILL_AFTER && head.is_none() && limit.is_none();
    let waiting = is_waiting.then(|| match epoch.backlog.lowest_dropped() == Some(lowest) {
        true => format!("offset {lowest} has waited {} to be read again", rough(still)),
        false => format!("no pull has brought a message for {}", rough(still)),
    });
    let first = dispatch.window().get(lowest).filter(|_| head.is_some());
    let is_head_theirs = first.is_some_and(|it| it.destination.is_another_member());
    let theirs = epoch.backlog.dispatch.awaiting_others();
    let theirs = (theirs > usize::from(is_head_theirs))
        .then(|| format!("messages that wait for another member: {theirs}"));
    [head, theirs, limit, waiting].into_iter().flatten()
}
