//! The actor of one group: it joins, keeps a [`Rebalance`] running, and leaves.

use std::collections::BTreeSet;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use actix::fut::wrap_future;
use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context};
use futures::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::rebalance::Rebalance;
use super::supervise::{Child, Exit, Restarts, spawn};
use super::{Group, peers, report};
use crate::BoxError;
use crate::flow::backoff::Backoff;
use crate::flow::trouble::Trouble;

const JOIN_RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// Keeps the group's [`Consumer`] running until it has left. `joined` fires once it has joined.
pub(crate) async fn run_group(group: Rc<Group>, joined: oneshot::Sender<()>) {
    let (mut joined, mut restarts) = (Some(joined), Restarts::new());
    loop {
        let (_child, exit) = spawn(Consumer::new(group.clone(), joined.take()));
        let exit = exit.await;
        if group.leaving.is_cancelled() && matches!(exit, Exit::Stopped) {
            return;
        }
        tracing::error!(
            group = group.name(),
            reason = exit.reason(),
            "the consumer failed and restarts"
        );
        group.fall_short(format_args!("the consumer failed: {}", exit.reason()));
        if group.leaving.run_until_cancelled(sleep(restarts.pause())).await.is_none() {
            return group.client.unregister(group.name()).await;
        }
    }
}

pub struct Consumer {
    group: Rc<Group>,
    joined: Option<oneshot::Sender<()>>,
    rebalance: Option<Child<Rebalance>>,
    restarts: Restarts,
    unregistering: bool,
}

impl Consumer {
    fn new(group: Rc<Group>, joined: Option<oneshot::Sender<()>>) -> Self {
        Self { group, joined, rebalance: None, restarts: Restarts::new(), unregistering: false }
    }

    /// Runs `chore` for as long as this actor lives.
    fn keep(&self, ctx: &mut Context<Self>, chore: impl AsyncFnOnce(&Group) + 'static) {
        let group = self.group.clone();
        ctx.spawn(wrap_future(async move { chore(&group).await }));
    }

    fn start_rebalance(&mut self, ctx: &mut Context<Self>) {
        if self.group.leaving.is_cancelled() {
            return self.unregister(ctx);
        }
        let (child, exit) = spawn(Rebalance::new(self.group.clone()));
        self.rebalance = Some(child);
        ctx.spawn(
            wrap_future(exit).map(|exit, this: &mut Self, ctx| this.rebalance_ended(&exit, ctx)),
        );
    }

    fn rebalance_ended(&mut self, exit: &Exit, ctx: &mut Context<Self>) {
        self.rebalance = None;
        let (group, leaving) = (&self.group, self.group.leaving.is_cancelled());
        if !leaving || matches!(exit, Exit::Panicked(_)) {
            tracing::error!(
                group = group.name(),
                reason = exit.reason(),
                "the rebalance failed and restarts"
            );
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
        ctx.run_later(self.group.plan.drain_timeout + self.group.callbacks.longest_loss() + margin, |this, _| {
            if this.rebalance.take().is_some() {
                this.group.fall_short(
                    "some queues were not handed over: a handler blocks its thread, or a broker does not answer",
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
        // After a restart the group is registered already, which is as it should be.
        let _ = self.group.client.register(self.group.registration());
        let joined = self.joined.take();
        self.keep(ctx, report::answer_inquiries);
        self.keep(ctx, async move |group| join(group, joined).await);
        self.keep(ctx, async |group| group.pool.keep_time().await);
        self.keep(ctx, leave_with_runtime);
        self.keep(ctx, peers::compare_subscriptions);
        let leaving = self.group.leaving.clone().cancelled_owned();
        ctx.spawn(wrap_future(leaving).map(|(), this: &mut Self, ctx| this.leave(ctx)));
        self.start_rebalance(ctx);
    }
}

/// Without workers a member would keep its queues from the others, and handle nothing.
async fn leave_with_runtime(group: &Group) {
    group.pool.closed().await;
    if !group.leaving.is_cancelled() {
        let reason = "the handlers' runtime has shut down; await `shutdown` before it ends";
        tracing::error!(group = group.name(), reason, "leaving the group");
        group.leave();
        group.fall_short(reason);
    }
}

/// Fixes where the group starts. `joined` fires when that is done, or has to go on in the background.
async fn join(group: &Group, joined: Option<oneshot::Sender<()>>) {
    let mut attempt = pin!(try_to_join(group));
    let first = timeout(group.client.plan().request_timeout * 2, &mut attempt).await;
    group.starts.fall_behind();
    joined.map(|joined| joined.send(()));
    let mut result = match first {
        Ok(result) => result,
        Err(_) => {
            tracing::warn!(group = group.name(), "joining is slow, and goes on in the background");
            attempt.await
        }
    };
    let (mut trouble, mut backoff) = (Trouble::default(), JOIN_RETRY);
    while let Err(error) = result {
        if let Some(reason) = trouble.fail(error, Instant::now()) {
            tracing::warn!(group = group.name(), reason, "cannot join the group yet; trying again");
        }
        sleep(backoff.fail()).await;
        result = try_to_join(group).await;
    }
    tracing::info!(group = group.name(), member = group.client.id(), "joined the group");
}

async fn try_to_join(group: &Group) -> Result<(), BoxError> {
    let topics = || group.router.topics().iter().map(|topic| topic.name());
    let routes = topics().filter_map(|name| Some(group.client.route(name)?.readable_queues(name)));
    let brokers: BTreeSet<_> = routes.flatten().map(|queue| queue.broker().to_owned()).collect();
    let heartbeats = join_all(brokers.iter().map(|broker| group.client.heartbeat(broker))).await;
    let starts = join_all(topics().map(|topic| group.starts.settle(topic))).await;
    heartbeats.into_iter().collect::<Result<(), _>>()?;
    starts.into_iter().collect()
}
