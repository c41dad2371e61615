//! The meta files, which say how far the logs can be trusted; and collection, which they permit.
//!
//! Each meta has a fresh name and is merged with the others by maximum, so a former owner that
//! wakes up, or a put that lands late, cannot move either timestamp back.

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use crashlab_env::{DynEnv, ObjectKey, ObjectStore, Probe};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::names::{check_field, uuid};
use super::record::{self, Entry, Tallier, Tally};
use super::{Changefeed, FileName, RedoError};
use crate::Ts;
use crate::boxed;
use crate::codec::{Envelope, Malformed};
use crate::store::{Objects, RetryPolicy, RetryingStore};

pub(super) const WRITTEN: Probe = Probe::new("redo-meta-written");
pub(super) const MERGED: Probe = Probe::new("redo-metas-merged");
pub(super) const COLLECTED: Probe = Probe::new("redo-log-collected");

const META: Envelope = Envelope { magic: *b"CLRM", version: 1 };
/// How often a listing is repeated when a meta is replaced before it can be read.
const LISTINGS_MAX: usize = 8;
/// How many logs are deleted at once.
const DELETES_MAX: usize = 16;

/// Every row in (`checkpoint`, `resolved`] is in a durable log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    /// The downstream has everything up to here.
    pub checkpoint: Ts,
    /// It has nothing beyond here.
    pub resolved: Ts,
}

impl Meta {
    /// The maximum of each field.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self {
            checkpoint: self.checkpoint.max(other.checkpoint),
            resolved: self.resolved.max(other.resolved),
        }
    }

    fn encode(self, tally: Tally) -> Bytes {
        META.seal(|out| {
            let words = [self.checkpoint.0, self.resolved.0, tally.through.0, tally.count];
            let len = if tally.count == 0 { 2 } else { 4 };
            words[..len].iter().for_each(|word| out.put_u64_le(*word))
        })
    }

    fn decode(bytes: &Bytes) -> Result<(Self, Tally), Malformed> {
        let (mut body, _) = META.open(bytes)?;
        let meta = Self { checkpoint: Ts(body.u64()?), resolved: Ts(body.u64()?) };
        if body.is_empty() {
            return Ok((meta, Tally::default()));
        }
        Ok((meta, Tally { through: Ts(body.u64()?), count: body.u64()? }))
    }
}

/// A changefeed's non-empty metas, and the keys of all that were read.
struct Found {
    metas: Vec<(Meta, Tally)>,
    keys: Vec<ObjectKey>,
}

impl Found {
    fn merged(&self) -> Option<Meta> {
        self.metas.iter().map(|(meta, _)| *meta).reduce(Meta::merge)
    }

    /// The last ts that a loss of logs and their records may concern.
    async fn shortfall(
        &self,
        store: Objects<'_>,
        changefeed: &Changefeed,
    ) -> Result<Option<Ts>, RedoError> {
        let checkpoint = self.merged().unwrap_or_default().checkpoint;
        let newest = self.metas.iter().filter(|(meta, _)| meta.checkpoint == checkpoint);
        let tallies = Vec::from_iter(newest.map(|(_, tally)| *tally));
        let Some(ts) = record::shortfall(store, changefeed, checkpoint, &tallies).await? else {
            return Ok(None);
        };
        // Another owner may have raised the checkpoint meanwhile, and collected.
        let now = read_all(store, changefeed).await?.merged();
        Ok(now.filter(|meta| meta.checkpoint == checkpoint).map(|_| ts))
    }
}

async fn read_all(store: Objects<'_>, changefeed: &Changefeed) -> Result<Found, RedoError> {
    let mut found = Found { metas: Vec::new(), keys: Vec::new() };
    for _ in 0..LISTINGS_MAX {
        let mut replaced = false;
        for key in store.list("").await? {
            if !changefeed.owns_meta(key.as_str()) || found.keys.contains(&key) {
                continue;
            }
            match store.get(&key).await? {
                None => replaced = true,
                Some(object) if object.data.is_empty() => found.keys.push(key),
                Some(object) => {
                    let decoded = Meta::decode(&object.data);
                    found.metas.push(decoded.map_err(|bad| bad.at(key.as_str().as_ref(), 0))?);
                    found.keys.push(key);
                }
            }
        }
        if !replaced {
            break;
        }
    }
    Ok(found)
}

