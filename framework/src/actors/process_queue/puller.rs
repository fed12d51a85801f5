//! Makes the pulls that the planner asks for, within the queue's share of memory.

use std::ops::Range;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rocketmq_actors_syntax::TagExpression;
use tokio::time::Instant;

use super::{QueueContext, RETRY};
use crate::Message;
use crate::backoff::Backoff;
use crate::client::{PullReply, PullRequest, PullStatus, RequestError};
use crate::flow::dispatch::MESSAGE_OVERHEAD;
use crate::flow::health::MARGIN;
use crate::flow::memory::Charge;
use crate::flow::planner::{Planner, Pull};
use crate::message::{self, Stop};
use crate::protocol::{Subscription, response};
use crate::trouble::Trouble;

const FIRST_ESTIMATE: usize = 32 * 1024;
/// A broker that has forgotten the subscription needs a heartbeat, not a rest.
const PAUSE_AFTER_HEARTBEAT: Duration = Duration::from_millis(250);
/// How often a queue that has no room to pull asks for its end, so that its lag stays true.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// Waiting this long for a turn at the memory is worth a warning.
const FAMINE: Duration = Duration::from_secs(60);
/// A record counts as damaged for good when it has come damaged this often on its own.
const DAMAGED_TRIES: u32 = 5;
/// A pull that takes longer behind a backlog has waited for the link or the broker.
const SLOW_PULL: Duration = Duration::from_secs(1);

/// What the next pull waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Paused,
    /// What it would bring could not be handled yet.
    Order,
    /// The handlers have enough waiting for them.
    Enough,
    /// The queue's turn at `client.memory`.
    Memory,
    /// Only pulls ahead of need lack memory, so the queue is not held up.
    MemoryAhead,
    /// The setting with this key.
    Limit(&'static str),
}

impl Obstacle {
    /// The key of the setting that holds the queue up, if one does.
    pub fn key(self) -> Option<&'static str> {
        match self {
            Self::Memory => Some("client.memory"),
            Self::Limit(key) => Some(key),
            Self::Paused | Self::Order | Self::Enough | Self::MemoryAhead => None,
        }
    }
}

/// The messages of one reply, with the memory that they take.
pub struct Delivery {
    pub messages: Vec<Message>,
    pub charge: Option<Charge>,
    /// The number of the position's checks that had begun when it arrived.
    pub arrived: u64,
}

/// A reply that the queue cannot simply go on from.
pub enum Surprise {
    Reset(u64),
    /// The queue ends below the offset that was asked for.
    PastTheEnd,
}

enum Landing {
    Pull {
        pull: Pull,
        sent: Instant,
        reserved: Option<Charge>,
        reply: Result<PullReply, RequestError>,
    },
    Probe(Option<u64>),
}

pub struct Puller {
    context: Rc<QueueContext>,
    planner: Planner<Delivery>,
    in_flight: FuturesUnordered<LocalBoxFuture<'static, Landing>>,
    /// The memory that the next reply is expected to take.
    estimate: usize,
    /// The offset and size of the lowest reply that found no room. Nothing beyond it is pulled
    /// until it is in, since those pulls could keep taking the room that it needs.
    refused: Option<(u64, usize)>,
    /// The offset whose reply cannot be read, and how often it has been pulled alone.
    damaged: Option<(u64, u32)>,
    /// Nothing that the queue can do would make room for the next reply.
    pub is_urgent: bool,
    /// In its turn at the memory it may take several replies. See [`Account::reserve_in_turn`].
    ///
    /// [`Account::reserve_in_turn`]: crate::flow::memory::Account::reserve_in_turn
    pub takes_long_turns: bool,
    /// It asks for every message, since more is wanted than the members take now.
    pub is_unfiltered: bool,
    checks_begun: u64,
    broker_id: u64,
    /// The last pull was a [`SLOW_PULL`].
    is_slow: bool,
    /// The queue's end as last heard, from a pull or a probe.
    end: u64,
    probe_at: Instant,
    active_at: Instant,
    paused_until: Option<Instant>,
    backoff: Backoff,
    obstacle: Option<Obstacle>,
    /// Since when the queue has held nothing and been refused memory, or was last reported so.
    hungry_since: Option<Instant>,
    trouble: Trouble,
}

