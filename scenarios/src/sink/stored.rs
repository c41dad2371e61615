//! Checks the sink's storage at every change, reading the files with other people's parsers. It
//! checks keys, order and one column; the consumer's tables are compared in full elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use crashlab_core::sink::{Atomicity, SinkOptions};
use crashlab_core::{TableId, Ts};
use crashlab_env::ObjectKey;
use crashlab_sim::{Objects, Violation};

use super::records::{self, Parsed};
use crate::invariants::{
    CHECKPOINT_COVERED, FILES_IMMUTABLE, NO_PHANTOM, TABLE_ORDER, WATERMARK_MONOTONIC,
    WATERMARK_ORDER,
};
use crate::source::{Source, at, table_of, tables};

struct Record {
    table: TableId,
    commit_ts: Ts,
    key: i64,
    /// The text column; `None` for a delete.
    text: Option<String>,
}

/// A table's files in the order of reading: by version, then date and number.
type Files = BTreeMap<(u64, ObjectKey), Vec<Record>>;

pub(super) struct Stored {
    options: SinkOptions,
    files: BTreeMap<TableId, Files>,
    /// Each table's newest commit that is stored whole, along with all before it.
    complete: BTreeMap<TableId, Ts>,
    /// What `metadata` says.
    pub(super) checkpoint: Option<Ts>,
}

fn about(violation: Violation, table: TableId) -> Violation {
    violation.about(format_args!("table {table}"))
}

impl Stored {
    pub(super) fn new(options: &SinkOptions) -> Self {
        Self {
            options: options.clone(),
            files: BTreeMap::new(),
            complete: BTreeMap::new(),
            checkpoint: None,
        }
    }

    /// Checks that `table`, which `claims` something of `ts`, has every row up to there stored.
    pub(super) fn covers(
        &self,
        source: &Source,
        table: TableId,
        ts: Ts,
        claims: &str,
    ) -> Result<(), Violation> {
        let complete = self.complete.get(&table).copied().unwrap_or_default();
        let Some(missing) =
            source.commits(table, complete, ts).find(|committed| !committed.changed.is_empty())
        else {
            return Ok(());
        };
        let message = format!(
            "table {table} {claims} {}, and its commit at {} is not stored",
            at(ts),
            at(missing.txn.commit_ts)
        );
        Err(about(CHECKPOINT_COVERED.broken(message), table))
    }

    pub(super) fn observe(
        &mut self,
        source: &Source,
        objects: &Objects,
        key: &ObjectKey,
        before: Option<&Bytes>,
    ) -> Result<(), Violation> {
        let data = objects.0.get(key);
        let unreadable =
            || NO_PHANTOM.broken(format!("{key} is not what the sink should write there"));
        let (directory, name) = key.as_str().rsplit_once('/').unwrap_or(("", key.as_str()));
        if name == "metadata" {
            let checkpoint = data.and_then(|data| records::checkpoint(data));
            return self.observe_checkpoint(source, checkpoint.ok_or_else(unreadable)?);
        } else if name == "CDC.index" {
            let named = data.and_then(|data| {
                Some(
                    [
                        directory.strip_suffix("meta")?,
                        str::from_utf8(data).ok()?.strip_suffix('\n')?,
                    ]
                    .concat(),
                )
            });
            return named
                .filter(|named| objects.0.contains_key(named.as_str()))
                .map(drop)
                .ok_or_else(unreadable);
        } else if before.is_some() {
            return (before == data).then_some(()).ok_or_else(|| {
                FILES_IMMUTABLE.broken(format!("{key} was replaced")).about(directory)
            });
        } else if name.starts_with("schema_") {
            return Ok(());
        }

        let segments: Vec<&str> = directory.split('/').collect();
        let [schema, table, version, ..] = segments[..] else { return Err(unreadable()) };
        if objects.under(&format!("{schema}/{table}/meta/schema_{version}_")).next().is_none() {
            return Err(TABLE_ORDER.broken(format!("{key} is there before its schema file")));
        }
        let records = data.and_then(|data| self.parse(data)).ok_or_else(unreadable)?;
        let table = records.first().map(|record| record.table).ok_or_else(unreadable)?;
        if !records.is_sorted_by_key(|record| record.commit_ts) {
            return Err(about(
                TABLE_ORDER.broken(format!("a file of table {table} goes back in time: {key}")),
                table,
            ));
        }
        if self.options.atomicity == Atomicity::Table {
            check_whole(source, table, key, &records)
                .map_err(|violation| about(violation, table))?;
        }
        let files = self.files.entry(table).or_default();
        files.insert((version.parse().map_err(|_| unreadable())?, key.clone()), records);
        self.complete.insert(
            table,
            read_through(source, table, files).map_err(|violation| about(violation, table))?,
        );
        Ok(())
    }

