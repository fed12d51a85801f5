//! Says in plain words what the oldest unfinished message is waiting for.

use std::time::Duration;

use tokio::time::Instant;

use super::context::GroupContext;
use crate::config::GroupPlan;
use crate::error_text::quoted;
use crate::flow::dispatch::{Dispatch, Entry, Stage};
use crate::flow::scheduler::{EpochId, Ticket};
use crate::status::rough;

/// A queue that has moved within this time needs no explanation.
pub const STILL_AFTER: Duration = Duration::from_secs(2);
const MOST_NAMED: usize = 3;

pub struct Blockade<'a> {
    pub group: &'a GroupContext,
    pub plan: &'a GroupPlan,
    pub dispatch: &'a Dispatch,
    pub epoch: EpochId,
    /// For how long nothing has moved.
    pub still: Duration,
}

impl Blockade<'_> {
    /// `None` if the message is not in memory, or needs no explanation.
    pub fn describe(&self, ticket: Ticket, now: Instant) -> Option<String> {
        let Self { group, plan, dispatch, epoch, still } = *self;
        let is_failing = |head: &Entry| head.last_error().is_some() && head.stage != Stage::Leaving;
        let is_notable =
            |head: &Entry| still >= STILL_AFTER || is_failing(head) || head.stage == Stage::Held;
        let head = &*dispatch.window().get(ticket).filter(|head| is_notable(head))?;
        let is_in_line = |handler| group.pool.with(|it| it.is_in_line(epoch, handler, ticket));
        let message = &head.message;
        let named = |name, text: Option<&str>| {
            text.map(|it| format!(", {name} {}", quoted(it))).unwrap_or_default()
        };
        // A computed key is not known while the body is dropped, and no other may stand in for it.
        let stand_in = message.keys().next().filter(|_| plan.order_key.property().is_some());
        let key = named("key", group.router.key_of(message).as_deref().or(stand_in));
        let failure = head.last_error().map(|error| match head.is_attempt_unspent {
            true => format!("attempt {} failed with {}; ", message.attempt(), quoted(error)),
            false => format!(
                "attempt {} failed with {}; ",
                message.attempt().saturating_sub(1),
                quoted(error)
            ),
        });
        let (failure, still) = (failure.unwrap_or_default(), rough(still));
        let state = match (head.stage, head.destination.handler) {
            (Stage::Held | Stage::Waiting, _) if head.destination.is_another_member() => {
                let (topic, tag) =
                    (quoted(message.topic()), quoted(message.tag().unwrap_or_default()));
                format!(
                    "it is waiting for another member, with a handler for topic {topic}, tag {tag}"
                )
            }
            // Its reason may quote a body that did not decode.
            (Stage::Leaving, _) | (_, None) => "it is being handed back to the broker".to_owned(),
            (Stage::Delayed(due), _) => {
                format!("{failure}next try in {}", rough(due.saturating_duration_since(now)))
            }
            (Stage::Unloaded, _) => format!("{failure}it is being read again for its next try"),
            (Stage::GivingUp, _) => {
                format!(
                    "{failure}it becomes a dead letter in a few seconds, unless others fail too"
                )
            }
            (stage, Some(handler)) => {
                let name = &plan.handlers[handler].name;
                if dispatch.classes[handler].is_open() {
                    format!("it waits for the open breaker of {name:?}")
                } else if stage == Stage::Out && !is_in_line(handler) {
                    format!("{failure}it is inside {name:?}, and the queue has stood for {still}")
                } else if group.pool.with(|it| it.is_filling_batch(handler, now)) {
                    format!(
                        "{failure}it has waited {still} for a batch of {name:?} to fill (`batch.wait`)"
                    )
                } else {
                    format!(
                        "{failure}it has waited {still} for {name:?}, whose calls or rate are used up"
                    )
                }
            }
        };
        let (id, keys) = (quoted(message.id()), named("KEYS", message.property("KEYS")));
        let others = other_retries(dispatch, head);
        let (offset, queue) = (message.offset(), message.queue().id());
        Some(match (plan.pops(), group.is_ordered()) {
            (false, _) => {
                format!("blocked by offset {offset}{key}: {state} (id {id}{keys}){others}")
            }
            (true, is_ordered) => {
                let lead = if is_ordered { "blocked by" } else { "the oldest message is at" };
                format!(
                    "{lead} offset {offset} of queue {queue}{key}: {state} (id {id}{keys}){others}"
                )
            }
        })
    }
}

/// Names the limit with this `key`, which has been reached.
pub fn full_buffer(key: &str) -> String {
    match key {
        "client.memory" => "the memory budget is full (`client.memory`)".to_owned(),
        _ => format!("its buffer is full (`{key}`)"),
    }
}

/// The first ids of the messages beside `head` that wait for a retry.
fn other_retries(dispatch: &Dispatch, head: &Entry) -> String {
    let waits = |entry: &Entry| matches!(entry.stage, Stage::Delayed(_));
    let count = dispatch.delayed().saturating_sub(usize::from(waits(head)));
    let others = dispatch.window().iter().skip(1).map(|(_, entry)| entry).filter(|it| waits(it));
    let ids = Vec::from_iter(others.take(count.min(MOST_NAMED)).map(|it| quoted(it.message.id())));
    match count {
        0 => String::new(),
        _ => format!("; {count} more wait for a retry, first {}", ids.join(", ")),
    }
}
