//! A queue's two reads: the first follows the log, and the second brings back what was dropped.

use std::ops::Range;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::Instant;

use super::context::QueueContext;
use super::puller::{Delivery, Obstacle, Puller, Surprise};
use crate::Message;
use crate::filter::Coverage;
use crate::flow::backlog::{Backlog, Read, Received};
use crate::flow::limits::{self, Holdings};
use crate::flow::position::{Caution, Fingerprint, QueuePosition};

/// After so many replies, the second read looks whether another place wants it.
const TURN: u64 = 64;
/// A second read that lost its spare replies more often would never have several pulls in flight.
const SPARE_LIFE: Duration = Duration::from_millis(100);

/// What the reads may do at one step.
#[derive(Clone, Copy)]
pub struct Scope {
    /// Nothing from here on is needed.
    pub until: u64,
    /// A paused queue reads only until it knows the age of its oldest message.
    pub paused: bool,
    /// Calls are quick, so what is fetched does not keep its memory for long.
    pub is_quick: bool,
}

pub struct Reads {
    context: Rc<QueueContext>,
    /// `None` while the position is in doubt, and in a drain.
    pub first: Option<Box<Puller>>,
    pub second: Option<Box<Puller>>,
    /// While a reply of the second read is awaited: how far that read is wanted.
    second_until: Option<u64>,
    second_replies: u64,
    /// What [`Backlog::wanted_ahead`] said when the first read last pulled.
    wanted: Option<usize>,
    spare_dropped_at: Option<Instant>,
    /// Coverages that have narrowed since, each with what was received by then. A message that was
    /// dropped under one is still owed a dead letter.
    pub former_coverages: Vec<(u64, Rc<Coverage>)>,
    /// One past the queue's last message, as last heard.
    pub end: u64,
    /// When the last message received was stored.
    pub last_stored: Option<SystemTime>,
    /// A pull that only shows whether the broker has paused the group. It may find a reset.
    pause_check: Option<LocalBoxFuture<'static, Option<u64>>>,
    pause_check_at: Instant,
}

impl Reads {
    pub fn new(context: Rc<QueueContext>, end: u64) -> Self {
        Self {
            pause_check: None,
            pause_check_at: Instant::now() + context.idling().pause_check,
            context,
            first: None,
            second: None,
            second_until: None,
            second_replies: 0,
            wanted: None,
            spare_dropped_at: None,
            former_coverages: Vec::new(),
            end,
            last_stored: None,
        }
    }

    /// Forgets the replies that have not been taken in.
    pub fn restart(&mut self) {
        (self.first, self.second, self.second_until) = (None, None, None);
        self.context.account.leave_line();
    }

    /// Frees the replies that the second read has fetched ahead of need.
    pub fn drop_spare(&mut self, now: Instant) {
        if self.spare_dropped_at.is_none_or(|at| now - at >= SPARE_LIFE) {
            self.spare_dropped_at = Some(now);
            self.second.take_if(|_| self.second_until.is_none());
        }
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        self.second_obstacle().or_else(|| self.first.as_ref()?.obstacle())
    }

    /// Whether the first read has stopped at enough messages, and more are wanted by now.
    pub fn wants_more(&self, backlog: &Backlog) -> bool {
        self.obstacle() == Some(Obstacle::Enough) && self.wanted_ahead(backlog) != self.wanted
    }

    fn wanted_ahead(&self, backlog: &Backlog) -> Option<usize> {
        backlog.wanted_ahead(&self.context.plan())
    }

    fn second_obstacle(&self) -> Option<Obstacle> {
        self.second.as_ref().filter(|_| self.second_until.is_some())?.obstacle()
    }

    pub fn next_due(&self) -> Option<Instant> {
        let second = self.second.iter().filter(|_| self.second_until.is_some());
        let pulls = self.first.iter().chain(second).filter_map(|puller| puller.next_due());
        pulls.chain(self.pause_check.is_none().then_some(self.pause_check_at)).min()
    }

    /// Without this, a queue that has its messages would go on calling through a pause, and a
    /// paused one would never hear of the resume.
    fn check_pause(&mut self, offset: u64, cx: &mut Context<'_>, now: Instant) -> Result<(), u64> {
        if self.pause_check.is_none() && now >= self.pause_check_at {
            let (context, QueueContext { group, .. }) = (self.context.clone(), &*self.context);
            let (is_ours, next) =
                group.client.claim_pause_check(group.name(), &context.host(), now);
            self.pause_check_at = next;
            let check = async move {
                let QueueContext { group, queue, .. } = &*context;
                group.client.check_pause(group.name(), queue, offset).await
            };
            self.pause_check = is_ours.then(|| check.boxed_local());
        }
        let Some(Poll::Ready(reset)) = self.pause_check.as_mut().map(|it| it.poll_unpin(cx)) else {
            return Ok(());
        };
        self.pause_check = None;
        reset.map_or(Ok(()), Err)
    }

