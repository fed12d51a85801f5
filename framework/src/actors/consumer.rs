//! The actor of one group: it joins, keeps a [`Rebalance`] running, and leaves.

use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use actix::fut::wrap_future;
use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context};
use futures::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::control::{Presence, Wish};
use super::rebalance::Rebalance;
use super::supervise::{Child, Exit, Restarts, spawn};
use super::{Group, peers, report};
use crate::backoff::Backoff;
use crate::protocol::response;
use crate::{BoxError, RequestError};

const JOIN_RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// Takes the refusal of a broker that does not let this client in.
type Joined = oneshot::Sender<Result<(), RequestError>>;

/// Keeps the group a member whenever it should be one, until it is ended.
///
/// `joined` fires once it has joined, or has fixed its start if it begins paused.
pub(crate) async fn run_group(group: Rc<Group>, joined: Joined) {
    let (mut joined, mut wishes) = (Some(joined), group.wish.subscribe());
    loop {
        let wished = async {
            wishes.wait_for(|wish| *wish != Wish::Out).await.map_or(Wish::End, |wish| *wish)
        };
        let wish = tokio::select! {
            biased;
            wish = wished => wish,
            never = fix_start_while_out(&group, &mut joined) => match never {},
        };
        if wish == Wish::End {
            return;
        }
        group.leaving.take();
        group.rebalanced_at.set(Instant::now());
        group.presence.send_modify(|presence| presence.is_in = true);
        stay(&group, joined.take()).await;
        group.presence.send_modify(|presence| {
            *presence = Presence { departures: presence.departures + 1, ..Presence::default() };
        });
    }
}

/// A group that begins paused starts where it would have otherwise, so that it misses nothing.
async fn fix_start_while_out(group: &Group, joined: &mut Option<Joined>) -> Infallible {
    if joined.is_some() {
        keep_trying(group, joined.take(), async || fix_start(group).await).await;
    }
    std::future::pending().await
}

async fn fix_start(group: &Group) -> Result<(), BoxError> {
    let lacks_topic = |error: &BoxError| {
        error.downcast_ref().and_then(RequestError::code) == Some(response::TOPIC_NOT_EXIST)
    };
    match group.starts.settle().await {
        // The start is kept in the retry topic. With `retryQueueNums` 0, only a heartbeat makes that.
        Err(error) if lacks_topic(&error) => {
            let _registered = group.client.register_while_held(group.registration());
            try_to_join(group).await
        }
        result => result,
    }
}

/// Keeps a [`Consumer`] running until it has left.
async fn stay(group: &Rc<Group>, mut joined: Option<Joined>) {
    let mut restarts = Restarts::new();
    loop {
        let (_child, exit) = spawn(Consumer::new(group.clone(), joined.take()));
        let exit = exit.await;
        if group.is_leaving() && matches!(exit, Exit::Stopped) {
            return;
        }
        tracing::error!(
            group = group.name(),
            reason = exit.reason(),
            "the consumer failed and restarts"
        );
        group.meters.restarts.increment(1);
        group.fall_short(format_args!("the consumer failed: {}", exit.reason()));
        if group.leaving().run_until_cancelled(sleep(restarts.pause())).await.is_none() {
            return group.client.unregister(group.name()).await;
        }
    }
}

pub struct Consumer {
    group: Rc<Group>,
    joined: Option<Joined>,
    rebalance: Option<Child<Rebalance>>,
    restarts: Restarts,
    unregistering: bool,
}

impl Consumer {
    fn new(group: Rc<Group>, joined: Option<Joined>) -> Self {
        Self { group, joined, rebalance: None, restarts: Restarts::new(), unregistering: false }
    }

    /// Runs `chore` for as long as this actor lives.
    fn keep(&self, ctx: &mut Context<Self>, chore: impl AsyncFnOnce(&Group) + 'static) {
        let group = self.group.clone();
        ctx.spawn(wrap_future(async move { chore(&group).await }));
    }

    fn start_rebalance(&mut self, ctx: &mut Context<Self>) {
        if self.group.is_leaving() {
            return self.unregister(ctx);
        }
        let (child, exit) = spawn(Rebalance::new(self.group.clone()));
        self.group.rebalance.replace(Some(child.address.clone()));
        self.rebalance = Some(child);
        ctx.spawn(
            wrap_future(exit).map(|exit, this: &mut Self, ctx| this.rebalance_ended(&exit, ctx)),
        );
    }

