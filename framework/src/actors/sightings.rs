//! What pulling and popping share in answering an operator about single messages.

use tokio::time::Instant;

use super::context::GroupContext;
use crate::flow::dispatch::{Dispatch, Stage};
use crate::flow::fate::{Action, Fate, Order, State};
use crate::flow::retry::Decision;
use crate::flow::scheduler::Ticket;

/// The most messages that a queue names for one key.
pub const MOST_FOUND: usize = 32;

/// Whether a pause would be what holds the message up.
pub fn is_waiting(fate: &Fate) -> bool {
    matches!(fate.state, State::NotReached | State::InLine | State::Waiting)
}

/// Makes a retry due or counts a skip, if the message's fate allows the order.
///
/// It gives the reason of a skip, which the caller has yet to make.
pub fn carry_out(
    group: &GroupContext,
    dispatch: &mut Dispatch,
    ticket: Ticket,
    (order, fate): (&Order, &Fate),
    now: Instant,
) -> Option<String> {
    let Order { queue, offset, id, action, .. } = order;
    let entry = dispatch.window().get(ticket).filter(|_| fate.allows(action))?.into_owned();
    match action {
        Action::Reset => None,
        Action::Retry => {
            queue_event!(info, group, queue, offset, id, "an operator has made a retry due");
            dispatch.make_due(ticket, now);
            None
        }
        Action::Skip(reason) => {
            // One that is with the scheduler is counted when it comes back.
            if let Some(handler) = entry.destination.handler.filter(|_| entry.stage != Stage::Out) {
                let decision = Decision::GiveUp { reason: reason.clone() };
                group.pool.meters(handler).of(&entry.message).count_decision(&decision, 1);
            }
            Some(reason.clone())
        }
    }
}
