//! The top of a group's tree. It owns what must outlive a restart or a drain, and keeps a
//! [`Consumer`] running whenever the group should be a member.

use std::collections::BTreeSet;
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::child::{Child, Exit, Restarts, spawn};
use super::command::{GroupCommand, Replies, Setup};
use super::consumer::Consumer;
use super::join::{Join, Started};
use crate::MessageQueue;
use crate::client::paused_on_broker;
use crate::config::GroupPlan;
use crate::flow::control::{Controls, DesiredState, Membership, Scope};
use crate::flow::dispatch::LaneId;
use crate::flow::health::Report;
use crate::{Shortfall, ShortfallKind};

pub enum Request {
    Pause(Scope, Replies<()>),
    /// For the whole group, it ends every pause and joins again after a drain.
    Resume(Scope, Replies<()>),
    /// Pause this queue for a direct delivery, in place of any other.
    Reserve(Option<(MessageQueue, LaneId)>, Replies<()>),
    Reload(Box<GroupPlan>, Replies<()>),
    /// Drain and leave until resumed, and answer with what that left undone.
    Drain(Replies<Shortfall>),
    ShutDown,
    Hurry,
    Controls(Replies<Arc<Controls>>),
    /// Passed on to the consumer, if there is one.
    Command(GroupCommand),
}

pub struct Supervisor {
    setup: Setup,
    requests: UnboundedReceiver<Request>,
    /// What the actors below have left undone. It counts only during a drain.
    reported_shortfalls: UnboundedReceiver<Shortfall>,
    shortfalls: Vec<Shortfall>,
    /// Those who wait for the end of the drain.
    drains: Vec<Replies<Shortfall>>,
    membership: Membership,
    consumer: Option<Child<Consumer>>,
    restarts: Restarts,
    /// Of a group that begins paused, until it is resumed.
    first_join: Option<Rc<Join>>,
    /// The brokers that have paused the group.
    paused_on: watch::Receiver<BTreeSet<String>>,
}

impl Supervisor {
    pub fn new(
        setup: Setup,
        requests: UnboundedReceiver<Request>,
        reported_shortfalls: UnboundedReceiver<Shortfall>,
    ) -> Self {
        let desired = desired_by(&setup.controls.plan);
        Self {
            paused_on: setup.group.client.watch_pauses(setup.group.name()),
            setup,
            requests,
            reported_shortfalls,
            shortfalls: Vec::new(),
            drains: Vec::new(),
            membership: Membership { desired, ..Membership::default() },
            consumer: None,
            restarts: Restarts::new(),
            first_join: (desired == DesiredState::Out).then(Rc::default),
        }
    }

    /// Runs until the group has shut down, and gives what the last drain left undone.
    ///
    /// `started` fires once the group has joined, or has fixed its start if it begins paused.
    pub async fn run(mut self, started: Started) -> Vec<Shortfall> {
        let (group, mut started) = (self.setup.group.clone(), Some(started));
        let is_not_out = |it: &Membership| it.desired != DesiredState::Out;
        if let Some(join) = self.first_join.clone() {
            self.serve(join.fix_start(&group, started.take()), is_not_out).await;
            self.first_join = None;
        }
        loop {
            self.serve(pending::<()>(), is_not_out).await;
            if self.membership.desired == DesiredState::ShutDown {
                return self.shortfalls;
            }
            self.membership.is_member = true;
            if group.publishes_subscriptions() {
                let peers = self.setup.peers.clone();
                let meet = timeout(group.client.plan().request_timeout, peers.meet());
                self.serve(meet, |it| it.is_draining).await;
            }
            self.keep_consumer(started.take()).await;
            self.serve(group.client.unregister(group.name()), |_| false).await;
            tracing::info!(group = group.name(), "left the group");
            (self.membership.is_member, self.membership.is_draining) = (false, false);
            self.drains.drain(..).for_each(|replies| replies.send(self.shortfalls.clone()));
            if self.membership.desired != DesiredState::ShutDown {
                self.shortfalls.clear();
            }
        }
    }

    /// Keeps a consumer running until the group has drained.
    async fn keep_consumer(&mut self, mut started: Option<Started>) {
        while !self.membership.is_draining {
            let (consumer, exit) = spawn(Consumer::new(self.setup.clone(), started.take()));
            self.consumer = Some(consumer);
            let exit = self.serve(exit, |_| false).await.unwrap_or(Exit::Aborted);
            self.consumer = None;
            if !(self.membership.is_draining && matches!(exit, Exit::Stopped)) {
                self.setup.group.note_failure("consumer", exit.reason());
                let pause = sleep(self.restarts.pause());
                self.serve(pause, |it| it.is_draining).await;
            }
        }
        self.restarts = Restarts::new();
    }

