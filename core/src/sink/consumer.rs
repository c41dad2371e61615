//! Rebuilds tables from a sink's files, following the consumer's contract: read the checkpoint
//! first, apply nothing beyond it, read each physical table by version, date and number, and drop
//! rows below the highest commit ts seen. It also holds every file against the sink's record.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crashlab_env::{ObjectKey, ObjectStore};

use super::index::Index;
use super::layout::{
    Directory, METADATA, Stored, classify, date, file_name, file_number, schema_prefix,
};
use super::ledger::Ledger;
use super::owner::read_metadata;
use super::record::{self, Record};
use super::{DateSeparator, Metadata, Protocol, SinkError, SinkOptions, format, schema_file};
use crate::boxed;
use crate::change::{DdlKind, Replica, TableName, TableSchema};
use crate::store::Objects;
use crate::{TableId, Ts};

/// What one listing has shown. A file that is recorded, or is in the ledger, counts as listed.
#[derive(Default)]
struct Listing {
    schemas: BTreeMap<(Ts, TableName), ObjectKey>,
    directories: BTreeMap<Directory, BTreeMap<u64, ObjectKey>>,
    record: Record,
    /// Every data file that an index covers must be in the record.
    is_recorded: bool,
}

/// A reader that can follow a sink while it is being written.
#[derive(Debug)]
pub struct Consumer {
    options: SinkOptions,
    replica: Replica,
    /// That of the metadata. When it changes, the sink has been rebuilt.
    snapshot_ts: Option<Ts>,
    changefeed_id: Option<String>,
    ledger: Ledger,
    /// The earliest day that may have rows that it has not applied.
    unread_from: Option<String>,
    /// The version that each table, or database, has reached; and a table's shape at it.
    versions: BTreeMap<TableName, (Ts, Option<Arc<TableSchema>>)>,
    /// How many files of each directory have been applied whole.
    consumed: BTreeMap<Directory, u64>,
    highest: BTreeMap<(TableName, Option<TableId>), Ts>,
}

impl Consumer {
    /// A consumer of a sink with these settings, which must put commit timestamps in the files.
    pub fn new(options: SinkOptions) -> Result<Self, SinkError> {
        options.validate()?;
        if !options.has_commit_ts() {
            let name = if options.protocol == Protocol::Csv {
                "include-commit-ts"
            } else {
                "enable-tidb-extension"
            };
            return Err(SinkError::setting(name, "a consumer needs it, to drop duplicates"));
        }
        let (replica, versions, consumed, highest) = Default::default();
        Ok(Self {
            options,
            snapshot_ts: None,
            changefeed_id: None,
            ledger: Ledger::default(),
            unread_from: None,
            replica,
            versions,
            consumed,
            highest,
        })
    }

    /// The tables so far.
    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    /// The id of the changefeed that has written what it has read, if the sink says that.
    pub fn changefeed_id(&self) -> Option<&str> {
        self.changefeed_id.as_deref()
    }

    /// The checkpoint that [`catch_up`](Self::catch_up) would reach now.
    #[boxed]
    pub async fn checkpoint(&self, store: &dyn ObjectStore) -> Result<Option<Ts>, SinkError> {
        Ok(read_metadata(Objects(store)).await?.0.map(|metadata| metadata.checkpoint_ts))
    }

