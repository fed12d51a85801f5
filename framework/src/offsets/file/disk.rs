//! An offset file's place on the disk, and its lock. Every call blocks.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::format::{Contents, Flaw};

pub struct Disk {
    pub path: PathBuf,
    group: String,
    /// A file of its own, since every write replaces the offset file.
    lock: Option<File>,
}

pub enum Found {
    Nothing,
    CutShort,
    Whole(Contents),
}

impl Disk {
    /// Follows a symbolic link, so that all names of one file have one lock.
    pub fn new(path: &Path, group: &str) -> io::Result<Self> {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        Ok(Self { path, group: group.to_owned(), lock: None })
    }

    /// Takes the lock. The error's kind is `WouldBlock` if someone else has it.
    pub fn lock(&mut self) -> io::Result<()> {
        let folder = self.folder();
        let new: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
        fs::create_dir_all(folder)?;
        new.iter().filter_map(|folder| folder.parent()).try_for_each(sync_folder)?;
        let lock = File::options()
            .create(true)
            .append(true)
            .open(self.path.with_added_extension("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => error,
            TryLockError::WouldBlock => io::Error::new(
                ErrorKind::WouldBlock,
                "another member is using it; stop that one, or give each its own `offset_file`",
            ),
        })?;
        self.lock = Some(lock);
        Ok(())
    }

    /// Closing is not enough while a child process, between fork and exec, shares the descriptor.
    pub fn unlock(&mut self) {
        if let Some(lock) = self.lock.take() {
            let _ = lock.unlock();
        }
    }

    /// Fails for a file that must not be replaced.
    pub fn read(&self) -> io::Result<Found> {
        let bytes = match fs::read(&self.path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(Found::Nothing);
            }
            bytes => bytes?,
        };
        match Contents::parse(&bytes) {
            Ok(contents) if contents.group == self.group => Ok(Found::Whole(contents)),
            Ok(Contents { group, .. }) => Err(io::Error::other(format!(
                "it belongs to the group {group:?}; give `offset_file` another path, \
                 or after a rename change the file's `group`"
            ))),
            Err(Flaw::CutShort) => Ok(Found::CutShort),
            Err(flaw) => Err(io::Error::other(flaw)),
        }
    }

    /// After a crash or a power cut the file holds either `bytes` or what it held before.
    pub fn replace(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.lock.is_none() || !self.path.with_added_extension("lock").exists() {
            // While there was no lock, someone else may have put a file here.
            self.lock()?;
            self.read().inspect_err(|_| self.unlock())?;
        }
        let draft = self.path.with_added_extension("tmp");
        let mut file = File::create(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(draft, &self.path)?;
        sync_folder(self.folder())
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.unlock();
    }
}

/// Makes the folder's entries durable, where a folder can be opened.
fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}
