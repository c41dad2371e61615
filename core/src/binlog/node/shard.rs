//! One table's region on this node: its commits, its point reads and its binlog.
//!
//! A commit takes its timestamp and becomes durable within the writer's turn. So whoever gets the
//! turn after the oracle has reached a ts finds every commit up to that ts settled.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crashlab_env::{FRAME_SIZE_MAX, Limit};
use futures_util::TryStreamExt;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::journal::{self, Change};
use super::{COMMIT_UNANSWERED, COMMIT_UNLOGGED, FETCH_CUT, MOVED, Node};
use crate::binlog::placement::{homes, stored_key};
use crate::binlog::wire::{Fetch, Reply, reason};
use crate::binlog::{
    Committed, Edit, RecordKind, SourceError, TRANSACTION_SIZE_MAX, TableState, too_large,
};
use crate::change::{Row, Value, row_size};
use crate::codec::Malformed;
use crate::region::{Mutation, Region, RegionError};
use crate::wal::{ScanFrom, WalError};
use crate::{EntryId, RegionId, TableId, Ts};

/// A fetch takes no further transaction once it has this many bytes.
const FETCH_SIZE: Limit = Limit::new("node-fetch-size", 4 << 20, 64);
/// Nor does it once it has taken this part of the deadline.
const FETCH_TIME_DIVISOR: u32 = 4;

pub(super) struct Shard {
    /// `None` until it has been opened, and while the outcome of a commit is unknown.
    pub(super) region: Option<Arc<Region>>,
    /// The region has not been created.
    absent: bool,
    /// The commits that its log retains, in order.
    pub(super) commits: VecDeque<(Ts, EntryId)>,
    /// The ts of its newest commit, or 0.
    newest: Ts,
    /// The one fetch that holds this may go on reading the log after its client has given up.
    long_read: Arc<Mutex<()>>,
    /// The entry that a scan last needed the first sequence number of, and that number.
    pub(super) scan_boundary: Option<(EntryId, u64)>,
}

impl Default for Shard {
    fn default() -> Self {
        let (commits, long_read) = Default::default();
        Self { region: None, absent: false, commits, newest: Ts(0), long_read, scan_boundary: None }
    }
}

pub(super) fn unreadable(table: TableId) -> impl Fn(Malformed) -> SourceError {
    move |bad| SourceError::Malformed {
        what: format!("a row of table {table}"),
        reason: reason(bad),
    }
}

/// The answer to a request that has waited for longer than its client does. The call that has held it up
/// reports its own error.
pub(super) fn overdue() -> Reply {
    Reply::Failed("its storage did not answer in time".to_owned())
}

fn size(mutations: &[Mutation]) -> usize {
    mutations.iter().map(Mutation::size).sum()
}

fn check_row(table: &TableState, row: &Row) -> Result<(), SourceError> {
    let (name, columns) = (&table.schema.name, &table.schema.columns);
    let misfit = columns.iter().zip(row).find(|(column, value)| {
        !column.kind.admits(value) || (**value == Value::Null && !column.nullable)
    });
    Err(SourceError::Refused(match misfit {
        _ if row.len() > columns.len() => {
            format!("a row has {} values, and {name} has {} columns", row.len(), columns.len())
        }
        Some((column, Value::Null)) => format!("column {} of {name} takes no NULL", column.name),
        Some((column, _)) => {
            format!("column {} of {name} is of type {}", column.name, column.kind.name())
        }
        None => return Ok(()),
    }))
}

impl Node {
    pub(super) async fn turn(&self, table: TableId) -> OwnedMutexGuard<Shard> {
        let shard = self.shards.lock().entry(table).or_default().clone();
        shard.lock_owned().await
    }

    /// The turn, unless the client gives up first. Otherwise each of its tries would leave a task and a
    /// connection behind a call that hangs.
    pub(super) async fn turn_in_time(&self, table: TableId) -> Option<OwnedMutexGuard<Shard>> {
        self.source.env().timeout(self.source.0.keys.deadline, self.turn(table)).await.ok()
    }