    /// True if anything happened. It fails with the offset of a reset that a pull has run into.
    pub fn step(
        &mut self,
        backlog: &mut Backlog,
        position: &mut QueuePosition,
        scope: Scope,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Result<bool, u64> {
        self.check_pause(position.received(), cx, now)?;
        // Replies that were not taken in before a doubt arose may belong to either log.
        if !position.may_pull() {
            self.restart();
            return Ok(false);
        }
        backlog.go_back_to(position.received());
        self.former_coverages.retain(|(until, _)| backlog.lowest() < *until);
        let again = self.read_again(backlog, position, scope, cx, now);
        match again.and_then(|busy| Ok(busy | self.read_on(backlog, position, scope, cx, now)?)) {
            Ok(busy) if self.obstacle() == Some(Obstacle::Memory) => {
                Ok(busy || self.context.account.poll_turn(cx).is_ready())
            }
            Ok(busy) => {
                self.context.account.leave_line();
                Ok(busy)
            }
            Err(Surprise::Reset(offset)) => Err(offset),
            Err(Surprise::PastTheEnd) => {
                position.doubt();
                self.restart();
                Ok(true)
            }
        }
    }

    fn read_on(
        &mut self,
        backlog: &mut Backlog,
        position: &mut QueuePosition,
        scope: Scope,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Result<bool, Surprise> {
        let (frontier, puller) = (backlog.frontier(), self.first.take());
        if frontier >= scope.until {
            return Ok(false);
        }
        let new =
            || Box::new(Puller::new(self.context.clone(), frontier..self.end.max(frontier), now));
        let mut puller = puller.filter(|it| it.next() == frontier).unwrap_or_else(new);
        puller.receive(position.checks_begun(), cx, now)?;
        self.end = puller.end();
        let mut has_accepted = false;
        while self.accept(&mut puller, Read::First, backlog, position, now) {
            has_accepted = true;
        }
        self.wanted = self.wanted_ahead(backlog);
        let frontier = backlog.frontier();
        if frontier >= scope.until {
            return Ok(true);
        }
        let QueueContext { account, topic_state, .. } = &*self.context;
        let is_refused = scope.paused && self.context.is_paused_on_broker();
        let knows_oldest = scope.paused && backlog.oldest().is_some();
        let obstacle = |offset: u64| {
            let held = Holdings {
                messages: backlog.dispatch.window().len() as u64 + (offset - frontier),
                bytes: account.used() as u64,
                span: offset - backlog.lowest(),
            };
            let is_enough = self.wanted.is_some_and(|wanted| offset - frontier >= wanted as u64);
            match () {
                () if is_refused || knows_oldest => Some(Obstacle::Paused),
                () if scope.paused && offset > frontier => Some(Obstacle::Paused),
                () if !backlog.may_read_ahead() => Some(Obstacle::Order),
                // The second read has the first claim on the memory.
                () if self.second_obstacle().is_some() => self.second_obstacle(),
                // A queue that holds nothing may always pull.
                () if held.span == 0 => None,
                () => limits::reached(&self.context.plan(), topic_state.pulling.get(), held)
                    .map(Obstacle::Limit)
                    .or(is_enough.then_some(Obstacle::Enough)),
            }
        };
        puller.is_unfiltered = self.former_coverages.iter().any(|(until, _)| frontier < *until);
        puller.is_urgent = backlog.is_pinned();
        puller.takes_long_turns = scope.is_quick && !puller.is_urgent;
        puller.send(u64::MAX, obstacle, now);
        // This starts the new pulls.
        let busy = puller.receive(position.checks_begun(), cx, now)?;
        self.first = Some(puller);
        // The reply may have moved a cursor that the second read follows.
        Ok(busy || (has_accepted && backlog.lowest_dropped().is_some()))
    }

    fn read_again(
        &mut self,
        backlog: &mut Backlog,
        position: &mut QueuePosition,
        scope: Scope,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Result<bool, Surprise> {
        let mut puller = self.second.take();
        if scope.paused || backlog.lowest_dropped().is_none_or(|lowest| lowest >= scope.until) {
            self.second_until = None;
            return Ok(false);
        }
        let at = puller
            .as_ref()
            .map_or(0, |it| it.next() + u64::from(self.second_replies.is_multiple_of(TURN)));
        // A read that has begun is served first, or lanes could keep taking it from each other.
        if self.second_until.is_none()
            && let Some(wanted) = backlog.wanted_again(at, scope.until)
        {
            let new = || {
                Box::new(Puller::new(self.context.clone(), wanted.start..backlog.frontier(), now))
            };
            puller = Some(puller.filter(|it| it.next() == wanted.start).unwrap_or_else(new));
            self.second_until = Some(wanted.end);
        }
        let Some(mut puller) = puller else { return Ok(false) };
        if let Some(until) = self.second_until {
            puller.is_unfiltered = !self.former_coverages.is_empty();
            puller.is_urgent = backlog.dispatch.is_idle();
            puller.send(until, |_| None, now);
        }
        let mut busy = puller.receive(position.checks_begun(), cx, now)?;
        if self.second_until.is_some()
            && self.accept(&mut puller, Read::Second, backlog, position, now)
        {
            (self.second_until, busy) = (None, true);
            self.second_replies += 1;
        }
        self.second = Some(puller);
        Ok(busy)
    }

    /// Whether the members must be known before a message that nobody takes is passed over. In an
    /// unordered topic that can be made up for later, but only on the first pass.
    fn asks_first(&self, offsets: &Range<u64>, position: &QueuePosition) -> bool {
        self.context.group.is_ordered()
            || self.context.filter().is_retry()
            || offsets.start < position.received()
    }

    fn is_thinned(&self, offsets: &Range<u64>, taken: impl FnOnce() -> usize) -> bool {
        self.context.group.is_shared()
            && !self.context.filter().takes_all()
            && (taken() as u64) < offsets.end - offsets.start
    }

    /// Takes the puller's next reply into the backlog. False if none may be taken yet.
    fn accept(
        &mut self,
        puller: &mut Puller,
        read: Read,
        backlog: &mut Backlog,
        position: &mut QueuePosition,
        now: Instant,
    ) -> bool {
        let context = &*self.context;
        let (router, coverage) = (&context.group.router, context.coverage.borrow());
        let released = puller.release(|offsets, Delivery { messages, arrived, .. }| {
            let is_taken = |message: &&Message| {
                offsets.contains(&message.offset())
                    && (router.handler_for(message).is_some() || coverage.takes(message))
            };
            let members = self.asks_first(&offsets, position)
                && self.is_thinned(&offsets, || messages.iter().filter(is_taken).count());
            position.admits(
                Caution { arrived: *arrived, log: context.group.is_ordered(), members },
                now,
            )
        });
        let Some((mut offsets, Delivery { messages, charge, .. })) = released else { return false };
        if read == Read::Second {
            offsets.end = offsets.end.min(backlog.frontier());
        }
        let unseen = position.received()..offsets.end;
        let last = messages.last().filter(|it| it.is_readable() && unseen.contains(&it.offset()));
        self.last_stored = last.map(Message::stored_at).or(self.last_stored);
        let (last, mut taken) = (last.map(Fingerprint::of), 0);
        let filter = context.filter();
        let route = |message: &Message| {
            let route = |coverage| router.route(filter, message, coverage);
            let destination = match route(&coverage) {
                Some(destination) => destination,
                None => (self.former_coverages.iter())
                    .filter(|(until, _)| message.offset() < *until)
                    .find_map(|(_, former)| route(former))?,
            };
            if unseen.contains(&message.offset()) {
                taken += 1;
                if destination.defect.is_some() {
                    context.unroutable.increment(1);
                } else if destination.handler.is_none() {
                    context.group.meters.for_other_members.increment(1);
                }
            }
            Some(destination)
        };
        let charge = charge.unwrap_or_else(|| context.account.force(0));
        let reply = Received { read, offsets: offsets.clone(), messages, charge };
        let admits = |handler, message: &Message| router.admits(handler, message);
        for gone in backlog.receive(reply, route, admits, now) {
            context.report_gone(&gone);
        }
        if !unseen.is_empty() {
            router.note_passed(context.filter(), unseen.end - unseen.start);
            let is_thinned =
                !self.asks_first(&offsets, position) && self.is_thinned(&unseen, || taken);
            position.receive(unseen, last, is_thinned);
        }
        true
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        self.context.account.leave_line();
    }
}
