//! The end of a run, once faults have stopped.

use super::{CallResult, Server};
use crate::checkers::{converges, no_phantom, recoverable};
use crate::excuses::{CallError, RIVAL};
use crate::fixtures::storage::Backend;
use crate::fixtures::{file_paths, longest_backoff};
use crate::prelude::*;
use crate::suites::wal::plan::RowWrite;

/// Far longer than one sync on a healthy disk of any latency that a plan may set.
const SYNC_SLACK: Duration = Duration::from_secs(2);

/// A shared log keeps its newest object, and whatever has landed late since it was pruned.
const SHARED_LENGTH_MAX: u64 = 2;
/// At rest a process has its main task and the log's.
const TASKS_AT_REST: usize = 2;

/// No workload uses this region.
const REWRITTEN: RegionId = RegionId(99);

impl Server {
    /// Every region that is not left idle takes a write and a flush, and then the log needs only its
    /// active segment.
    pub async fn converge(&self) -> CallResult {
        let (world, settings) = (self.env.world(), &self.context.settings);
        world.waiting_for("each region to take a write and a flush");
        self.await_late_errors().await;
        let sizes =
            self.context.configured.lock().iter().map(|s| s.tuning().local().segment_size).max();
        converges::check_segment_sizes(self.env.disk(), sizes.unwrap_or_default())?;
        if !settings.is_shared() && self.env.random().is_multiple_of(16) {
            match self.check_compaction().await {
                Ok(()) | Err(CallError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let (mut sound, mut ids) = (Vec::new(), self.known_regions());
        if settings.is_shared() {
            // A shared log is pruned by a flush, so there must be one.
            ids.extend(
                ids.iter()
                    .all(|id| !self.context.is_logged(*id))
                    .then(|| RegionId(ids.len() as u64 + 100)),
            );
        }
        // The last region that has a log is always written, so that the log moves on.
        let (mut idle, busy) =
            (Vec::new(), ids.iter().copied().rfind(|id| self.context.is_logged(*id)));
        for id in ids {
            let visit = async {
                if settings.leaves_idle && Some(id) < busy && self.is_flushed(id).await? {
                    idle.push(id);
                    return Ok(());
                }
                self.write(&[id], &[RowWrite { key: 0, size: 8, delete: false }], false)
                    .await
                    .map(drop)
            };
            match visit.await {
                Ok(()) => sound.push(id),
                Err(CallError::Damaged(_)) if !settings.is_shared() => {}
                Err(error) => return Err(error),
            }
        }
        if settings.acks_early() {
            self.await_background_sync(&sound).await;
        }
        self.check_due(&sound)?;
        for id in sound.iter().filter(|id| !idle.contains(id)) {
            self.flush(*id, false).await?;
        }
        if sound == self.known_regions() {
            self.check_due(&sound)?;
        }
        if settings.is_shared() {
            self.await_pruning().await?;
            self.check_at_rest().await?;
            self.drop_everything().await?;
        } else {
            self.check_at_rest().await?;
        }
        let may_miss = settings.region_options().accept_missing_history;
        no_phantom::check_histories_missed(self.regions.histories_missed(), may_miss)?;
        self.close_log().await?;
        // A broker's client holds nothing, so it never stops.
        if settings.tuning().provider != Backend::Broker {
            recoverable::check_stopped(self.log.stopped())?;
        }
        if sound == self.known_regions() {
            converges::check_collected(&file_paths(self.env.disk()), ".log", 1)?;
        }
        Ok(())
    }

    /// A region in which one key has been rewritten again and again must come down to one data file.
    async fn check_compaction(&self) -> CallResult {
        for _ in 0..4 {
            self.write(&[REWRITTEN], &[RowWrite { key: 0, size: 8, delete: false }], false).await?;
            self.flush(REWRITTEN, false).await?;
        }
        while self.compact(REWRITTEN, false).await? {}
        let mut files = file_paths(self.env.disk());
        files.retain(|path| path.contains(&format!("/{REWRITTEN}/")));
        Ok(converges::check_collected(&files, ".data", 1)?)
    }

    /// An abandoned call goes on in the background. A disk error from before the faults stopped may
    /// still be on its way there, to put the region in doubt, and a stall can hold it up.
    async fn await_late_errors(&self) {
        let process = self.begin_call().earlier(self.env.world().now() - self.log_use.started);
        let is_unsettled = |calls: &_| *calls > 0;
        let mut may_come = process.met_disk_error()
            && self.context.model.lock().unsettled_calls.values().any(is_unsettled);
        while may_come {
            let wait = self.begin_call();
            self.env.sleep(SYNC_SLACK).await;
            may_come = wait.struck(|fault| fault.kind == FaultKind::Stall);
        }
    }

    /// Opens a region, and says whether it certainly has nothing to flush.
    async fn is_flushed(&self, id: RegionId) -> CallResult<bool> {
        self.region(id).await?;
        let is_settled =
            self.context.model.lock().unsettled_calls.get(&id).is_none_or(|calls| *calls == 0);
        Ok(is_settled
            && self.with_model(id, |model| {
                model.unknown.is_empty() && model.last() <= model.watermark
            }))
    }

    fn check_due(&self, ids: &[RegionId]) -> Verdict {
        let due =
            BTreeSet::from_iter(self.regions.due_for_flush().iter().map(|region| region.id()));
        let limit = self.context.settings.region_options().memtable_size;
        let check = |id: &RegionId| {
            self.with_model(*id, |model| converges::check_due(*id, model, limit, due.contains(id)))
        };
        // After a call of unknown outcome, the model does not know what has been flushed.
        let unsettled = self.context.model.lock().unsettled_calls.clone();
        ids.iter()
            .filter(|id| unsettled.get(id).is_none_or(|calls| *calls == 0))
            .try_for_each(check)
    }

    /// The background sync is a promise too.
    async fn await_background_sync(&self, ids: &[RegionId]) {
        self.env.sleep(self.context.settings.sync_interval() + SYNC_SLACK).await;
        // An upload may still hang, and a rival may have fenced the log.
        if !self.context.settings.is_shared() {
            for id in ids.iter().filter(|id| self.context.is_logged(**id)) {
                self.with_model(*id, |model| model.promise(model.last()));
            }
            self.context.promise();
        }
    }

    async fn await_pruning(&self) -> CallResult {
        let (storage, tuning) = (&self.context.storage, self.context.settings.tuning());
        let unpruned =
            if tuning.provider == Backend::Broker { tuning.broker().prune_records - 1 } else { 0 };
        let (most, mut before) = (SHARED_LENGTH_MAX + unpruned, u64::MAX);
        loop {
            self.env.sleep(SYNC_SLACK + longest_backoff(tuning.retry_policy())).await;
            match storage.log_length() {
                length if length <= most => return Ok(()),
                length if length < before => before = length,
                length => return Err(self.leftover(format!("the log still has {length} parts"))),
            }
            self.step();
        }
    }

    async fn check_at_rest(&self) -> CallResult {
        let limits = RestLimits::default().tasks(TASKS_AT_REST).calls_per_second(0);
        let node = self.env.world().node(&self.env.node_name());
        self.env.sleep(self.context.settings.sync_interval() + SYNC_SLACK).await;
        match node.check_at_rest(SYNC_SLACK, limits).await {
            // A call that hung before faults stopped can still time out, and be tried again.
            Err(violation) => Err(self.unless_disturbed(violation)),
            Ok(()) => Ok(()),
        }
    }

    /// Dropped regions leave no data file in the object store.
    async fn drop_everything(&self) -> CallResult {
        for id in self.known_regions() {
            self.drop_in_turn(id, &mut *self.turn(id).await).await?;
        }
        match self.context.storage.data_files().first() {
            Some(file) => Err(self.leftover(format!("{file} remains of a dropped region"))),
            None => Ok(()),
        }
    }

    fn leftover(&self, what: String) -> CallError {
        self.unless_disturbed(converges::not_collected(what))
    }

    /// A process that has had a rival, or a hung call, may need a restart to clean up. No other may.
    fn unless_disturbed(&self, violation: Violation) -> CallError {
        let call = self.begin_call().earlier(self.env.world().now() - self.log_use.started);
        let rival = self.log_use.has_rival(&self.env).then_some(RIVAL);
        match call.accept(rival.or_else(|| call.hung_call()), &violation) {
            Ok(()) => CallError::Fault(violation.message),
            Err(_) => violation.into(),
        }
    }
}
