//! The actor of one group: it joins, keeps a [`Rebalance`] running, and leaves.

use std::collections::BTreeSet;
use std::rc::Rc;

use actix::fut::wrap_future;
use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context};
use futures::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Group;
use super::rebalance::Rebalance;
use super::supervise::{Child, Exit, Restarts, spawn};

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
        ctx.run_later(self.group.plan.drain_timeout + margin, |this, _| {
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
        let (group, joined) = (self.group.clone(), self.joined.take());
        ctx.spawn(wrap_future(async move {
            let patience = group.client.plan().request_timeout * 2;
            if timeout(patience, join(&group)).await.is_err() {
                tracing::warn!(
                    group = group.name(),
                    "joining the group is slow, and goes on in the background"
                );
            }
            joined.map(|joined| joined.send(()));
        }));
        let group = self.group.clone();
        ctx.spawn(wrap_future(async move { group.pool.keep_time().await }));
        let leaving = self.group.leaving.clone().cancelled_owned();
        ctx.spawn(wrap_future(leaving).map(|(), this: &mut Self, ctx| this.leave(ctx)));
        self.start_rebalance(ctx);
    }
}

/// Fixes where the group starts before `start()` returns, so that "last" means what it says.
///
/// Whatever fails here is tried again by the client and by the queues.
async fn join(group: &Group) {
    let topics = group.router.topics();
    let routes = topics
        .iter()
        .filter_map(|topic| Some(group.client.route(topic.name())?.readable_queues(topic.name())));
    let brokers: BTreeSet<String> =
        routes.flatten().map(|queue| queue.broker().to_owned()).collect();
    let heartbeats = join_all(brokers.iter().map(|broker| group.client.heartbeat(broker))).await;
    let starts = join_all(topics.iter().map(|topic| group.starts.settle(topic.name()))).await;
    let refused = heartbeats.into_iter().find_map(Result::err).map(|error| error.to_string());
    match refused
        .or_else(|| starts.into_iter().find_map(Result::err).map(|error| error.to_string()))
    {
        Some(reason) => {
            tracing::warn!(group = group.name(), reason, "cannot join the group yet; still trying")
        }
        None => {
            tracing::info!(group = group.name(), member = group.client.id(), "joined the group")
        }
    }
}
