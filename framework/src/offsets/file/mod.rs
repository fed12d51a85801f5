//! Offsets in a local file, for a broadcasting member.

mod disk;
pub(super) mod format;
mod recover;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use self::disk::Disk;
use self::format::Contents;
use super::OffsetStore;
use crate::config::GroupPlan;
use crate::{BoxError, MessageQueue};

/// How long a write waits for other queues' saves. It also bounds the rate of writes.
const GATHER: Duration = Duration::from_millis(50);
/// How long the disk gets for one job.
const DEADLINE: Duration = Duration::from_secs(30);

pub(super) struct FileStore {
    path: PathBuf,
    /// With the number of saves so far.
    latest: Mutex<(Contents, u64)>,
    /// Held by the blocking thread while it writes, so a cancelled save cannot overlap the next.
    writer: Arc<tokio::sync::Mutex<Writer>>,
}

struct Writer {
    /// `None` once the store is closed.
    disk: Option<Disk>,
    /// The number of saves that the last write covered, and how it went.
    covered: u64,
    result: Result<(), String>,
}

impl FileStore {
    pub async fn for_group(plan: &GroupPlan) -> Result<Self, BoxError> {
        let group = &plan.name;
        let default = || Some(std::env::home_dir()?.join(format!(".rocketmq-actors/{group}.json")));
        let path = plan.offset_file.clone().or_else(default).ok_or_else(|| {
            format!("the group {group:?} has no home folder for its offsets; set `offset_file`")
        })?;
        let topics = plan.topics().cloned().collect();
        Self::open(&path, group, topics, plan.import_offsets.clone()).await.map_err(|error| {
            format!("the group {group:?} cannot use its offset file {path:?}: {error}").into()
        })
    }

    async fn open(
        path: &Path,
        group: &str,
        topics: Vec<String>,
        import: Option<PathBuf>,
    ) -> Result<Self, BoxError> {
        let (path, group) = (path.to_owned(), group.to_owned());
        let recover = move || recover::recover(&path, &group, &topics, import.as_deref());
        let (disk, contents) = in_time(spawn_blocking(recover)).await???;
        let path = disk.path.clone();
        let writer = Writer { disk: Some(disk), covered: 0, result: Ok(()) };
        Ok(Self { path, latest: Mutex::new((contents, 0)), writer: Arc::new(writer.into()) })
    }

    /// Releases the file for the next member. After a write that hangs, the drop does that.
    pub async fn close(&self, patience: Duration) {
        if let Ok(mut writer) = timeout(patience, self.writer.lock()).await {
            writer.disk = None;
        }
    }

    async fn change(&self, change: impl FnOnce(&mut Contents)) -> Result<(), BoxError> {
        let save = {
            let (contents, saves) = &mut *self.latest.lock();
            change(contents);
            *saves += 1;
            *saves
        };
        let written = in_time(self.write(save)).await.flatten();
        written.map_err(|error| {
            format!("cannot write the offset file {:?}: {error}", self.path).into()
        })
    }

    /// Ends with the first write that includes save number `save`.
    async fn write(&self, save: u64) -> Result<(), BoxError> {
        let mut writer = self.writer.clone().lock_owned().await;
        if writer.covered < save {
            sleep(GATHER).await;
            let (contents, saves) = self.latest.lock().clone();
            let write = move || {
                writer.result = match &mut writer.disk {
                    Some(disk) => disk.replace(&contents.to_bytes()).map_err(|it| it.to_string()),
                    None => Err("the app has stopped".to_owned()),
                };
                writer.covered = saves;
                writer
            };
            writer = spawn_blocking(write).await?;
        }
        Ok(writer.result.clone()?)
    }
}

async fn in_time<T>(job: impl Future<Output = T>) -> Result<T, BoxError> {
    let late = |_| format!("the disk has not answered within {DEADLINE:?}").into();
    timeout(DEADLINE, job).await.map_err(late)
}

impl OffsetStore for FileStore {
    async fn load(&self, _: &str, queue: &MessageQueue) -> Result<Option<u64>, BoxError> {
        Ok(self.latest.lock().0.get(queue))
    }

    async fn save(&self, _: &str, queue: &MessageQueue, offset: u64) -> Result<(), BoxError> {
        self.change(|contents| contents.set(queue, offset)).await
    }

    async fn has_any(&self, _: &str, queues: &[MessageQueue]) -> Result<bool, BoxError> {
        Ok(queues.first().is_some_and(|queue| self.latest.lock().0.lists(queue.topic())))
    }

    async fn load_fingerprint(
        &self,
        _: &str,
        queue: &MessageQueue,
    ) -> Result<Option<[u64; 2]>, BoxError> {
        Ok(self.latest.lock().0.fingerprint(queue))
    }

    /// The save that follows writes it.
    async fn save_fingerprint(
        &self,
        _: &str,
        queue: &MessageQueue,
        fingerprint: [u64; 2],
    ) -> Result<(), BoxError> {
        self.latest.lock().0.set_fingerprint(queue, fingerprint);
        Ok(())
    }

    async fn load_gaps(
        &self,
        _: &str,
        queue: &MessageQueue,
        slot: u8,
    ) -> Result<Vec<u8>, BoxError> {
        Ok(self.latest.lock().0.gaps(queue, slot))
    }

    async fn save_gaps(
        &self,
        _: &str,
        queue: &MessageQueue,
        slot: u8,
        record: &[u8],
    ) -> Result<(), BoxError> {
        self.change(|contents| contents.set_gaps(queue, slot, record)).await
    }
}
