//! Makes the checks that the queue's position asks for, one at a time.

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, OptionFuture, join, join_all};
use tokio::time::Instant;

use super::QueueContext;
use crate::client::{Lookup, bisect};
use crate::flow::position::{Check, Finding, Fingerprint, QueuePosition};
use crate::trouble::Trouble;

/// Why a check came to no finding.
enum Setback {
    Reset(u64),
    Failed(String),
}

pub struct Checked {
    finding: Result<Finding, Setback>,
    members: Option<Result<(), String>>,
}

#[derive(Default)]
pub struct Verifier {
    check: Option<LocalBoxFuture<'static, Checked>>,
    pub trouble: Trouble,
}

impl Verifier {
    /// Starts the check that is due, and is ready when one has ended.
    pub fn poll(
        &mut self,
        context: &Rc<QueueContext>,
        position: &mut QueuePosition,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Poll<Checked> {
        if let Some(check) = position.next_check(now) {
            let context = context.clone();
            let check = async move {
                let host = context.host();
                let members = check.asks_members.then(|| Box::pin(context.peers.confirm(&host)));
                let (finding, members) =
                    join(inspect(&context, &check), OptionFuture::from(members)).await;
                Checked { finding, members }
            };
            self.check = Some(check.boxed_local());
        }
        let Some(check) = &mut self.check else { return Poll::Pending };
        let checked = ready!(check.poll_unpin(cx));
        self.check = None;
        Poll::Ready(checked)
    }

    /// Tells the position and the operator. Gives the offset of a reset that the check ran into.
    pub fn conclude(
        &mut self,
        context: &QueueContext,
        position: &mut QueuePosition,
        Checked { finding, members }: Checked,
        now: Instant,
    ) -> Option<u64> {
        let QueueContext { group, queue, .. } = context;
        let knows_members = members == Some(Ok(()));
        let (finding, failure) = match finding {
            Err(Setback::Reset(offset)) => return Some(offset),
            Err(Setback::Failed(cause)) => (None, Some(cause)),
            Ok(finding) => (Some(finding), members.and_then(Result::err)),
        };
        if let Some(back) = position.checked(finding, knows_members, now) {
            group.meters.rewinds.increment(1);
            queue_event!(
                warn,
                group,
                queue,
                offset = position.received(),
                back,
                "the broker has lost messages of this queue, or its topic was made anew; going back \
                 so that no new message is skipped"
            );
        }
        match failure {
            Some(cause) => {
                self.trouble.fail(&cause, now);
                if !context.is_paused_on_broker() {
                    group.meters.failed_others.increment(1);
                    context.log_failure("verify the offset", None, &cause, now);
                }
            }
            None => drop(self.trouble.clear(now)),
        }
        None
    }
}

async fn inspect(context: &QueueContext, check: &Check) -> Result<Finding, Setback> {
    // Each answer belongs to the log that the answers after it are found to belong to.
    let is_covered = check.expected.last().is_some_and(|newest| newest.covers(check.until));
    let at_end =
        check.until.checked_sub(1).filter(|_| !is_covered).map(|last| look_up(context, last));
    let at_end = OptionFuture::from(at_end).await.transpose()?;
    let client = &context.group.client;
    let earliest = match context.filter().popped_topic() {
        // Access control would take the rest of such a topic's name for another group's.
        Some(_) => None,
        // The proxy hides it. Any value will do, since the position forgets it when in doubt.
        None if client.is_behind_proxy() => Some(0),
        None => client.earliest_store_time(&context.queue).await,
    };
    let is_same_log = earliest.is_some()
        && earliest == check.earliest
        && (!client.is_behind_proxy() || are_as_old(context, &check.expected).await);
    if !is_same_log {
        for expected in &check.expected {
            let place = look_up(context, expected.offset).await?;
            if place.is_past_the_end() || place.found.is_some_and(|it| expected.is_replaced_by(&it))
            {
                let lost = check.copied.map_or(*expected, |copied| expected.no_later_than(&copied));
                return find_last_common(context, &lost, &place).await;
            }
        }
    }
    match at_end {
        Some(place) if place.is_past_the_end() => {
            place.require_master()?;
            let before = check.expected.last().copied();
            let offset = before.map_or(0, |before| before.offset + 1).max(place.bounds.start);
            Ok(Finding::OtherLog { offset, before })
        }
        place => Ok(Finding::SameLog { newest: place.and_then(|it| it.found), earliest }),
    }
}

/// Whether the messages in these places are no newer than expected, as another log's would be.
async fn are_as_old(context: &QueueContext, expected: &[Fingerprint]) -> bool {
    let QueueContext { group, queue, .. } = context;
    let checks =
        expected.iter().map(|it| group.client.was_stored_by(queue, it.offset, it.stored_millis()));
    join_all(checks).await.into_iter().all(|is_as_old| is_as_old)
}

/// Finds where the broker's log parts from the one that had the `lost` message.
async fn find_last_common(
    context: &QueueContext,
    lost: &Fingerprint,
    place: &Place,
) -> Result<Finding, Setback> {
    place.require_master()?;
    let (oldest, end) = (place.bounds.start, place.bounds.end.min(lost.offset));
    // A replacement that is older than the lost message shows that the clock cannot be trusted.
    let end = if place.found.is_some_and(|found| lost.follows(&found)) { oldest } else { end };
    let mut before = None;
    let is_common = async |offset| {
        let found = look_up(context, offset).await?.found;
        let common = found.filter(|it| it.offset == offset && it.is_stored() && lost.follows(it));
        before = common.or(before);
        Ok(common.is_some())
    };
    let offset = bisect(oldest..end, is_common).await?;
    Ok(Finding::OtherLog { offset, before })
}

/// What stands at one offset, without the message's body.
struct Place {
    offset: u64,
    found: Option<Fingerprint>,
    bounds: std::ops::Range<u64>,
    from_master: bool,
}

impl Place {
    fn is_past_the_end(&self) -> bool {
        self.found.is_none() && self.offset >= self.bounds.end
    }

    /// A replica may only be behind, so it cannot show that the log has changed.
    fn require_master(&self) -> Result<(), Setback> {
        let difference = match (self.offset + 1).saturating_sub(self.bounds.end) {
            _ if self.from_master => return Ok(()),
            0 => "has other messages".to_owned(),
            behind => format!("is behind by {behind}"),
        };
        Err(Setback::Failed(format!("the replica {difference}; waiting for it or the master")))
    }
}

async fn look_up(context: &QueueContext, offset: u64) -> Result<Place, Setback> {
    let lookup = context.group.client.look_up(context.group.name(), &context.queue, offset).await;
    let Lookup { bounds, from_master, message, reset } =
        lookup.map_err(|error| Setback::Failed(error.to_string()))?;
    if let Some(offset) = reset {
        return Err(Setback::Reset(offset));
    }
    let expired = (from_master && offset < bounds.start).then(|| Fingerprint::expired(offset));
    let found = message.as_ref().map(Fingerprint::of).or(expired);
    Ok(Place { offset, found, from_master, bounds })
}