impl Puller {
    /// Begins at the first of `offsets`, which the queue is known to have.
    pub fn new(context: Rc<QueueContext>, offsets: Range<u64>, now: Instant) -> Self {
        Self {
            planner: Planner::new(offsets.clone(), context.plan().pull.batch_size),
            context,
            in_flight: FuturesUnordered::new(),
            estimate: FIRST_ESTIMATE,
            refused: None,
            damaged: None,
            is_urgent: false,
            takes_long_turns: false,
            is_unfiltered: false,
            checks_begun: 0,
            broker_id: 0,
            is_slow: false,
            end: offsets.end,
            probe_at: now + PROBE_INTERVAL,
            active_at: now,
            paused_until: None,
            backoff: RETRY,
            obstacle: None,
            hungry_since: None,
            trouble: Trouble::default(),
        }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// Where the next reply begins.
    pub fn next(&self) -> u64 {
        self.planner.next()
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        self.obstacle
    }

    pub fn trouble(&self, now: Instant) -> Option<String> {
        self.trouble.summary(now)
    }

    /// For how long no request has ended, if that is past every deadline.
    pub fn hang(&self, now: Instant) -> Option<Duration> {
        let rest = self.context.plan().pull.interval;
        let longest = self.context.idling().hold * 2
            + self.context.group.client.plan().request_timeout * 4
            + rest
            + MARGIN;
        let silence = |since| Some(now - since).filter(|silence| *silence > longest);
        silence(self.active_at)?;
        // On a slow link a pull can wait longer than that for its turn.
        let QueueContext { group, queue, .. } = &*self.context;
        let pulling = group.client.last_pulling(group.name(), queue);
        silence(pulling.map_or(self.active_at, |at| at.max(self.active_at)))
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.paused_until
            .or((self.obstacle.is_some() && self.in_flight.is_empty()).then_some(self.probe_at))
    }

    /// The next reply in order, with the offsets that it accounts for, if that `may_go`.
    pub fn release(
        &mut self,
        may_go: impl FnOnce(Range<u64>, &Delivery) -> bool,
    ) -> Option<(Range<u64>, Delivery)> {
        self.planner.release_if(may_go)
    }

    /// Sends the pulls below `until` that are due, as far as an offset has no `obstacle`.
    pub fn send(&mut self, until: u64, obstacle: impl Fn(u64) -> Option<Obstacle>, now: Instant) {
        self.paused_until = self.paused_until.filter(|until| now < *until);
        self.obstacle = None;
        let settings = self.context.plan().pull;
        let fitting = self.context.account.reply_size() / self.context.message_size.get();
        // A power of two seldom changes, and each change spoils the planner's predictions.
        let fitting = 1 << fitting.clamp(1, u32::MAX as usize).ilog2();
        self.planner.set_batch_size(settings.batch_size.min(fitting));
        if !settings.interval.is_zero() {
            self.planner.slow_down();
        }
        let mut has_turn = false;
        while self.paused_until.is_none()
            && let Some(mut pull) = self.planner.propose().filter(|pull| pull.offset < until)
        {
            if self.damaged.is_some_and(|(offset, _)| offset == pull.offset) {
                pull.count = 1;
            }
            let expected = match self.refusal() {
                Some((offset, _)) if offset < pull.offset => break,
                Some((offset, size)) if offset == pull.offset => size,
                _ => self.estimate,
            };
            // A long poll may wait for hours, so it is charged only when its reply is here.
            let account = &self.context.account;
            let reserved = match obstacle(pull.offset) {
                Some(obstacle) => Err(obstacle),
                None if pull.long_poll => Ok(None),
                None if pull.offset == self.next() => {
                    has_turn = self.takes_long_turns && !self.is_slow;
                    account.reserve(expected, self.is_urgent).map(Some).ok_or(Obstacle::Memory)
                }
                None => (account.reserve_ahead(expected))
                    .or_else(|| has_turn.then(|| account.reserve_in_turn(expected))?)
                    .map(Some)
                    .ok_or(Obstacle::MemoryAhead),
            };
            match reserved {
                Ok(reserved) => self.start(pull, reserved, now),
                // Replies beyond a gap would hold the bytes that filling it needs.
                Err(obstacle)
                    if obstacle != Obstacle::Enough && self.planner.evict_beyond(pull.offset) => {}
                Err(obstacle) => return self.starve(obstacle, now),
            }
        }
    }

    fn start(&mut self, pull: Pull, reserved: Option<Charge>, sent: Instant) {
        // Memory that is set aside through a long wait would turn away replies that have arrived.
        let will_wait =
            self.is_slow && pull.offset == self.planner.next() && self.refusal().is_none();
        let reserved = reserved.filter(|_| !will_wait || self.is_urgent);
        let (context, broker_id) = (self.context.clone(), self.broker_id);
        let coverage = self.context.coverage.borrow().clone();
        let all = self
            .is_unfiltered
            .then(|| Subscription::tags(context.queue.topic(), &TagExpression::All, 0));
        let landing = async move {
            let QueueContext { group, queue, .. } = &*context;
            let request = PullRequest {
                group: group.name(),
                queue,
                offset: pull.offset,
                count: pull.count,
                hold: pull.long_poll.then_some(context.idling().hold),
                subscription: all.as_ref().unwrap_or_else(|| {
                    coverage.subscription(context.filter(), context.with_sql.get())
                }),
                broker_id,
            };
            let reply = group.client.pull(request).await;
            if let Err(error) = &reply
                && error.is_sql_off()
            {
                context.set_sql(Some(error.to_string()));
            }
            if reply.as_ref().is_err_and(needs_heartbeat) {
                // If this fails, so does the next pull, and that is reported.
                let _ = Box::pin(group.client.heartbeat(&context.host())).await;
            }
            Landing::Pull { pull, sent, reserved, reply }
        };
        self.planner.sent(pull);
        self.in_flight.push(landing.boxed_local());
        (self.probe_at, self.hungry_since) = (sent + PROBE_INTERVAL, None);
    }

    /// Waits for room, and meanwhile asks for the queue's end now and then.
    fn starve(&mut self, obstacle: Obstacle, now: Instant) {
        self.obstacle = Some(obstacle);
        let is_hungry = obstacle == Obstacle::Memory && self.context.account.used() == 0;
        if is_hungry && now - *self.hungry_since.get_or_insert(now) >= FAMINE {
            self.hungry_since = Some(now);
            let reason = "other queues' unfinished messages fill `client.memory`";
            queue_event!(warn, self.context.group, self.context.queue, reason, "cannot pull");
        }
        if now >= self.probe_at && self.in_flight.is_empty() {
            let context = self.context.clone();
            let probe = async move {
                Landing::Probe(context.group.client.max_offset(&context.queue).await.ok())
            };
            self.in_flight.push(probe.boxed_local());
            self.probe_at = now + PROBE_INTERVAL;
        }
    }

    /// Takes in the replies that have come. True if there were any.
    pub fn receive(
        &mut self,
        checks_begun: u64,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Result<bool, Surprise> {
        self.checks_begun = checks_begun;
        let mut any = false;
        while let Poll::Ready(Some(landing)) = self.in_flight.poll_next_unpin(cx) {
            (any, self.active_at) = (true, now);
            match landing {
                Landing::Probe(end) => self.end = end.unwrap_or(self.end),
                Landing::Pull { pull, sent, reserved, reply: Ok(reply) } => {
                    self.take(pull, sent, reserved, reply, now)?;
                }
                Landing::Pull { pull, reply: Err(error), .. } => {
                    self.planner.landed(pull, None);
                    self.broker_id = 0;
                    if error.is_paused() {
                        self.trouble.clear(now);
                        self.pause(now);
                    } else {
                        self.fail(pull.offset, &error, now);
                    }
                    if needs_heartbeat(&error) {
                        self.paused_until =
                            self.paused_until.min(Some(now + PAUSE_AFTER_HEARTBEAT));
                    }
                }
            }
        }
        Ok(any)
    }

    fn take(
        &mut self,
        pull: Pull,
        sent: Instant,
        reserved: Option<Charge>,
        reply: PullReply,
        now: Instant,
    ) -> Result<(), Surprise> {
        let foremost = pull.offset == self.planner.next();
        if reply.status == PullStatus::OffsetReset {
            return Err(Surprise::Reset(reply.next));
        }
        self.planner.landed(pull, Some(reply.max));
        (self.end, self.broker_id) = (reply.max, reply.suggested_broker);
        match reply.status {
            PullStatus::Found => {
                self.is_slow = now - sent > SLOW_PULL && reply.next < reply.max;
                self.unpack(pull, reserved, reply, now);
                if self.is_slow {
                    self.planner.keep_depth();
                }
                let rest = self.context.plan().pull.interval;
                self.paused_until = self.paused_until.max((!rest.is_zero()).then(|| now + rest));
                return Ok(());
            }
            _ if foremost && reply.from_master && pull.offset > reply.max => {
                return Err(Surprise::PastTheEnd);
            }
            // Tiered storage can name a minimum that it does not serve, so only `next` counts.
            PullStatus::OffsetIllegal
                if foremost && reply.from_master && pull.offset < reply.next =>
            {
                let QueueContext { group, queue, .. } = &*self.context;
                let (offset, skipped) = (reply.next, reply.next - pull.offset);
                // A queue without a stored offset starts at 0, and has missed nothing of its own.
                if pull.offset > 0 || reply.min == 0 {
                    group.note_expired(queue, Some(offset), skipped);
                }
                self.store(pull, reply.next, Vec::new(), None);
            }
            PullStatus::NoNewMessage | PullStatus::NoMatchedMessage if reply.next > pull.offset => {
                self.store(pull, reply.next, Vec::new(), None);
            }
            PullStatus::NoNewMessage
                if now - sent >= self.context.idling().hold / 2 && pull.offset <= reply.max => {}
            _ if pull.offset > reply.max && !self.context.has_master() => {
                let behind = pull.offset - reply.max;
                let cause =
                    format!("the replica is behind by {behind}; waiting for it or the master");
                self.fail(pull.offset, cause, now);
                return Ok(());
            }
            _ if pull.offset < reply.min && !self.context.has_master() => {
                let cause = format!(
                    "the replica begins only at offset {}; waiting for the master",
                    reply.min
                );
                self.fail(pull.offset, cause, now);
                return Ok(());
            }
            // The broker neither moved on nor held the pull: asking again at once would spin.
            _ => {
                self.broker_id = 0;
                self.recover(now);
                self.pause(now);
                return Ok(());
            }
        }
        self.backoff.reset();
        self.recover(now);
        Ok(())
    }

    /// Decodes a reply if there is room for it. If not it is pulled again, its size now known.
    fn unpack(&mut self, pull: Pull, reserved: Option<Charge>, reply: PullReply, now: Instant) {
        let context = self.context.clone();
        let mut charge = reserved.unwrap_or_else(|| context.account.force(0));
        let frame = reply.body.len();
        let options = context.group.client.decoding(context.group.name());
        let message::Decoded { mut messages, inflated_bytes, stop } =
            message::decode(reply.body.clone(), &context.queue, &options);
        let size = frame + inflated_bytes + messages.len() * MESSAGE_OVERHEAD;
        // A reply that is a little larger than its reservation might have to be pulled again.
        self.estimate = (size + size / 16).max(self.estimate / 2);
        if let Some(each) = size.checked_div(messages.len()) {
            context.message_size.update(|before| each.max(before / 2));
        }
        if !self.make_room(pull, &mut charge, size) {
            return;
        }
        let misplaced = message::cut_at_misplaced(&mut messages, pull.offset..reply.next);
        let decoded_until =
            messages.last().map_or(pull.offset, |last| last.offset().saturating_add(1));
        let (until, fault) = match stop {
            _ if misplaced => (
                decoded_until.max(pull.offset),
                Some("a message's offset is out of place".to_owned()),
            ),
            None if decoded_until > pull.offset && reply.next > pull.offset => (reply.next, None),
            None => (pull.offset, Some("it holds no new message".to_owned())),
            Some(Stop::Full { next }) => (next.min(reply.next), None),
            Some(Stop::Broken(error)) => (decoded_until.min(reply.next), Some(error.to_string())),
        };
        let (until, fault) = match fault {
            Some(fault) if until <= pull.offset && self.is_beyond_repair(pull, &reply) => {
                // A reply to a pull of one message ends just after that message.
                messages = message::unreadable(reply.body, &context.queue, reply.next - 1, &fault);
                (reply.next, None)
            }
            fault => (until, fault),
        };
        self.store(pull, until, messages, Some(charge));
        match fault {
            Some(fault) => {
                self.broker_id = 0;
                self.fail(until, format_args!("the broker's reply is damaged: {fault}"), now)
            }
            None => {
                self.backoff.reset();
                self.recover(now);
            }
        }
    }

    /// Counts a reply whose first record cannot be read. It may have been damaged only on its way.
    fn is_beyond_repair(&mut self, pull: Pull, reply: &PullReply) -> bool {
        if pull.offset != self.planner.next() || !reply.from_master || reply.next <= pull.offset {
            return false;
        }
        let before = self.damaged.filter(|(offset, _)| *offset == pull.offset);
        let tries = before.map_or(0, |(_, tries)| tries + u32::from(pull.count == 1));
        self.damaged = Some((pull.offset, tries));
        tries >= DAMAGED_TRIES
    }

    fn store(&mut self, pull: Pull, until: u64, messages: Vec<Message>, charge: Option<Charge>) {
        self.planner.store(pull, until, Delivery { messages, charge, arrived: self.checks_begun });
    }

    fn make_room(&mut self, pull: Pull, charge: &mut Charge, bytes: usize) -> bool {
        while !charge.resize(bytes) {
            if !self.planner.evict_beyond(pull.offset) {
                let lowest = self.refusal().map_or(u64::MAX, |(offset, _)| offset);
                if (self.planner.next()..=lowest).contains(&pull.offset) {
                    self.refused = Some((pull.offset, bytes));
                }
                return false;
            }
        }
        true
    }

    fn refusal(&self) -> Option<(u64, usize)> {
        self.refused.filter(|(offset, _)| *offset >= self.planner.next())
    }

    fn pause(&mut self, now: Instant) {
        self.planner.slow_down();
        // Pulls that fail together count once.
        if self.paused_until.is_none() {
            self.paused_until = Some(now + self.backoff.fail());
        }
    }

    fn fail(&mut self, offset: u64, cause: impl std::fmt::Display, now: Instant) {
        self.pause(now);
        self.context.group.meters.failed_pulls.increment(1);
        self.trouble.fail(&cause, now);
        self.context.log_failure("pull", Some(offset), &cause.to_string(), now);
    }

    fn recover(&mut self, now: Instant) {
        self.trouble.clear(now);
        self.context.log_success("pull", now);
    }
}

fn needs_heartbeat(error: &RequestError) -> bool {
    matches!(
        error.code(),
        Some(response::SUBSCRIPTION_NOT_EXIST | response::SUBSCRIPTION_NOT_LATEST)
    )
}
