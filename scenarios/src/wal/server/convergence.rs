//! What must hold once faults have stopped.

use std::time::Duration;

use crashlab_core::RegionId;
use crashlab_core::wal::Provider;
use crashlab_env::Env;
use crashlab_sim::{Invariant, Violation};

use super::Server;
use crate::tail_rot::overflow;
use crate::wal::plan::Row;
use crate::wal::trouble::Trouble;

/// Far longer than one sync on a healthy disk of any latency that a plan may set.
const SYNC_SLACK: Duration = Duration::from_secs(2);

/// A shared log keeps its newest object, and whatever has landed late since it was pruned.
const SHARED_LENGTH_MAX: u64 = 2;

impl Server {
    /// Every region takes a write and a flush, and then the log needs only its active segment.
    pub(super) async fn converge(&self) -> Result<(), Trouble> {
        let world = self.env.world();
        world.waiting_for("each region to take a write and a flush");
        self.check_segment_sizes()?;
        let (mut sound, mut ids) = (Vec::new(), self.known_regions());
        let settings = &self.judge.settings;
        if settings.is_shared() && ids.iter().all(|id| settings.provider(*id) == Provider::Noop) {
            // A shared log is pruned by a flush, so there must be one.
            ids.push(RegionId(ids.last().map_or(0, |id| id.0) + 100));
        }
        for id in ids {
            match self.write(&[id], &[Row { key: 0, size: 8, delete: false }], false).await {
                Ok(_) => sound.push(id),
                Err(Trouble::Damaged(_)) => {}
                Err(trouble) => return Err(trouble),
            }
        }
        if self.judge.settings.acks_early() {
            // The background sync is a promise too.
            self.env.sleep(self.judge.settings.sync_interval() + SYNC_SLACK).await;
            for id in sound.iter().filter(|id| self.judge.settings.provider(**id) != Provider::Noop)
            {
                let mut model = self.judge.model.lock();
                let last = model.region(*id).last();
                model.region(*id).promise(last);
            }
            self.judge.promise();
        }
        for id in &sound {
            self.flush(*id, false).await?;
        }
        if self.judge.settings.is_shared() {
            self.env.sleep(SYNC_SLACK).await;
            let length = self.judge.storage.log_length();
            if length > SHARED_LENGTH_MAX {
                return Err(Trouble::Fault(format!(
                    "every region is flushed, and the log still has {length} parts"
                )));
            }
            self.drop_everything().await?;
        }
        self.close_log().await?;
        let files = self.env.disk().files();
        let segments = files.iter().filter(|(path, _)| path.ends_with(".log")).count();
        if segments > 1 && sound == self.known_regions() {
            let message =
                format!("every region is flushed, and the log still has {segments} segments");
            return Err(Invariant::CONVERGES.broken(message).into());
        }
        Ok(())
    }

    /// A log that does not rotate can never be collected.
    fn check_segment_sizes(&self) -> Result<(), Violation> {
        let (disk, limit) = (self.env.disk(), self.judge.settings.tuning().segment_size);
        for (path, _) in
            disk.files().iter().filter(|(path, len)| path.ends_with(".log") && *len > limit)
        {
            if let Some(end) = disk.inspect(path).and_then(|file| overflow(&file.sound, limit)) {
                let message =
                    format!("{path} has grown to {end} bytes, and a segment takes {limit}");
                return Err(Invariant::CONVERGES.broken(message));
            }
        }
        Ok(())
    }

    /// Dropped regions leave no data file in the object store.
    async fn drop_everything(&self) -> Result<(), Trouble> {
        for id in self.known_regions() {
            self.drop_in_turn(id, &mut *self.turn(id).await).await?;
        }
        match self.judge.storage.data_files().first() {
            Some(file) => {
                Err(Trouble::Fault(format!("every region is dropped, and {file} remains")))
            }
            None => Ok(()),
        }
    }
}