    /// The region, if it exists or is to be created. Opening it settles what was unknown.
    pub(super) async fn region(
        &self,
        table: TableId,
        shard: &mut Shard,
        create: bool,
    ) -> Result<Option<Arc<Region>>, SourceError> {
        if let Some(region) = shard.region.clone().filter(|region| region.is_usable()) {
            return Ok(Some(region));
        } else if shard.absent && !create {
            return Ok(None);
        }
        let (id, provider) = (RegionId(table.0), self.wal.provider());
        *shard = Shard::default();
        self.regions.close_region(id).await;
        let region = match create {
            true => Some(self.regions.open_or_create(id, provider).await?),
            false => self.regions.open_region(id, provider).await?,
        };
        if let Some(region) = &region {
            let mut entries = region.transactions(ScanFrom::Oldest).await?;
            while let Some((id, entry)) = entries.try_next().await? {
                let (ts, _) = journal::head(&entry.mutations).map_err(unreadable(table))?;
                shard.commits.push_back((ts, id));
            }
            shard.newest = match shard.commits.back() {
                Some((ts, _)) => *ts,
                None => Self::newest_commit(region, table).await?,
            };
        }
        // A region is created in the middle of its first commit.
        let settles = self.fence.get().is_some() && !create;
        self.check_mark(table, region.is_some().then_some(shard.newest), settles).await?;
        let mut bounds = self.commit_bounds.lock();
        if let Some(unknown) = bounds.get_mut(&table).filter(|bound| **bound == Ts::MAX) {
            *unknown = shard.newest;
        }
        (shard.absent, shard.region) = (region.is_none(), region.clone());
        Ok(region)
    }

    /// The ts of a region's newest commit, or 0.
    pub(super) async fn newest_commit(region: &Region, table: TableId) -> Result<Ts, SourceError> {
        let head = region.get(b"").await?.map(journal::decode_head).transpose();
        Ok(head.map_err(unreadable(table))?.map_or(Ts(0), |(ts, _)| ts))
    }

    /// A row as it is stored, or an empty one.
    async fn row(region: &Region, table: &TableState, key: &Row) -> Result<Row, SourceError> {
        let row = region.get(&stored_key(key)).await?.map(journal::decode_row).transpose();
        Ok(row.map_err(unreadable(table.id))?.unwrap_or_default())
    }

    pub(super) async fn get(&self, table: &TableState, keys: &[Row]) -> Result<Reply, SourceError> {
        let Some(mut shard) = self.turn_in_time(table.id).await else { return Ok(overdue()) };
        let mut rows = vec![Row::new(); keys.len()];
        if let Some(region) = self.region(table.id, &mut shard, false).await? {
            let mut bytes = 0;
            for (row, key) in rows.iter_mut().zip(keys) {
                let stored = Self::row(&region, table, key).await?;
                *row = if stored.is_empty() { stored } else { table.fitted(stored) };
                bytes += row_size(row);
                if bytes > FRAME_SIZE_MAX {
                    return Err(SourceError::Refused(format!(
                        "the rows are above {FRAME_SIZE_MAX} bytes"
                    )));
                }
            }
        }
        Ok(Reply::Rows(rows))
    }

    /// The client has made its edits for the catalog up to `known`.
    pub(super) async fn commit(
        &self,
        id: TableId,
        edits: Vec<Edit>,
        known: Ts,
    ) -> Result<Reply, SourceError> {
        let env = self.source.env();
        let Some(mut shard) = self.turn_in_time(id).await else { return Ok(overdue()) };
        self.region(id, &mut shard, false).await?;
        // Whoever sees the oracle pass this commit must find the table among the changed ones.
        let bound = self.commit_bounds.lock().insert(id, Ts::MAX).unwrap_or_default();
        let begun = self.begin_commit(id, shard.newest).await;
        self.commit_bounds.lock().insert(id, begun.as_ref().map_or(bound, |(stamp, _)| stamp.ts));
        let (stamp, begun_at) = begun?;
        env.probe(COMMIT_UNLOGGED);
        let catalog = self.source.catalog_at(stamp).await?;
        let gone = || SourceError::Refused(format!("table {id} has been dropped"));
        let table = catalog.table(id, stamp.ts).filter(|table| table.dropped_at().is_none());
        let table = table.ok_or_else(gone)?;
        if table.has_lost_a_column_since(known) {
            return Err(SourceError::Refused(format!(
                "{} has just lost a column",
                table.schema.name
            )));
        }
        let region = self.region(id, &mut shard, true).await?.ok_or_else(gone)?;

        let (mut rows, mut changes, mut existed) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut bytes = 0;
        for edit in edits {
            let key = edit.key(table);
            let new = match edit {
                Edit::Put(row) => {
                    let row = table.padded(row);
                    check_row(table, &row).map(|()| table.stored(row))?
                }
                Edit::Delete(_) => Row::new(),
            };
            let old = match rows.insert(key.clone(), new.clone()) {
                Some(earlier) => earlier,
                None => match Self::row(&region, table, &key).await? {
                    row if row.is_empty() && homes(&table.nodes, &key).last() != Some(&self.id) => {
                        env.probe(MOVED);
                        return Err(SourceError::Moved(id));
                    }
                    row => row,
                },
            };
            // Encoding copies a large default into each row, so the size is checked before that too.
            bytes += old.iter().chain(&new).map(Value::heap_size).sum::<usize>();
            if bytes > TRANSACTION_SIZE_MAX {
                return Err(too_large());
            }
            existed.push(!old.is_empty());
            changes.extend((!old.is_empty() || !new.is_empty()).then_some(Change {
                key,
                old,
                new,
            }));
        }
        if !changes.is_empty() {
            let mutations = journal::mutations(stamp.ts, changes);
            if size(&mutations) > TRANSACTION_SIZE_MAX {
                return Err(too_large());
            }
            shard.region = None;
            let entry = self.regions.write(&region, mutations).await?;
            region.wait_durable(entry).await?;
            self.mark_durable(id, stamp.ts, begun_at).await?;
            shard.commits.push_back((stamp.ts, entry));
            (shard.region, shard.newest) = (Some(region), stamp.ts);
            env.probe(COMMIT_UNANSWERED);
        }
        Ok(Reply::Committed(Committed { ts: stamp.ts, existed }))
    }

