//! What a data node does unasked: it keeps time moving, expires slots, flushes, and lets go of what
//! every slot has passed.

use std::collections::BTreeMap;
use std::sync::Arc;

use crashlab_env::meta_store::Revision;
use crashlab_env::{Instant, Limit};

use super::{FLOOR_RAISED, IDENTITY, Node, REGION_DROPPED, SLOT_EXPIRED};
use crate::binlog::{Catalog, SlotName, SourceError};
use crate::region::RegionError;
use crate::{RegionId, TableId, Ts};

/// Each slot's last change, and when this node first saw that.
type Idle = BTreeMap<SlotName, (Revision, Instant)>;

/// The object store is searched for leftovers in one round of this many.
const SWEEP_ROUNDS: Limit = Limit::new("node-sweep-rounds", 32, 1);

impl Node {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let mut idle = Idle::new();
        for round in 1_u64.. {
            // A step that fails is reported, and holds up none of the others.
            let done = |result: Result<(), SourceError>| result.unwrap_or_else(|e| self.note(&e));
            if round.is_multiple_of(self.source.env().limit(SWEEP_ROUNDS) as u64) {
                done(self.sweep().await);
            }
            match self.tend_slots(&mut idle).await {
                Ok(catalog) => {
                    let tables: Vec<TableId> = self.shards.lock().keys().copied().collect();
                    for table in tables {
                        done(self.trim(table, &catalog).await);
                    }
                }
                Err(error) => done(Err(error)),
            }
            for region in self.regions.due_for_flush() {
                done(region.flush().await.map(drop).map_err(Into::into));
            }
            self.source.env().sleep(self.options.upkeep_interval).await;
        }
    }

    /// Takes up dropped tables whose data file has landed since, so that they are dropped again.
    async fn sweep(&self) -> Result<(), SourceError> {
        for region in self.regions.with_objects().await?.into_iter().filter(|id| id.0 < IDENTITY) {
            self.shards.lock().entry(TableId(region.0)).or_default();
        }
        Ok(())
    }

    async fn tend_slots(&self, idle: &mut Idle) -> Result<Catalog, SourceError> {
        let (source, env) = (&self.source, self.source.env());
        let catalog = source.catalog_at(source.take_stamp().await?).await?;
        let (floor, slots) = source.raise_floor(&catalog).await?;
        if std::mem::replace(&mut *self.floor.lock(), floor) < floor {
            env.probe(FLOOR_RAISED);
        }
        idle.retain(|name, (seen, _)| slots.get(name) == Some(seen));
        for (name, seen) in slots {
            let (_, since) = *idle.entry(name.clone()).or_insert((seen, env.now()));
            if env.now() - since > self.options.slot_ttl && source.expire_slot(&name, seen).await? {
                tracing::warn!("slot {name} has been idle too long, and is removed");
                env.probe(SLOT_EXPIRED);
            }
        }
        Ok(catalog)
    }

    async fn trim(&self, table: TableId, catalog: &Catalog) -> Result<(), SourceError> {
        let mut shard = self.turn(table).await;
        let (id, floor) = (RegionId(table.0), *self.floor.lock());
        let dropped_at = catalog.table(table, Ts::MAX).and_then(|table| table.dropped_at());
        if dropped_at.is_some_and(|dropped| dropped <= floor) {
            *shard = Default::default();
            self.regions.drop_region(id).await?;
            self.source.env().probe(REGION_DROPPED);
            self.remove_mark(table).await?;
            self.holds.lock().remove(&id);
            self.commit_bounds.lock().remove(&table);
            self.shards.lock().remove(&table);
        } else if let Some(region) = self.region(table, &mut shard, false).await? {
            let passed = shard.commits.partition_point(|(ts, _)| *ts <= floor);
            if let Some((_, entry)) = shard.commits.drain(..passed).next_back() {
                self.holds.lock().insert(id, entry);
                let log = self.wal.region(id, self.wal.provider()).map_err(RegionError::Wal)?;
                log.obsolete(region.watermark()).await.map_err(RegionError::Wal)?;
            }
        }
        Ok(())
    }
}
