//! What the owner writes: schema files, the checkpoint, and the purge of expired days.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use crashlab_env::{Condition, DynEnv, Instant, ObjectKey, ObjectStore, Probe};
use serde::{Deserialize, Serialize};

use super::layout::{METADATA, Stored, classify, date, file_number};
use super::{DateSeparator, Mark, SinkError, SinkOptions, ledger, record, schema_file};
use crate::Ts;
use crate::boxed;
use crate::change::{Ddl, TableName};
use crate::store::{Created, Objects, RetryingStore};

pub(super) const LOST_RACE: Probe = Probe::new("sink-checkpoint-race-lost");

const HOUR_MILLIS: u64 = 60 * 60 * 1000;
const DAY_MILLIS: u64 = 24 * HOUR_MILLIS;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Metadata {
    pub(crate) checkpoint_ts: Ts,
    /// The changefeed that has written it, if it has said so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) changefeed_id: Option<String>,
    /// Every table begins anew at this version, and what lies below it belongs to a former changefeed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) snapshot_ts: Option<Ts>,
    /// The version of the record, if that has had every file from the start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) record_version: Option<u32>,
    /// How many pages that changefeed's ledger has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ledger_pages: Option<u64>,
    /// The directories of earlier dates may have been purged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) oldest_kept: Option<String>,
    /// A changefeed adds this, which covers the fields above.
    #[serde(skip_serializing_if = "Option::is_none")]
    checksum: Option<u32>,
}

/// It covers the text before it, so that a reader need not know every field.
fn checksum(json: &[u8]) -> u32 {
    let text = String::from_utf8_lossy(json);
    let covered = text.rsplit_once(",\"checksum\":").map(|(fields, _)| format!("{fields}}}"));
    crc32fast::hash(covered.as_deref().unwrap_or(&text).as_bytes())
}

/// The stored metadata, and the condition under which it may be replaced.
pub(super) async fn read_metadata(
    store: Objects<'_>,
) -> Result<(Option<Metadata>, Condition), SinkError> {
    let Some(object) = store.get(&ObjectKey::new(METADATA)?).await? else {
        return Ok((None, Condition::Absent));
    };
    let metadata: Metadata = serde_json::from_slice(&object.data)
        .map_err(|error| SinkError::malformed(METADATA, error))?;
    if metadata.checksum.is_some_and(|stored| stored != checksum(&object.data)) {
        return Err(SinkError::malformed(METADATA, "its checksum is wrong"));
    }
    Ok((Some(metadata), Condition::Matches(object.etag)))
}

/// The owner's side of the sink. Every call may be repeated, by this owner or by a former one.
#[derive(Debug)]
pub struct SinkOwner {
    env: DynEnv,
    store: RetryingStore,
    options: SinkOptions,
    /// The last checkpoint known to be stored, and when that was learnt.
    written: Option<(Ts, Instant)>,
    /// The last day purged, counted from 02:00 UTC.
    purged_on: Option<u64>,
    /// The last page of the ledger, once that is known.
    ledger_pages: Option<u64>,
    /// What the metadata says beside the checkpoint.
    identity: Metadata,
}

impl SinkOwner {
    /// An owner for the sink with these settings.
    pub fn new(
        env: DynEnv,
        store: Arc<dyn ObjectStore>,
        options: SinkOptions,
    ) -> Result<Self, SinkError> {
        options.validate()?;
        Ok(Self {
            store: RetryingStore::new(env.clone(), store, options.retry_policy),
            env,
            options,
            written: None,
            purged_on: None,
            ledger_pages: None,
            identity: Metadata::default(),
        })
    }

    /// Makes the metadata say which changefeed has written it.
    pub(crate) fn of_changefeed(
        mut self,
        id: &str,
        snapshot_ts: Option<Ts>,
        is_recorded: bool,
    ) -> Self {
        self.identity.changefeed_id = Some(id.to_owned());
        self.identity.snapshot_ts = snapshot_ts;
        self.identity.record_version = is_recorded.then_some(record::VERSION);
        self
    }

