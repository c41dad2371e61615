//! The capture's process: it feeds both logs, and as the owner publishes and collects.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::redo::{LogKind, Meta, MetaWriter, RedoError, RedoLog, RedoStream, Storage};
use crashlab_core::store::DirStore;
use crashlab_core::{TableId, Ts};
use crashlab_env::{Env, ObjectStore, StoreError};
use crashlab_sim::disk::Survival;
use crashlab_sim::{Invariant, Node, SimEnv, SimStore, World};
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::plan::Settings;
use super::{DIR, State, check};
use crate::board::Board;
use crate::damage::{Explained, watching_for_rot};
use crate::invariants::RECOVERABLE;
use crate::source::{START, tables};

/// Stands for the DDL log among the tables.
const DDLS: TableId = TableId(0);

#[derive(Clone)]
pub(super) struct Capture {
    pub(super) node: Node,
    /// Present in external mode.
    pub(super) store: Option<SimStore>,
    pub(super) settings: Settings,
    pub(super) board: Board<State>,
}

/// Each stream's durable mark.
type Marks = Mutex<BTreeMap<TableId, Ts>>;

impl Capture {
    pub(super) async fn supervise(self, world: World) {
        while !self.board.lock().given_up {
            let life = |env: SimEnv| {
                let capture = self.clone();
                async move {
                    capture.live(&env).await.unwrap_or_else(|error| capture.judge(&env, &error))
                }
            };
            let crashed = self.node.run(life).await.is_err();
            let vouched = self.board.lock().vouched.take();
            if crashed && self.store.is_none() {
                self.check_disk(&world, vouched);
            }
            world.sleep(Duration::from_millis(2)).await;
        }
    }

    /// Checks what a crash has really left of a local log.
    fn check_disk(&self, world: &World, vouched: Option<Meta>) {
        let (disk, _) = self.node.disk().image(&Survival::Everything);
        disk.heal();
        let verdict = check::image(world, &self.board.lock(), &disk, vouched, false);
        verdict.err().into_iter().for_each(|violation| world.fail(violation));
    }

    pub(super) fn file_names(&self) -> Vec<String> {
        match &self.store {
            Some(store) => store.objects().0.keys().map(ToString::to_string).collect(),
            None => self.node.disk().files().into_iter().map(|(path, _)| path).collect(),
        }
    }

    /// Checks that recovery, begun now, would reach the published resolved ts.
    pub(super) fn check_now(&self, world: &World, frugal: bool) {
        match &self.store {
            Some(store) => {
                let verdict =
                    check::recovery(world, &self.board.lock(), &store.objects(), None, frugal);
                verdict.err().into_iter().for_each(|violation| world.fail(violation));
            }
            None => self
                .node
                .check_images(|image| check::image(world, &self.board.lock(), image, None, frugal)),
        }
    }

    /// Any error ends the process. It must be one that a fault explains.
    fn judge(&self, env: &SimEnv, error: &RedoError) {
        let (world, local) = (env.world(), self.store.is_none());
        world.note(format_args!("the capture stops: {error}"));
        let explained = match error {
            RedoError::File(cause) => check::explain(env.disk(), cause),
            RedoError::Object(cause) => match cause.source {
                StoreError::Unavailable(_)
                    if local && check::is_unreadable(env.disk(), &cause.key) =>
                {
                    Some(Explained::Damaged)
                }
                StoreError::Unavailable(_) | StoreError::TimedOut => Some(Explained::Passing),
                _ => None,
            },
            _ => None,
        };
        match explained {
            None => world.fail(RECOVERABLE.broken(format!("unexpected error: {error}"))),
            // A staged file is only a copy, so in external mode starting again mends it.
            Some(Explained::Damaged) if local => {
                world.excuse(error);
                self.board.update(|state| state.given_up = true);
            }
            Some(_) => {}
        }
    }

