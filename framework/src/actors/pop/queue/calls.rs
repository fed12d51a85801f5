//! From leased messages to handler calls and their results.

use std::rc::Rc;
use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

use super::{PopProcessQueue, Stage, absence};
use crate::actors::context::GroupContext;
use crate::actors::drive::earliest;
use crate::actors::failures::ShedCount;
use crate::actors::pop::start::within_attempts;
use crate::client::LeaseTransport;
use crate::flow::dispatch::Dispatch;
use crate::flow::leases::End;
use crate::flow::leases::demand::Room;
use crate::flow::retry::Decision;
use crate::flow::scheduler::{EpochId, Permit, Ticket, WakeAt};
use crate::{Message, MessageQueue};

/// How soon finished calls are collected when they have not woken the actor.
const BUSY_TICK: Duration = Duration::from_millis(25);
/// How often the actor looks for room that other actors' calls or a breaker have made.
const IDLE_TICK: Duration = Duration::from_millis(500);

/// One epoch of calls. Dropping it cancels them and forgets their results.
pub struct Calls {
    group: Rc<GroupContext>,
    queue: MessageQueue,
    pub id: EpochId,
    pub dispatch: Dispatch,
    handlers: Vec<usize>,
    permit: Permit,
    /// No call is made from this ticket on. A drain lowers it.
    pub ceiling: Ticket,
    shed: ShedCount,
    tick_at: Instant,
}

impl Calls {
    pub fn running(&self) -> usize {
        self.group.pool.with(|scheduler| scheduler.running(self.id))
    }

    /// How many messages have a call or a hand-back that a drain should wait for.
    pub fn unfinished(&self) -> usize {
        self.dispatch.in_flight() + self.dispatch.unsent()
    }

    pub fn can_go_on(&self) -> bool {
        self.dispatch.next_ready().is_some_and(|ticket| ticket < self.ceiling)
    }

    pub fn next_due(&self) -> Option<Instant> {
        let tick = (self.dispatch.window().len() > 0).then_some(self.tick_at);
        earliest([tick, self.shed.due(), self.dispatch.next_due(), self.dispatch.next_probe()])
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.shed.report(&self.group, &self.queue, None, Instant::now());
        self.group.pool.end(self.id);
    }
}

impl<T: LeaseTransport> PopProcessQueue<T> {
    pub(super) fn begin_calls(&self, now: Instant) -> Calls {
        let Self { group, queue, .. } = self;
        let id = group.pool.with(|scheduler| scheduler.begin(queue.clone(), Permit::Suspended));
        let plan = within_attempts(&self.controls.plan, self.transport.server_settings());
        Calls {
            group: group.clone(),
            queue: queue.clone(),
            id,
            dispatch: Dispatch::new(&plan, id, self.account.clone()),
            handlers: group.router.handlers_of(self.filter()),
            permit: Permit::Suspended,
            ceiling: Ticket::MAX,
            shed: ShedCount::new(now),
            tick_at: now,
        }
    }

    pub(super) fn set_ceiling(&mut self, ceiling: Ticket, now: Instant) {
        if let Stage::Running(calls) = &mut self.stage {
            calls.ceiling = ceiling;
        }
        self.follow_permit(now);
    }

    /// Takes over the group's latest settings and pauses.
    pub(super) fn refresh(&mut self, now: Instant) {
        if let Stage::Running(calls) = &mut self.stage {
            let settings = self.transport.server_settings();
            calls.dispatch.tune(&within_attempts(&self.controls.plan, settings));
        }
        self.follow_permit(now);
    }

    fn follow_permit(&mut self, now: Instant) {
        let is_paused = self.is_paused();
        let Stage::Running(calls) = &mut self.stage else { return };
        let permit = match self.table.first_end().filter(|_| self.source.is_orderly) {
            _ if is_paused || calls.ceiling == 0 => Permit::Suspended,
            Some(end) => Permit::Until(end),
            None => Permit::Always,
        };
        if std::mem::replace(&mut calls.permit, permit) != permit {
            self.group.pool.feed(now, |scheduler| scheduler.set_permit(calls.id, permit));
        }
    }

    pub(super) fn collect(&mut self, now: Instant) {
        let Stage::Running(calls) = &mut self.stage else { return };
        let Calls { group, queue, dispatch, shed, .. } = &mut **calls;
        let mut observe = |handler, message: &Message, decision: &Decision, count| {
            group.note_decision(handler, message, decision, count, shed);
        };
        for completion in group.pool.with(|scheduler| dispatch.collect(scheduler, now)) {
            let tickets = completion.tickets();
            dispatch.complete(completion, now, &mut observe);
            for ticket in tickets.filter(|ticket| dispatch.window().get(*ticket).is_none()) {
                self.table.finish(ticket, End::Ack, now);
            }
        }
        dispatch.conclude_giving_up(observe);
        if shed.due().is_some_and(|due| due <= now) {
            shed.report(group, queue, None, now);
        }
    }

    /// Gives the scheduler what it has room for. Tells whether it has news, and what room is left.
    pub(super) fn hand_out(&mut self, cx: &Context<'_>, now: Instant) -> (bool, Room) {
        self.follow_permit(now);
        let Stage::Running(calls) = &mut self.stage else { return Default::default() };
        let Calls { group, id, dispatch, handlers, permit, ceiling, tick_at, .. } = &mut **calls;
        let (wall, patience) = (group.client.environment().now(), self.controls.plan.pop.lease / 2);
        let (mut has_news, mut room, mut unwanted) = (false, Room::default(), Vec::new());
        let is_suspended = *permit == Permit::Suspended;
        // No body is ever dropped here, so none is asked for.
        drop(dispatch.tick(now));
        group.pool.feed(now, |scheduler| {
            scheduler.set_present(*id, 0, (now, wall));
            if permit.allows(now) {
                dispatch.hand_out(scheduler, *ceiling, now);
            }
            let enough =
                if self.source.is_orderly || is_suspended { 1 } else { dispatch.in_flight() / 4 };
            has_news = scheduler.watch(*id, cx.waker(), WakeAt::Successes(enough));
            room = dispatch.room(handlers, scheduler);
            // A run is kept whole.
            unwanted = match is_suspended {
                _ if self.source.is_orderly => Vec::new(),
                true => dispatch.ready(),
                false => dispatch.surplus(handlers, scheduler, patience, now),
            };
        });
        for (ticket, entry) in
            unwanted.iter().filter_map(|it| Some((*it, dispatch.window().get(*it)?)))
        {
            let delay = absence(wall.duration_since(entry.message.born_at()).unwrap_or_default());
            let end =
                if is_suspended { End::GIVE_BACK } else { End::Return { delay, is_free: true } };
            self.table.finish(ticket, end, now);
        }
        if !unwanted.is_empty() {
            dispatch.take_back(&unwanted);
        }
        let is_busy = dispatch.in_flight() > 0 || dispatch.is_giving_up();
        let tick = if is_busy { BUSY_TICK } else { IDLE_TICK };
        if *tick_at <= now || *tick_at > now + tick {
            *tick_at = group.grid().next(tick, now);
        }
        (has_news || !unwanted.is_empty(), room)
    }
}
