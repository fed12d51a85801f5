//! The one future that runs an app's client and actors. It needs a `LocalSet`, and takes its
//! network, clock and seed from the [`Environment`], so a test can run it on a paused clock.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::handle::{Command, Control};
use super::{DrainError, StartError};
use crate::actors::{Group, GroupParts, run_group};
use crate::allocate::AllocationStrategy;
use crate::client::{Client, Environment};
use crate::config::{ClientPlan, GroupPlan};
use crate::flow::memory::Budget;
use crate::handler::{Callbacks, Pool};
use crate::offsets::{AnyStore, Offsets};

/// An app that has passed every check that needs no server.
pub(super) struct Blueprint {
    pub client: ClientPlan,
    pub groups: Vec<GroupBlueprint>,
}

pub(super) struct GroupBlueprint {
    pub plan: GroupPlan,
    pub pool: Pool,
    pub strategy: Arc<dyn AllocationStrategy>,
    pub callbacks: Arc<Callbacks>,
    /// The user's own store, and the runtime for its calls.
    pub store: Option<(Arc<dyn AnyStore>, Handle)>,
}

pub(super) async fn run(blueprint: Blueprint, environment: Environment, control: Control) {
    let Control { started, mut commands, ended } = control;
    let (client, groups) = match connect(blueprint, environment).await {
        Ok(connected) => connected,
        Err(error) => return drop(started.send(Err(error))),
    };
    let (joined, joining): (Vec<_>, Vec<_>) = groups.iter().map(|_| oneshot::channel()).unzip();
    let running =
        join_all(groups.iter().zip(joined).map(|(group, joined)| run_group(group.clone(), joined)));
    let serve = pin!(async {
        join_all(joining).await;
        // If nobody waits for this, the commands end too, and that drains.
        let _ = started.send(Ok(client.id().into()));
        obey(&mut commands, &groups).await;
        std::future::pending::<()>().await;
    });
    futures::future::select(running, serve).await;

    client.close();
    join_all(groups.iter().map(|group| group.offsets.close(client.plan().request_timeout))).await;
    let shortfalls: Vec<_> = groups.iter().flat_map(|group| group.take_shortfalls()).collect();
    ended.send_replace(Some(if shortfalls.is_empty() {
        Ok(())
    } else {
        Err(DrainError(shortfalls))
    }));
}

async fn connect(
    blueprint: Blueprint,
    environment: Environment,
) -> Result<(Client, Vec<Rc<Group>>), StartError> {
    let budget = Budget::new(blueprint.client.memory);
    let client = Client::connect(blueprint.client, environment).await?;
    let mut groups = Vec::new();
    for GroupBlueprint { plan, pool, strategy, callbacks, store } in blueprint.groups {
        let offsets = Offsets::open(&plan, store, &client).await.map_err(StartError::OffsetFile)?;
        let parts = GroupParts { plan, pool, strategy, offsets, callbacks };
        groups.push(Group::new(parts, client.clone(), budget.add_group()));
    }
    let groups = try_join_all(groups).await?;
    Ok((client, groups.into_iter().map(Rc::new).collect()))
}

/// Carries out the handles' commands until the last handle is dropped.
async fn obey(commands: &mut mpsc::UnboundedReceiver<Command>, groups: &[Rc<Group>]) {
    while let Some(command) = commands.recv().await {
        match command {
            Command::Drain => groups.iter().for_each(|group| group.leave()),
            Command::Hurry => groups.iter().for_each(|group| group.hurry()),
        }
    }
    groups.iter().for_each(|group| group.leave());
}
