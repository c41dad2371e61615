//! The end of a run, once faults have stopped.

use super::{CallResult, Server};
use crate::checkers::converges;
use crate::excuses::CallError;
use crate::fixtures::file_paths;
use crate::prelude::*;
use crate::suites::wal::plan::RowWrite;

/// Far longer than one sync on a healthy disk of any latency that a plan may set.
const SYNC_SLACK: Duration = Duration::from_secs(2);

/// A shared log keeps its newest object, and whatever has landed late since it was pruned.
const SHARED_LENGTH_MAX: u64 = 2;

impl Server {
    /// Every region takes a write and a flush, and then the log needs only its active segment.
    pub async fn converge(&self) -> CallResult {
        let (world, settings) = (self.env.world(), &self.context.settings);
        world.waiting_for("each region to take a write and a flush");
        converges::check_segment_sizes(self.env.disk(), settings.tuning().segment_size)?;
        let (mut sound, mut ids) = (Vec::new(), self.known_regions());
        if settings.is_shared() && ids.iter().all(|id| !settings.is_logged(*id)) {
            // A shared log is pruned by a flush, so there must be one.
            ids.push(RegionId(ids.last().map_or(0, |id| id.0) + 100));
        }
        for id in ids {
            match self.write(&[id], &[RowWrite { key: 0, size: 8, delete: false }], false).await {
                Ok(_) => sound.push(id),
                Err(CallError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        if settings.acks_early() {
            // The background sync is a promise too.
            self.env.sleep(settings.sync_interval() + SYNC_SLACK).await;
            for id in sound.iter().filter(|id| settings.is_logged(**id)) {
                self.with_model(*id, |model| model.promise(model.last()));
            }
            self.context.promise();
        }
        for id in &sound {
            self.flush(*id, false).await?;
        }
        if settings.is_shared() {
            self.env.sleep(SYNC_SLACK).await;
            let length = self.context.storage.log_length();
            if length > SHARED_LENGTH_MAX {
                let why = format!("every region is flushed, and the log still has {length} parts");
                return Err(CallError::Fault(why));
            }
            self.drop_everything().await?;
        }
        self.close_log().await?;
        if sound == self.known_regions() {
            converges::check_collected(&file_paths(self.env.disk()), ".log", 1)?;
        }
        Ok(())
    }

    /// Dropped regions leave no data file in the object store.
    async fn drop_everything(&self) -> CallResult {
        for id in self.known_regions() {
            self.drop_in_turn(id, &mut *self.turn(id).await).await?;
        }
        match self.context.storage.data_files().first() {
            Some(file) => {
                Err(CallError::Fault(format!("every region is dropped, and {file} remains")))
            }
            None => Ok(()),
        }
    }
}
