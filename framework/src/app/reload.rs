//! Applies new settings to a running app.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::ControlError;
use super::running::Running;
use crate::Config;
use crate::actors::Request;
use crate::config::{AppCode, Changes, Plan};

/// What a reload did.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Reloaded {
    /// The keys whose new values are in force.
    pub applied: Vec<String>,
    /// The keys that differ from what the app runs with, and take effect only at a restart.
    pub need_restart: Vec<String>,
}

/// The settings in force, and all that is needed to check others.
#[derive(Clone)]
pub(crate) struct Settings {
    pub started_with: Config,
    /// With the live keys of the last reload.
    pub in_force: Config,
    /// Does to new settings what the test kit did to the first.
    pub adapt: Arc<dyn Fn(Config) -> Config + Send + Sync>,
    pub plan: Plan,
    pub code: AppCode,
}

impl Settings {
    /// It reads files, so it may block.
    fn merged(mut self, config: Option<Config>) -> Result<(Self, Changes), ControlError> {
        let new = config.map_or_else(|| self.started_with.reloaded(), Ok)?;
        let resolve = |config| (self.adapt)(config).resolve(&self.code, Vec::new());
        let (merged, changes) = self.in_force.merged(&new, &self.code, resolve)?;
        self.plan = resolve(merged.clone())?;
        self.in_force = merged;
        Ok((self, changes))
    }
}

impl Running {
    /// Without a `config` it reads the file again.
    pub(super) async fn reload(&self, config: Option<Config>) -> Result<Reloaded, ControlError> {
        let mut settings = self.settings.as_ref().ok_or(ControlError::Stopped)?.lock().await;
        let current = settings.clone();
        let merged = spawn_blocking(move || current.merged(config)).await;
        let (new, Changes { applied, need_restart }) =
            merged.unwrap_or(Err(ControlError::Stopped)).inspect_err(|error| {
                let reason = error.to_string().replace("\n ", "");
                tracing::error!(reason, "the settings were not reloaded, and the old ones stay");
                self.reload_warning.replace(Some(format!("the last reload was refused: {reason}")));
                self.meters.reloads_refused.increment(1);
            })?;

        let [applied, need_restart] = [applied, need_restart].map(Vec::from_iter);
        self.budget.set_limit(self.body_memory.take_share_of(new.plan.client.memory));
        self.client.secrets().set_keys(new.plan.client.credentials.clone());
        let groups = self.groups.iter().zip(&new.plan.groups);
        join_all(
            groups
                .map(|(group, plan)| group.ask(|done| Request::Reload(plan.clone().into(), done))),
        )
        .await;
        *settings = new;
        if !applied.is_empty() {
            tracing::info!(keys = applied.join(", "), "reloaded the settings");
            self.meters.reloads_applied.increment(1);
        }
        let waiting = (!need_restart.is_empty()).then(|| need_restart.join(", "));
        if let Some(keys) = &waiting {
            tracing::warn!(keys, "some changed settings need a restart");
        }
        self.reload_warning.replace(waiting.map(|keys| format!("these need a restart: {keys}")));
        Ok(Reloaded { applied, need_restart })
    }

    /// Goes by the file's contents, so it does not matter whether it is rewritten, renamed or
    /// swapped by a link. It waits for them to stand still, so as not to apply half a file.
    pub(super) async fn watch_file(&self, file: PathBuf, loaded: Vec<u8>, interval: Duration) {
        let (mut seen, mut tried) = (None, Some(Ok(loaded)));
        loop {
            let file = file.clone();
            let read = spawn_blocking(move || std::fs::read(file)).await.map_err(io::Error::from);
            let contents = Some(read.flatten().map_err(|error| error.kind()));
            if contents == seen && contents != tried {
                // The log, the status and the metrics tell how it went.
                let _ = self.reload(None).await;
                tried = contents.clone();
            }
            seen = contents;
            sleep(interval).await;
        }
    }
}
