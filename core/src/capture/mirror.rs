//! A local copy of the cluster's keys: one listing, then a watch.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_env::Probe;
use crashlab_env::meta_store::{
    Changes, Compare, LeaseId, MetaError, Revision, Stored, Txn, Write,
};
use serde::Serialize;
use tokio::sync::watch;

use super::keys::{Failure, Key, decode, encode, prefix};
use super::session::Context;
use super::{CaptureError, FeedName};
use crate::CaptureId;
use crate::scheduler::FeedState;

pub(super) const RELOADED: Probe = Probe::new("capture-mirror-reloaded");

#[derive(Clone, Debug, Default)]
pub(super) struct Snapshot {
    pub(super) revision: Revision,
    /// When each key was created, and last put.
    revisions: BTreeMap<Key, (Revision, Revision)>,
    feeds: BTreeMap<FeedName, FeedState>,
}

impl Snapshot {
    fn captures(&self) -> impl Iterator<Item = (CaptureId, Revision)> {
        self.revisions.iter().map_while(|(key, (created, _))| match key {
            Key::Capture(capture) => Some((*capture, *created)),
            _ => None,
        })
    }

    pub(super) fn is_alive(&self, capture: CaptureId) -> bool {
        self.revisions.contains_key(&Key::Capture(capture))
    }

    /// The capture that joined first. It stays the owner for as long as its key exists.
    pub(super) fn owner(&self) -> Option<CaptureId> {
        self.captures().min_by_key(|(_, created)| *created).map(|(capture, _)| capture)
    }

    /// The changefeeds, each with the revision that created it. A name can be used again.
    pub(super) fn feeds(&self) -> impl Iterator<Item = (FeedName, Revision)> {
        self.feeds.keys().filter_map(|name| {
            Some((name.clone(), self.revisions.get(&Key::Info(name.clone()))?.0))
        })
    }

    pub(super) fn feed(&self, name: &FeedName) -> FeedState {
        let captures = self.captures().map(|(capture, _)| capture).collect();
        FeedState { captures, ..self.feeds.get(name).cloned().unwrap_or_default() }
    }

    pub(super) fn absorb(&mut self, prefix: &str, changes: &Changes) -> Result<(), CaptureError> {
        self.revision = changes.revision;
        for (text, stored) in &changes.keys {
            let Some(key) = Key::parse(text, prefix) else { continue };
            if let Key::Info(name)
            | Key::Job(name)
            | Key::Status(_, name)
            | Key::Position(_, name)
            | Key::Workload(_, name)
            | Key::Error(_, name) = &key
            {
                let feed = self.feeds.entry(name.clone()).or_default();
                match (&key, stored.as_ref().map(|stored| &stored.value)) {
                    (Key::Info(_), value) => {
                        feed.info = value.map(|value| decode(text, value)).transpose()?
                    }
                    (Key::Job(_), value) => {
                        feed.job = value.map(|value| decode(text, value)).transpose()?
                    }
                    (Key::Status(capture, _), Some(value)) => {
                        _ = feed.statuses.insert(*capture, decode(text, value)?)
                    }
                    (Key::Status(capture, _), None) => _ = feed.statuses.remove(capture),
                    (Key::Position(capture, _), Some(value)) => {
                        _ = feed.positions.insert(*capture, decode(text, value)?)
                    }
                    (Key::Position(capture, _), None) => _ = feed.positions.remove(capture),
                    (Key::Workload(capture, _), Some(value)) => {
                        _ = feed.workloads.insert(*capture, decode(text, value)?)
                    }
                    (Key::Workload(capture, _), None) => _ = feed.workloads.remove(capture),
                    (Key::Error(capture, _), Some(value)) => {
                        _ = feed.errors.insert(*capture, decode::<Failure>(text, value)?.message)
                    }
                    (Key::Error(capture, _), None) => _ = feed.errors.remove(capture),
                    (Key::Capture(_), _) => {}
                }
                if *feed == FeedState::default() {
                    self.feeds.remove(name);
                }
            }
            match stored {
                Some(Stored { created, modified, .. }) => {
                    self.revisions.insert(key, (*created, *modified))
                }
                None => self.revisions.remove(&key),
            };
        }
        Ok(())
    }