    pub(super) fn objects(&self) -> Objects<'_> {
        Objects(&self.store)
    }

    /// Each table that has a schema file, with each of its versions.
    pub(crate) async fn versions(&self) -> Result<BTreeSet<(TableName, Ts)>, SinkError> {
        let keys = self.objects().list("").await?;
        let files = keys.into_iter().map(|key| record::parse(&key).map_or(key, |(file, _)| file));
        let version = |file| match classify(&file, &self.options)? {
            Stored::Schema(name, version) if !name.table.is_empty() => Some((name, version)),
            _ => None,
        };
        Ok(files.filter_map(version).collect())
    }

    /// Records the files that an earlier version has written, as they are now. It leaves out those
    /// that a purge may be deleting, since their records would outlive them.
    pub(crate) async fn record_old_files(&self, checkpoint: Ts) -> Result<(), SinkError> {
        let keys = self.objects().list("").await?;
        let recorded =
            BTreeSet::from_iter(keys.iter().filter_map(record::parse).map(|(file, _)| file));
        let expiring = self.oldest_kept(Ts::from_millis(checkpoint.millis() + DAY_MILLIS));
        for key in keys.iter().filter(|key| !recorded.contains(*key)) {
            let number = match classify(key, &self.options) {
                Some(Stored::Schema(..)) => Some(1),
                Some(Stored::File(directory, name))
                    if expiring.as_ref().is_none_or(|date| directory.date >= *date) =>
                {
                    file_number(&name, &self.options)
                }
                _ => None,
            };
            let Some(number) = number.filter(|_| record::parse(key).is_none()) else { continue };
            record::write(self.objects(), key, &Bytes::new(), Created::Taken, number == 1).await?;
        }
        Ok(())
    }

    pub(crate) async fn delete_metadata(&self) -> Result<(), SinkError> {
        Ok(self.objects().delete(&ObjectKey::new(METADATA)?).await?)
    }

    pub(crate) async fn metadata(&self) -> Result<Option<Metadata>, SinkError> {
        Ok(read_metadata(Objects(&self.store)).await?.0)
    }

    /// Stores a DDL's schema file. Call it once every row before the DDL is stored, and before any
    /// row after it is written.
    #[boxed]
    pub async fn write_ddl(&self, ddl: &Ddl) -> Result<(), SinkError> {
        let (key, content) = schema_file::encode(&ddl.schema, ddl.kind, &ddl.query)?;
        let created = self.objects().create(&key, &content).await?;
        record::write(self.objects(), &key, &content, created, true).await
    }

    /// Raises the stored checkpoint to `ts`, first waiting out the rest of the checkpoint interval.
    /// It never lowers it, and fails if somebody else has. Once a day, from 02:00 UTC, it also purges the expired days.
    #[boxed]
    pub async fn write_checkpoint(&mut self, ts: Ts) -> Result<(), SinkError> {
        self.raise_checkpoint(ts).await?;
        self.purge_if_due(ts).await
    }

    /// The same without the purge.
    #[boxed]
    pub(crate) async fn raise_checkpoint(&mut self, ts: Ts) -> Result<(), SinkError> {
        match self.written {
            Some((written, _)) if written >= ts => return Ok(()),
            Some((_, at)) => self.env.sleep_until(at + self.options.checkpoint_interval).await,
            None => {}
        }
        let (store, key) = (Objects(&self.store), ObjectKey::new(METADATA)?);
        let is_of_changefeed = self.identity.changefeed_id.is_some();
        let changefeed = self.identity.changefeed_id.as_deref().unwrap_or_default();
        let mut pages = match self.ledger_pages {
            Some(pages) => pages,
            None => ledger::last_page(store, changefeed).await?,
        };
        loop {
            let (stored, unchanged) = read_metadata(store).await?;
            let own = stored.as_ref().filter(|it| it.changefeed_id == self.identity.changefeed_id);
            pages = pages.max(own.and_then(|it| it.ledger_pages).unwrap_or_default());
            let stored = stored.map(|metadata| metadata.checkpoint_ts);
            if let Some((written, _)) = self.written.filter(|(written, _)| stored < Some(*written))
            {
                return Err(SinkError::Missing(format!("its checkpoint at ts {written}")));
            }
            if stored >= Some(ts) {
                break;
            }
            ledger::take_notices(store, changefeed, &mut pages).await?;
            self.ledger_pages = Some(pages);
            if store.put_if(&key, self.metadata_at(ts, pages), unchanged).await? {
                break;
            }
            self.env.probe(LOST_RACE);
        }
        if is_of_changefeed {
            self.mark(Mark::Checkpoint, ts, self.written.map(|(written, _)| written)).await?;
        }
        self.written = Some((ts, self.env.now()));
        Ok(())
    }

    fn metadata_at(&self, checkpoint_ts: Ts, ledger_pages: u64) -> Bytes {
        let json = |metadata: &Metadata| serde_json::to_vec(metadata).unwrap_or_default();
        let mut metadata = Metadata { checkpoint_ts, ..self.identity.clone() };
        if metadata.changefeed_id.is_some() {
            metadata.ledger_pages = Some(ledger_pages);
            metadata.oldest_kept = self.oldest_kept(checkpoint_ts);
            metadata.checksum = Some(checksum(&json(&metadata)));
        }
        json(&metadata).into()
    }

    /// The first date that a purge at this checkpoint leaves, if files expire at all.
    fn oldest_kept(&self, checkpoint: Ts) -> Option<String> {
        let SinkOptions { file_expiration_days: days, date_separator, .. } = self.options;
        let millis = checkpoint.millis().saturating_sub(u64::from(days) * DAY_MILLIS);
        (days > 0 && date_separator == DateSeparator::Day)
            .then(|| date(Ts::from_millis(millis), date_separator))
    }

    pub(crate) async fn purge_if_due(&mut self, checkpoint: Ts) -> Result<(), SinkError> {
        let Some(oldest_kept) = self.oldest_kept(checkpoint) else { return Ok(()) };
        let now = self.env.wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let now = now.as_millis() as u64;
        let today = now.saturating_sub(2 * HOUR_MILLIS) / DAY_MILLIS;
        // A new owner cannot know whether its predecessor has finished today's purge.
        let yesterday = (now / DAY_MILLIS).saturating_sub(1);
        if *self.purged_on.get_or_insert(yesterday) >= today {
            return Ok(());
        }
        let store = Objects(&self.store);
        let mut expired = Vec::new();
        for key in store.list("").await? {
            let recorded = record::parse(&key).map(|(file, _)| file);
            let (turn, directory) = match classify(recorded.as_ref().unwrap_or(&key), &self.options)
            {
                Some(Stored::Index(directory)) => (2, directory),
                Some(Stored::File(directory, _)) => (u8::from(recorded.is_some()), directory),
                _ => continue,
            };
            if directory.date.len() == oldest_kept.len() && directory.date < oldest_kept {
                expired.push((turn, key));
            }
        }
        // An index goes before the records of its files, and those go before the files, each from the end.
        expired.sort();
        for (_, key) in expired.iter().rev() {
            store.delete(key).await?;
        }
        self.purged_on = Some(today);
        Ok(())
    }
}
