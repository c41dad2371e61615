//! A capture's process: a sink with the tables placed on it, and an owner. Both captures act as the
//! owner all the time, which is the worst that a former owner can do.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crashlab_core::sink::{Sink, SinkError, SinkOptions, SinkOwner, TableWriter};
use crashlab_core::{TableId, Ts};
use crashlab_env::Env;
use crashlab_sim::{SimEnv, SimStore, Violation, World};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::{Placement, State, judge, unexplained};
use crate::board::Board;
use crate::source::{START, at};

/// How long a table goes on after it has been started elsewhere.
const ZOMBIE_LIFE: Duration = Duration::from_millis(30);

#[derive(Clone)]
pub(super) struct Capture {
    pub(super) node: u8,
    pub(super) store: SimStore,
    pub(super) options: SinkOptions,
    pub(super) board: Board<State>,
}

impl Capture {
    pub(super) async fn supervise(self, world: World) {
        let node = world.node(&format!("node-{}", self.node));
        loop {
            let capture = self.clone();
            if let Ok(Err(violation)) =
                node.run(|env| async move { capture.live(&env).await }).await
            {
                world.fail(violation);
            }
            world.sleep(Duration::from_millis(2)).await;
        }
    }

    async fn live(&self, env: &SimEnv) -> Result<(), Violation> {
        let sink = Sink::start(env.clone(), self.store.client(env), self.options.clone())
            .map_err(|e| unexplained(&e))?;
        let restarts = |state: &State| state.restarts.get(&self.node).copied();
        let before = restarts(&self.board.lock());
        tokio::select! {
            result = self.own(env) => result?,
            result = self.run_tables(env, &sink) => result?,
            () = self.board.until(|state| (restarts(state) != before).then_some(())) => {}
        }
        sink.close().await;
        Ok(())
    }

    /// Returns when the sink is dead and its tables have stopped.
    async fn run_tables(&self, env: &SimEnv, sink: &Sink<SimEnv>) -> Result<(), Violation> {
        let (mut started, mut running) = (BTreeSet::new(), FuturesUnordered::new());
        let error = loop {
            let is_new = |(table, p): &(&TableId, &Placement)| {
                p.node == self.node && !started.contains(&(**table, p.epoch))
            };
            let (table, placement) = tokio::select! {
                new = self.board.until(|state| state.placements.iter().find(is_new).map(|(t, p)| (*t, *p))) => new,
                Some(()) = running.next() => continue,
                error = sink.died() => break error,
            };
            started.insert((table, placement.epoch));
            running.push(self.run_table(env, sink, table, placement));
        };
        env.world().note(format_args!("the sink is dead: {error}"));
        judge(&error)?;
        running.collect::<()>().await;
        Ok(())
    }

    async fn run_table(
        &self,
        env: &SimEnv,
        sink: &Sink<SimEnv>,
        table: TableId,
        Placement { epoch, checkpoint, .. }: Placement,
    ) {
        let world = env.world();
        world.note(format_args!("table {table} starts from {}", at(checkpoint)));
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
                replaced = self.board.until(replaced) => if replaced { env.sleep(ZOMBIE_LIFE).await },
                _ = sink.died() => {}
            }
            stopping.store(true, Ordering::Relaxed);
            world.note(format_args!("table {table} is stopping"));
            control.stop().await
        };
        // Rows keep coming while the table stops.
        let last = tokio::select! {
            last = leave => last,
            last = report => last,
            last = self.feed(world, writer, (table, checkpoint), &stopping) => last,
        };
        world.note(format_args!("table {table} has stopped at {}", at(last)));
        self.report(world, table, epoch, last);
        self.board.update(|state| {
            if let Some(Placement { leaving_for: Some(node), checkpoint, .. }) =
                state.placements.get(&table).filter(|p| p.epoch == epoch).copied()
            {
                state.place(table, node, checkpoint);
            }
        });
    }

    /// Never returns.
    async fn feed(
        &self,
        world: &World,
        mut writer: TableWriter<SimEnv>,
        (table, mut sent): (TableId, Ts),
        stopping: &Arc<AtomicBool>,
    ) -> Ts {
        loop {
            let due = |state: &State| {
                let barrier = Some(state.barrier()).filter(|barrier| *barrier > sent)?;
                Some((barrier, state.source.commits(table, sent, barrier).next().cloned()))
            };
            let (barrier, next) = self.board.until(due).await;
            sent = next.as_ref().map_or(barrier, |committed| committed.txn.commit_ts);
            if let Some(committed) = next {
                let (board, judge_world, stopping) =
                    (self.board.clone(), world.clone(), stopping.clone());
                let has_rows = !committed.changed.is_empty();
                let callback = move || {
                    if has_rows && !stopping.load(Ordering::Relaxed) {
                        let state = board.lock();
                        let covered =
                            state.stored.covers(&state.source, table, sent, "has acknowledged");
                        covered.unwrap_or_else(|violation| judge_world.fail(violation));
                    }
                };
                if let Err(error) = writer.write(committed.txn, callback).await {
                    judge(&error).unwrap_or_else(|violation| world.fail(violation));
                    return pending().await;
                }
            }
            writer.resolve(sent);
        }
    }

    fn report(&self, world: &World, table: TableId, epoch: u64, checkpoint: Ts) {
        world.publish(
            format_args!("table {table} checkpoint"),
            checkpoint.millis() - START.millis(),
        );
        self.board.update(|state| {
            let covered =
                state.stored.covers(&state.source, table, checkpoint, "has its checkpoint at");
            covered.unwrap_or_else(|violation| world.fail(violation));
            if let Some(placement) =
                state.placements.get_mut(&table).filter(|placement| placement.epoch == epoch)
            {
                placement.checkpoint = checkpoint;
            }
            state.checkpoint = state
                .placements
                .values()
                .map(|placement| placement.checkpoint)
                .min()
                .unwrap_or(START);
        });
    }

    /// Returns only with a violation.
    async fn own(&self, env: &SimEnv) -> Result<(), Violation> {
        let mut owner = SinkOwner::new(env.clone(), self.store.client(env), self.options.clone())
            .map_err(|e| unexplained(&e))?;
        let mut written = Ts(0);
        loop {
            let work = |state: &State| {
                let ddl = state
                    .source
                    .ddls
                    .get(state.ddls_done)
                    .filter(|ddl| ddl.commit_ts() <= state.checkpoint);
                (ddl.is_some() || state.checkpoint > written)
                    .then(|| (state.checkpoint, state.ddls_done, ddl.cloned()))
            };
            let (checkpoint, index, ddl) = self.board.until(work).await;
            let step = async {
                owner.write_checkpoint(checkpoint).await?;
                if let Some(ddl) = ddl {
                    owner.write_ddl(&ddl).await?;
                    self.board.update(|state| state.ddls_done = state.ddls_done.max(index + 1));
                }
                Ok::<_, SinkError>(())
            };
            match step.await {
                Ok(()) => written = checkpoint,
                Err(error) => judge(&error)?,
            }
        }
    }
}