/// Fails if logs that a meta has counted are gone together with their records.
pub(super) async fn check_tally(
    store: Objects<'_>,
    changefeed: &Changefeed,
) -> Result<(), RedoError> {
    match read_all(store, changefeed).await?.shortfall(store, changefeed).await? {
        Some(ts) => Err(RedoError::Lost(format!("its files up to ts {ts}"))),
        None => Ok(()),
    }
}

/// The merge of a changefeed's metas.
#[boxed]
pub async fn read_meta(
    store: &dyn ObjectStore,
    changefeed: &Changefeed,
) -> Result<Meta, RedoError> {
    match read_all(Objects(store), changefeed).await?.merged().ok_or(RedoError::NoMeta)? {
        meta if meta.resolved < meta.checkpoint => Err(RedoError::BadMeta(meta)),
        meta => Ok(meta),
    }
}

/// Deletes a removed changefeed's files. A marker lets the next [`MetaWriter::start`] finish that
/// if it is cut short. Metas go first, so that nobody trusts logs that are half gone.
///
/// A new changefeed of the same name must start its [`MetaWriter`] before any of its logs.
#[boxed]
pub async fn purge(store: &dyn ObjectStore, changefeed: &Changefeed) -> Result<(), RedoError> {
    let store = Objects(store);
    store.put(&ObjectKey::new(&changefeed.deletion_marker())?, Bytes::from_static(b"D")).await?;
    delete_files(store, changefeed).await
}

async fn delete_files(store: Objects<'_>, changefeed: &Changefeed) -> Result<(), RedoError> {
    let keys = store.list("").await?;
    let is_log = |key: &&ObjectKey| matches!(FileName::parse(key.as_str()), Ok(Some(name)) if name.changefeed == *changefeed);
    let metas = keys.iter().filter(|key| changefeed.owns_meta(key.as_str()));
    let entries = keys.iter().filter(|key| Entry::parse(key, changefeed).is_some());
    for key in metas.chain(entries).chain(keys.iter().filter(is_log)).collect::<Vec<_>>() {
        store.delete(key).await?;
    }
    Ok(())
}

/// The owner's side of the redo log.
#[derive(Debug)]
pub struct MetaWriter {
    env: DynEnv,
    store: RetryingStore,
    capture: String,
    changefeed: Changefeed,
    written: Meta,
    /// The highest meta that was put. One whose put failed may still land.
    offered: Meta,
    /// The metas that the next one makes redundant, those whose put failed included.
    superseded: Vec<ObjectKey>,
    tallier: Tallier,
}

impl MetaWriter {
    /// Merges every meta with the changefeed's `checkpoint`, and replaces them by the result.
    #[boxed]
    pub async fn start(
        env: DynEnv,
        store: Arc<dyn ObjectStore>,
        retry_policy: RetryPolicy,
        capture: &str,
        changefeed: &Changefeed,
        checkpoint: Ts,
    ) -> Result<Self, RedoError> {
        check_field("capture", capture)?;
        let store = RetryingStore::new(env.clone(), store, retry_policy);
        let marker = ObjectKey::new(&changefeed.deletion_marker())?;
        if Objects(&store).get(&marker).await?.is_some() {
            delete_files(Objects(&store), changefeed).await?;
            Objects(&store).delete(&marker).await?;
        }
        let found = read_all(Objects(&store), changefeed).await?;
        let mut tallier = Tallier::default();
        tallier.lost_through = found.shortfall(Objects(&store), changefeed).await?;
        let (found, superseded) = (found.merged(), found.keys);
        if superseded.len() > 1 {
            env.probe(MERGED);
        }
        let written = found.unwrap_or_default().merge(Meta { checkpoint, resolved: checkpoint });
        let (capture, changefeed) = (capture.to_owned(), changefeed.clone());
        let mut writer = Self {
            env,
            store,
            capture,
            changefeed,
            written,
            offered: written,
            superseded,
            tallier,
        };
        writer.write(written).await?;
        Ok(writer)
    }

