//! The one future that runs an app's client and actors. It needs a `LocalSet`, and takes its
//! network, clock and seed from the [`Environment`], so a test can run it on a paused clock.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::{BoxFuture, OptionFuture, join, join_all, try_join_all};
use futures::{FutureExt, StreamExt};
use tokio::runtime::LocalOptions;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;

use super::handle::{self, Control};
use super::outboxes::RunningOutbox;
use super::reload::Settings;
use super::running::Running;
use super::{AppHandle, DrainError, StartError};
use crate::actors::{
    GroupHandle, GroupParts, Request, Supervisor, answer_inquiries, check_servers,
};
use crate::client::{Client, NOT_THROUGH_PROXY, RequestError, Tracer};
use crate::exactly_once::{Outbox, OutboxSender};
use crate::flow::memory::Budget;
use crate::offsets::{AnyStore, Offsets};
use crate::telemetry::AppMeters;
use crate::workers::{BodyMemory, Observer};

/// An app or a stream that has passed every check that needs no server.
pub(crate) struct AppSpec {
    /// It is polled on the actors' thread, so a client that it makes runs there.
    pub connect: BoxFuture<'static, Result<Client, RequestError>>,
    pub groups: Vec<GroupSpec>,
    /// Each with the runtime for its task.
    pub outboxes: Vec<(Arc<dyn Outbox>, Handle)>,
    /// `None` for a stream, which shares its client and is not reloaded.
    pub settings: Option<Settings>,
    /// It is dropped once the groups have left.
    pub guard: Box<dyn Send>,
}

pub(crate) struct GroupSpec {
    pub parts: GroupParts,
    /// The user's own store, and the runtime for its calls.
    pub store: Option<(Arc<dyn AnyStore>, Handle)>,
    pub observers: Vec<Observer>,
}

/// An app that is ready to run, on whichever thread calls [`Self::run`].
pub(crate) struct Root {
    pub spec: AppSpec,
    control: Control,
}

impl AppSpec {
    /// Gives the root to `launch`, and waits until its groups have joined.
    pub async fn start(
        self,
        launch: impl FnOnce(Root) -> io::Result<()>,
    ) -> Result<AppHandle, StartError> {
        let (starting, control) = handle::channel();
        launch(Root { spec: self, control }).map_err(StartError::System)?;
        starting.await
    }
}

impl Root {
    pub fn run_on_own_thread(self) -> io::Result<()> {
        let (built, building) = std::sync::mpsc::channel();
        // Under a `LocalSet`, each wake between the client and an actor would cost a system call.
        let run = move || {
            let mut builder = runtime::Builder::new_current_thread();
            match builder.enable_all().build_local(LocalOptions::default()) {
                Ok(actors) => {
                    drop(built);
                    // The task that `block_on` itself runs is woken at the same cost.
                    let _ = actors.block_on(actors.spawn_local(self.run()));
                }
                Err(error) => drop(built.send(error)),
            }
        };
        std::thread::Builder::new().name("rocketmq-actors".into()).spawn(run)?;
        building.recv().map_or(Ok(()), Err)
    }

