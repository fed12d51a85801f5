//! Reads again what the filter thinned before a new member was known, and forwards that member's
//! messages. Only an unordered group needs this: an ordered one asks before it handles a reply.
//!
//! It also looks again for the messages that were stuck when their queue went back.

use std::ops::Range;
use std::rc::Rc;
use std::task::Context;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rocketmq_actors_syntax::TagExpression;

use super::{QueueContext, hand_backs};
use crate::client::{PullRequest, PullStatus};
use crate::filter::Coverage;
use crate::flow::position::{Fingerprint, QueuePosition};
use crate::message;
use crate::outcome::Purpose;
use crate::protocol::Subscription;
use crate::{BoxError, Message};

#[derive(Default)]
pub struct Rereads {
    waiting: Vec<(Range<u64>, Widening)>,
    /// Each with the first offset of its range.
    under_way: Vec<(u64, LocalBoxFuture<'static, ()>)>,
}

/// The coverage that a range was read under, and the one that came after it.
#[derive(Clone)]
pub struct Widening {
    pub known: Rc<Coverage>,
    pub latest: Rc<Coverage>,
}

impl Rereads {
    pub fn add(&mut self, offsets: Range<u64>, widening: Widening) {
        self.waiting.push((offsets, widening));
    }

    /// The queue goes on at `from`. Those of `stuck` that it will not read again become dead letters.
    pub fn rescue(&mut self, context: &Rc<QueueContext>, from: u64, mut stuck: Vec<Message>) {
        stuck.retain(|message| message.offset() >= from);
        if !stuck.is_empty() {
            self.under_way.push((from, rescue(context.clone(), stuck).boxed_local()));
        }
    }

    pub fn is_idle(&self) -> bool {
        self.under_way.is_empty()
    }

    /// True if anything happened.
    ///
    /// Only what lies below every unfinished message is read again. A hand-over may stop at any
    /// such message, and the next owner would handle what was forwarded from beyond it once more.
    pub fn poll(
        &mut self,
        context: &Rc<QueueContext>,
        position: &mut QueuePosition,
        cx: &mut Context<'_>,
    ) -> bool {
        let (finished, ranges) = (position.finished(), self.waiting.len());
        // What lies beyond is yet to be pulled.
        let passed = position.received();
        self.waiting.retain_mut(|(offsets, widening)| {
            offsets.end = offsets.end.min(passed);
            let ready = offsets.start..offsets.end.min(finished);
            if !ready.is_empty() && self.under_way.is_empty() {
                offsets.start = ready.end;
                let (from, reading) =
                    (ready.start, reread(context.clone(), ready, widening.clone()));
                self.under_way.push((from, reading.boxed_local()));
            }
            !offsets.is_empty()
        });
        let before = self.under_way.len();
        self.under_way.retain_mut(|(_, reading)| reading.poll_unpin(cx).is_pending());
        let waiting = self.waiting.iter().map(|(offsets, _)| offsets.start);
        position.set_unread(self.under_way.iter().map(|(from, _)| *from).chain(waiting).min());
        self.under_way.len() < before || self.waiting.len() < ranges
    }
}

async fn reread(
    context: Rc<QueueContext>,
    mut offsets: Range<u64>,
    Widening { known, latest }: Widening,
) {
    let QueueContext { group, .. } = &*context;
    // More than one member may have joined.
    let confirm = async || context.peers.confirm(&context.host()).await;
    context.persist("learn the members' subscriptions", None, confirm).await;
    let coverage = context.peers.coverage();
    let is_missed = |message: &Message| {
        group.router.handler_for(message).is_none()
            && !known.takes(message)
            // A member that is forgotten by now is still owed a dead letter.
            && (coverage.keep(message) || latest.takes(message))
    };
    while !offsets.is_empty() {
        let read = async || read(&context, offsets.clone()).await;
        let (messages, next) =
            context.persist("read for a new member", Some(offsets.start), read).await;
        let missed = Vec::from_iter(messages.into_iter().filter(is_missed));
        group.meters.for_other_members.increment(missed.len() as u64);
        hand_backs::send_all(&context, missed, Purpose::Forward).await;
        offsets.start = next;
    }
}

async fn rescue(context: Rc<QueueContext>, stuck: Vec<Message>) {
    let QueueContext { group, queue, .. } = &*context;
    for message in stuck {
        let look_up = async || group.client.look_up(group.name(), queue, message.offset()).await;
        let found =
            context.persist("look for a message", Some(message.offset()), look_up).await.message;
        let is_lost = found.as_ref().map(Fingerprint::of) != Some(Fingerprint::of(&message));
        if is_lost && !message.has_body() {
            context.report_gone(&message);
        } else if is_lost {
            context.unroutable.increment(1);
            let reason = "it was not finished when the broker lost it".to_owned();
            hand_backs::send_all(&context, [message], Purpose::DeadLetter(reason)).await;
        }
    }
}

/// The first messages within `offsets`, and where to go on.
async fn read(
    context: &QueueContext,
    offsets: Range<u64>,
) -> Result<(Vec<Message>, u64), BoxError> {
    let (QueueContext { group, queue, .. }, offset) = (context, offsets.start);
    let request = PullRequest {
        group: group.name(),
        queue,
        offset,
        count: context.plan().pull.batch_size,
        hold: None,
        subscription: &Subscription::tags(queue.topic(), &TagExpression::All, 0),
        broker_id: 0,
    };
    let reply = group.client.pull(request).await?;
    let decoded = message::decode(reply.body, queue, &group.client.decoding(group.name()));
    let mut messages = decoded.messages;
    let next = match (decoded.stop, messages.last()) {
        _ if reply.status == PullStatus::OffsetReset => offset,
        // The broker has lost the rest.
        _ if reply.from_master && offset >= reply.max => offsets.end,
        (Some(_), Some(last)) => last.offset() + 1,
        // Nobody can tell whose a damaged record is.
        (Some(_), None) => offset + 1,
        (None, _) => reply.next,
    };
    if next <= offset {
        return Err("the broker gives no message there".into());
    }
    messages.retain(|message| offsets.contains(&message.offset()));
    Ok((messages, next))
}
