//! The object store provider: a chain of immutable, numbered objects under one prefix, which has one
//! writer at a time.

mod bucket;
mod format;
mod recovery;
mod state;
mod uploader;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use crashlab_env::{DynEnv, Limit, ObjectStore, Probe, Task};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};

use super::local::BATCH_SIZE_MAX;
use super::{Entries, Entry, History, LogStore, Provider, ScanFrom, WalError};
use crate::boxed;
use crate::store::{RetryPolicy, RetryingStore};
use crate::{EntryId, RegionId};
use bucket::Bucket;
use format::{ENTRIES_MAX, Owner, sequence_of};
use state::{State, Stream};

const ADMISSION_WAITED: Probe = Probe::new("object-log-admission-waited");
const ACKED_ENQUEUED: Probe = Probe::new("object-log-acked-before-upload");
const STALLED: Probe = Probe::new("object-log-stalled");

/// The probes of this provider.
pub const PROBES: &[Probe] = &[
    ACKED_ENQUEUED,
    ADMISSION_WAITED,
    STALLED,
    recovery::OFF_CHAIN,
    uploader::OVERLAPPED,
    uploader::PRUNED,
    uploader::REPEATED,
    uploader::REPLACED,
    uploader::UNCONFIRMED,
];

/// An object takes no further batch that would bring it above this many entries.
const OBJECT_ENTRIES: Limit = Limit::new("object-log-entries", ENTRIES_MAX, 2);

/// A new writer skips twice this many sequences, so it is a part of the format.
const UPLOADS_MAX: usize = 4;

/// The settings of an [`ObjectLog`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ObjectOptions {
    /// An append returns once it is admitted, and is durable only after
    /// [`LogStore::wait_durable`]. Off by default.
    pub acknowledge_enqueued: bool,
    /// An object is sealed at this size. 8 MiB by default.
    pub batch_size: usize,
    /// Or this long after its first entry. 100 ms by default.
    pub batch_interval: Duration,
    /// How many objects may be on their way, from 1 to 4, the default. Admission waits while the
    /// next is full.
    pub uploads: usize,
    /// Appends fail once no upload has been confirmed for this long. 8 s by default.
    pub stall_limit: Duration,
    /// Above this many objects the log asks regions to flush. 1,000 by default.
    pub objects_limit: usize,
    /// For each call. An upload that runs out of it starts again.
    pub retry_policy: RetryPolicy,
}

impl Default for ObjectOptions {
    fn default() -> Self {
        Self {
            acknowledge_enqueued: false,
            batch_size: 8 << 20,
            batch_interval: Duration::from_millis(100),
            uploads: UPLOADS_MAX,
            stall_limit: Duration::from_secs(8),
            objects_limit: 1_000,
            retry_policy: RetryPolicy::default(),
        }
    }
}

struct Shared {
    bucket: Bucket,
    owner: Owner,
    options: ObjectOptions,
    state: watch::Sender<State>,
    /// The object that was asked for last, so that regions which open together share fetches.
    fetched: Mutex<(u64, Arc<Fetch>)>,
}

/// An object's entries once they have been fetched, or `None` if it is not there.
type Fetch = OnceCell<Option<Vec<Entry>>>;

/// A log in an object store. It assigns the ids, and a batch is atomic. Dropping it abandons what is
/// not yet durable.
pub struct ObjectLog {
    shared: Arc<Shared>,
    _task: Task<()>,
}

impl fmt::Debug for ObjectLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ObjectLog").field(&self.shared.bucket.prefix).finish()
    }
}

impl ObjectLog {
    /// Opens or creates the log under `prefix`, and fences its former writer. Everything that it
    /// then holds is durable.
    #[boxed]
    pub async fn open(
        env: DynEnv,
        store: Arc<dyn ObjectStore>,
        prefix: &str,
        options: ObjectOptions,
    ) -> Result<Self, WalError> {
        if !(1..=UPLOADS_MAX).contains(&options.uploads) {
            return Err(WalError::Options("uploads must be from 1 to 4"));
        }
        let (store, prefix) = (
            RetryingStore::new(env.clone(), store, options.retry_policy),
            prefix.trim_end_matches('/'),
        );
        let bucket = Bucket { env: env.clone(), store, prefix: prefix.to_owned() };
        let owner = bucket.claim().await?;
        let state = watch::Sender::new(recovery::recover(&bucket, owner).await?);
        let shared = Arc::new(Shared { bucket, owner, options, state, fetched: Mutex::default() });
        let log = Self { _task: env.spawn(shared.clone().run()), shared };
        // An empty object settles the chain: no former writer's late upload can join it after that.
        log.shared.record(|_| ()).await?;
        Ok(log)
    }
}

