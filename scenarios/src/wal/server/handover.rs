//! A node that has been replaced, and does not know it.

use std::time::Duration;

use crashlab_core::RegionId;
use crashlab_core::wal::Provider;
use crashlab_env::Env;
use crashlab_sim::Violation;
use futures_util::future::join_all;
use tokio::sync::{Notify, OwnedMutexGuard};

use super::{Handle, Server};
use crate::wal::checks::log;
use crate::wal::model::Existence;
use crate::wal::plan::Row;

type Turns = Vec<OwnedMutexGuard<Option<Handle>>>;

impl Server {
    /// Waits for every open and drop in progress, and lets no other begin.
    pub(super) async fn all_turns(&self) -> Turns {
        let (mut turns, mut taken) = (Vec::new(), Vec::new());
        while let Some(id) = { self.handles.lock().keys().copied().find(|id| !taken.contains(id)) }
        {
            turns.push(self.turn(id).await);
            taken.push(id);
        }
        turns
    }

    /// Lets the other node start, and goes on writing to the regions that it had open.
    pub(super) async fn linger(&self, turns: Turns, writes: u8, handed_over: &Notify) {
        // The workload's tasks end first, so that no result of theirs is judged after this.
        self.env.sleep(Duration::from_micros(10)).await;
        let logged = |region: &&Handle| self.judge.settings.provider(region.id()) != Provider::Noop;
        let regions = turns.iter().filter_map(|turn| turn.as_ref()).filter(logged);
        let writers: Vec<_> = regions
            .map(|region| self.write_on(region, self.settlings(region.id()), writes))
            .collect();
        handed_over.notify_one();
        for verdict in join_all(writers).await {
            verdict.unwrap_or_else(|violation| self.env.world().fail(violation));
        }
        // Its log's own tasks go on too.
        std::future::pending().await
    }

    fn settlings(&self, id: RegionId) -> Option<u64> {
        self.judge.model.lock().settlings.get(&id).copied()
    }

    /// Any error ends it. Only what it is promised matters.
    async fn write_on(
        &self,
        region: &Handle,
        settled: Option<u64>,
        writes: u8,
    ) -> Result<(), Violation> {
        let id = region.id();
        for turn in 0..writes {
            self.env.sleep(Duration::from_micros(self.env.random() % 12_000)).await;
            let (ticket, write) =
                self.begin_write(&[id], &[Row { key: turn, size: 20, delete: false }]);
            let Ok(entry) = self.regions.write(region, write.to_vec()).await else { break };
            if self.settlings(id) == settled {
                self.with_model(id, |model| {
                    model.unknown.remove(&ticket);
                    log::check_new_id(id, model, entry).map(|()| model.entries.insert(entry, write))
                })?;
            }
            if self.judge.settings.acks_early() && region.wait_durable(entry).await.is_err() {
                break;
            }
            self.env
                .world()
                .note(format_args!("region {id} acknowledges entry {entry} on its former node"));
            match self.settlings(id) {
                now if now == settled => self.with_model(id, |model| model.promise(entry)),
                // After more than one, the region may have been dropped.
                now if now == settled.map(|count| count + 1)
                    && self.with_model(id, |model| model.existence == Existence::Present) =>
                {
                    self.with_model(id, |model| log::check_late_promise(id, model, entry))?;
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
