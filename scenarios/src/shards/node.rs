//! A data node's process. Each of its errors must be one that a fault explains.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crashlab_core::binlog::{DataNode, NodeOptions, SourceError};
use crashlab_core::region::RegionError;
use crashlab_core::wal::WalError;
use crashlab_env::Env;
use crashlab_sim::SimEnv;

use super::{CRASH_DURING_RECOVERY, Harm, Shape, Shards, data_node, node_id};
use crate::damage::{Explained, explain, watching_for_rot};
use crate::invariants::{SLOT_SAFE, unexplained};
use crate::storage::{Tuning, is_outage, is_takeover};
use crate::tail_rot::{record_end, rotten_tail};

impl Shards {
    pub(super) async fn supervise(self, number: u8) {
        let node = self.world.node(&data_node(number));
        loop {
            let recovering = Arc::new(AtomicBool::new(false));
            let live = |env: SimEnv| {
                let (shards, recovering) = (self.clone(), recovering.clone());
                async move {
                    let (Ok(error) | Err(error)) = shards.live(&env, number, &recovering).await;
                    shards.judge(&env, &error);
                }
            };
            if node.run(live).await.is_err() && recovering.load(Ordering::Relaxed) {
                self.world.env().probe(CRASH_DURING_RECOVERY);
            }
            self.world.sleep(Duration::from_millis(20)).await;
        }
    }

    /// Gives what ended the process, whether before or after it began to serve.
    async fn live(
        &self,
        env: &SimEnv,
        number: u8,
        recovering: &AtomicBool,
    ) -> Result<SourceError, SourceError> {
        let (Shape { provider, early_ack, tiny_log, .. }, mut options) =
            (self.shape, NodeOptions::default());
        let mut tuning = Tuning { provider, early_ack, ..Tuning::default() };
        if tiny_log {
            (tuning.segment_size, tuning.size_limit, options.memtable_size) = (512, 0, 600);
        }
        options.address = format!("{}:0", data_node(number));
        (options.upkeep_interval, options.slot_ttl) = (Duration::from_millis(400), self.slot_ttl());

        recovering.store(!env.disk().files().is_empty(), Ordering::Relaxed);
        let look = || {
            if rotten_tail(env.disk()).is_some_and(|entries| !entries.is_empty()) {
                self.excuse(Harm::TailLost, "rot took the tail of a data node's log");
            }
        };
        let storage = &self.storage[usize::from(number) - 1];
        let log = watching_for_rot(env.disk(), look, storage.open_log(env, &tuning)).await;
        let (log, home) = (log.map_err(RegionError::Wal)?, storage.home(env, &tuning));
        recovering.store(false, Ordering::Relaxed);
        let (shards, own) = (self.clone(), env.clone());
        let report = move |error: &SourceError| shards.judge(&own, error);
        let node =
            DataNode::open(self.source(env), node_id(number), log, home, options, report).await;
        Ok(node?.serve().await)
    }

    fn judge(&self, env: &SimEnv, error: &SourceError) {
        use {RegionError as Region, WalError as Wal};
        self.world.note(format_args!("the data node meets an error: {error}"));
        let explained = match error {
            SourceError::Region(
                Region::File(cause) | Region::Wal(Wal::File(cause) | Wal::Stopped(cause)),
            ) => explain(env.disk(), "", cause, record_end),
            SourceError::Region(
                Region::Closed(_) | Region::NeedsReopen(_) | Region::Wal(Wal::Closed),
            ) => Some(Explained::Passing),
            SourceError::Region(Region::Wal(Wal::Trimmed { .. })) => {
                return self
                    .world
                    .fail(SLOT_SAFE.broken(format!("a record above the floor is gone: {error}")));
            }
            SourceError::Region(error) => {
                (is_outage(error) || is_takeover(error)).then_some(Explained::Passing)
            }
            other => other.is_outage().then_some(Explained::Passing),
        };
        match explained {
            Some(Explained::Passing) => {}
            Some(Explained::Damaged) => self.excuse(Harm::Refusal, error),
            None => self.world.fail(unexplained(error)),
        }
    }
}
