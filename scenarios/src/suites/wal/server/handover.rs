//! A node that has been replaced, and does not know it.

use futures_util::future::join_all;
use tokio::sync::{Notify, OwnedMutexGuard};

use super::{Handle, Server};
use crate::checkers::acked_durable;
use crate::models::Existence;
use crate::prelude::*;
use crate::suites::wal::plan::RowWrite;

type Turns = Vec<OwnedMutexGuard<Option<Handle>>>;

impl Server {
    /// Waits for every open and drop in progress, and lets no other begin.
    pub async fn all_turns(&self) -> Turns {
        let (mut turns, mut taken) = (Vec::new(), Vec::new());
        while let Some(id) = { self.handles.lock().keys().copied().find(|id| !taken.contains(id)) }
        {
            turns.push(self.turn(id).await);
            taken.push(id);
        }
        turns
    }

    /// Lets the other node start, and goes on writing to the regions that it had open.
    pub async fn serve_as_former(&self, turns: Turns, writes: u8, handed_over: &Notify) {
        // The workload's tasks end first, so that no result of theirs is checked after this.
        self.env.sleep(Duration::from_micros(10)).await;
        let logged = |region: &&Handle| self.context.is_logged(region.id());
        let regions = turns.iter().filter_map(|turn| turn.as_ref()).filter(logged);
        let writers: Vec<_> =
            regions.map(|region| self.write_on(region, self.epochs(region.id()), writes)).collect();
        handed_over.notify_one();
        for verdict in join_all(writers).await {
            verdict.unwrap_or_else(|violation| self.env.world().fail(violation));
        }
        // The process stays alive, so that its log's background tasks go on too.
        std::future::pending().await
    }

    fn epochs(&self, id: RegionId) -> Option<u64> {
        self.context.model.lock().epochs.get(&id).copied()
    }

    /// Writes until the first error. Only the promises that this node still gets are checked.
    async fn write_on(&self, region: &Handle, settled: Option<u64>, writes: u8) -> Verdict {
        let id = region.id();
        for turn in 0..writes {
            self.env.sleep(Duration::from_micros(self.env.random() % 12_000)).await;
            let (write_id, write) =
                self.begin_write(&[id], &[RowWrite { key: turn, size: 20, delete: false }]);
            let Ok(entry) = self.regions.write(region, write.to_vec()).await else { break };
            if self.epochs(id) == settled {
                self.with_model(id, |model| model.unknown.remove(&write_id));
                self.acknowledged(id, entry, &write)?;
            }
            if self.context.settings.acks_early() && region.wait_durable(entry).await.is_err() {
                break;
            }
            self.env.world().note_about(
                format_args!("region {id}"),
                format_args!("region {id} acknowledges entry {entry} on its former node"),
            );
            match self.epochs(id) {
                now if now == settled => self.with_model(id, |model| model.promise(entry)),
                // After more than one new epoch, the region may have been dropped.
                now if now == settled.map(|count| count + 1)
                    && self.with_model(id, |model| model.existence == Existence::Present) =>
                {
                    self.with_model(id, |model| {
                        acked_durable::check_late_promise(id, model, entry)
                    })?;
                }
                _ => break,
            }
            if turn % 3 == 2 && region.flush().await.is_err() {
                break;
            }
        }
        Ok(())
    }
}