    async fn live(&self, env: &SimEnv) -> Result<(), RedoError> {
        let (options, name) = (self.settings.options(), format!("c{:04x}", env.random() as u16));
        let (changefeed, restarts) = {
            let state = self.board.lock();
            (state.changefeed.clone(), state.restarts)
        };
        let (store, storage): (Arc<dyn ObjectStore>, _) = match &self.store {
            Some(store) => (
                store.client(env),
                Storage::External { staging: DIR.into(), store: store.client(env) },
            ),
            None => (Arc::new(DirStore::open(env.clone(), DIR).await?), Storage::Local(DIR.into())),
        };
        let start = |kind| {
            RedoLog::start(env.clone(), storage.clone(), &name, &changefeed, kind, options.clone())
        };
        let both =
            async { Ok::<_, RedoError>((start(LogKind::Row).await?, start(LogKind::Ddl).await?)) };
        let note_rot = || self.board.lock().rotten.extend(check::rotten_tails(env.disk()));
        let (rows, ddls) = watching_for_rot(env.disk(), note_rot, both).await?;
        let checkpoint = self.board.lock().checkpoint;
        let mut meta =
            MetaWriter::start(env.clone(), store, options.patience, &name, &changefeed, checkpoint)
                .await?;

        let marks = Marks::new(tables().chain([DDLS]).map(|table| (table, checkpoint)).collect());
        let feeds = tables().map(|table| (table, &rows)).chain([(DDLS, &ddls)]);
        let feeds = try_join_all(feeds.map(|(table, log)| self.run_table(table, log, &marks)));
        tokio::select! {
            result = feeds => drop(result?),
            result = self.own(env.world(), &mut meta, &marks) => match result? {},
            () = self.board.until(|state| (state.restarts != restarts).then_some(())) => {}
        }
        rows.close().await.and(ddls.close().await)?;
        // What a clean close leaves unsealed is nobody's to upload or collect.
        if let Some((path, _)) = env.disk().files().iter().find(|(path, _)| path.ends_with(".tmp"))
        {
            env.world().fail(Invariant::CONVERGES.broken(format!("a clean close left {path}")));
        }
        Ok(())
    }

    async fn run_table(
        &self,
        table: TableId,
        log: &RedoLog,
        marks: &Marks,
    ) -> Result<Infallible, RedoError> {
        loop {
            let rewinds = |state: &State| state.rewinds.get(&table).copied();
            let (start, before) = {
                let state = self.board.lock();
                (state.checkpoint, rewinds(&state))
            };
            let stream = log.stream(start);
            let report = async {
                let mut durable = start;
                loop {
                    self.board.update(|_| marks.lock().insert(table, durable));
                    durable = stream.durable_past(durable).await?;
                }
            };
            tokio::select! {
                result = self.feed(table, &stream, start) => return result,
                result = report => return result,
                () = self.board.until(|state| (rewinds(state) != before).then_some(())) => {}
            }
        }
    }

    async fn feed(
        &self,
        table: TableId,
        stream: &RedoStream,
        mut sent: Ts,
    ) -> Result<Infallible, RedoError> {
        loop {
            let (now, txns, ddls) = self
                .board
                .until(|State { source, .. }| {
                    (source.now > sent).then(|| {
                        let txns: Vec<_> = source
                            .commits(table, sent, source.now)
                            .map(|c| c.txn.clone())
                            .collect();
                        let ddls = source
                            .ddls
                            .iter()
                            .filter(|ddl| table == DDLS && ddl.commit_ts() > sent);
                        (source.now, txns, ddls.cloned().collect::<Vec<_>>())
                    })
                })
                .await;
            for txn in &txns {
                stream.append(txn).await?;
            }
            for ddl in &ddls {
                stream.append_ddl(ddl).await?;
            }
            stream.resolve(now).await?;
            sent = now;
        }
    }

    async fn own(
        &self,
        world: &World,
        meta: &mut MetaWriter<SimEnv>,
        marks: &Marks,
    ) -> Result<Infallible, RedoError> {
        loop {
            let written = meta.written();
            self.board.update(|state| state.published = state.published.merge(written));
            for (series, ts) in [("checkpoint", written.checkpoint), ("resolved", written.resolved)]
            {
                world.publish(series, ts.millis() - START.millis());
            }
            meta.collect().await?;
            self.board.update(|state| state.collected = written.checkpoint);
            if self.store.is_none() {
                self.check_now(world, false);
            }

            let next = |state: &State| {
                let resolved = marks.lock().values().min().copied()?;
                Some(written.merge(Meta { checkpoint: state.checkpoint, resolved }))
                    .filter(|next| *next != written)
            };
            let next = self.board.until(next).await;
            if self.store.is_none() && next.resolved > written.resolved {
                self.board.lock().vouched = Some(next);
                // The marks are a promise already, and storing the meta would sync the directory.
                self.node.check_images(|image| {
                    check::image(world, &self.board.lock(), image, Some(next), false)
                });
            }
            meta.publish(next).await?;
            self.board.lock().vouched = None;
        }
    }
}