    /// Handles mail until `work` has ended, or `is_over` cuts it short.
    async fn serve<T>(
        &mut self,
        work: impl Future<Output = T>,
        is_over: impl Fn(&Membership) -> bool,
    ) -> Option<T> {
        let (mut work, group) = (pin!(work.map(Some)), self.setup.group.clone());
        while !is_over(&self.membership) {
            let Membership { is_member, is_draining, .. } = self.membership;
            tokio::select! {
                biased;
                Some(shortfall) = self.reported_shortfalls.recv() => {
                    self.shortfalls.extend(is_draining.then_some(shortfall));
                }
                // Without workers a member would keep its queues from the others, and handle nothing.
                () = group.pool.closed(), if is_member && !is_draining => {
                    let reason = "the handlers' runtime has shut down; await `shutdown` before it ends";
                    tracing::error!(group = group.name(), reason, "leaving the group");
                    self.desire(DesiredState::ShutDown);
                    group.fall_short(ShortfallKind::Failed, None, reason);
                }
                Ok(()) = self.paused_on.changed() => self.follow_brokers(),
                result = &mut work => return result,
                Some(request) = self.requests.recv() => self.handle(request),
            }
        }
        None
    }

    fn follow_brokers(&mut self) {
        let (brokers, group) =
            (self.paused_on.borrow_and_update().clone(), self.setup.group.name());
        match (self.setup.controls.pauses.brokers.is_empty(), brokers.first()) {
            (true, Some(broker)) => {
                tracing::warn!(group, broker, "the group is {}", paused_on_broker(group));
            }
            (false, None) => tracing::info!(group, "the group has been resumed on the broker"),
            _ => {}
        }
        self.apply(Replies::ignored(), |controls| controls.pauses.brokers = brokers);
    }

    fn handle(&mut self, request: Request) {
        let group = self.setup.group.clone();
        match request {
            Request::Pause(scope, done) => {
                tracing::info!(group = group.name(), ?scope, "pausing");
                self.apply(done, |controls| controls.pauses.pause(scope));
            }
            Request::Resume(scope, done) => {
                tracing::info!(group = group.name(), ?scope, "resuming");
                self.apply(done, |controls| controls.pauses.resume(&scope));
                if scope == Scope::Group {
                    self.desire(DesiredState::Member);
                }
            }
            Request::Reserve(lane, done) => self.apply(done, |it| it.reserved = lane),
            Request::Reload(plan, done) => {
                group.pool.tune(&plan);
                group.callbacks.tune(&plan);
                if plan.paused != self.setup.controls.plan.paused {
                    self.desire(desired_by(&plan));
                }
                self.apply(done, |controls| controls.plan = plan.into());
            }
            Request::Drain(replies) => {
                self.desire(DesiredState::Out);
                self.drains.extend(self.membership.is_member.then_some(replies));
            }
            Request::ShutDown => self.desire(DesiredState::ShutDown),
            Request::Hurry => self.apply(Replies::ignored(), |controls| controls.is_hurried = true),
            Request::Controls(replies) => replies.send([self.setup.controls.clone()]),
            Request::Command(command) => {
                if let GroupCommand::Report(replies) = &command {
                    self.report(replies);
                }
                self.tell(command);
            }
        }
    }

    fn report(&self, replies: &Replies<Report>) {
        let (Setup { group, controls, peers, .. }, now) = (&self.setup, Instant::now());
        replies.send([Report::Membership(self.membership)]);
        replies.send(controls.pauses.covers_group().then_some(Report::Paused));
        replies.send([Report::PausedOn(controls.pauses.brokers.clone())]);
        replies.send(self.first_join.as_ref().and_then(|join| join.report(now)));
        replies.send(group.pool.hang(now).map(Report::Hang));
        replies.send(self.restarts.report(&controls.plan));
        let warnings = peers.warnings().into_iter().chain(group.router.warnings());
        replies.send(warnings.chain(group.client.secrets().warnings(now)).map(Report::Warning));
    }

    fn desire(&mut self, state: DesiredState) {
        if self.membership.desire(state) {
            self.tell(GroupCommand::Drain);
        }
    }

    fn apply(&mut self, done: Replies<()>, change: impl FnOnce(&mut Controls)) {
        change(Arc::make_mut(&mut self.setup.controls));
        self.tell(GroupCommand::Apply(self.setup.controls.clone(), done));
    }

    fn tell(&self, command: GroupCommand) {
        if let Some(consumer) = &self.consumer {
            consumer.address.do_send(command);
        }
    }
}

fn desired_by(plan: &GroupPlan) -> DesiredState {
    if plan.paused { DesiredState::Out } else { DesiredState::Member }
}
