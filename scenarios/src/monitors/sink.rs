//! Follows the store of the `sink` scenario. It reads each data file with parsers of its own; the
//! tables that the core's consumer makes of them are compared elsewhere.

use std::time::UNIX_EPOCH;

use crashlab_core::sink::{Atomicity, DateSeparator};

use crate::checkers::*;
use crate::excuses::EXPIRED_FILES;
use crate::models::*;
use crate::prelude::*;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub struct SinkMonitor {
    options: SinkOptions,
    /// Each table's files in the order of reading: by version, then by date and number.
    files: BTreeMap<TableId, BTreeMap<(u64, ObjectKey), DataFile>>,
    /// Each table's newest commit that is stored whole, along with all before it.
    complete: BTreeMap<TableId, Ts>,
    /// The commits that have a row in a file which an index covers. TiCDC's consumer reads no other file.
    indexed: BTreeSet<(TableId, Ts)>,
    /// Each table's newest commit that is among those, along with all before it.
    indexed_through: BTreeMap<TableId, Ts>,
    /// What `metadata` says.
    pub checkpoint: Option<Ts>,
    /// Old files have been deleted, so the rest no longer make up the tables.
    pub has_expired: bool,
}

impl SinkMonitor {
    pub fn new(options: SinkOptions) -> Self {
        let (files, complete, indexed, indexed_through) = Default::default();
        Self {
            options,
            files,
            complete,
            indexed,
            indexed_through,
            checkpoint: None,
            has_expired: false,
        }
    }

    /// Observes that `claim`, such as a checkpoint, calls a table stored up to `ts`.
    pub fn covers(&self, source: &MockSource, table: TableId, ts: Ts, claim: &str) -> Verdict {
        if self.has_expired {
            return Ok(());
        }
        let complete = self.complete.get(&table).copied().unwrap_or_default();
        let indexed = self.indexed_through.get(&table).copied().unwrap_or_default();
        checkpoint_covered::check_table(source, table, complete.min(indexed), claim, ts)
    }

    /// Takes in that the index of a directory now names the file `newest`.
    fn observe_index(&mut self, source: &MockSource, directory: &str, newest: &str) {
        for (table, files) in &self.files {
            let is_covered = |file: &&DataFile| (directory..=newest).contains(&file.key.as_str());
            let rows = files.values().filter(is_covered).flat_map(|file| &file.rows);
            self.indexed.extend(rows.map(|row| (*table, row.commit_ts)));
            let through = self.indexed_through.entry(*table).or_default();
            for commit in source.commits(*table, *through, Ts::MAX) {
                let ts = commit.txn.commit_ts;
                if !commit.changed.is_empty() && !self.indexed.contains(&(*table, ts)) {
                    break;
                }
                *through = ts;
            }
        }
    }

    /// Whether a key lies in the directory of a day that the sink is set to delete by now.
    fn is_expired(&self, key: &ObjectKey) -> bool {
        let days = self.options.file_expiration_days;
        let (Some(checkpoint), DateSeparator::Day, 1..) =
            (self.checkpoint, self.options.date_separator, days)
        else {
            return false;
        };
        let kept_from = UNIX_EPOCH + Duration::from_millis(checkpoint.millis()) - DAY * days;
        let kept_from = humantime::format_rfc3339(kept_from).to_string();
        let is_day = |segment: &&str| segment.len() == 10 && segment.matches('-').count() == 2;
        key.as_str().split('/').find(is_day).is_some_and(|day| day < &kept_from[..10])
    }