impl Shared {
    /// Waits until `look` finds something.
    async fn until<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // The sender is ours, so it cannot have gone.
            _ = changes.changed().await;
        }
    }

    /// Changes the state, unless the log has stopped.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T, WalError> {
        let mut result = Err(WalError::Closed);
        self.state.send_modify(|state| {
            result = state.stopped.clone().map_or_else(|| Ok(change(state)), Err)
        });
        result
    }

    /// Waits for `holds`, and fails if the log stops first.
    async fn reach(&self, holds: impl Fn(&State) -> bool) -> Result<(), WalError> {
        self.until(|state| state.stopped.clone().map(Err).or(holds(state).then_some(Ok(())))).await
    }

    /// The same, unless uploads stall.
    async fn reach_in_time(
        &self,
        holds: impl Fn(&State) -> bool + Send + Sync,
    ) -> Result<(), WalError> {
        let (env, limit) = (&self.bucket.env, self.options.stall_limit);
        loop {
            let since = self.state.borrow().waiting_since;
            let left = (since.unwrap_or(env.now()) + limit) - env.now();
            if left.is_zero() && since.is_some() {
                env.probe(STALLED);
                return Err(WalError::Stalled);
            } else if let Ok(result) =
                env.timeout(left.max(Duration::from_millis(1)), self.reach(&holds)).await
            {
                return result;
            }
        }
    }

    /// Makes a change to the regions' marks, and waits until an object's header holds it.
    async fn record<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T, WalError> {
        let (output, sequence) = self.change(|state| {
            state.seal_by(self.bucket.env.now());
            (change(state), state.open.sequence)
        })?;
        self.reach_in_time(|state| state.durable >= sequence).await.map(|()| output)
    }

    /// One object's entries of a region, from `wanted` to `last`.
    async fn read(
        &self,
        region: RegionId,
        wanted: EntryId,
        last: EntryId,
    ) -> Result<Vec<Entry>, WalError> {
        let sequence = sequence_of(last);
        let select = |entries: &Vec<Entry>| -> Vec<Entry> {
            let ours =
                |entry: &&Entry| entry.region == region && (wanted..=last).contains(&entry.id);
            entries.iter().filter(ours).cloned().collect()
        };
        let mut found = self.state.borrow().pending.get(&sequence).map(select);
        if found.is_none() {
            let fetch = {
                let mut fetched = self.fetched.lock();
                if fetched.0 != sequence {
                    *fetched = (sequence, Arc::default());
                }
                fetched.1.clone()
            };
            let read =
                || self.bucket.read(sequence).map_ok(|found| found.map(|(_, entries)| entries));
            found = fetch.get_or_try_init(read).await?.as_ref().map(select);
        }
        let mark = self.state.borrow().streams.get(&region).map_or(last, |stream| stream.mark);
        match found {
            _ if mark >= last => Err(WalError::Trimmed { region, wanted, first: mark.next() }),
            Some(entries) => Ok(entries),
            None => {
                self.bucket.confirm(self.owner).await?;
                Err(WalError::Incomplete(format!("{} is missing", self.bucket.key(sequence)?)))
            }
        }
    }
}

#[async_trait]
impl LogStore for ObjectLog {
    fn provider(&self) -> Provider {
        Provider::Object
    }

    async fn append_batch(
        &self,
        mut entries: Vec<Entry>,
    ) -> Result<BTreeMap<RegionId, EntryId>, WalError> {
        let Shared { bucket: Bucket { env, .. }, options, .. } = &*self.shared;
        let (count, size) = (entries.len(), entries.iter().map(|entry| entry.payload.len()).sum());
        if count == 0 {
            return Ok(BTreeMap::new());
        } else if size >= BATCH_SIZE_MAX || count > ENTRIES_MAX {
            return Err(WalError::TooLarge { what: "batch", size, limit: BATCH_SIZE_MAX });
        }
        let has_room =
            |state: &State| state.has_room(count, options.batch_size, env.limit(OBJECT_ENTRIES));
        let (ids, sequence) = loop {
            if !has_room(&self.shared.state.borrow()) {
                env.probe(ADMISSION_WAITED);
            }
            self.shared.reach_in_time(has_room).await?;
            let admitted = self.shared.change(|state| {
                if state.closing {
                    return Some(Err(WalError::Closed));
                }
                let ids = has_room(state).then(|| state.admit(std::mem::take(&mut entries)))?;
                let wait = if has_room(state) { options.batch_interval } else { Duration::ZERO };
                state.seal_by(env.now() + wait);
                Some(Ok((ids, state.open.sequence)))
            });
            if let Some(admitted) = admitted? {
                break admitted?;
            }
        };
        match options.acknowledge_enqueued {
            true => env.probe(ACKED_ENQUEUED),
            false => self.shared.reach_in_time(|state| state.durable >= sequence).await?,
        }
        Ok(ids)
    }