    pub(super) async fn fetch(
        &self,
        table: &TableState,
        fetch: Fetch,
    ) -> Result<Reply, SourceError> {
        let Fetch { after, through, records_max, before_images, columns } = fetch;
        // A reply that comes after the client's deadline is lost, and the same fetch is then repeated.
        let (env, deadline) = (self.source.env(), self.source.0.keys.deadline);
        let due = env.now() + deadline / FETCH_TIME_DIVISOR;
        let mut records = Vec::new();
        let joined = table.joined(self.id).filter(|joined| *joined < through);
        let Some(joined) = joined else { return Ok(Reply::Records(records, through)) };
        let retained = || match *self.floor.lock() {
            floor if after.max(joined) < floor => Err(SourceError::NotRetained { after, floor }),
            _ => Ok(()),
        };
        let (region, wanted, long_read) = {
            let Some(mut shard) = self.turn_in_time(table.id).await else { return Ok(overdue()) };
            retained()?;
            let region = self.region(table.id, &mut shard, false).await?;
            let first = shard.commits.partition_point(|(ts, _)| *ts <= after);
            let window = shard.commits.range(first..).take_while(|(ts, _)| *ts <= through);
            // Each commit has a record, so the one after these is never read.
            let wanted = Vec::from_iter(window.take(records_max.max(1) as usize + 1).copied());
            (region, wanted, shard.long_read.clone().try_lock_owned().ok())
        };
        let (Some(region), Some((_, first))) = (region, wanted.first()) else {
            return Ok(Reply::Records(records, through));
        };

        let (size_max, catalog) = (env.limit(FETCH_SIZE), self.source.known_catalog());
        catalog.check_retained(wanted[0].0)?;
        let read = async {
            let (mut entries, mut bytes) = (region.transactions(ScanFrom::Id(*first)).await?, 0);
            for (ts, id) in &wanted {
                let is_full = records.len() >= records_max.max(1) as usize || bytes >= size_max;
                if is_full || (!records.is_empty() && env.now() >= due) {
                    env.probe(FETCH_CUT);
                    return Ok(ts.previous());
                }
                let entry = entries.try_next().await?.filter(|(found, _)| found == id);
                let missing =
                    WalError::Trimmed { region: region.id(), wanted: *id, first: id.next() };
                let (_, entry) = entry.ok_or(RegionError::Wal(missing))?;
                let at_commit = catalog.table(table.id, *ts).unwrap_or(table);
                for mut record in journal::records(entry.mutations).map_err(unreadable(table.id))? {
                    record.values = match columns.is_empty() {
                        true => at_commit.fitted(record.values),
                        false => table.projected(&record.values, &columns),
                    };
                    bytes += row_size(&record.values);
                    records.push(record);
                }
            }
            Ok::<_, SourceError>(through)
        };
        // One slow read is seen through, so that the client's next try finds its object at hand.
        let read = tokio::select! {
            biased;
            read = read => read,
            () = env.sleep(deadline), if long_read.is_none() => return Ok(overdue()),
        };
        // The floor may have passed these entries meanwhile, which is then the reason to give.
        let through = read.or_else(|error| retained().and(Err(error)))?;
        records.retain(|record| before_images || record.kind != RecordKind::Before);
        Ok(Reply::Records(records, through))
    }
}
