//! The broker provider: the regions of any number of nodes in one topic of one partition.
//!
//! An entry's id is the offset of its last part. A writer reads its own records back before it
//! acknowledges them. That shows which copy of a repeated produce counts, and that nobody has opened
//! the region since.

mod distributor;
mod format;
mod ledger;
mod topic;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use crashlab_env::shared_log::{PRODUCE_SIZE_MAX, SharedLog};
use crashlab_env::{DynEnv, ObjectKey, ObjectStore, Probe};

pub use topic::PRUNE_BY_UNSAVED_MARK;

use super::{
    Entries, Entry, History, LogStore, OLD_WRITER_NOT_FENCED, Provider, ScanFrom, WalError,
};
use crate::boxed;
use crate::store::{RetryPolicy, RetryingStore};
use crate::{EntryId, RegionId};
use format::{PART_OVERHEAD, Part, Record};
use ledger::Stream;
use topic::{Claim, Topic};

const UNCONFIRMED: Probe = Probe::new("broker-produced-unconfirmed");
const FENCED: Probe = Probe::new("broker-writer-fenced");

/// The probes of this provider.
pub const PROBES: &[Probe] = &[
    FENCED,
    UNCONFIRMED,
    distributor::REASSEMBLED,
    distributor::SHARED_PASS,
    topic::OVERTAKEN,
    topic::PART_DROPPED,
    topic::PRUNED,
    topic::SNAPSHOT_SAVED,
];

const PART_SIZE_MAX: usize = PRODUCE_SIZE_MAX - PART_OVERHEAD;

/// The settings of a [`BrokerLog`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BrokerOptions {
    /// A larger payload goes in several parts. From 1 byte to the default, 1 MiB less 256 bytes.
    /// It is lowered to what the topic takes.
    pub part_size: usize,
    /// About how much one fetch reads. 1 MiB by default.
    pub fetch_size: usize,
    /// The topic is pruned once this many records can go. 10,000 by default.
    pub prune_records: u64,
    /// A region whose oldest entry is this many records behind is asked to flush. A million by
    /// default.
    pub records_limit: u64,
    /// For each call to the broker or the object store.
    pub retry_policy: RetryPolicy,
}

impl Default for BrokerOptions {
    fn default() -> Self {
        Self {
            part_size: PART_SIZE_MAX,
            fetch_size: 1 << 20,
            prune_records: 10_000,
            records_limit: 1_000_000,
            retry_policy: RetryPolicy::default(),
        }
    }
}

/// A log in a topic whose retention is unlimited. An append is durable when it returns, and is not
/// atomic across regions. A region takes appends once it has been started or claimed here.
pub struct BrokerLog(Arc<Topic>);

impl fmt::Debug for BrokerLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BrokerLog").field(&self.0.snapshot).finish()
    }
}

impl BrokerLog {
    /// Opens or creates the log in a topic. How far that has been pruned is kept in `store` under
    /// the key `snapshot`, which every node of the topic must be given.
    #[boxed]
    pub async fn open(
        env: DynEnv,
        log: Arc<dyn SharedLog>,
        store: Arc<dyn ObjectStore>,
        snapshot: &str,
        mut options: BrokerOptions,
    ) -> Result<Self, WalError> {
        if !(1..=PART_SIZE_MAX).contains(&options.part_size) {
            return Err(WalError::Options("part_size must be from 1 to 1048320"));
        }
        options.part_size = match log.produce_size_max().saturating_sub(PART_OVERHEAD) {
            0 => return Err(WalError::Options("the topic's limit on a produce leaves no room")),
            room => room.min(options.part_size),
        };
        let (store, snapshot) = (
            RetryingStore::new(env.clone(), store, options.retry_policy),
            ObjectKey::new(snapshot)?,
        );
        let (ledger, claims, reading, pruned, wants_pruning) = Default::default();
        let topic = Topic {
            env,
            options,
            log,
            store,
            snapshot,
            ledger,
            claims,
            reading,
            pruned,
            wants_pruning,
        };
        topic.start().await?;
        Ok(Self(Arc::new(topic)))
    }

    /// Produces records, and reads on past them.
    async fn say(&self, records: Vec<Record>) -> Result<(), WalError> {
        match self.0.produce(records.into_iter()).await?.last() {
            Some(last) => self.0.catch_up(*last).await,
            None => Ok(()),
        }
    }

    /// An epoch of the region in which this node has yet to append, and which it has read up to.
    async fn claim(&self, region: RegionId) -> Result<u64, WalError> {
        let unused = || self.0.claims.lock().get(&region).copied().filter(|c| c.sequence == 0);
        if unused().is_none() {
            self.claim_regions(&[region]).await?;
        }
        let epoch = unused().ok_or(WalError::Fenced(region))?.epoch;
        self.0.catch_up(epoch).await.map(|()| epoch)
    }
}

#[async_trait]
impl LogStore for BrokerLog {
    fn provider(&self) -> Provider {
        Provider::Broker
    }

