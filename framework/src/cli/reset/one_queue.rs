//! Moves one queue. A broker that resets through the members can move only all of a topic's.

use super::Move;
use crate::cli::find::Group;
use crate::cli::members::Roll;
use crate::cli::{Done, Session};
use crate::flow::fate::{Action, Order, VERSION};
use crate::offsets::{AnyStore, BrokerStore};
use crate::{MessageQueue, RequestError};

/// A broker resets only physical queues.
async fn resets_itself(session: &Session, queue: &MessageQueue) -> Result<bool, RequestError> {
    Ok(!queue.is_logical() && session.client.resets_itself(queue.broker()).await?)
}

pub async fn reset(session: &Session, group: &str, roll: &Roll, planned: &Move) -> Done {
    let Move { queue, to, .. } = planned;
    let store: &dyn AnyStore = &BrokerStore::new(session.client.clone());
    if !roll.members.is_empty() && resets_itself(session, queue).await? {
        store.void_gaps(group, queue).await?;
        return Ok(session.client.reset_queue(group, queue, *to).await?);
    }
    let members = Group::list(session, &roll.brokers, group).await;
    let mut owners = members.ask(session, None, Vec::new()).await;
    owners.retain(|it| it.info.as_ref().ok().is_none_or(|info| info.queues.contains_key(queue)));
    if let Some(deaf) = owners.iter().find(|owner| owner.sightings.is_none()) {
        let cause = if deaf.info.is_ok() { "takes no such order" } else { "does not answer" };
        return Err(format!(
            "{} cannot reset a single queue, and member {} {cause}; stop the group first, or \
             reset the whole topic",
            queue.broker(),
            deaf.member
        )
        .into());
    }
    if owners.is_empty() {
        store.void_gaps(group, queue).await?;
        return store_while_stopped(session, group, planned).await;
    }
    for owner in owners {
        let (member, queue, id) = (owner.member, queue.clone(), String::new());
        let order =
            Order { version: VERSION, member, queue, offset: *to, id, action: Action::Reset };
        session.client.give_order(group, &order).await??;
    }
    Ok(())
}

pub async fn store_while_stopped(session: &Session, group: &str, planned: &Move) -> Done {
    let Move { queue, to, .. } = planned;
    session.puller.commit(group, queue, *to).await?;
    if session.client.query_offset(group, queue).await? == Some(*to) {
        return Ok(());
    }
    // A broker ignores commits until a pull has reported its own last reset.
    if resets_itself(session, queue).await? {
        return Ok(session.client.reset_queue(group, queue, *to).await?);
    }
    Err(format!("the broker has not kept the offset {to} of {queue}").into())
}
