//! The folders in which a capture stages redo logs: one for each changefeed and kind of log.
//!
//! Nothing in them needs to survive. A folder is removed once its changefeed has left the capture,
//! and so is one that a former process has left.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::{DynEnv, DynFs};
use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, MutexGuard, Notify};

use crate::FileError;
use crate::binlog::SlotName;
use crate::files::{IoContext, ensure_dir, ignore_kind, names_in, remove_if_present};
use crate::redo::LogKind;

/// How soon a folder that could not be removed is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Staging {
    dir: PathBuf,
    /// The slot of each changefeed that is here, once for each of its users.
    users: Mutex<Vec<SlotName>>,
    released: Notify,
    /// Held while a log starts, and while a folder is removed.
    turn: Turn<()>,
}

/// Keeps a changefeed's folders for as long as it lives.
pub(super) struct Claim(Arc<Staging>, SlotName);

fn folder(slot: &SlotName, kind: LogKind) -> String {
    format!("{slot}-{kind}")
}

impl Claim {
    /// The folder for a log, which must be started before the guard is dropped.
    pub(super) async fn prepare(
        &self,
        fs: &DynFs,
        kind: LogKind,
    ) -> Result<(PathBuf, MutexGuard<'_, ()>), FileError> {
        let Self(staging, slot) = self;
        let turn = staging.turn.lock().await;
        ensure_dir(fs, &staging.dir).await?;
        Ok((staging.dir.join(folder(slot, kind)), turn))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Self(staging, slot) = self;
        let mut users = staging.users.lock();
        if let Some(index) = users.iter().position(|user| user == slot) {
            users.swap_remove(index);
        }
        staging.released.notify_one();
    }
}

impl Staging {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir, users: Mutex::default(), released: Notify::new(), turn: Turn::default() }
    }

    pub(super) fn claim(self: &Arc<Self>, slot: &SlotName) -> Claim {
        self.users.lock().push(slot.clone());
        Claim(self.clone(), slot.clone())
    }

    /// Removes the folders that are not in use: at once, and whenever a claim ends.
    pub(super) async fn keep_tidy(self: Arc<Self>, env: DynEnv) -> Infallible {
        loop {
            match self.sweep(env.fs()).await {
                Ok(true) => self.released.notified().await,
                Ok(false) => {}
                Err(error) => tracing::warn!(%error, "a staging folder is left for now"),
            }
            // A log that has just been dropped needs a moment to close.
            env.sleep(RETRY).await;
        }
    }

    /// Says whether every folder that is not in use has gone. One that fails holds up no other.
    async fn sweep(&self, fs: &DynFs) -> Result<bool, FileError> {
        let names = ignore_kind(ErrorKind::NotFound, names_in(fs, &self.dir).await)?;
        let (mut all_gone, mut failure) = (true, None);
        for name in names.unwrap_or_default() {
            let _turn = self.turn.lock().await;
            let slot = name.strip_suffix("-row").or(name.strip_suffix("-ddl"));
            let is_unused = |slot: &str| {
                slot.starts_with("feed-") && self.users.lock().iter().all(|user| user.0 != slot)
            };
            if slot.is_some_and(is_unused) {
                match remove_folder(fs, &self.dir.join(name)).await {
                    Ok(is_gone) => all_gone &= is_gone,
                    Err(error) => failure = Some(error),
                }
            }
        }
        failure.map_or(Ok(all_gone), Err)
    }
}

/// Removes a folder and its files, unless a log still has its lock there.
async fn remove_folder(fs: &DynFs, folder: &Path) -> Result<bool, FileError> {
    let (names, mut locks) = (names_in(fs, folder).await?, Vec::new());
    for path in names.iter().filter(|name| name.ends_with(".lock")).map(|name| folder.join(name)) {
        match ignore_kind(ErrorKind::WouldBlock, fs.lock(&path).await.context("lock", &path))? {
            Some(lock) => locks.push(lock),
            None => return Ok(false),
        }
    }
    for name in names {
        remove_if_present(fs, &folder.join(name)).await?;
    }
    fs.remove_dir(folder).await.context("remove", folder).map(|()| true)
}
