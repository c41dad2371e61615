//! A durable meta store inside one process, for use without a server.
//!
//! Its keys are in memory, and each change is in a [`LocalLog`] before any call shows it. Leases end
//! with the process, as their holders do.

mod journal;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use crashlab_env::meta_store::{
    Changes, LeaseId, MetaError, MetaState, MetaStore, Revision, Txn, Watch,
};
use crashlab_env::{DynEnv, Instant, Limit, Task};
use futures_util::TryStreamExt;
use tokio::sync::{Mutex as Turn, watch};

use crate::boxed;
use crate::task::uninterrupted;
use crate::wal::local::{LocalLog, LocalOptions};
use crate::wal::{Entry, LogStore, ScanFrom, WalError};
use crate::{EntryId, RegionId};
use journal::Record;

const REGION: RegionId = RegionId(1);
/// Every key is logged again after this many entries, and what came before is let go.
const WHOLE_EVERY: Limit = Limit::new("meta-whole-every", 1_000, 3);
/// How many revisions a watch may fall behind.
const HISTORY: Limit = Limit::new("meta-history", 1_000, 1);
const SEGMENT_SIZE: Limit = Limit::new("meta-segment-size", 1 << 20, 2_048);
const EXPIRY_INTERVAL: Duration = Duration::from_millis(100);

struct Journaled {
    state: MetaState,
    log: LocalLog,
    last: EntryId,
    whole_every: u64,
    /// The log has refused a change that `state` holds, so nothing more may be shown.
    failure: Option<WalError>,
}

impl Journaled {
    async fn append(&mut self, changed: Option<Vec<Changes>>) -> Result<(), WalError> {
        let (id, state) = (self.last.next(), &self.state);
        let changed = changed.filter(|_| !id.0.is_multiple_of(self.whole_every));
        let whole = changed.is_none();
        let keys = changed.unwrap_or_else(|| vec![state.list("")]).into_iter().flat_map(|c| c.keys);
        let changes = Changes { revision: state.revision(), keys: keys.collect() };
        let payload = Record { whole, leases_granted: state.leases_granted(), changes }.encode();
        self.log.append_batch(vec![Entry { region: REGION, id, payload }]).await?;
        if whole {
            self.log.obsolete(REGION, self.last).await?;
        }
        self.last = id;
        Ok(())
    }
}

struct Shared {
    env: DynEnv,
    journaled: Turn<Journaled>,
    /// Changes with each revision, and says why once the log has failed.
    news: watch::Sender<Option<WalError>>,
}

impl Shared {
    async fn read<T>(
        &self,
        read: impl FnOnce(&MetaState) -> Result<T, MetaError>,
    ) -> Result<T, MetaError> {
        let journaled = self.journaled.lock().await;
        journaled.failure.as_ref().map_or(Ok(()), |failure| Err(unavailable(failure)))?;
        read(&journaled.state)
    }

    /// It runs to its end, so that the state is never ahead of the log.
    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut MetaState, Instant) -> Result<T, MetaError> + Send + 'static,
    ) -> Result<T, MetaError> {
        let shared = self.clone();
        let work = async move {
            let journaled = &mut *shared.journaled.lock().await;
            journaled.failure.as_ref().map_or(Ok(()), |failure| Err(unavailable(failure)))?;
            let mark = |state: &MetaState| (state.revision(), state.leases_granted());
            let before = mark(&journaled.state);
            let result = change(&mut journaled.state, shared.env.now());
            if mark(&journaled.state) != before {
                let changed = journaled.state.changes_after("", before.0).ok();
                journaled.failure = journaled.append(changed).await.err();
                journaled.state.compact(shared.env.limit(HISTORY));
                shared.news.send_replace(journaled.failure.clone());
            }
            journaled.failure.as_ref().map_or(result, |failure| Err(unavailable(failure)))
        };
        uninterrupted(&self.env, work).await.unwrap_or_else(|| Err(unavailable(&WalError::Closed)))
    }
}

fn unavailable(error: &WalError) -> MetaError {
    MetaError::Unavailable(error.to_string())
}

