//! One life of the node's process: recover, serve the workload, and once faults stop, converge.

mod convergence;
mod handover;
mod operations;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crashlab_core::RegionId;
use crashlab_core::region::{Region, RegionError, Regions};
use crashlab_core::wal::{LogStore, Provider, Wal};
use crashlab_sim::{Invariant, Node, SimEnv, Violation, Workload, World};
use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, Notify, OwnedMutexGuard};

use super::checks::recovery::{check_absent, check_present};
use super::model::{Existence, Model};
use super::plan::{Op, Settings};
use super::trouble::{self, Trouble};
use crate::damage::watching_for_rot;
use crate::storage::Storage;
use crate::tail_rot::rotten_tail;

pub(super) enum Exit {
    Finished,
    Restart,
    /// The log refuses to open on damage that it names.
    Damaged,
    Wipe,
}

/// What outlives the process.
#[derive(Clone)]
pub(super) struct Judge {
    /// The node whose disk holds the log. Absent while the oracle recovers an image.
    node: Option<Node>,
    storage: Arc<Storage>,
    settings: Arc<Settings>,
    model: Arc<Mutex<Model>>,
}

type Handle = Arc<Region<SimEnv>>;

struct Server {
    env: SimEnv,
    judge: Judge,
    log: Arc<dyn LogStore>,
    regions: Regions<SimEnv>,
    /// Each region's handle, once it has been checked. Other calls race freely with opens and
    /// drops, which take turns so that the model knows their order.
    handles: Mutex<BTreeMap<RegionId, Arc<Turn<Option<Handle>>>>>,
    /// Counts each region's opens and drops. A read that spans one is not judged.
    generations: Mutex<BTreeMap<RegionId, u64>>,
    /// Ends the workload on this node, for this operation or else for a restart.
    interrupt: Notify,
    reason: Mutex<Option<Op>>,
}

impl Judge {
    pub(super) fn new(world: &World, settings: Settings) -> Self {
        let (node, storage) = (Some(world.node("node-1")), Arc::new(Storage::new(world, "topic")));
        Self { node, storage, settings: Arc::new(settings), model: Arc::default() }
    }

    pub(super) fn wipe(&self) {
        self.storage.wipe_log();
        for (id, region) in &mut self.model.lock().regions {
            let logged = self.settings.provider(*id) != Provider::Noop;
            region.wiped = logged && region.existence != Existence::Absent;
        }
    }

    pub(super) async fn serve(
        self,
        env: SimEnv,
        workload: Workload<Op>,
        handed_over: Arc<Notify>,
    ) -> Result<Exit, Violation> {
        let shared = self.settings.is_shared();
        let life = async {
            let server = Arc::new(self.recover(&env).await?);
            let interrupted = async {
                server.interrupt.notified().await;
                let reason = server.reason.lock().take();
                // Opens and drops take turns across nodes too, so that the model knows their order.
                let turns = match reason {
                    Some(Op::Handover { .. }) => server.all_turns().await,
                    _ => Vec::new(),
                };
                (reason, turns)
            };
            let interruption = tokio::select! {
                biased;
                interruption = interrupted => Some(interruption),
                () = workload.drive(&env, |op| server.clone().perform(op)) => None,
            };
            match interruption {
                Some((Some(Op::Handover { writes }), turns)) => {
                    server.linger(turns, writes, &handed_over).await;
                    return Ok(Exit::Restart);
                }
                Some((Some(Op::Wipe), _)) => return Ok(Exit::Wipe),
                Some(_) => return Ok(Exit::Restart),
                None => env.world().heal().await,
            }
            server.converge().await.map(|()| Exit::Finished)
        };
        match life.await {
            Ok(exit) => Ok(exit),
            Err(Trouble::Broken(violation)) => Err(violation),
            Err(Trouble::Damaged(_)) => Ok(Exit::Damaged),
            // A service's fault can still show later, as a call that hangs or lands late.
            Err(Trouble::Fault(why) | Trouble::Refused(why))
                if env.world().is_healed() && !shared =>
            {
                Err(Invariant::CONVERGES
                    .broken(format!("a call failed after faults had stopped: {why}")))
            }
            Err(
                Trouble::Fault(why)
                | Trouble::Refused(why)
                | Trouble::LogDown(why)
                | Trouble::Wiped(why),
            ) => {
                env.world().waiting_for(format_args!("a restart that gets past this: {why}"));
                Ok(Exit::Restart)
            }
        }
    }

    /// Opens the log, and opens and checks every region that the model or the disk knows.
    async fn recover(self, env: &SimEnv) -> Result<Server, Trouble> {
        let blame = |error: RegionError| trouble::judge(env, error, None);
        let tuning = self.settings.tuning();
        let opening = self.storage.open_log(env, &tuning);
        let log = watching_for_rot(
            env.disk(),
            || self.model.lock().excuse(rotten_tail(env.disk()).unwrap_or_default()),
            opening,
        );
        let log = log.await.map_err(|error| blame(error.into()))?;
        let options = self.settings.region_options();
        let regions = Regions::open(
            env.clone(),
            self.storage.home(env, &tuning),
            Wal::new(log.clone()),
            options,
        )
        .await
        .map_err(blame)?;
        for region in regions.list().await.map_err(blame)? {
            self.model.lock().region(region);
        }
        let (handles, generations, interrupt, reason) = Default::default();
        let server = Server {
            env: env.clone(),
            judge: self,
            log,
            regions,
            handles,
            generations,
            interrupt,
            reason,
        };
        let (known, settings) = (server.known_regions().into_iter(), &server.judge.settings);
        let (noop, logged): (BTreeSet<_>, _) =
            known.partition(|id| settings.provider(*id) == Provider::Noop);
        for (ids, provider) in [(logged, settings.provider.provider()), (noop, Provider::Noop)] {
            for (id, opened) in server.regions.open_regions(&ids, provider).await {
                match server.settle(id, opened, &mut *server.turn(id).await).await {
                    Ok(()) | Err(Trouble::Damaged(_)) => {}
                    Err(trouble) => return Err(trouble),
                }
            }
        }
        Ok(server)
    }

