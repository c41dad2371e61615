//! A durable object store in a directory, for use without a server.
//!
//! An object is a file, put in place by a rename. Writers take turns under a file lock, so
//! conditions hold across processes. Whatever a call shows, it first makes durable: a process that
//! was killed may have left a rename unsynced.

use std::collections::BTreeSet;
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::{
    Condition, DynEnv, DynLock, ETag, Limit, Object, ObjectKey, ObjectStore, Page, StoreError,
};
use tokio::sync::Mutex as Turn;

use crate::FileError;
use crate::boxed;
use crate::files::{
    IoContext, create_fresh, ensure_dir, ignore_kind, read_whole, remove_if_present,
};
use crate::task::uninterrupted;

/// No key starts with a dot, so these cannot collide with one.
const LOCK: &str = ".lock";
const STAGING: &str = ".put";
const LOCK_POLL: Duration = Duration::from_millis(2);
const KNOWN_DIRS_MAX: Limit = Limit::new("store-known-directories", 4096, 1);

/// An [`ObjectStore`] whose objects are the files below one directory. A key cannot also be the
/// prefix of others, as `a` is of `a/b`.
#[derive(Clone)]
pub struct DirStore {
    env: DynEnv,
    root: Arc<Path>,
    /// The directories known to be durable. Holding it is this process's turn to write.
    known_dirs: Arc<Turn<BTreeSet<PathBuf>>>,
}

impl fmt::Debug for DirStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DirStore").field(&self.root).finish()
    }
}

const NO_OBJECT: [ErrorKind; 3] =
    [ErrorKind::NotFound, ErrorKind::NotADirectory, ErrorKind::IsADirectory];

/// Turns the errors of a path that names nothing, or the wrong kind of thing, into `None`.
fn if_there<T>(result: Result<T, FileError>) -> Result<Option<T>, FileError> {
    match result {
        Err(error) if NO_OBJECT.iter().any(|kind| error.is(*kind)) => Ok(None),
        other => other.map(Some),
    }
}

impl From<FileError> for StoreError {
    fn from(error: FileError) -> Self {
        let lasting = [
            ErrorKind::PermissionDenied,
            ErrorKind::ReadOnlyFilesystem,
            ErrorKind::InvalidFilename,
        ];
        match NO_OBJECT.iter().chain(&lasting).any(|kind| error.is(*kind)) {
            true => Self::Refused(error.to_string()),
            false => Self::Unavailable(error.to_string()),
        }
    }
}

fn etag(data: &[u8]) -> ETag {
    ETag(format!("{:032x}", xxhash_rust::xxh3::xxh3_128(data)))
}

impl DirStore {
    /// Opens or creates the store in `root`, whose parent must exist.
    #[boxed]
    pub async fn open(env: DynEnv, root: PathBuf) -> Result<Self, FileError> {
        ensure_dir(env.fs(), &root).await?;
        Ok(Self { env, root: root.into(), known_dirs: Arc::default() })
    }

    async fn sync_parent(&self, path: &Path) -> Result<(), FileError> {
        let dir = path.parent().unwrap_or(&self.root);
        if_there(self.env.fs().sync_dir(dir).await.context("sync", dir)).map(drop)
    }

    async fn read(&self, path: &Path) -> Result<Option<Bytes>, FileError> {
        let data = if_there(read_whole(self.env.fs(), path).await)?;
        self.sync_parent(path).await?;
        Ok(data)
    }

    /// Puts, or with no `data` deletes. It runs to its end, so that no rename outlives the lock.
    async fn write(
        &self,
        key: &ObjectKey,
        data: Option<Bytes>,
        condition: Condition,
    ) -> Result<(), StoreError> {
        let (store, path) = (self.clone(), self.root.join(key.as_str()));
        let mut known_dirs = self.known_dirs.clone().lock_owned().await;
        let lock = self.lock().await?;
        let work = async move {
            let _lock = lock;
            let holds = match condition {
                Condition::Always => true,
                Condition::Absent => store.read(&path).await?.is_none(),
                Condition::Matches(tag) => {
                    store.read(&path).await?.is_some_and(|old| etag(&old) == tag)
                }
            };
            match data {
                _ if !holds => return Err(StoreError::ConditionFailed),
                Some(data) => store.install(&path, data, &mut known_dirs).await?,
                None => _ = if_there(remove_if_present(store.env.fs(), &path).await)?,
            }
            Ok(store.sync_parent(&path).await?)
        };
        let cut_short = || Err(StoreError::Unavailable("the write was cut short".to_owned()));
        uninterrupted(&self.env, work).await.unwrap_or_else(cut_short)
    }

    async fn lock(&self) -> Result<DynLock, FileError> {
        let path = self.root.join(LOCK);
        loop {
            match ignore_kind(
                ErrorKind::WouldBlock,
                self.env.fs().lock(&path).await.context("lock", &path),
            )? {
                Some(lock) => return Ok(lock),
                None => self.env.sleep(LOCK_POLL).await,
            }
        }
    }

    async fn install(
        &self,
        path: &Path,
        data: Bytes,
        known_dirs: &mut BTreeSet<PathBuf>,
    ) -> Result<(), FileError> {
        let fs = self.env.fs();
        let parents = path
            .ancestors()
            .skip(1)
            .take_while(|dir| **dir != *self.root && !known_dirs.contains(*dir));
        let missing: Vec<&Path> = parents.collect();
        if known_dirs.len() > self.env.limit(KNOWN_DIRS_MAX) {
            known_dirs.clear();
        }
        for dir in missing.into_iter().rev() {
            ensure_dir(fs, dir).await?;
            known_dirs.insert(dir.to_owned());
        }
        let staging = self.root.join(STAGING);
        create_fresh(fs, &staging)
            .await?
            .write_and_sync(0, data)
            .await
            .context("write", &staging)?;
        // Someone may have removed a directory, so after a failure none is taken on trust.
        fs.rename(&staging, path)
            .await
            .context("rename to", path)
            .inspect_err(|_| known_dirs.clear())
    }
}

#[async_trait]
impl ObjectStore for DirStore {
    async fn put(
        &self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<ETag, StoreError> {
        let tag = etag(&data);
        self.write(key, Some(data), condition).await.map(|()| tag)
    }

    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        let data = self.read(&self.root.join(key.as_str())).await?.ok_or(StoreError::NotFound)?;
        Ok(Object { etag: etag(&data), data })
    }

    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError> {
        self.write(key, None, Condition::Always).await
    }

    async fn list(&self, prefix: &str, _page: Option<&str>) -> Result<Page, StoreError> {
        let (fs, mut keys) = (self.env.fs(), Vec::new());
        let mut dirs = vec![String::new()];
        while let Some(dir) = dirs.pop() {
            let path = self.root.join(&dir);
            let entries = if_there(fs.list(&path).await.context("list", &path))?;
            if_there(fs.sync_dir(&path).await.context("sync", &path))?;
            for entry in entries.unwrap_or_default() {
                let Some(key) = entry
                    .name
                    .to_str()
                    .and_then(|name| ObjectKey::new(&format!("{dir}{name}")).ok())
                else {
                    continue;
                };
                let below = format!("{key}/");
                match entry.is_dir {
                    true if below.starts_with(prefix) || prefix.starts_with(&below) => {
                        dirs.push(below)
                    }
                    false if key.as_str().starts_with(prefix) => keys.push(key),
                    _ => {}
                }
            }
        }
        Ok(Page { keys, next: None })
    }
}
