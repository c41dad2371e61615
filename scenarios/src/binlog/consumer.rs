//! A consumer's process. It reads one table through a slot, makes the records durable some batches
//! at a time, and then confirms them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use crashlab_core::TableId;
use crashlab_core::binlog::{Mode, Reader, ReaderOptions, SlotName, Source, SourceError, Start};
use crashlab_env::Env;
use crashlab_sim::{SimEnv, Violation, World};

use super::plan::Settings;
use super::{State, Wish, check, consumer_name};
use crate::board::Board;
use crate::invariants::{SLOT_SAFE, unexplained};
use crate::shards::Shards;

#[derive(Clone)]
pub(super) struct Consumer {
    pub(super) number: u8,
    pub(super) settings: Settings,
    pub(super) shards: Shards,
    pub(super) board: Board<State>,
}

enum Trouble {
    Source(SourceError),
    Broken(Violation),
}

impl From<SourceError> for Trouble {
    fn from(error: SourceError) -> Self {
        Self::Source(error)
    }
}

impl Consumer {
    pub(super) async fn supervise(self, world: World) {
        let node = world.node(&consumer_name(self.number));
        loop {
            if let Ok(violation) = node.run(|env| self.clone().live(env)).await {
                return world.fail(violation);
            }
        }
    }

    async fn live(self, env: SimEnv) -> Violation {
        let (source, mut options) = (self.shards.source(&env), self.settings.reader());
        let wished =
            |state: &State| state.wishes.get(&self.number).filter(|w| !w.suspended).cloned();
        loop {
            let wish = self.board.until(wished).await;
            let Err(trouble) = tokio::select! {
                biased;
                () = self.board.until(|state| (wished(state).as_ref() != Some(&wish)).then_some(())) => continue,
                result = self.follow(&env, &source, &wish, &options) => result,
            };
            let error = match trouble {
                Trouble::Broken(violation) => return violation,
                Trouble::Source(error) => error,
            };
            env.world().note(format_args!("the reader fails: {error}"));
            self.board.lock().errors.insert(self.number, error.to_string());
            let has_slot = self.shards.model.lock().slots.contains_key(&wish.slot);
            match error {
                SourceError::TooFewTasks { nodes, .. } => options.mode = Mode::Parallel(nodes),
                SourceError::NoSlot(_) | SourceError::NotRetained { .. } if !has_slot => {
                    self.board.update(|state| state.renew(self.number, &wish));
                }
                // A former reader's confirmation has landed late. The floor is checked against the slot.
                SourceError::NotRetained { after, .. }
                    if after < self.shards.model.lock().floor => {}
                SourceError::NotRetained { .. } => {
                    return SLOT_SAFE.broken(format!("slot {} exists, and yet {error}", wish.slot));
                }
                SourceError::Redistributed(_) => {}
                _ if error.is_outage() => env.sleep(Duration::from_millis(50)).await,
                _ => return unexplained(error),
            }
        }
    }

    /// Drops the slots that it has given up, and registers the one that it wishes for.
    async fn subscribe(
        &self,
        source: &Source<SimEnv>,
        wish: &Wish,
    ) -> Result<TableId, SourceError> {
        let ours = format!("{}-", consumer_name(self.number));
        let slots: Vec<String> = self.shards.model.lock().slots.keys().cloned().collect();
        for former in slots.iter().filter(|name| name.starts_with(&ours) && **name != wish.slot) {
            source.drop_slot(&SlotName::new(former)?).await?;
        }
        let name = SlotName::new(&wish.slot)?;
        if !self.board.lock().downstreams.contains_key(&wish.slot) {
            let start = wish.from_floor.then(|| self.shards.model.lock().floor);
            match source.register_slot(&name, Some(wish.table), start).await {
                // An earlier try has landed.
                Ok(_) | Err(SourceError::Refused(_)) => {}
                Err(error) => return Err(error),
            }
            self.board.lock().downstreams.entry(wish.slot.clone()).or_default();
        }
        Ok(wish.table)
    }

    async fn follow(
        &self,
        env: &SimEnv,
        source: &Source<SimEnv>,
        wish: &Wish,
        options: &ReaderOptions,
    ) -> Result<Infallible, Trouble> {
        let (table, Settings { selective, specified, flush_batches, write_ms, .. }) =
            (self.subscribe(source, wish).await?, &self.settings);
        let stored = self.board.lock().downstreams.get(&wish.slot).map(|d| d.positions.clone());
        let positions = stored.filter(|_| *specified).unwrap_or_default();
        let start = Start::Slot(SlotName::new(&wish.slot)?, positions);
        let mut reader = Reader::start(source.clone(), table, start, options.clone()).await?;
        let nodes: Vec<u64> = reader.positions().keys().map(|node| node.0).collect();
        env.world().note(format_args!("a reader of table {table} starts on data nodes {nodes:?}"));
        loop {
            let mut volatile = Vec::new();
            for _ in 0..(*flush_batches).max(1) {
                let before: BTreeMap<_, _> = reader.positions().clone();
                let batch = reader.next().await?;
                let context =
                    (table, before.get(&batch.node).copied().unwrap_or_default(), *selective);
                let changes = check::batch(&mut self.shards.model.lock(), context, batch);
                volatile.extend(changes.map_err(Trouble::Broken)?);
            }
            if !volatile.is_empty() {
                env.sleep(Duration::from_millis((*write_ms).into())).await;
            }
            {
                let (model, mut state) = (self.shards.model.lock(), self.board.lock());
                let downstream = state.downstreams.entry(wish.slot.clone()).or_default();
                downstream.changes.extend(volatile);
                for (node, ts) in reader.positions() {
                    let stored = downstream.positions.entry(*node).or_default();
                    *stored = (*stored).max(*ts);
                }
                downstream.complete = downstream.complete.max(reader.complete());
                let series = format_args!("consumer-{} complete", self.number);
                env.world().publish(series, model.ordinal(downstream.complete));
                check::covered(&model, &state.downstreams).map_err(Trouble::Broken)?;
            }
            reader.confirm(reader.positions()).await?;
        }
    }
}