    /// Has the oracle test what the model now promises.
    fn promise(&self) {
        let Some(node) = self.node.as_ref().filter(|_| !self.settings.is_shared()) else { return };
        node.promise(|| {
            let (settings, model) = (self.settings.clone(), self.model.lock().clone());
            let storage = self.storage.clone();
            move |env: SimEnv| {
                let model = Arc::new(Mutex::new(model.clone()));
                let judge = Self {
                    node: None,
                    storage: storage.clone(),
                    settings: settings.clone(),
                    model,
                };
                async move {
                    match judge.recover(&env).await {
                        Ok(_) | Err(Trouble::Damaged(_)) => Ok(()),
                        Err(Trouble::Broken(violation)) => Err(violation),
                        Err(
                            Trouble::Fault(why)
                            | Trouble::Refused(why)
                            | Trouble::LogDown(why)
                            | Trouble::Wiped(why),
                        ) => {
                            Err(crate::invariants::RECOVERABLE
                                .broken(format!("recovery fails: {why}")))
                        }
                    }
                }
            }
        });
    }
}

impl Server {
    fn known_regions(&self) -> Vec<RegionId> {
        self.judge.model.lock().regions.keys().copied().collect()
    }

    fn blame(&self, region: RegionId) -> impl Fn(RegionError) -> Trouble {
        move |error| {
            trouble::judge(&self.env, error, Some((region, self.judge.model.lock().region(region))))
        }
    }

    async fn turn(&self, region: RegionId) -> OwnedMutexGuard<Option<Handle>> {
        let slot = self.handles.lock().entry(region).or_default().clone();
        slot.lock_owned().await
    }

    fn generation(&self, region: RegionId) -> u64 {
        self.generations.lock().get(&region).copied().unwrap_or(0)
    }

    fn forget_handle(&self, region: RegionId, slot: &mut Option<Handle>) {
        *slot = None;
        *self.generations.lock().entry(region).or_default() += 1;
    }

    /// Opens the region if it exists, and checks it.
    async fn reopen(&self, id: RegionId, slot: &mut Option<Handle>) -> Result<(), Trouble> {
        self.forget_handle(id, slot);
        self.regions.close_region(id).await;
        let provider = self.judge.settings.provider(id);
        self.settle(id, self.regions.open_region(id, provider).await, slot).await
    }

    /// Checks what an open has found. A region that has lost its log is dropped.
    async fn settle(
        &self,
        id: RegionId,
        opened: Result<Option<Handle>, RegionError>,
        slot: &mut Option<Handle>,
    ) -> Result<(), Trouble> {
        match opened.map_err(self.blame(id)) {
            Ok(Some(region)) => self.adopt(region, slot).await,
            Ok(None) => {
                *self.judge.model.lock().settlings.entry(id).or_default() += 1;
                Ok(check_absent(id, self.judge.model.lock().region(id))?)
            }
            Err(Trouble::Wiped(_)) => self.drop_in_turn(id, slot).await,
            Err(trouble) => Err(trouble),
        }
    }

    async fn adopt(&self, region: Handle, slot: &mut Option<Handle>) -> Result<(), Trouble> {
        let id = region.id();
        let found = region.snapshot().await.map_err(self.blame(id))?;
        let log_end = self.log.last_id(id).await.map_err(|error| self.blame(id)(error.into()))?;
        let log_end = (self.judge.settings.provider(id) != Provider::Noop).then_some(log_end);
        let gapless = log_end.is_none() || !self.judge.settings.is_shared();
        *self.judge.model.lock().settlings.entry(id).or_default() += 1;
        check_present(
            self.env.world(),
            id,
            self.judge.model.lock().region(id),
            &found,
            (log_end, gapless),
        )?;
        *slot = Some(region);
        self.promised(id);
        Ok(())
    }

    /// A usable handle, opening or creating the region if need be.
    async fn region(&self, id: RegionId) -> Result<Handle, Trouble> {
        let mut slot = self.turn(id).await;
        let absent = || self.judge.model.lock().region(id).existence == Existence::Absent;
        if !absent() && slot.as_ref().is_none_or(|region| !region.is_usable()) {
            self.reopen(id, &mut slot).await?;
        }
        if let Some(region) = &*slot {
            return Ok(region.clone());
        }
        self.judge.model.lock().region(id).existence = Existence::Either;
        let provider = self.judge.settings.provider(id);
        let region = self.regions.open_or_create(id, provider).await.map_err(self.blame(id))?;
        self.adopt(region.clone(), &mut slot).await?;
        Ok(region)
    }

    /// To be called when the model of `id` promises more than it did.
    fn promised(&self, id: RegionId) {
        if self.judge.node.is_some() {
            let mut model = self.judge.model.lock();
            self.env
                .world()
                .publish(format_args!("region {id} durable"), model.region(id).promised.0);
        }
        self.judge.promise();
    }

    /// A clean close makes every acknowledged write durable.
    async fn close_log(&self) -> Result<(), Trouble> {
        let before = self
            .known_regions()
            .into_iter()
            .map(|id| (id, self.generation(id), self.judge.model.lock().region(id).last()));
        let before: Vec<_> = before.collect();
        self.log.close().await.map_err(|error| trouble::judge(&self.env, error.into(), None))?;
        for (id, generation, last) in before {
            self.promise_logged(id, generation, last);
        }
        Ok(())
    }
}