    async fn append_batch(
        &self,
        entries: Vec<Entry>,
    ) -> Result<BTreeMap<RegionId, EntryId>, WalError> {
        let Topic { env, options, claims, ledger, .. } = &*self.0;
        // Each region's last entry, and where its last part is among the records.
        let (mut records, mut newest) = (Vec::new(), BTreeMap::new());
        for Entry { region, mut payload, .. } in entries {
            let claim = claims.lock().get_mut(&region).map(|claim| {
                claim.sequence += 1;
                *claim
            });
            let claim @ Claim { epoch, sequence } = claim.ok_or(WalError::Fenced(region))?;
            let parts = payload.len().div_ceil(options.part_size).max(1) as u32;
            for index in 0..parts {
                let (payload, last) =
                    (payload.split_to(options.part_size.min(payload.len())), index + 1 == parts);
                records.push(Record::Part(region, Part { epoch, sequence, index, last, payload }));
            }
            newest.insert(region, (claim, records.len() - 1));
        }
        let offsets = self.0.produce(records.into_iter()).await?;
        let Some(last) = offsets.last() else { return Ok(BTreeMap::new()) };
        env.probe(UNCONFIRMED);
        self.0.catch_up(*last).await?;

        let confirm = |(region, (claim, at)): (RegionId, (Claim, usize))| {
            let is_ours =
                |s: &&Stream| (s.epoch, s.sequence, s.run) == (claim.epoch, claim.sequence, 0);
            let id = ledger.lock().streams.get(&region).filter(is_ours).map(Stream::last);
            match id.or(env.planted(OLD_WRITER_NOT_FENCED).then_some(EntryId(offsets[at]))) {
                Some(id) => Ok((region, id)),
                None => {
                    env.probe(FENCED);
                    Err(WalError::Fenced(region))
                }
            }
        };
        newest.into_iter().map(confirm).collect()
    }

    async fn scan(&self, region: RegionId, from: ScanFrom) -> Result<Entries, WalError> {
        self.scan_regions(&[(region, from)]).await.pop().unwrap_or(Err(WalError::Closed))
    }

    async fn scan_regions(
        &self,
        starts: &[(RegionId, ScanFrom)],
    ) -> Vec<Result<Entries, WalError>> {
        distributor::distribute(&self.0, starts)
    }

    async fn last_id(&self, region: RegionId) -> Result<EntryId, WalError> {
        Ok(self.0.ledger.lock().streams.get(&region).map(Stream::last).unwrap_or_default())
    }

    async fn obsolete(&self, region: RegionId, id: EntryId) -> Result<(), WalError> {
        if self.0.ledger.lock().streams.get(&region).is_some_and(|stream| stream.mark < id) {
            self.say(vec![Record::Mark(region, id)]).await?;
            self.0.prune().await?;
        }
        Ok(())
    }

    async fn obsolete_all(&self, region: RegionId) -> Result<(), WalError> {
        let epoch = self.claim(region).await?;
        self.0.claims.lock().remove(&region);
        // The mark counts even if a late copy of the claim has begun yet another epoch. Neither
        // record can touch what a successor writes, however late it lands.
        let last = self.0.ledger.lock().streams.get(&region).and_then(|s| s.last_before(epoch));
        let mark = last.map(|last| Record::Mark(region, last));
        self.say(mark.into_iter().chain([Record::Forget(region, epoch)]).collect()).await?;
        self.0.prune().await
    }

    async fn delete_namespace(&self, _: RegionId) -> Result<(), WalError> {
        Ok(())
    }

    async fn wait_durable(&self, _: RegionId, _: EntryId) -> Result<(), WalError> {
        Ok(())
    }

    async fn claim_regions(&self, regions: &[RegionId]) -> Result<(), WalError> {
        let epochs = self.0.produce(regions.iter().copied().map(Record::Open)).await?;
        let claims = epochs.into_iter().map(|epoch| Claim { epoch, sequence: 0 });
        self.0.claims.lock().extend(regions.iter().copied().zip(claims));
        Ok(())
    }

    async fn start_region_history(&self, region: RegionId) -> Result<History, WalError> {
        // It deletes nothing, since another node may have created the region by now.
        self.0.claims.lock().remove(&region);
        self.claim(region).await?;
        let watermark = self.last_id(region).await?;
        Ok(History { store: self.0.ledger.lock().store, watermark })
    }

    async fn check_region_history(
        &self,
        region: RegionId,
        history: History,
    ) -> Result<(), WalError> {
        let claimed = self.0.claims.lock().get(&region).map(|claim| claim.epoch);
        let ledger = self.0.ledger.lock();
        let last = match claimed {
            Some(epoch) if epoch < ledger.next => ledger.streams.get(&region).map(Stream::last),
            // Until the topic has been read, the claim is all that is known of its end.
            _ => claimed.map(EntryId),
        };
        history.check(region, ledger.store, last.unwrap_or(EntryId::MAX))
    }

    fn regions_to_flush(&self) -> Vec<RegionId> {
        let ledger = self.0.ledger.lock();
        let lags = |stream: &Stream| {
            stream
                .places
                .front()
                .is_some_and(|oldest| ledger.next - oldest.offset > self.0.options.records_limit)
        };
        ledger
            .streams
            .iter()
            .filter(|(_, stream)| lags(stream))
            .map(|(region, _)| *region)
            .collect()
    }
}