    pub async fn run(self) {
        let AppSpec { connect, groups, outboxes, settings, guard } = self.spec;
        let Control { started, mut jobs, ending, ended } = self.control;
        let watched = settings.as_ref().and_then(|settings| {
            Some((
                settings.started_with.file()?.to_owned(),
                settings.started_with.text().into(),
                settings.plan.operation.watch_interval?,
            ))
        });
        let (app, supervisors, tracer) = match assemble(connect, groups, outboxes, settings).await {
            Ok((app, supervisors, tracer)) => (Rc::new(app), supervisors, tracer),
            Err(error) => {
                drop(guard);
                return drop(started.send(Err(error)));
            }
        };
        let (joined, joining): (Vec<_>, Vec<_>) =
            app.groups.iter().map(|_| oneshot::channel()).unzip();
        let groups = supervisors.into_iter().zip(joined).map(|(group, joined)| group.run(joined));
        let inquiries = app.groups.iter().map(|it| answer_inquiries(it, || app.warnings()));
        let failures = app.groups.iter().map(|it| it.context.report_failures());
        let mut refused = None;
        let serve = async {
            match join_all(joining).await.into_iter().flatten().find_map(Result::err) {
                // The caller hears of it once the other groups have left again.
                Some(denial) => {
                    refused = Some((started, denial));
                    ending.cancel();
                }
                None => drop(started.send(Ok(app.client.id().into()))),
            }
            let watching = watched.map(|(file, text, every)| app.watch_file(file, text, every));
            let jobs = futures::stream::poll_fn(|cx| jobs.poll_recv(cx));
            tokio::join!(
                biased;
                jobs.for_each_concurrent(None, |job| job(app.clone())),
                ending.cancelled().map(|()| app.groups.iter().for_each(|it| it.tell(Request::ShutDown))),
                app.watch_health(),
                OptionFuture::from(watching),
            );
        };
        let work = async {
            if app.groups.is_empty() {
                ending.cancelled().await;
            }
            let shortfalls = join_all(groups).await.concat();
            // The last calls of the groups may have published.
            join_all(app.outboxes.iter().map(RunningOutbox::stop)).await;
            shortfalls
        };
        let shortfalls = tokio::select! {
            biased;
            shortfalls = work => shortfalls,
            _ = join(join(join_all(inquiries), join_all(failures)), serve) => Vec::new(),
        };

        OptionFuture::from(tracer.as_ref().map(Tracer::flush)).await;
        if app.settings.is_some() {
            app.client.close();
            app.meters.ready.set(0);
        }
        let patience = app.client.plan().request_timeout;
        join_all(app.groups.iter().map(|group| group.context.offsets.close(patience))).await;
        drop(guard);
        if let Some((started, denial)) = refused {
            let _ = started.send(Err(denial.into()));
        }
        ended.send_replace(Some(DrainError::unless_empty(shortfalls)));
    }
}

async fn assemble(
    connect: BoxFuture<'static, Result<Client, RequestError>>,
    specs: Vec<GroupSpec>,
    outboxes: Vec<(Arc<dyn Outbox>, Handle)>,
    settings: Option<Settings>,
) -> Result<(Running, Vec<Supervisor>, Option<Tracer>), StartError> {
    let client = connect.await?;
    let replying = specs.iter().find_map(|spec| spec.parts.pool.replying_handler());
    if let Some(handler) = replying.filter(|_| client.is_behind_proxy()) {
        let text = format!("the handler {handler:?} returns a `Reply`, and {NOT_THROUGH_PROXY}");
        return Err(StartError::Unsupported(text));
    }
    let (body_memory, tracer) = (BodyMemory::for_groups(specs.len()), Tracer::start(&client));
    let budget = Budget::new(body_memory.take_share_of(client.plan().memory));
    let mut groups = Vec::new();
    for GroupSpec { parts, store, mut observers } in specs {
        let offsets =
            Offsets::open(&parts.plan, store, &client).await.map_err(StartError::OffsetFile)?;
        if let Some(tracer) = tracer.clone() {
            let group = parts.plan.name.clone();
            observers.push(Box::new(move |_, message, verdict, took| {
                tracer.handled(&group, message, verdict, took)
            }));
        }
        parts.pool.attach(observers, body_memory.of_group(groups.len()), &client);
        groups.push(GroupHandle::new(parts, offsets, client.clone(), budget.add_group()));
    }
    let (groups, supervisors): (Vec<_>, _) = try_join_all(groups).await?.into_iter().unzip();
    let popping = groups.iter().filter(|group| group.context.pops());
    let refusals = try_join_all(popping.map(|group| check_servers(&group.context))).await?;
    if let Some(refusal) = refusals.into_iter().flatten().next() {
        return Err(StartError::Unsupported(refusal));
    }
    let outboxes = outboxes.into_iter().map(|(outbox, runtime)| {
        RunningOutbox::start(outbox, OutboxSender::new(client.clone(), tracer.clone()), &runtime)
    });
    let app = Running {
        groups,
        outboxes: outboxes.collect(),
        reload_warning: RefCell::default(),
        client,
        budget,
        body_memory,
        settings: settings.map(Into::into),
        meters: AppMeters::new(),
    };
    Ok((app, supervisors, tracer))
}
