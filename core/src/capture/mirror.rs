//! A local copy of the cluster's keys: one listing, then a watch.

use std::collections::BTreeMap;
use std::sync::Arc;

use crashlab_env::meta_store::{
    Changes, Compare, LeaseId, MetaError, Revision, Stored, Txn, Write,
};
use crashlab_env::{Env, Probe};
use serde::Serialize;
use tokio::sync::watch;

use super::keys::{Key, decode, encode, prefix};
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
            | Key::Position(_, name) = &key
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

    /// The transaction that turns a changefeed into `next`, if none of the keys that it changes,
    /// nor the changefeed's definition, has changed since this snapshot.
    pub(super) fn diff(&self, prefix: &str, name: &FeedName, next: &FeedState) -> Txn {
        fn changed<T: PartialEq + Serialize>(
            old: Option<&T>,
            new: Option<&T>,
        ) -> Option<Option<bytes::Bytes>> {
            (old != new).then(|| new.map(encode))
        }
        let now = self.feed(name);
        let mut changes =
            vec![(Key::Job(name.clone()), changed(now.job.as_ref(), next.job.as_ref()), None)];
        changes.push((
            Key::Info(name.clone()),
            changed(now.info.as_ref(), next.info.as_ref()),
            None,
        ));
        for capture in &now.captures {
            let lease = Some(LeaseId(capture.0));
            changes.push((
                Key::Status(*capture, name.clone()),
                changed(now.statuses.get(capture), next.statuses.get(capture)),
                lease,
            ));
            changes.push((
                Key::Position(*capture, name.clone()),
                changed(now.positions.get(capture), next.positions.get(capture)),
                lease,
            ));
        }
        let mut txn = Txn::default();
        for (key, change, lease) in changes
            .into_iter()
            .filter(|(key, change, _)| change.is_some() || matches!(key, Key::Info(_)))
        {
            let (text, modified) =
                (key.text(prefix), self.revisions.get(&key).map(|(_, modified)| *modified));
            txn.compares.push(Compare::Modified(text.clone(), modified.unwrap_or_default()));
            txn.writes.extend(change.map(|value| match value {
                Some(value) => Write::Put(text, value, lease),
                None => Write::Delete(text),
            }));
        }
        txn
    }
}

/// Keeps `mirror` up to date, until a value cannot be read.
pub(super) async fn follow<E: Env>(
    context: &Context<E>,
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

async fn follow_once<E: Env>(
    context: &Context<E>,
    mirror: &watch::Sender<Arc<Snapshot>>,
) -> Result<std::convert::Infallible, CaptureError> {
    let prefix = prefix(&context.options.cluster);
    let mut snapshot = Snapshot::default();
    snapshot.absorb(&prefix, &context.in_time(context.store.list(&prefix)).await?)?;
    mirror.send_replace(Arc::new(snapshot.clone()));
    let mut watch = context.in_time(context.store.watch(&prefix, snapshot.revision)).await?;
    loop {
        context
            .in_time(watch.next())
            .await?
            .iter()
            .try_for_each(|changes| snapshot.absorb(&prefix, changes))?;
        mirror.send_replace(Arc::new(snapshot.clone()));
    }
}