    async fn scan(&self, region: RegionId, from: ScanFrom) -> Result<Entries, WalError> {
        let (state, unknown) = (self.shared.state.borrow(), Stream::default());
        state.stopped.clone().map_or(Ok(()), Err)?;
        let Stream { mark, objects } = state.streams.get(&region).unwrap_or(&unknown);
        let (wanted, first) = (
            if let ScanFrom::Id(id) = from { id.max(EntryId(1)) } else { mark.next() },
            mark.next(),
        );
        if wanted < first {
            return Err(WalError::Trimmed { region, wanted, first });
        }
        let objects: Vec<EntryId> =
            objects.iter().copied().filter(|last| *last >= wanted).collect();
        let shared = self.shared.clone();
        let read = move |last| {
            let shared = shared.clone();
            async move { shared.read(region, wanted, last).await }
        };
        let batches =
            stream::iter(objects).then(read).map_ok(|entries| stream::iter(entries).map(Ok));
        Ok(batches.try_flatten().boxed())
    }

    async fn last_id(&self, region: RegionId) -> Result<EntryId, WalError> {
        Ok(self.shared.state.borrow().streams.get(&region).map(Stream::last).unwrap_or_default())
    }

    async fn obsolete(&self, region: RegionId, id: EntryId) -> Result<(), WalError> {
        let later = self.shared.bucket.env.now() + self.shared.options.batch_interval;
        self.shared.change(|state| {
            let before = state.oldest_needed();
            state.streams.entry(region).and_modify(|stream| stream.raise_mark(id));
            if state.oldest_needed() != before {
                state.seal_by(later);
            }
        })
    }

    async fn release_region(&self, region: RegionId) -> Result<(), WalError> {
        let release = |stream: &mut Stream| stream.raise_mark(EntryId::MAX);
        self.shared.record(|state| _ = state.streams.entry(region).and_modify(release)).await
    }

    async fn obsolete_all(&self, region: RegionId) -> Result<(), WalError> {
        self.shared.record(|state| _ = state.streams.remove(&region)).await
    }

    async fn delete_namespace(&self, _: RegionId) -> Result<(), WalError> {
        Ok(())
    }

    async fn wait_durable(&self, region: RegionId, id: EntryId) -> Result<(), WalError> {
        let sequence = self.shared.change(|state| {
            let newest = state.streams.get(&region).map(Stream::last);
            let sequence = newest.map_or(0, |newest| sequence_of(id.min(newest)));
            if sequence == state.open.sequence {
                state.seal_by(self.shared.bucket.env.now());
            }
            sequence
        })?;
        self.shared.reach(|state| state.durable >= sequence).await
    }

    async fn claim_regions(&self, regions: &[RegionId]) -> Result<(), WalError> {
        for region in regions {
            self.wait_durable(*region, EntryId::MAX).await?;
        }
        // A writer that has been replaced would otherwise replay a stale log.
        let confirmed = self.shared.bucket.confirm(self.shared.owner).await;
        if let Err(WalError::Replaced) = confirmed {
            self.shared.change(|state| state.stopped = Some(WalError::Replaced))?;
        }
        confirmed
    }

    async fn start_region_history(&self, region: RegionId) -> Result<History, WalError> {
        let start = |state: &mut State| {
            // Entries that a former region of this id left are below the new one's watermark.
            let mark = state.issued();
            state.streams.insert(region, Stream { mark, ..Stream::default() });
            History { store: state.store, watermark: mark }
        };
        self.shared.record(start).await
    }

    async fn check_region_history(
        &self,
        region: RegionId,
        history: History,
    ) -> Result<(), WalError> {
        history.check(region, self.shared.owner.store, self.last_id(region).await?)
    }

    fn regions_to_flush(&self) -> Vec<RegionId> {
        let state = self.shared.state.borrow();
        let oldest = state
            .oldest_needed()
            .filter(|_| state.stored.len() > self.shared.options.objects_limit);
        let pins = |stream: &Stream| {
            oldest.is_some() && stream.objects.front().map(|id| sequence_of(*id)) == oldest
        };
        state.streams.iter().filter(|(_, stream)| pins(stream)).map(|(region, _)| *region).collect()
    }

    fn stopped(&self) -> Option<WalError> {
        self.shared.state.borrow().stopped.clone()
    }

    async fn close(&self) -> Result<(), WalError> {
        self.shared.record(|state| state.closing = true).await?;
        self.shared.change(|state| state.stopped = Some(WalError::Closed))
    }
}