    fn observe_checkpoint(&mut self, source: &Source, checkpoint: Ts) -> Result<(), Violation> {
        if let Some(before) =
            self.checkpoint.replace(checkpoint).filter(|before| *before > checkpoint)
        {
            return Err(WATERMARK_MONOTONIC.broken(format!(
                "the stored checkpoint went from {} to {}",
                at(before),
                at(checkpoint)
            )));
        } else if checkpoint > source.now {
            return Err(WATERMARK_ORDER.broken(format!(
                "the stored checkpoint is {}, ahead of the source",
                at(checkpoint)
            )));
        }
        tables().try_for_each(|table| {
            self.covers(source, table, checkpoint, "is under the stored checkpoint")
        })
    }

    fn parse(&self, file: &[u8]) -> Option<Vec<Record>> {
        let record = |Parsed { name, commit_ts, key, text }| {
            Some(Record { table: table_of(&name, key)?, commit_ts, key, text })
        };
        records::parse(&self.options, file)?.into_iter().map(record).collect()
    }
}

/// Checks that a file has all of each transaction that it has a row of.
fn check_whole(
    source: &Source,
    table: TableId,
    file: &ObjectKey,
    records: &[Record],
) -> Result<(), Violation> {
    for rows in records.chunk_by(|one, other| one.commit_ts == other.commit_ts) {
        let (ts, has) = (rows[0].commit_ts, |key: &i64| rows.iter().any(|row| row.key == *key));
        if source.commits(table, ts.previous(), ts).any(|commit| !commit.changed.iter().all(has)) {
            return Err(
                NO_PHANTOM.broken(format!("{file} has only part of the commit at {}", at(ts)))
            );
        }
    }
    Ok(())
}

/// Reads a table as the contract says, and gives its newest commit that is there whole.
fn read_through(source: &Source, table: TableId, files: &Files) -> Result<Ts, Violation> {
    let mut commits = source.commits(table, Ts(0), Ts::MAX);
    let (mut current, mut lacking, mut complete) = (None, BTreeSet::new(), Ts(0));
    for ((_, file), record) in
        files.iter().flat_map(|(file, records)| records.iter().map(move |record| (file, record)))
    {
        let phantom = || {
            NO_PHANTOM.broken(format!(
                "{file} has a row that table {table} did not commit at {}",
                at(record.commit_ts)
            ))
        };
        let committed = loop {
            match current
                .map(|committed: &crate::source::Committed| (committed, committed.txn.commit_ts))
            {
                Some((committed, ts)) if ts >= record.commit_ts => break committed,
                Some((_, ts)) if !lacking.is_empty() => {
                    let message = format!(
                        "table {table} has its commit at {} stored before all of that at {}",
                        at(record.commit_ts),
                        at(ts)
                    );
                    return Err(TABLE_ORDER.broken(message));
                }
                _ => {
                    let next = commits.next().ok_or_else(phantom)?;
                    (current, lacking) = (Some(next), next.changed.clone());
                }
            }
        };
        // A duplicate is checked too, against its own commit.
        let own = source
            .commits(table, record.commit_ts.previous(), record.commit_ts)
            .next()
            .ok_or_else(phantom)?;
        if record.table != table
            || own
                .touched
                .get(&record.key)
                .is_none_or(|text| text.as_deref() != record.text.as_deref())
        {
            return Err(phantom());
        }
        if committed.txn.commit_ts == record.commit_ts
            && lacking.remove(&record.key)
            && lacking.is_empty()
        {
            complete = record.commit_ts;
        }
    }
    Ok(complete)
}