    /// Brings the tables up to the sink's checkpoint, and returns that; `None` if it has none yet.
    /// After an error, the next call goes on where this one stopped.
    ///
    /// If the sink's files expire, a new consumer starts at the oldest day that is kept. It fails if a later
    /// day expires before it has been read.
    #[boxed]
    pub async fn catch_up(&mut self, store: &dyn ObjectStore) -> Result<Option<Ts>, SinkError> {
        let store = Objects(store);
        let (Some(metadata), _) = read_metadata(store).await? else { return Ok(None) };
        let checkpoint = metadata.checkpoint_ts;
        if metadata.snapshot_ts != self.snapshot_ts {
            *self = Self { snapshot_ts: metadata.snapshot_ts, ..Self::new(self.options.clone())? };
        }
        self.changefeed_id.clone_from(&metadata.changefeed_id);
        if let Some(oldest) = &metadata.oldest_kept
            && *self.unread_from.get_or_insert_with(|| oldest.clone()) < *oldest
        {
            let days = format!("the days before {oldest}, which have expired unread");
            return Err(SinkError::Missing(days));
        }
        if let Some((changefeed, pages)) =
            metadata.changefeed_id.as_ref().zip(metadata.ledger_pages)
        {
            self.ledger.read_through(store, changefeed, pages).await?;
        }
        let mut listing = self.list(store, &metadata).await?;
        for ((version, name), key) in std::mem::take(&mut listing.schemas) {
            if self.versions.get(&name).is_some_and(|(reached, _)| *reached >= version) {
                continue;
            }
            let file = store.get(&key).await?;
            let file = file.ok_or_else(|| SinkError::Missing(format!("the schema file {key}")))?;
            listing.record.check(store, &key, &file.data, false).await?;
            let ddl =
                schema_file::decode(&file.data).map_err(|why| SinkError::malformed(&key, why))?;
            let former = ddl.former_name();
            let concerns = |table: &TableName| {
                *table == name
                    || Some(table) == former.as_ref()
                    || (name.table.is_empty() && table.schema == name.schema)
            };
            self.apply_files(store, &listing, checkpoint, concerns).await?;
            if !self.replica.execute(&ddl) {
                return Err(SinkError::malformed(
                    key,
                    "its statement does not say which table is renamed",
                ));
            }
            if matches!(ddl.kind, DdlKind::DropDatabase | DdlKind::RenameTable) {
                let tables = self.versions.iter_mut().filter(|(table, _)| concerns(table));
                tables.for_each(|(_, reached)| *reached = (version, None));
            }
            self.consumed.retain(|directory, _| directory.name != name);
            self.versions.insert(name, (version, Some(ddl.schema)));
        }
        self.apply_files(store, &listing, checkpoint, |_| true).await?;
        self.unread_from = Some(date(checkpoint, DateSeparator::Day));
        Ok(Some(checkpoint))
    }

