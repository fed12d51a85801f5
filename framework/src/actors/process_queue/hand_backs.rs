//! Hands messages back to the brokers, for a later delivery or as dead letters.

use std::cell::Cell;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::{QueueContext, RETRY};
use crate::Message;
use crate::client::RequestError;
use crate::error_text::shortened_to;
use crate::filter::no_handler;
use crate::flow::dispatch::{Dispatch, HandBack};
use crate::flow::position::{Fingerprint, QueuePosition};
use crate::flow::scheduler::Ticket;
use crate::outcome::Purpose;

/// The most copies in flight for one queue.
const AT_ONCE: usize = 64;
/// A large copy counts once more for each such part of its body.
const BODY_PART: usize = 64 * 1024;
/// How long a message that cannot be forwarded may hold its queue back. Most deploys end sooner.
const FORWARD_PATIENCE: Duration = Duration::from_secs(15 * 60);
/// A copy that is too large is offered again only this seldom, since each offer may send it whole.
const UNFIT_PAUSE: Duration = Duration::from_secs(20);

/// What a hand-back takes in memory while it is under way, beside its message and its reason.
const SIZE: usize = 2048;
/// The most bytes of its last error that a retry carries.
const LONGEST_ERROR: usize = 512;
/// For this long into a drain, a message that was refused is offered again.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct HandBacks {
    under_way: FuturesUnordered<LocalBoxFuture<'static, (Ticket, Ending)>>,
    offers: Rc<Offers>,
}

struct Offers {
    /// A message holds a slot only during an offer, so one that waits keeps no other waiting.
    slots: Semaphore,
    /// How many of the messages under way were refused, and wait for their next offer or make it.
    refused: Cell<usize>,
    /// From then on, no offer is repeated.
    closes_at: Cell<Option<Instant>>,
}

enum Ending {
    /// With the message's fingerprint, unless it is unreadable.
    Taken(Option<Fingerprint>),
    /// No broker has it, and it is to be delivered here at this time.
    Kept(Instant),
}

impl Default for Offers {
    fn default() -> Self {
        Self { slots: Semaphore::new(AT_ONCE), refused: Cell::new(0), closes_at: Cell::new(None) }
    }
}

impl Offers {
    fn is_closed(&self, now: Instant) -> bool {
        self.closes_at.get().is_some_and(|time| time <= now)
    }
}

impl HandBacks {
    /// A drain begins. What the brokers refuse for long stays unfinished, for the next owner.
    pub fn close(&self, now: Instant) {
        self.offers.closes_at.set(Some(now + DRAIN_PATIENCE));
    }

    /// Whether no more copy will be stored.
    pub fn is_at_rest(&self, now: Instant) -> bool {
        let is_idle = self.offers.slots.available_permits() == AT_ONCE;
        self.under_way.is_empty()
            || (self.offers.is_closed(now) && is_idle && self.first_offers() == 0)
    }

    pub fn first_offers(&self) -> usize {
        self.under_way.len() - self.offers.refused.get()
    }

    /// True if any message has been begun, has been taken, or has come back.
    pub fn step(
        &mut self,
        context: &Rc<QueueContext>,
        dispatch: &mut Dispatch,
        position: &mut QueuePosition,
        cx: &mut Context<'_>,
    ) -> bool {
        let mut busy = false;
        while dispatch.unsent() > 0
            && self.first_offers() < AT_ONCE
            && let Some(charge) = (context.account.overdraw(SIZE))
                .or_else(|| self.under_way.is_empty().then(|| context.account.force(SIZE)))
            && let Some(HandBack { ticket, message, purpose, charge: reason }) =
                dispatch.next_hand_back()
        {
            let charges = (charge, reason);
            let entry = dispatch.window().get(ticket);
            let error = entry.and_then(|it| Some(shortened_to(LONGEST_ERROR, it.last_error()?)));
            let ending = hand_back(context.clone(), self.offers.clone(), message, purpose, error);
            self.under_way
                .push(ending.map(move |ending| (drop(charges), (ticket, ending)).1).boxed_local());
            busy = true;
        }
        while !self.under_way.is_empty()
            && let Poll::Ready(Some((ticket, ending))) = self.under_way.poll_next_unpin(cx)
        {
            match ending {
                Ending::Taken(original) => {
                    original.into_iter().for_each(|original| position.note_copy(original));
                    dispatch.handed_back(ticket);
                }
                Ending::Kept(due) => dispatch.keep(ticket, due),
            }
            busy = true;
        }
        busy
    }
}

