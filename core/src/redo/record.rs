//! The record of uploaded logs, by which a reader notices one that is gone or cut short.
//!
//! A log is recorded after its upload, and before any of its marks counts as durable. The keys lie in a
//! folder of their own and do not repeat the logs' names, so what deletes logs by name leaves them. Each
//! meta holds a tally of the entries, which shows when those have gone too.

use std::collections::BTreeMap;

use crashlab_env::{DynEnv, Instant, ObjectKey};

use super::{Changefeed, FileName, RedoError};
use crate::Ts;
use crate::store::Objects;

const RECORD: &str = "record/v1/";

/// The record is listed for at most one part in this many of the time, however long it has grown.
const LISTING_SHARE: u32 = 10;

/// What the record says of one log. Its object holds the log's name.
pub(super) struct Entry {
    pub(super) key: ObjectKey,
    /// The largest commit ts in the log.
    pub(super) ts: Ts,
    pub(super) uuid: String,
    pub(super) size: usize,
}

impl Entry {
    /// `None` for any other key, and for another changefeed's entry.
    pub(super) fn parse(key: &ObjectKey, changefeed: &Changefeed) -> Option<Self> {
        let mut fields = key.as_str().strip_prefix(RECORD)?.rsplitn(4, '_');
        let size = fields.next()?.parse().ok()?;
        let uuid = fields.next()?.to_owned();
        let ts = Ts(fields.next()?.parse().ok()?);
        (fields.next()? == changefeed.short()).then(|| Self { key: key.clone(), ts, uuid, size })
    }

    /// The error for a log that is not there.
    pub(super) async fn lost(&self, store: Objects<'_>) -> RedoError {
        match store.read(&self.key).await {
            Ok(name) => RedoError::Lost(String::from_utf8_lossy(&name).into_owned()),
            Err(error) => error.into(),
        }
    }
}

pub(super) async fn write(
    store: Objects<'_>,
    name: &FileName,
    size: usize,
) -> Result<(), RedoError> {
    let FileName { changefeed, ts, uuid, .. } = name;
    let key = ObjectKey::new(&format!("{}{ts}_{uuid}_{size}", prefix(changefeed)))?;
    Ok(store.put(&key, name.to_string().into()).await?)
}

fn prefix(changefeed: &Changefeed) -> String {
    format!("{RECORD}{}_", changefeed.short())
}

fn entries(keys: &[ObjectKey], changefeed: &Changefeed) -> Vec<Entry> {
    keys.iter().filter_map(|key| Entry::parse(key, changefeed)).collect()
}

/// The record has at least this many entries from a meta's checkpoint up to a ts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub(super) through: Ts,
    pub(super) count: u64,
}

/// The last ts that a loss may concern, if the record falls short of one of these tallies.
pub(super) async fn shortfall(
    store: Objects<'_>,
    changefeed: &Changefeed,
    checkpoint: Ts,
    tallies: &[Tally],
) -> Result<Option<Ts>, RedoError> {
    if tallies.iter().all(|tally| tally.count == 0) {
        return Ok(None);
    }
    let entries = entries(&store.list(&prefix(changefeed)).await?, changefeed);
    let is_short = |tally: &&Tally| {
        let counted = entries.iter().filter(|it| (checkpoint..=tally.through).contains(&it.ts));
        (counted.count() as u64) < tally.count
    };
    Ok(tallies.iter().filter(is_short).map(|tally| tally.through).max())
}

/// Keeps the tally for a writer of metas. It forgets an entry only once the checkpoint has passed that.
#[derive(Debug, Default)]
pub(super) struct Tallier {
    seen: BTreeMap<ObjectKey, Ts>,
    /// Logs up to here had been lost before the writer started.
    pub(super) lost_through: Option<Ts>,
    next_listing: Option<Instant>,
}

impl Tallier {
    pub(super) async fn tally(
        &mut self,
        (env, store): (&DynEnv, Objects<'_>),
        changefeed: &Changefeed,
        checkpoint: Ts,
    ) -> Result<Tally, RedoError> {
        let began = env.now();
        if self.next_listing <= Some(began) {
            // The meta waits for this, so of a long record only the oldest entries are counted.
            let entries = entries(&store.first_page(&prefix(changefeed)).await?, changefeed);
            self.seen.extend(entries.into_iter().map(|entry| (entry.key, entry.ts)));
            self.next_listing = Some(began + (env.now() - began) * LISTING_SHARE);
        }
        self.seen.retain(|_, ts| *ts >= checkpoint);
        Ok(match self.lost_through.filter(|ts| *ts >= checkpoint) {
            Some(through) => Tally { through, count: u64::MAX },
            None => {
                let through = self.seen.values().copied().max().unwrap_or_default();
                Tally { through, count: self.seen.len() as u64 }
            }
        })
    }
}
