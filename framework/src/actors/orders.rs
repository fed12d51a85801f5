//! Passes an operator's questions and orders about single messages on to the group's queues.

use std::sync::Arc;

use super::command::{GroupCommand, Refusal};
use super::handle::GroupHandle;
use super::supervisor::Request;
use crate::flow::fate::{Action, Fate, Order, Query, Sighting, VERSION};

/// `None` for a query that this release cannot read.
pub async fn look_for(handle: &GroupHandle, query: &[u8]) -> Option<Vec<Sighting>> {
    let query = serde_json::from_slice::<Query>(query).ok().filter(|it| it.version == VERSION)?;
    let command = |replies| Request::Command(GroupCommand::LookFor(Arc::new(query), replies));
    Some(handle.ask(command).await)
}

/// Gives the fate in which the order has found its message, or why nothing was done.
pub async fn obey(handle: &GroupHandle, order: Order) -> Result<Fate, String> {
    let Order { queue, offset, .. } = &order;
    if order.action == Action::Reset {
        let is_moved = handle.seek(queue, *offset).await;
        return is_moved.then(Fate::default).ok_or("the queue has changed hands; try again".into());
    }
    let tell = async |again| {
        let order = Box::new(order.clone());
        let command = |replies| Request::Command(GroupCommand::Obey(order, again, replies));
        handle.ask(command).await.pop().unwrap_or(Err(Refusal::NotRunning))
    };
    let mut answer = tell(None).await;
    if let Err(Refusal::NeedsBody) = answer {
        let lookup = handle.context.client.look_up(handle.name(), queue, *offset).await;
        let lookup = lookup.map_err(|error| format!("its body cannot be read again: {error}"))?;
        // A broker tells of a reset only once, and to whichever pull comes first.
        if let Some(offset) = lookup.reset {
            handle.seek(queue, offset).await;
        }
        answer = tell(lookup.message).await;
    }
    answer.map_err(|refusal| {
        let cause = match refusal {
            Refusal::NotRunning => "its queue is changing hands; try again",
            Refusal::NotInMemory => "it has just left the member; see `rmqa find`",
            Refusal::NeedsBody => "the broker no longer has its body, so its next try drops it",
        };
        cause.to_owned()
    })
}