    /// The newest meta that is known to be stored. Sinks may write only up to its resolved ts.
    pub fn written(&self) -> Meta {
        self.written
    }

    /// Whether a meta that it has written is still there. A later owner deletes them too.
    pub(crate) async fn is_in_place(&self) -> Result<bool, RedoError> {
        let Some(newest) = self.superseded.last() else { return Ok(false) };
        Ok(Objects(&self.store).get(newest).await?.is_some())
    }

    /// Stores `meta` if either timestamp is above the written one. It may be tried again.
    #[boxed]
    pub async fn publish(&mut self, meta: Meta) -> Result<(), RedoError> {
        match self.offered.merge(meta) {
            meta if meta == self.written => Ok(()),
            meta if meta.resolved < meta.checkpoint => Err(RedoError::BadMeta(meta)),
            meta => self.write(meta).await,
        }
    }

    async fn write(&mut self, meta: Meta) -> Result<(), RedoError> {
        let key = ObjectKey::new(&self.changefeed.meta_name(&self.capture, &uuid(&self.env)))?;
        let tally = self
            .tallier
            .tally((&self.env, Objects(&self.store)), &self.changefeed, meta.checkpoint)
            .await?;
        let older = self.superseded.len();
        self.offered = meta;
        self.superseded.push(key.clone());
        Objects(&self.store).put(&key, meta.encode(tally)).await?;
        self.written = meta;
        self.env.probe(WRITTEN);
        for _ in 0..older {
            Objects(&self.store).delete(&self.superseded[0]).await?;
            self.superseded.remove(0);
        }
        Ok(())
    }

    /// Deletes the sealed logs that lie wholly below the written checkpoint. Those that reach it
    /// stay, since a DDL at the checkpoint may not have run.
    ///
    /// Call it now and then even if the checkpoint stands still: a log can be sealed, or its upload
    /// can land, after the checkpoint has passed it.
    #[boxed]
    pub async fn collect(&mut self) -> Result<(), RedoError> {
        collect(&self.env, &self.store, &self.changefeed, self.written.checkpoint).await
    }
}

/// The same as [`MetaWriter::collect`], for a `checkpoint` that a stored meta has reached.
pub(crate) async fn collect(
    env: &DynEnv,
    store: &dyn ObjectStore,
    changefeed: &Changefeed,
    checkpoint: Ts,
) -> Result<(), RedoError> {
    let store = Objects(store);
    let mut keys = store.list("").await?;
    keys.retain(|key| {
        if let Some(entry) = Entry::parse(key, changefeed) {
            return entry.ts < checkpoint;
        }
        let name = FileName::parse(key.as_str()).ok().flatten();
        name.is_some_and(|name| {
            name.changefeed == *changefeed && name.sealed && name.ts < checkpoint
        })
    });
    let delete =
        |key: ObjectKey| async move { store.delete(&key).await.map(|()| env.probe(COLLECTED)) };
    Ok(stream::iter(keys).map(Ok).try_for_each_concurrent(DELETES_MAX, delete).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metas_merge_field_by_field() {
        let meta =
            |checkpoint, resolved| Meta { checkpoint: Ts(checkpoint), resolved: Ts(resolved) };
        for tally in [Tally::default(), Tally { through: Ts(95), count: 3 }] {
            let encoded = meta(40, 90).merge(meta(55, 70)).encode(tally);
            assert_eq!(Meta::decode(&encoded), Ok((meta(55, 90), tally)));
        }
    }
}