    fn rebalance_ended(&mut self, exit: &Exit, ctx: &mut Context<Self>) {
        self.rebalance = None;
        let (group, leaving) = (&self.group, self.group.is_leaving());
        if !leaving || matches!(exit, Exit::Panicked(_)) {
            tracing::error!(
                group = group.name(),
                reason = exit.reason(),
                "the rebalance failed and restarts"
            );
            group.meters.restarts.increment(1);
            group.fall_short(format_args!("the rebalance failed: {}", exit.reason()));
        }
        if leaving {
            self.unregister(ctx);
        } else {
            ctx.run_later(self.restarts.pause(), Self::start_rebalance);
        }
    }

    /// The rebalance hands over the queues by itself. This only bounds the wait for it.
    fn leave(&mut self, ctx: &mut Context<Self>) {
        if self.rebalance.is_none() {
            return self.unregister(ctx);
        }
        let margin = self.group.client.plan().request_timeout * 3;
        let handover = self.group.plan().drain_timeout + self.group.callbacks.longest_loss();
        ctx.run_later(handover + margin, |this, _| {
            if this.rebalance.take().is_some() {
                this.group.fall_short(
                    "some queues were not handed over: a handler blocks its thread, or a broker \
                     does not answer",
                );
            }
        });
    }

    fn unregister(&mut self, ctx: &mut Context<Self>) {
        if std::mem::replace(&mut self.unregistering, true) {
            return;
        }
        let group = self.group.clone();
        let leave = async move {
            group.client.unregister(group.name()).await;
            tracing::info!(group = group.name(), "left the group");
        };
        ctx.spawn(wrap_future(leave).map(|(), _, ctx: &mut Context<Self>| ctx.stop()));
    }
}

impl Actor for Consumer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        #[cfg(all(test, feature = "testing"))]
        self.group.tripwires.lay(crate::actors::sabotage::Level::Consumer, ctx);
        // After a restart the group is registered already, which is as it should be.
        let _ = self.group.client.register(self.group.registration());
        let joined = self.joined.take();
        self.keep(ctx, report::answer_inquiries);
        self.keep(ctx, async move |group| join(group, joined).await);
        self.keep(ctx, async |group| group.pool.keep_time().await);
        self.keep(ctx, leave_with_runtime);
        self.keep(ctx, peers::ask_new_members);
        let leaving = self.group.leaving().cancelled_owned();
        ctx.spawn(wrap_future(leaving).map(|(), this: &mut Self, ctx| this.leave(ctx)));
        self.start_rebalance(ctx);
    }
}

/// Without workers a member would keep its queues from the others, and handle nothing.
async fn leave_with_runtime(group: &Group) {
    group.pool.closed().await;
    if !group.is_leaving() {
        let reason = "the handlers' runtime has shut down; await `shutdown` before it ends";
        tracing::error!(group = group.name(), reason, "leaving the group");
        group.end();
        group.fall_short(reason);
    }
}

async fn join(group: &Group, joined: Option<Joined>) {
    keep_trying(group, joined, async || try_to_join(group).await).await;
    group.presence.send_modify(|presence| presence.has_joined = true);
    tracing::info!(group = group.name(), member = group.client.id(), "joined the group");
}

/// `joined` fires when `work` has succeeded, or goes on in the background.
async fn keep_trying(
    group: &Group,
    joined: Option<Joined>,
    work: impl AsyncFn() -> Result<(), BoxError>,
) {
    let mut attempt = pin!(work());
    let first = timeout(group.client.plan().request_timeout * 2, &mut attempt).await;
    group.starts.fall_behind();
    let denial = first
        .as_ref()
        .ok()
        .and_then(|result| result.as_ref().err()?.downcast_ref::<RequestError>());
    let denial = denial.filter(|error| error.is_denied()).cloned();
    joined.map(|joined| joined.send(denial.map_or(Ok(()), Err)));
    let mut result = match first {
        Ok(result) => result,
        Err(_) => {
            tracing::warn!(group = group.name(), "joining is slow, and goes on in the background");
            attempt.await
        }
    };
    let mut backoff = JOIN_RETRY;
    while let Err(error) = result {
        if let Some(reason) = group.join_trouble.borrow_mut().fail(error, Instant::now()) {
            tracing::warn!(group = group.name(), reason, "cannot join the group yet; trying again");
        }
        sleep(backoff.fail()).await;
        result = work().await;
    }
    group.join_trouble.take();
}

async fn try_to_join(group: &Group) -> Result<(), BoxError> {
    let brokers = group.brokers();
    let heartbeats = join_all(brokers.iter().map(|broker| group.client.heartbeat(broker))).await;
    let starts = group.starts.settle().await;
    // One broker that is down holds up only its own queues.
    let is_heard = heartbeats.iter().any(Result::is_ok);
    let mut failures = heartbeats.into_iter().filter_map(Result::err);
    match failures.find(|error| !is_heard || error.is_denied()) {
        Some(error) => Err(error.into()),
        None => starts,
    }
}
