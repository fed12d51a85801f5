//! The user's end of a running app, and the root's end of the same channels.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};

use super::{DrainError, StartError};

/// Controls a running app. Dropping the last clone drains it, as [`shutdown`](Self::shutdown) does.
#[derive(Debug, Clone)]
#[must_use = "dropping the last handle stops the app"]
pub struct AppHandle {
    client_id: Arc<str>,
    commands: mpsc::UnboundedSender<Command>,
    ended: watch::Receiver<Option<Result<(), DrainError>>>,
}

pub(super) enum Command {
    Drain,
    /// End the drain as if its time were up.
    Hurry,
}

pub(super) struct Control {
    /// Takes the client's id.
    pub started: oneshot::Sender<Result<Arc<str>, StartError>>,
    pub commands: mpsc::UnboundedReceiver<Command>,
    pub ended: watch::Sender<Option<Result<(), DrainError>>>,
}

/// The future gives the handle once the root has started. Dropping it drains the app.
pub(super) fn channel() -> (impl Future<Output = Result<AppHandle, StartError>>, Control) {
    let (started, start) = oneshot::channel();
    let (commands, received) = mpsc::unbounded_channel();
    let (end, ended) = watch::channel(None);
    let starting = async move {
        let gone = |_| StartError::System(std::io::Error::other("the actors' thread has panicked"));
        Ok(AppHandle { client_id: start.await.map_err(gone)??, commands, ended })
    };
    (starting, Control { started, commands: received, ended: end })
}

impl AppHandle {
    /// The id under which the brokers and `mqadmin` list this member.
    pub fn client_id(&self) -> &str {
        &self.client_id
    }

    /// Drains every group: stops pulling, finishes what has begun, commits, and leaves.
    ///
    /// The drain goes on if this future is dropped. Later calls give the same result.
    ///
    /// # Errors
    ///
    /// If a group's `drain_timeout` ran out or a last commit failed, so that messages will repeat.
    pub async fn shutdown(&self) -> Result<(), DrainError> {
        self.send(Command::Drain);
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
        result.unwrap_or_else(|| {
            Err(DrainError(vec!["the actors' thread ended before the drain".into()]))
        })
    }

    pub(super) fn hurry(&self) {
        self.send(Command::Hurry);
    }

    fn send(&self, command: Command) {
        // An app that has stopped has nothing left to do.
        let _ = self.commands.send(command);
    }
}
