//! A queue's status, with the reason in plain words if it is not moving.

use std::time::Duration;

use tokio::time::Instant;

use super::epoch::QueueEpoch;
use super::puller::AHEAD;
use super::{ProcessQueue, QueueContext, Stage};
use crate::error_text::quoted;
use crate::flow::dispatch::{Dispatch, Entry, Stage as Wait};
use crate::status::{QueueStatus, rough};

/// A queue that has moved within this time needs no explanation.
const STILL_AFTER: Duration = Duration::from_secs(2);
const MOST_NAMED: usize = 3;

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
    let is_failing = |head: &&Entry| head.last_error().is_some() && head.stage != Wait::Leaving;
    let is_notable =
        |head: &&Entry| still >= STILL_AFTER || is_failing(head) || head.stage == Wait::Held;
    let lowest = epoch.backlog.lowest();
    let head = epoch.backlog.dispatch.window().get(lowest).filter(is_notable);
    let limit =
        epoch.reads.limit().filter(|key| still >= STILL_AFTER && !["order", AHEAD].contains(key));
    let limit = limit.map(|key| match key {
        "client.memory" => "the memory budget is full (`client.memory`)".to_owned(),
        _ => format!("its buffer is full (`{key}`)"),
    });
    let is_waiting = still >= STILL_AFTER && head.is_none() && limit.is_none();
    let waiting = is_waiting.then(|| match epoch.backlog.lowest_dropped() == Some(lowest) {
        true => format!("offset {lowest} has waited {} to be read again", rough(still)),
        false => format!("no pull has brought a message for {}", rough(still)),
    });
    let is_head_theirs = head.is_some_and(|it| it.destination.is_another_member());
    let theirs = epoch.backlog.dispatch.awaiting_others();
    let theirs = (theirs > usize::from(is_head_theirs))
        .then(|| format!("messages that wait for another member: {theirs}"));
    let head = head.map(|head| blockade(context, epoch, head, now));
    [head, theirs, limit, waiting].into_iter().flatten()
}

/// What the lowest unfinished message is waiting for.
fn blockade(context: &QueueContext, epoch: &QueueEpoch, head: &Entry, now: Instant) -> String {
    let (message, plan) = (&head.message, context.plan());
    let named = |name, text: Option<&str>| {
        text.map(|it| format!(", {name} {}", quoted(it))).unwrap_or_default()
    };
    // A computed key is not known while the body is dropped, and no other may stand in for it.
    let stand_in = message.keys().next().filter(|_| plan.order_key.property().is_some());
    let key = named("key", context.group.router.key_of(message).as_deref().or(stand_in));
    let failure = head.last_error().map(|error| match head.is_attempt_unspent {
        true => format!("attempt {} failed with {}; ", message.attempt(), quoted(error)),
        false => format!(
            "attempt {} failed with {}; ",
            message.attempt().saturating_sub(1),
            quoted(error)
        ),
    });
    let (failure, still) = (failure.unwrap_or_default(), rough(epoch.still_for(now)));
    let state = match (head.stage, head.destination.handler) {
        (Wait::Held | Wait::Waiting, _) if head.destination.is_another_member() => {
            let (topic, tag) = (quoted(message.topic()), quoted(message.tag().unwrap_or_default()));
            format!("it is waiting for another member, with a handler for topic {topic}, tag {tag}")
        }
        // Its reason may quote a body that did not decode.
        (Wait::Leaving, _) | (_, None) => "it is being handed back to the broker".to_owned(),
        (Wait::Delayed(due), _) => {
            format!("{failure}next try in {}", rough(due.saturating_duration_since(now)))
        }
        (Wait::Unloaded, _) => format!("{failure}it is being read again for its next try"),
        (Wait::GivingUp, _) => {
            format!("{failure}it becomes a dead letter in a few seconds, unless others fail too")
        }
        (stage, Some(handler)) => {
            let name = &plan.handlers[handler].name;
            if epoch.backlog.dispatch.classes[handler].is_open() {
                format!("it waits for the open breaker of {name:?}")
            } else if stage == Wait::Out && !epoch.is_in_line(handler, message.offset()) {
                format!("{failure}it is inside {name:?}, and the queue has stood for {still}")
            } else {
                format!(
                    "{failure}it has waited {still} for {name:?}, whose calls or rate are used up"
                )
            }
        }
    };
    let (id, keys) = (quoted(message.id()), named("KEYS", message.property("KEYS")));
    let others = other_retries(&epoch.backlog.dispatch, head);
    format!("blocked by offset {}{key}: {state} (id {id}{keys}){others}", message.offset())
}

/// The first ids of the messages beside `head` that wait for a retry.
fn other_retries(dispatch: &Dispatch, head: &Entry) -> String {
    let waits = |entry: &&Entry| matches!(entry.stage, Wait::Delayed(_));
    let count = dispatch.delayed().saturating_sub(usize::from(waits(&head)));
    let others = dispatch.window().iter().skip(1).map(|(_, entry)| entry).filter(waits);
    let ids = Vec::from_iter(others.take(count.min(MOST_NAMED)).map(|it| quoted(it.message.id())));
    match count {
        0 => String::new(),
        _ => format!("; {count} more wait for a retry, first {}", ids.join(", ")),
    }
}