    async fn list(&self, store: Objects<'_>, metadata: &Metadata) -> Result<Listing, SinkError> {
        let is_recorded = match metadata.record_version {
            None => false,
            Some(record::VERSION) => true,
            Some(other) => {
                return Err(SinkError::malformed(
                    METADATA,
                    format!("its record has the unknown version {other}"),
                ));
            }
        };
        let versions = metadata.snapshot_ts.unwrap_or_default()..=metadata.checkpoint_ts;
        let mut listing = Listing { is_recorded, ..Listing::default() };
        let oldest_kept = metadata.oldest_kept.as_deref().unwrap_or_default();
        let entered = Vec::from_iter(self.ledger.records.iter().cloned());
        let listed = store.list("").await?.into_iter().map(|key| (key, false));
        for (key, is_from_ledger) in listed.chain(entered.into_iter().map(|key| (key, true))) {
            let recorded = record::parse(&key);
            let key = recorded.as_ref().map_or(key, |(file, _)| file.clone());
            let is_data_file = |name: &str| file_number(name, &self.options).is_some();
            match classify(&key, &self.options) {
                // What a purge has left of a day could hold a row and not its deletion.
                Some(Stored::Index(directory) | Stored::File(directory, _))
                    if *directory.date < *oldest_kept =>
                {
                    continue;
                }
                Some(Stored::Schema(name, version)) if versions.contains(&version) => {
                    listing.schemas.insert((version, name), key);
                }
                Some(Stored::Index(directory)) if versions.contains(&directory.version) => {
                    listing.directories.entry(directory).or_default();
                }
                Some(Stored::File(directory, name)) if versions.contains(&directory.version) => {
                    match file_number(&name, &self.options) {
                        // One that is not recorded yet has no row that the checkpoint needs. The first is
                        // looked at all the same, in case the directory has lost its index and its records.
                        Some(2..) if is_recorded && recorded.is_none() => {
                            _ = listing.directories.entry(directory).or_default()
                        }
                        Some(number) => {
                            _ = listing
                                .directories
                                .entry(directory)
                                .or_default()
                                .insert(number, key)
                        }
                        None if name.starts_with("CDC") => {
                            return Err(SinkError::malformed(
                                key,
                                "it is a data file of another protocol",
                            ));
                        }
                        None => {}
                    }
                }
                // What the record lacks was not put there by this sink's writers.
                None if is_recorded && recorded.is_none() => {}
                None if key.as_str().rsplit('/').next().is_some_and(is_data_file) => {
                    return Err(SinkError::malformed(
                        key,
                        "its path does not fit the date separator",
                    ));
                }
                _ => {}
            }
            if let Some((file, checksum)) = recorded {
                listing.record.add(file, checksum, is_from_ledger);
            }
        }
        for Directory { name, version, .. } in listing.directories.keys() {
            if let Entry::Vacant(unlisted) = listing.schemas.entry((*version, name.clone())) {
                // It is written before its data files, but the listing may have passed its place by then.
                let prefix = schema_prefix(name, *version);
                let key = store.list(&prefix).await?.pop();
                unlisted
                    .insert(key.ok_or(SinkError::Missing(format!("the schema file {prefix}*")))?);
            }
        }
        Ok(listing)
    }

    /// Applies the files of the chosen tables' present versions. What appears under an older
    /// version can only be a former writer's duplicates.
    async fn apply_files(
        &mut self,
        store: Objects<'_>,
        listing: &Listing,
        checkpoint: Ts,
        chosen: impl Fn(&TableName) -> bool,
    ) -> Result<(), SinkError> {
        let mut finished = BTreeSet::new();
        for (directory, files) in
            listing.directories.iter().filter(|(directory, _)| chosen(&directory.name))
        {
            let physical = (directory.name.clone(), directory.partition);
            let schema = match self.versions.get(&directory.name) {
                Some((version, Some(schema)))
                    if *version == directory.version && !finished.contains(&physical) =>
                {
                    schema
                }
                _ => continue,
            };
            let consumed = self.consumed.entry(directory.clone()).or_default();
            let highest = self.highest.entry(physical.clone()).or_default();
            // Files are numbered without gaps, so one that the listing missed must be there all the same.
            let listed = files.last_key_value().map_or(0, |(number, _)| *number);
            let last = listed.max(Index::read(store, directory, &self.options).await?.number);
            'files: while *consumed < last {
                let number = *consumed + 1;
                let key = files
                    .get(&number)
                    .cloned()
                    .map_or_else(|| directory.key(&file_name(number, &self.options)), Ok)?;
                let file = store.get(&key).await?.filter(|file| !file.data.is_empty());
                let file =
                    file.ok_or_else(|| SinkError::Missing(format!("the data file {key}")))?;
                let records = format::decode(&file.data, schema, &self.options);
                let is_needed =
                    !records.as_ref().is_ok_and(|all| all.iter().all(|(ts, _)| *ts > checkpoint));
                let must_be_recorded = listing.is_recorded && is_needed;
                listing.record.check(store, &key, &file.data, must_be_recorded).await?;
                for (commit_ts, change) in records.map_err(|why| SinkError::malformed(&key, why))? {
                    if commit_ts > checkpoint {
                        finished.insert(physical.clone());
                        break 'files;
                    } else if commit_ts >= *highest {
                        *highest = commit_ts;
                        self.replica.write(schema, &change);
                    }
                }
                *consumed = number;
            }
        }
        Ok(())
    }
}
