//! The user's end of a running app, and the root's end of the same channels.

use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::running::Running;
use super::{ControlError, DrainError, Position, Reloaded, StartError};
use crate::actors::{Request, Scope};
use crate::{Config, MessageQueue, Status};

const STATUS_PATIENCE: Duration = Duration::from_secs(5);

/// Controls a running app. Dropping the last clone drains it, as [`shutdown`](Self::shutdown) does.
///
/// What it does applies to this process alone, and lasts until that stops.
///
/// ```no_run
/// # async fn example(app: rocketmq_actors::App) -> Result<(), rocketmq_actors::BoxError> {
/// let handle = app.start().await?;
/// handle.pause("billing").await?;
/// for queue in handle.status().await.queues() {
///     println!("{} is {} behind", queue.queue, queue.lag);
/// }
/// handle.resume("billing").await?;
/// handle.shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "dropping the last handle stops the app"]
pub struct AppHandle {
    client_id: Arc<str>,
    pub(super) http_address: Option<SocketAddr>,
    jobs: mpsc::UnboundedSender<Job>,
    ending: CancellationToken,
    ended: watch::Receiver<Option<Result<(), DrainError>>>,
    /// An observer's handle has none, so it does not keep the app running.
    _keeps_running: Option<Arc<DropGuard>>,
}

/// Something to do on the actors' thread.
pub(super) type Job = Box<dyn FnOnce(Rc<Running>) -> LocalBoxFuture<'static, ()> + Send>;

pub(super) struct Control {
    /// Takes the client's id.
    pub started: oneshot::Sender<Result<Arc<str>, StartError>>,
    pub jobs: mpsc::UnboundedReceiver<Job>,
    pub ending: CancellationToken,
    pub ended: watch::Sender<Option<Result<(), DrainError>>>,
}

/// The future gives the handle once the root has started. Dropping it drains the app.
pub(super) fn channel() -> (impl Future<Output = Result<AppHandle, StartError>>, Control) {
    let (started, start) = oneshot::channel();
    let (jobs, received) = mpsc::unbounded_channel();
    let (end, ended) = watch::channel(None);
    let ending = CancellationToken::new();
    let control = Control { started, jobs: received, ending: ending.clone(), ended: end };
    let _keeps_running = Some(Arc::new(ending.clone().drop_guard()));
    let starting = async move {
        let gone = |_| StartError::System(std::io::Error::other("the actors' thread has panicked"));
        let client_id = start.await.map_err(gone)??;
        Ok(AppHandle { client_id, http_address: None, jobs, ending, ended, _keeps_running })
    };
    (starting, control)
}

impl AppHandle {
    /// The id under which the brokers and `mqadmin` list this member.
    pub fn client_id(&self) -> &str {
        &self.client_id
    }

    /// Where the app serves HTTP, if `app.http` is set.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// The app's health, and for each queue how far it is and why it is not moving.
    ///
    /// It asks no server. An app that has stopped, or does not answer within 5 s, is not live.
    pub async fn status(&self) -> Status {
        let asking = self.ask(async |app| Ok(app.status().await));
        let problem = match timeout(STATUS_PATIENCE, asking).await {
            Ok(Ok(status)) => return status,
            Ok(Err(stopped)) => stopped.to_string(),
            Err(_) => {
                "the actors' thread hangs; look for a filter, hook or strategy that blocks".into()
            }
        };
        Status {
            client_id: self.client_id.to_string(),
            problems: vec![problem],
            ..Status::default()
        }
    }

    /// Starts no more calls in `group`, and keeps its queues. Calls that have begun go on.
    pub async fn pause(&self, group: &str) -> Result<(), ControlError> {
        self.set_paused(group, Scope::Group, true).await
    }

    /// Ends every pause in `group`, and joins it if it was drained or started paused.
    pub async fn resume(&self, group: &str) -> Result<(), ControlError> {
        self.set_paused(group, Scope::Group, false).await
    }

    /// Like [`pause`](Self::pause), for one topic. The retries of all the group's topics wait too.
    pub async fn pause_topic(&self, group: &str, topic: &str) -> Result<(), ControlError> {
        self.set_paused(group, Scope::Topic(topic.to_owned()), true).await
    }

