//! Commit marks, by which a data node and its meta store each notice that the other is not as it was.
//!
//! For each table on each node, the meta store holds two timestamps. `begun` is raised before a commit
//! is logged, and `durable` before anyone is told of it. So after any crash the region's newest commit
//! is one of the two. If it is not, files have been lost, restored or mixed up.
//!
//! A process that has registered settles a commit that is in doubt, by making both timestamps its own
//! newest. Otherwise a copy of the node could later bring that commit back, behind the readers.

use std::collections::BTreeSet;

use crashlab_env::meta_store::{Revision, Txn, Write};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::binlog::oracle::Stamp;
use crate::binlog::{Catalog, SourceError};
use crate::region::RegionError;
use crate::wal::{Provider, WalError};
use crate::{EntryId, RegionId, TableId, Ts};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Mark {
    durable: Ts,
    begun: Ts,
}

impl Node {
    fn marks(&self) -> String {
        format!("mark/{}/", self.id)
    }

    /// The id is padded, so that no table's key begins with another's.
    fn mark_key(&self, table: TableId) -> String {
        format!("{}{:020}", self.marks(), table.0)
    }

    /// Takes the timestamp of a commit that follows the one at `newest`. It also gives the revision
    /// that [`mark_durable`](Self::mark_durable) needs.
    pub(super) async fn begin_commit(
        &self,
        table: TableId,
        newest: Ts,
    ) -> Result<(Stamp, Revision), SourceError> {
        let (keys, key) = (&self.source.0.keys, self.mark_key(table));
        let mark =
            |stamp: &mut Stamp| vec![keys.put(&key, &Mark { durable: newest, begun: stamp.ts })];
        let (stamp, revision) =
            self.source.take_stamp_with(self.fence.get().copied(), mark).await?;
        self.raise_vouched(stamp.ts);
        Ok((stamp, revision))
    }

    pub(super) async fn mark_durable(
        &self,
        table: TableId,
        ts: Ts,
        begun_at: Revision,
    ) -> Result<(), SourceError> {
        if self.swap_mark(table, begun_at, Mark { durable: ts, begun: ts }).await? {
            return Ok(());
        }
        let reason = format!("another process has begun a commit to table {table}");
        Err(SourceError::Unavailable { node: self.id, reason })
    }

    /// It is conditional, so that a put that lands late cannot lower a mark.
    async fn swap_mark(
        &self,
        table: TableId,
        seen: Revision,
        mark: Mark,
    ) -> Result<bool, SourceError> {
        let (keys, mut txn) = (&self.source.0.keys, Txn::default());
        keys.swap(&mut txn, &self.mark_key(table), seen, &mark);
        Ok(self.source.commit_within(self.fence.get().copied(), txn).await?.is_some())
    }

    pub(super) async fn remove_mark(&self, table: TableId) -> Result<(), SourceError> {
        let keys = &self.source.0.keys;
        let writes = vec![Write::Delete(keys.key(&self.mark_key(table)))];
        keys.commit(Txn { compares: Vec::new(), writes }).await.map(drop)
    }

    /// Compares a region that has just been opened with its mark, and marks its `newest` commit as
    /// durable. That is `None` if the region does not exist. If this `settles`, no later commit may have begun here.
    pub(super) async fn check_mark(
        &self,
        id: TableId,
        newest: Option<Ts>,
        settles: bool,
    ) -> Result<(), SourceError> {
        let (catalog, node, found) =
            (self.source.known_catalog(), self.id, newest.unwrap_or_default());
        let state = catalog.table(id, Ts::MAX);
        if catalog.is_gone(id, *self.floor.lock()) {
            // Its region and its mark are being deleted, one after the other.
            return Ok(());
        }
        let table =
            || state.map_or(id.to_string(), |state| format!("{id} ({})", state.schema.name));
        loop {
            let (mark, seen) = self.source.0.keys.get::<Mark>(&self.mark_key(id)).await?;
            let unmarked = if state.is_some() { self.marked_since } else { Ts(0) };
            let Mark { durable, begun } = mark.unwrap_or(Mark { durable: Ts(0), begun: unmarked });
            if found < durable || mark.is_none() && newest.is_none() && self.has_log(id).await? {
                return Err(SourceError::CommitsLost { node, table: table() });
            } else if found > begun || mark.is_some() && ![durable, begun].contains(&found) {
                return Err(SourceError::AheadOfMetaStore { node, table: table() });
            }
            let checked = Mark {
                durable: found,
                begun: if settles && mark.is_some() { found } else { begun },
            };
            if checked == (Mark { durable, begun }) || self.swap_mark(id, seen, checked).await? {
                return Ok(());
            }
        }
    }

