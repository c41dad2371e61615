//! What a data node does unasked: it keeps time moving, expires slots, flushes, compacts, and lets go
//! of what every slot has passed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::meta_store::Revision;
use crashlab_env::{Instant, Limit};

use super::{FLOOR_RAISED, IDENTITY, LOG_SHRINKING, Node, REGION_DROPPED, SLOT_EXPIRED};
use crate::binlog::oracle::Stamp;
use crate::binlog::{Catalog, SlotName, SourceError};
use crate::region::{Region, RegionError};
use crate::{RegionId, TableId, Ts};

/// What has stood still, as far as this process has seen.
#[derive(Default)]
struct Idle {
    /// Each slot's last change, and for how long the node has watched it since.
    slots: BTreeMap<SlotName, (Revision, Duration)>,
    looked_at: Option<Instant>,
    /// The oracle's ts, and when the node first saw that.
    oracle: Option<(Ts, Instant)>,
    /// The log's size in the round before.
    log_size: u64,
}

/// The object store is searched for leftovers in one round of this many.
const SWEEP_ROUNDS: Limit = Limit::new("node-sweep-rounds", 32, 1);
/// A log at rest may take this many bytes for each table, or as many as the table's data files do. So the flushes
/// that it causes make neither tiny files nor many.
const RESTING_LOG_SIZE: Limit = Limit::new("node-resting-log-size", 64 << 10, 256);

impl Node {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let mut idle = Idle::default();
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
                    drop(catalog);
                    let floor = *self.floor.lock();
                    done(self.source.compact_catalog(floor).await);
                }
                Err(error) => done(Err(error)),
            }
            for region in self.regions.due_for_flush() {
                done(self.flush(&region).await.map_err(Into::into));
            }
            done(self.shrink_log(&mut idle).await.map_err(Into::into));
            self.source.env().sleep(self.options.upkeep_interval).await;
        }
    }

    /// Flushes a region, and compacts it if that has become worth while. Meanwhile no memtable waits.
    async fn flush(&self, region: &Arc<Region>) -> Result<(), RegionError> {
        region.flush().await?;
        while region.compact().await? {
            for other in self.regions.due_for_flush() {
                other.flush().await?;
            }
        }
        Ok(())
    }

    /// Empties a log that is larger than the data, once nothing commits and every slot has passed all of it.
    async fn shrink_log(&self, idle: &mut Idle) -> Result<(), RegionError> {
        let size = self.wal.stored_size();
        let least = self.source.env().limit(RESTING_LOG_SIZE);
        if std::mem::replace(&mut idle.log_size, size) != size || size <= least as u64 {
            return Ok(());
        }
        let Some(regions) = self.regions_at_rest() else { return Ok(()) };
        let allowed: usize = regions.iter().map(|region| region.known_data_size().max(least)).sum();
        if size <= allowed as u64 {
            return Ok(());
        }
        for region in regions.iter().filter(|region| region.unflushed_size() > 0) {
            self.flush(region).await?;
        }
        self.source.env().probe(LOG_SHRINKING);
        Ok(self.wal.shrink().await?)
    }

    /// The tables' open regions, unless one is in use or has a commit that a slot still needs.
    fn regions_at_rest(&self) -> Option<Vec<Arc<Region>>> {
        let mut regions = Vec::new();
        for shard in self.shards.lock().values() {
            let shard = shard.try_lock().ok().filter(|shard| shard.commits.is_empty())?;
            regions.extend(shard.region.clone());
        }
        Some(regions)
    }

    /// The oracle's stamp, which it advances if nothing else has for a while.
    async fn keep_time(&self, idle: &mut Idle) -> Result<Stamp, SourceError> {
        let env = self.source.env();
        let interval = self.options.heartbeat_interval;
        let stamp = match idle.oracle.is_some_and(|(_, since)| env.now() - since < interval) {
            true => self.source.read_oracle().await?.0,
            false => self.source.take_stamp().await?,
        };
        idle.oracle = idle.oracle.filter(|(ts, _)| *ts == stamp.ts).or(Some((stamp.ts, env.now())));
        Ok(stamp)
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
        self.check_fence().await?;
        let catalog = source.catalog_at(self.keep_time(idle).await?).await?;
        let (floor, slots) = source.raise_floor(&catalog).await?;
        if std::mem::replace(&mut *self.floor.lock(), floor) < floor {
            env.probe(FLOOR_RAISED);
        }
        // While this process or the meta store was stopped, the consumers probably were too.
        let round_max = self.options.upkeep_interval + source.0.keys.deadline;
        let round = idle.looked_at.replace(env.now()).map(|last| round_max.min(env.now() - last));
        idle.slots.retain(|name, (seen, _)| slots.get(name) == Some(seen));
        idle.slots.values_mut().for_each(|(_, watched)| *watched += round.unwrap_or_default());
        for (name, seen) in slots {
            let (_, watched) = *idle.slots.entry(name.clone()).or_insert((seen, Duration::ZERO));
            if watched > self.options.slot_ttl && source.expire_slot(&name, seen).await? {
                tracing::warn!("slot {name} has been idle too long, and is removed");
                env.probe(SLOT_EXPIRED);
            }
        }
        Ok(catalog)
    }

    async fn trim(&self, table: TableId, catalog: &Catalog) -> Result<(), SourceError> {
        let mut shard = self.turn(table).await;
        let (id, floor) = (RegionId(table.0), *self.floor.lock());
        if catalog.is_gone(table, floor) {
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