/// A [`MetaStore`] in one directory, which it locks.
pub struct LocalMeta {
    shared: Arc<Shared>,
    _expiry: Task<()>,
}

impl fmt::Debug for LocalMeta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalMeta").finish_non_exhaustive()
    }
}

impl LocalMeta {
    /// Opens or creates the store in `dir`, whose parent must exist.
    #[boxed]
    pub async fn open(env: DynEnv, dir: PathBuf) -> Result<Self, WalError> {
        let segment_size = env.limit(SEGMENT_SIZE) as u64;
        let options = LocalOptions { segment_size, ..LocalOptions::default() };
        let log = LocalLog::open(env.clone(), dir.clone(), options).await?;
        let (mut keys, mut revision, mut leases_granted) = (BTreeMap::new(), Revision(1), 0);
        let mut entries = log.scan(REGION, ScanFrom::Oldest).await?;
        while let Some(entry) = entries.try_next().await? {
            let record = Record::decode(entry.payload).map_err(|bad| bad.at(&dir, 0))?;
            if record.whole {
                keys.clear();
            }
            keys.extend(record.changes.keys);
            (revision, leases_granted) = (record.changes.revision, record.leases_granted);
        }
        let state = MetaState::restored(
            Changes { revision, keys: keys.into_iter().collect() },
            leases_granted,
        );
        let (last, whole_every) = (log.last_id(REGION).await?, env.limit(WHOLE_EVERY) as u64);
        let mut journaled = Journaled { state, last, whole_every, log, failure: None };
        journaled.append(None).await?;

        let (journaled, news) = (Turn::new(journaled), watch::Sender::new(None));
        let shared = Arc::new(Shared { env: env.clone(), journaled, news });
        let ticking = shared.clone();
        let expire = |state: &mut MetaState, now| {
            state.expire(now);
            Ok(())
        };
        let _expiry = env.spawn(async move {
            while ticking.change(expire).await.is_ok() {
                ticking.env.sleep(EXPIRY_INTERVAL).await;
            }
        });
        Ok(Self { shared, _expiry })
    }

    /// Completes once its log has failed, after which every call does. Open it again then.
    #[boxed]
    pub async fn failed(&self) -> WalError {
        let mut news = self.shared.news.subscribe();
        let failure = news.wait_for(Option::is_some).await.ok().and_then(|failure| failure.clone());
        failure.unwrap_or(WalError::Closed)
    }
}

#[async_trait]
impl MetaStore for LocalMeta {
    async fn list(&self, prefix: &str) -> Result<Changes, MetaError> {
        self.shared.read(|state| Ok(state.list(prefix))).await
    }

    async fn commit(&self, txn: Txn) -> Result<Revision, MetaError> {
        self.shared.change(|state, _| state.commit(txn)).await
    }

    async fn watch(&self, prefix: &str, seen: Revision) -> Result<Box<dyn Watch>, MetaError> {
        Ok(Box::new(Watcher { shared: self.shared.clone(), prefix: prefix.to_owned(), seen }))
    }

    async fn grant(&self, ttl: Duration) -> Result<LeaseId, MetaError> {
        self.shared.change(move |state, now| Ok(state.grant(ttl, now))).await
    }

    async fn keep_alive(&self, lease: LeaseId) -> Result<(), MetaError> {
        self.shared.change(move |state, now| state.keep_alive(lease, now)).await
    }

    async fn revoke(&self, lease: LeaseId) -> Result<(), MetaError> {
        self.shared.change(move |state, _| state.revoke(lease)).await
    }
}

struct Watcher {
    shared: Arc<Shared>,
    prefix: String,
    seen: Revision,
}

#[async_trait]
impl Watch for Watcher {
    async fn next(&mut self) -> Result<Vec<Changes>, MetaError> {
        let mut news = self.shared.news.subscribe();
        loop {
            let read = |state: &MetaState| {
                Ok((state.changes_after(&self.prefix, self.seen)?, state.revision()))
            };
            let (changes, revision) = self.shared.read(read).await?;
            self.seen = self.seen.max(revision);
            if !changes.is_empty() {
                return Ok(changes);
            }
            // The sender is ours, so it cannot have gone.
            _ = news.changed().await;
        }
    }
}
