//! Moves one queue. A broker that resets through the members can move only all of a topic's.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Move;
use crate::BoxError;
use crate::cli::members::Member;
use crate::cli::{Done, Session};
use crate::offsets::{AnyStore, BrokerStore};

const ATTEMPTS: usize = 5;
/// A commit that a member has begun has arrived after this time and some round trips.
const SETTLE: Duration = Duration::from_millis(100);
const ROUND_TRIPS: u32 = 8;

pub async fn reset(session: &Session, group: &str, members: &[Member], planned: &Move) -> Done {
    let Move { queue, to, .. } = planned;
    let by_broker = !members.is_empty() && session.client.resets_itself(queue.broker()).await?;
    if !by_broker {
        refuse_if_unnoticed(members, planned)?;
    }
    let store: &dyn AnyStore = &BrokerStore::new(session.client.clone());
    store.void_gaps(group, queue).await?;
    match members {
        [] => store_while_stopped(session, group, planned).await,
        _ if by_broker => Ok(session.client.reset_queue(group, queue, *to).await?),
        _ => store_while_running(session, group, planned).await,
    }
}

/// Only our members read the stored offset while they run, and only a new value shows a reset.
fn refuse_if_unnoticed(members: &[Member], planned: &Move) -> Result<(), BoxError> {
    let Move { queue, from, to, finished_until } = planned;
    let may_own = |member: &&Member| {
        member.info.as_ref().ok().is_none_or(|info| info.queues.contains_key(queue))
    };
    let mut owners = members.iter().filter(may_own).peekable();
    let is_same = owners.peek().is_some() && *from == Some(*to) && finished_until.is_some();
    let cause = match owners.find(|member| !member.is_ours()) {
        Some(member) if member.info.is_err() => format!("member {} does not answer", member.id),
        Some(member) => format!("member {} would not notice a new offset", member.id),
        None if is_same => "its owner would not notice a reset to the stored offset".to_owned(),
        None => return Ok(()),
    };
    let (broker, advice) = (queue.broker(), "stop the group first, or reset the whole topic");
    Err(format!("{broker} cannot reset a single queue, and {cause}; {advice}").into())
}

pub async fn store_while_stopped(session: &Session, group: &str, planned: &Move) -> Done {
    let Move { queue, to, .. } = planned;
    session.puller.commit(group, queue, *to).await?;
    if session.client.query_offset(group, queue).await? == Some(*to) {
        return Ok(());
    }
    // A broker ignores commits until a pull has reported its own last reset.
    if session.client.resets_itself(queue.broker()).await? {
        return Ok(session.client.reset_queue(group, queue, *to).await?);
    }
    Err(format!("the broker has not kept the offset {to} of {queue}").into())
}

/// The owner reads the offset before each commit, so only a commit under way can overwrite it.
async fn store_while_running(session: &Session, group: &str, planned: &Move) -> Done {
    let Move { queue, to, .. } = planned;
    for _ in 0..ATTEMPTS {
        let before = session.client.query_offset(group, queue).await?.unwrap_or(*to);
        let sent = Instant::now();
        session.puller.commit(group, queue, *to).await?;
        sleep(SETTLE + sent.elapsed() * ROUND_TRIPS).await;
        // The owner may already have gone on from the new offset.
        let held = session.client.query_offset(group, queue).await?;
        if held.is_some_and(|held| held >= *to && (*to >= before || held < before)) {
            return Ok(());
        }
    }
    Err(format!("the offset of {queue} keeps being overwritten; stop the group first").into())
}
