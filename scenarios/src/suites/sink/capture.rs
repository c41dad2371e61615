//! A capture's process: a sink with the tables placed on it, and an owner. Both captures act as the
//! owner all the time, which is the worst that a former owner can do.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};

use crashlab_core::sink::{Sink, SinkOwner, TableWriter};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::plan::Settings;
use super::{Placement, State};
use crate::checkers::unexplained;
use crate::excuses::{Call, excuse_sink_error};
use crate::models::{START, at};
use crate::prelude::*;

/// How long a table goes on after it has been started elsewhere.
const ZOMBIE_LIFE: Duration = Duration::from_millis(30);
/// How long the owner waits after a failure.
const OWNER_RETRY: Duration = Duration::from_millis(20);

/// One write in this many is given up, and its caller carelessly resolves the table past it.
const WRITES_PER_ABANDONED: u64 = 200;

#[derive(Clone)]
pub struct SinkProcess {
    pub node: u8,
    pub store: SimStore,
    pub settings: Settings,
    pub shared: SharedState<State>,
}

impl SinkProcess {
    pub async fn run_process(self, env: SimEnv) -> Verdict {
        let env = &env;
        let sink = Sink::start(
            None,
            env.clone().into(),
            self.store.client(env),
            self.settings.options_on(env),
        )
        .map_err(unexplained)?;
        let restarts = |state: &State| state.restarts.get(&self.node).copied();
        let before = restarts(&self.shared.lock());
        tokio::select! {
            result = self.own(env) => result?,
            result = self.run_tables(env, &sink) => result?,
            () = self.shared.until(|state| (restarts(state) != before).then_some(())) => {}
        }
        sink.close().await;
        Ok(())
    }

    fn excuse(&self, env: &SimEnv, error: &SinkError) -> Verdict {
        excuse_sink_error(
            &Call::reported(env, self.settings.options().retry_policy.deadline),
            error,
        )
    }

    /// Returns when the sink is dead and its tables have stopped.
    async fn run_tables(&self, env: &SimEnv, sink: &Sink) -> Verdict {
        let (mut started, mut running) = (BTreeSet::new(), FuturesUnordered::new());
        let error = loop {
            let is_new = |(table, p): &(&TableId, &Placement)| {
                p.node == self.node && !started.contains(&(**table, p.epoch))
            };
            let (table, placement) = tokio::select! {
                new = self.shared.until(|state| state.placements.iter().find(is_new).map(|(t, p)| (*t, *p))) => new,
                Some(()) = running.next() => continue,
                error = sink.died() => break error,
            };
            started.insert((table, placement.epoch));
            running.push(self.run_table(env, sink, table, placement));
        };
        env.world().note(format_args!("the sink is dead: {error}"));
        self.excuse(env, &error)?;
        running.collect::<()>().await;
        Ok(())
    }

    async fn run_table(
        &self,
        env: &SimEnv,
        sink: &Sink,
        table: TableId,
        Placement { epoch, checkpoint, .. }: Placement,
    ) {
        let world = env.world();
        let note = |text: String| world.note_about(format_args!("table {table}"), text);
        note(format!("table {table} starts from {}", at(checkpoint)));
        let (writer, control) = sink.add_table(table, checkpoint);
        let stopping = Arc::new(AtomicBool::new(false));
        let report = async {
            let mut reported = checkpoint;
            while let Ok(checkpoint) = control.checkpoint_past(reported).await {
                self.report(world, table, epoch, checkpoint);
                reported = checkpoint;
            }
            pending().await
        };
        let leave = async {
            let replaced = |state: &State| match state.placements.get(&table)? {
                now if now.epoch != epoch => Some(true),
                now => now.leaving_for.map(|_| false),
            };
            tokio::select! {
                replaced = self.shared.until(replaced) => if replaced { env.sleep(ZOMBIE_LIFE).await },
                _ = sink.died() => {}
            }
            let _leaving = self.shared.lock().leaving.clone();
            stopping.store(true, Ordering::Relaxed);
            note(format!("table {table} is stopping"));
            control.stop().await
        };
        // Rows keep coming while the table stops.
        let last = tokio::select! {
            last = leave => last,
            last = report => last,
            last = self.feed(env, writer, (table, epoch), checkpoint, &stopping) => last,
        };
        note(format!("table {table} has stopped at {}", at(last)));
        self.report(world, table, epoch, last);
        self.shared.update(|state| {
            if let Some(Placement { leaving_for: Some(node), checkpoint, .. }) =
                state.placements.get(&table).filter(|p| p.epoch == epoch).copied()
            {
                state.place(table, node, checkpoint);
            }
        });
    }