/// Hands back messages that are not in the backlog.
pub async fn send_all(
    context: &Rc<QueueContext>,
    messages: impl IntoIterator<Item = Message>,
    purpose: Purpose,
) {
    let offers = Rc::<Offers>::default();
    let send = |message| hand_back(context.clone(), offers.clone(), message, purpose.clone(), None);
    futures::future::join_all(messages.into_iter().map(send)).await;
}

/// Offers the message until a broker has it safely, or until it is time to deliver it here.
async fn hand_back(
    context: Rc<QueueContext>,
    offers: Rc<Offers>,
    message: Message,
    mut purpose: Purpose,
    last_error: Option<String>,
) -> Ending {
    let (group, offset) = (&context.group, message.offset());
    let mut hand_back = group.client.hand_back(group.name(), &message);
    hand_back.error = last_error.as_deref();
    let began = Instant::now();
    let due = purpose.delay_mut().map(|delay| began + *delay);
    let weight = (1 + message.stored_len() / BODY_PART).min(AT_ONCE) as u32;
    let (mut backoff, mut has_failed) = (RETRY, false);
    let ending = loop {
        let slot = offers.slots.acquire_many(weight).await;
        if has_failed && offers.is_closed(Instant::now()) {
            drop(slot);
            return std::future::pending().await;
        }
        // Boxed, so that a message that waits for a slot takes little memory.
        let offered = Box::pin(hand_back.offer(&purpose)).await;
        drop(slot);
        let Err(error) = offered else {
            break Ending::Taken(message.is_readable().then(|| Fingerprint::of(&message)));
        };
        if !std::mem::replace(&mut has_failed, true) {
            offers.refused.update(|count| count + 1);
        }
        report(&context, &purpose, offset, &error);
        let mut next = Instant::now() + backoff.fail();
        match due {
            // Its copy is on the way, and an attempt here as well would double the message.
            _ if hand_back.is_stored() => {}
            Some(due) if error.is_unfit() || due <= Instant::now() => break Ending::Kept(due),
            Some(due) => next = next.min(due),
            None if purpose == Purpose::Forward => {
                if let Some(reason) = reason_to_give_up(&context, &message, began, &error) {
                    purpose = Purpose::DeadLetter(reason);
                    context.unroutable.increment(1);
                } else if error.is_unfit() {
                    next += UNFIT_PAUSE;
                }
            }
            None => {}
        }
        sleep_until(next).await;
        if let (Some(due), Some(delay)) = (due, purpose.delay_mut()) {
            *delay = due.saturating_duration_since(Instant::now());
            if delay.is_zero() && !hand_back.is_stored() {
                break Ending::Kept(due);
            }
        }
    };
    if has_failed {
        offers.refused.update(|count| count - 1);
        context.trouble.borrow_mut().clear(Instant::now());
    }
    if let Purpose::DeadLetter(reason) = &purpose {
        group.note_dead_letter(&message, reason, hand_back.reduction());
        // Boxed, for the same reason as an offer.
        Box::pin(group.callbacks.dead_letter(&message, reason)).await;
    }
    ending
}

/// A message that cannot be forwarded keeps the stored offset below it, so it reaches its handler
/// when the queue does. This says why it should wait for that no longer.
fn reason_to_give_up(
    context: &QueueContext,
    message: &Message,
    since: Instant,
    error: &RequestError,
) -> Option<String> {
    if !context.peers.coverage().takes(message) {
        return Some(no_handler(message));
    }
    (since.elapsed() >= FORWARD_PATIENCE)
        .then(|| format!("it cannot reach another member: {error}"))
}

fn report(context: &QueueContext, purpose: &Purpose, offset: u64, error: &RequestError) {
    let QueueContext { group, queue, trouble, .. } = context;
    let (what, meanwhile) = match purpose {
        Purpose::Retry(_) | Purpose::Postpone(_) => {
            ("hand a message back for its retry", "it waits in memory")
        }
        Purpose::Forward => ("pass a message on to another member", "trying again"),
        Purpose::DeadLetter(_) => ("move a message to the dead-letter topic", "trying again"),
    };
    group.meters.failed_others.increment(1);
    let (reason, now) = (format!("cannot {what}: {error}"), Instant::now());
    trouble.borrow_mut().fail(&reason, now);
    if let Some(failures) = group.request_failures.borrow_mut().fail(what, queue, now) {
        queue_event!(warn, group, queue, offset, failures, reason, "cannot {what}; {meanwhile}");
    }
}