    pub fn observe(&mut self, source: &MockSource, change: ObjectChange<'_>) -> Verdict {
        let ObjectChange { objects, key, before, after, .. } = change;
        match key.as_str().rsplit_once('/').unwrap_or(("", key.as_str())) {
            (_, "metadata") => {
                let now = observe_metadata(&mut self.checkpoint, change, at)?;
                watermark_order::check(
                    "the sink's metadata",
                    at(now),
                    "the source",
                    at(source.now),
                )?;
                tables()
                    .try_for_each(|table| self.covers(source, table, now, "the sink's metadata"))
            }
            _ if after.is_none() && self.is_expired(key) => {
                change.world.accept(EXPIRED_FILES, format_args!("{key} has expired"));
                self.has_expired = true;
                Ok(())
            }
            _ if self.has_expired && after.is_some() => Ok(()),
            _ if MARKS.iter().any(|folder| key.as_str().starts_with(folder)) => Ok(()),
            _ if key.as_str().starts_with(RECORD) => files_immutable::check(change),
            (directory, "CDC.index") => {
                let name = after.and_then(|data| str::from_utf8(data).ok()?.strip_suffix('\n'));
                let directory = directory.trim_end_matches("meta");
                let file = name.map(|name| [directory, name].concat());
                let Some(file) = file.filter(|file| objects.0.contains_key(file.as_str())) else {
                    let expected = "the name of a data file that is already stored, and a newline";
                    return Err(no_phantom::malformed(change, expected));
                };
                self.observe_index(source, directory, &file);
                watermark_monotonic::check_index(change)
            }
            (directory, _) if before.is_some() => {
                let table =
                    self.files.iter().find(|(_, files)| files.values().any(|f| f.key == *key));
                let subject = table.map_or(directory.to_owned(), |(id, _)| format!("table {id}"));
                files_immutable::check(change).map_err(about(subject))
            }
            (_, name) if name.starts_with("schema_") => Ok(()),
            (directory, _) => self.observe_data(source, directory, change),
        }
    }

    fn observe_data(
        &mut self,
        source: &MockSource,
        directory: &str,
        change: ObjectChange<'_>,
    ) -> Verdict {
        let ObjectChange { world, objects, key, author, after, .. } = change;
        let malformed = || no_phantom::malformed(change, "rows of one version of a known table");
        let segments: Vec<&str> = directory.split('/').collect();
        let [schema, name, version, ..] = segments[..] else { return Err(malformed()) };
        let rows = after.and_then(|data| self.parse(data)).unwrap_or_default();
        let table = rows.first().map(|row| row.table).ok_or_else(malformed)?;
        let (written, clock) = (world.now(), world.node(author).wall_clock());
        let file = DataFile { key: key.clone(), author: author.to_owned(), written, clock, rows };
        let check = || {
            let schema = format!("{schema}/{name}/meta/schema_{version}_");
            table_order::check_schema_first(objects, key, &schema)?;
            table_order::check_file(&file)?;
            no_phantom::check_path(&self.options, table, &file)?;
            no_phantom::check_fields(&self.options, source, &file)?;
            if self.options.atomicity == Atomicity::Table {
                no_phantom::check_whole(source, table, &file)?;
            }
            let files = self.files.entry(table).or_default();
            files.insert((version.parse().map_err(|_| malformed())?, key.clone()), file);
            self.complete.insert(table, table_order::read_through(source, table, files.values())?);
            Ok(())
        };
        check().map_err(about(format_args!("table {table}")))
    }

    fn parse(&self, file: &[u8]) -> Option<Vec<FileRow>> {
        let row = |ParsedRow { name, commit_ts, key, text, is_update, fields, .. }| {
            Some(FileRow { table: table_of(&name, key)?, commit_ts, key, text, is_update, fields })
        };
        parse_rows(&self.options, file)?.into_iter().map(row).collect()
    }
}

/// Reads a sink's new `metadata` into `stored`, and gives its checkpoint.
pub fn observe_metadata(
    stored: &mut Option<Ts>,
    change: ObjectChange<'_>,
    at: impl Fn(Ts) -> ShownTs,
) -> Verdict<Ts> {
    let now = change.after.and_then(|data| parse_checkpoint(data));
    let now = now.ok_or_else(|| no_phantom::malformed(change, "JSON with a checkpoint-ts"))?;
    let before = stored.replace(now).unwrap_or(now);
    watermark_monotonic::check("the sink's metadata", at(before), at(now)).map(|()| now)
}