    /// A transaction that turns a changefeed into `next`, if none of the keys that it changes, nor
    /// the changefeed's definition, has changed since this snapshot.
    ///
    /// If `keys_max` keys are too few for that, it changes only some captures' keys, and the second
    /// result is false. One capture's status, position and error always change together, and the
    /// watermarks change last.
    pub(super) fn diff(
        &self,
        prefix: &str,
        (name, next): (&FeedName, &FeedState),
        keys_max: usize,
    ) -> (Txn, bool) {
        let absent = FeedState::default();
        let now = self.feeds.get(name).unwrap_or(&absent);
        let of_capture = |id: &CaptureId| {
            let error =
                |state: &FeedState| Some(Failure { message: state.errors.get(id)?.clone() });
            [
                change(Key::Status(*id, name.clone()), now.statuses.get(id), next.statuses.get(id)),
                change(
                    Key::Position(*id, name.clone()),
                    now.positions.get(id),
                    next.positions.get(id),
                ),
                change(Key::Error(*id, name.clone()), error(now), error(next)),
            ]
        };
        let workloads = |id: &CaptureId| {
            let key = Key::Workload(*id, name.clone());
            [change(key, now.workloads.get(id), next.workloads.get(id)), None, None]
        };
        let of_feed = [
            change(Key::Job(name.clone()), now.job, next.job),
            change(Key::Info(name.clone()), now.info.as_ref(), next.info.as_ref()),
            None,
        ];
        let unchanged = |key: &Key| {
            let modified = self.revisions.get(key).map(|(_, modified)| *modified);
            Compare::Modified(key.text(prefix), modified.unwrap_or_default())
        };
        let info = Key::Info(name.clone());
        let mut txn = Txn { compares: vec![unchanged(&info)], writes: Vec::new() };
        let groups = self.captures().flat_map(|(id, _)| {
            [of_capture(&id), workloads(&id)].map(|group| (Some(LeaseId(id.0)), group))
        });
        for (lease, group) in groups.chain([(None, of_feed)]) {
            let keys = txn.compares.len() + group.iter().flatten().count();
            if keys > keys_max && !txn.writes.is_empty() {
                return (txn, false);
            }
            for (key, value) in group.into_iter().flatten() {
                txn.compares.extend((key != info).then(|| unchanged(&key)));
                txn.writes.push(match value {
                    Some(value) => Write::Put(key.text(prefix), value, lease),
                    None => Write::Delete(key.text(prefix)),
                });
            }
        }
        (txn, true)
    }
}

/// A key and its new value, if that differs from the old one.
fn change<T: PartialEq + Serialize>(
    key: Key,
    old: Option<T>,
    new: Option<T>,
) -> Option<(Key, Option<Bytes>)> {
    (old != new).then(|| (key, new.as_ref().map(encode)))
}

/// Keeps `mirror` up to date, until a value cannot be read.
pub(super) async fn follow(
    context: &Context,
    mirror: &watch::Sender<Arc<Snapshot>>,
) -> CaptureError {
    loop {
        match follow_once(context, mirror).await {
            // A watch that has gone silent looks like a quiet cluster, so both are read again.
            Err(CaptureError::TimedOut | CaptureError::Meta(MetaError::Compacted)) => {}
            Err(CaptureError::Meta(MetaError::Unavailable(_))) => {
                context.env.sleep(context.options.tick_interval).await
            }
            Err(error) => return error,
        }
        context.env.probe(RELOADED);
    }
}

async fn follow_once(
    context: &Context,
    mirror: &watch::Sender<Arc<Snapshot>>,
) -> Result<std::convert::Infallible, CaptureError> {
    let prefix = prefix(&context.options.cluster);
    let mut snapshot = Snapshot::default();
    snapshot.absorb(&prefix, &context.in_time(context.store.list(&prefix)).await?)?;
    let revision = snapshot.revision;
    mirror.send_replace(Arc::new(snapshot));
    let mut watch = context.in_time(context.store.watch(&prefix, revision)).await?;
    loop {
        let (batch, mut absorbed) = (context.in_time(watch.next()).await?, Ok(()));
        // The snapshot is copied only if the session still holds it. After an error nobody reads it again.
        mirror.send_modify(|snapshot| {
            let snapshot = Arc::make_mut(snapshot);
            absorbed = batch.iter().try_for_each(|changes| snapshot.absorb(&prefix, changes));
        });
        absorbed?;
    }
}