    /// Writes the table's commits after `sent` as they come. It never returns.
    async fn feed(
        &self,
        env: &SimEnv,
        mut writer: TableWriter,
        (table, epoch): (TableId, u64),
        mut sent: Ts,
        stopping: &Arc<AtomicBool>,
    ) -> Ts {
        loop {
            let due = |state: &State| {
                let barrier = Some(state.barrier()).filter(|barrier| *barrier > sent)?;
                Some((barrier, state.source.commits(table, sent, barrier).next().cloned()))
            };
            let (barrier, next) = self.shared.until(due).await;
            sent = next.as_ref().map_or(barrier, |committed| committed.txn.commit_ts);
            if let Some(committed) = next {
                let (shared, own_world, is_stopping) =
                    (self.shared.clone(), env.world().clone(), stopping.clone());
                let has_rows = !committed.changed.is_empty();
                let callback = move || {
                    shared.lock().transactions_done += 1;
                    if has_rows && !is_stopping.load(Ordering::Relaxed) {
                        shared.lock().claim(&own_world, "an acknowledgement", table, sent);
                    }
                };
                let write = writer.write(committed.txn, callback);
                if !env.world().is_healed() && env.random().is_multiple_of(WRITES_PER_ABANDONED) {
                    stopping.store(true, Ordering::Relaxed);
                    drop(write);
                    writer.resolve(sent);
                    self.start_again(env, table, epoch).await;
                    return pending().await;
                }
                if let Err(error) = write.await {
                    self.excuse(env, &error)
                        .unwrap_or_else(|violation| env.world().fail(violation));
                    return pending().await;
                }
            }
            writer.resolve(sent);
        }
    }

    /// Has a table start again on this node, unless it is on its way elsewhere.
    async fn start_again(&self, env: &SimEnv, table: TableId, epoch: u64) {
        env.world().note_about(format_args!("table {table}"), "a write to the sink is given up");
        env.sleep(ZOMBIE_LIFE).await;
        self.shared.update(|state| {
            if let Some(placement) = state.placements.get_mut(&table).filter(|it| it.epoch == epoch)
            {
                placement.leaving_for.get_or_insert(self.node);
            }
        });
    }

    fn report(&self, world: &World, table: TableId, epoch: u64, checkpoint: Ts) {
        let millis = checkpoint.millis() - START.millis();
        world.publish(format_args!("table {table} checkpoint"), millis);
        self.shared.update(|state| {
            state.claim(world, "a table's checkpoint", table, checkpoint);
            if let Some(placement) =
                state.placements.get_mut(&table).filter(|placement| placement.epoch == epoch)
            {
                placement.checkpoint = checkpoint;
            }
            let checkpoints = state.placements.values().map(|placement| placement.checkpoint);
            state.checkpoint = checkpoints.min().unwrap_or(START);
        });
    }

    /// Returns only with a violation.
    async fn own(&self, env: &SimEnv) -> Verdict {
        let mut owner =
            SinkOwner::new(env.clone().into(), self.store.client(env), self.settings.options())
                .map_err(unexplained)?;
        let mut written = Ts(0);
        loop {
            let work = |state: &State| {
                let next = state.source.ddls.get(state.ddls_done);
                let ddl = next.filter(|ddl| ddl.commit_ts() <= state.checkpoint);
                (ddl.is_some() || state.checkpoint > written)
                    .then(|| (state.checkpoint, state.ddls_done, ddl.cloned()))
            };
            let (checkpoint, index, ddl) = self.shared.until(work).await;
            let step = async {
                owner.write_checkpoint(checkpoint).await?;
                if let Some(ddl) = ddl {
                    owner.write_ddl(&ddl).await?;
                    self.shared.update(|state| state.ddls_done = state.ddls_done.max(index + 1));
                }
                Ok::<_, SinkError>(())
            };
            match step.await {
                Ok(()) => written = checkpoint,
                Err(error) => {
                    self.excuse(env, &error)?;
                    env.sleep(OWNER_RETRY).await;
                }
            }
        }
    }
}