    /// Undoes [`pause_topic`](Self::pause_topic).
    pub async fn resume_topic(&self, group: &str, topic: &str) -> Result<(), ControlError> {
        self.set_paused(group, Scope::Topic(topic.to_owned()), false).await
    }

    /// Hands over the queues of `group` and leaves it, so that the other members take them, until
    /// [`resume`](Self::resume). The app's other groups go on.
    pub async fn drain(&self, group: &str) -> Result<(), ControlError> {
        let group = group.to_owned();
        self.ask(async move |app| {
            Ok(DrainError::unless_empty(app.group(&group)?.ask(Request::Drain).await)?)
        })
        .await
    }

    /// Moves this member's queues of `topic`, cancels their calls, and gives their new offsets.
    ///
    /// Moving on skips messages for good. `rmqa reset` moves the queues of all members.
    pub async fn seek(
        &self,
        group: &str,
        topic: &str,
        position: Position,
    ) -> Result<Vec<(MessageQueue, u64)>, ControlError> {
        let (group, topic) = (group.to_owned(), topic.to_owned());
        self.ask(async move |app| app.seek(&group, &topic, position).await).await
    }

    /// Like [`seek`](Self::seek), for one queue that this member owns.
    pub async fn seek_queue(
        &self,
        group: &str,
        queue: &MessageQueue,
        position: Position,
    ) -> Result<u64, ControlError> {
        let (group, queue) = (group.to_owned(), queue.clone());
        self.ask(async move |app| app.seek_queue(&group, &queue, position).await).await
    }

    /// Reads the file again that [`Config::load`] read, and applies it without a rebalance.
    ///
    /// A file with a mistake changes nothing. Keys that need a restart are named and left alone.
    pub async fn reload(&self) -> Result<Reloaded, ControlError> {
        self.ask(async |app| app.reload(None).await).await
    }

    /// Like [`reload`](Self::reload), with settings from elsewhere.
    pub async fn reconfigure(&self, config: Config) -> Result<Reloaded, ControlError> {
        self.ask(async |app| app.reload(Some(config)).await).await
    }

    /// Drains every group: stops pulling, finishes what has begun, commits, and leaves.
    ///
    /// The drain goes on if this future is dropped. Later calls give the same result.
    ///
    /// # Errors
    ///
    /// If a group's `drain_timeout` ran out or a last commit failed, so that messages will repeat.
    pub async fn shutdown(&self) -> Result<(), DrainError> {
        self.ending.cancel();
        self.stopped().await
    }

    /// Waits until the app has stopped, without asking it to.
    ///
    /// # Errors
    ///
    /// As for [`shutdown`](Self::shutdown).
    pub async fn stopped(&self) -> Result<(), DrainError> {
        let mut ended = self.ended.clone();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(DrainError::thread_ended()))
    }
}

impl AppHandle {
    /// A handle that does not keep the app running.
    #[cfg(feature = "http")]
    pub(crate) fn observer(&self) -> Self {
        Self { _keeps_running: None, ..self.clone() }
    }

    /// Ends the drain as if its time were up.
    pub(super) fn hurry(&self) {
        drop(self.ask(async |app| {
            app.groups.iter().for_each(|group| group.tell(Request::Hurry));
            Ok(())
        }));
    }

    pub(crate) fn set_paused(
        &self,
        group: &str,
        scope: Scope,
        paused: bool,
    ) -> impl Future<Output = Result<(), ControlError>> + use<> {
        let group = group.to_owned();
        self.ask(async move |app| app.set_paused(&group, scope, paused).await)
    }

    /// Has `job` run on the actors' thread, whether or not the answer is awaited.
    pub(crate) fn ask<T, J>(
        &self,
        job: J,
    ) -> impl Future<Output = Result<T, ControlError>> + use<T, J>
    where
        T: Send + 'static,
        J: AsyncFnOnce(Rc<Running>) -> Result<T, ControlError> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        // An app that has stopped drops the job, and with it the way back.
        let _ = self.jobs.send(Box::new(move |app| {
            async move { drop(answer.send(job(app).await)) }.boxed_local()
        }));
        answered.map(|result| result.unwrap_or(Err(ControlError::Stopped)))
    }
}

impl fmt::Debug for AppHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AppHandle").field("client_id", &self.client_id).finish_non_exhaustive()
    }
}