    /// Whether the log has entries of a table. That is the only trace of one that has no mark yet.
    async fn has_log(&self, table: TableId) -> Result<bool, RegionError> {
        if self.wal.provider() != Provider::Local {
            return Ok(false);
        }
        Ok(self.wal.region(RegionId(table.0), Provider::Local)?.last_id().await? > EntryId(0))
    }

    /// Opens every table that is here or should be, and fails if one does not match its mark. Any
    /// other trouble with a region's storage concerns only that table.
    pub(super) async fn check_tables(&self) -> Result<(), SourceError> {
        let catalog = self.source.catalog().await?;
        let mut tables = BTreeSet::from_iter(self.shards.lock().keys().copied());
        let marks = self.source.0.keys.list::<Mark>(&self.marks()).await?;
        tables.extend(marks.iter().filter_map(|(id, ..)| id.parse().ok().map(TableId)));
        let own = catalog.tables(Ts::MAX).filter(|table| table.joined(self.id).is_some());
        tables.extend(own.map(|table| table.id));
        for table in tables {
            self.commit_bounds.lock().insert(table, Ts::MAX);
            let mut shard = self.turn(table).await;
            match self.region(table, &mut shard, false).await {
                Ok(_) => {}
                Err(error) if error.is_mismatch() && self.options.accept_loss => {
                    tracing::warn!(%error, "going on from what is left");
                    self.accept(table, &catalog).await?;
                }
                Err(error @ SourceError::Region(_)) if !error.is_mismatch() => self.note(&error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails if a former process, which is now fenced, has committed since the tables were checked. It then
    /// settles what is in doubt. That comes last, so that a copy which is refused leaves its original able to start.
    pub(super) async fn check_marks_again(&self) -> Result<(), SourceError> {
        let mut unsettled = Vec::new();
        for (id, mark, _) in self.source.0.keys.list::<Mark>(&self.marks()).await? {
            let Ok(table) = id.parse().map(TableId) else { continue };
            let newest = self.commit_bounds.lock().get(&table).copied().unwrap_or_default();
            // A table that could not be opened has no bound, and is checked once it is.
            if mark.begun > newest {
                unsettled.push((mark.durable <= newest, table, newest));
            }
        }
        unsettled.sort();
        for (_, table, newest) in unsettled {
            self.check_mark(table, Some(newest), true).await?;
        }
        Ok(())
    }

    /// Makes a table's mark say what its region holds.
    async fn accept(&self, table: TableId, catalog: &Catalog) -> Result<(), SourceError> {
        let (id, keys) = (RegionId(table.0), &self.source.0.keys);
        let region = match self.regions.open_region(id, self.wal.provider()).await {
            // The log has let go of entries that these older files lack.
            Err(RegionError::Wal(WalError::Trimmed { .. })) => None,
            opened => opened?,
        };
        // The catalog will give the id of a table that it does not know to a new one.
        let newest = match region.filter(|_| catalog.table(table, Ts::MAX).is_some()) {
            Some(region) => Self::newest_commit(&region, table).await?,
            None => self.regions.drop_region(id).await.map(|()| Ts(0))?,
        };
        self.source.raise_oracle(newest).await?;
        let writes =
            vec![keys.put(&self.mark_key(table), &Mark { durable: newest, begun: newest })];
        keys.commit(Txn { compares: Vec::new(), writes }).await.map(drop)
    }
}
