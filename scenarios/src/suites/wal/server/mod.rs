//! One run of the node's process: recover, serve the workload, and once faults stop, converge.

mod convergence;
mod handover;
mod operations;

use crashlab_core::region::{Region, Regions};
use crashlab_core::wal::{LogStore, Wal};
use tokio::sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard};

use super::plan::{Op, Settings};
use crate::checkers::{acked_durable, converges, recoverable};
use crate::excuses::{CallError, classify_region_error, rotten_tail, watching_for_rot};
use crate::fixtures::storage::LogServices;
use crate::models::{Existence, RegionModel, WalModel};
use crate::monitors::{Opened, observe_open};
use crate::prelude::*;

pub enum Exit {
    Finished,
    Restart,
    /// The log refuses to open on damage that it names.
    Damaged,
    Wipe,
}

/// What outlives the process.
#[derive(Clone)]
pub struct Context {
    /// The node whose disk holds the log, or `None` while the durability oracle recovers an image.
    node: Option<Node>,
    storage: Arc<LogServices>,
    settings: Arc<Settings>,
    model: Arc<Mutex<WalModel>>,
}

type CallResult<T = ()> = Result<T, CallError>;
type Handle = Arc<Region<SimEnv>>;

struct Server {
    env: SimEnv,
    context: Context,
    log: Arc<dyn LogStore>,
    regions: Regions<SimEnv>,
    /// Each region's handle, once it has been checked. Other calls race freely with opens and
    /// drops, which take turns so that the model knows their order.
    handles: Mutex<BTreeMap<RegionId, Arc<AsyncMutex<Option<Handle>>>>>,
    /// Counts each region's opens and drops. A read that spans one is not checked.
    generations: Mutex<BTreeMap<RegionId, u64>>,
    /// Ends the workload on this node: for the operation in `reason`, or else for a restart.
    interrupt: Notify,
    reason: Mutex<Option<Op>>,
}

impl Context {
    pub fn new(world: &World, settings: Settings) -> Self {
        let (node, storage) =
            (Some(world.node("node-1")), Arc::new(LogServices::new(world, "topic")));
        Self { node, storage, settings: Arc::new(settings), model: Arc::default() }
    }

    pub fn wipe(&self) {
        self.storage.wipe_log();
        for (id, region) in &mut self.model.lock().regions {
            let logged = self.settings.is_logged(*id);
            region.wiped = logged && region.existence != Existence::Absent;
        }
    }

    pub async fn serve(
        self,
        env: SimEnv,
        workload: Workload<Op>,
        handed_over: Arc<Notify>,
    ) -> Verdict<Exit> {
        let shared = self.settings.is_shared();
        let process = async {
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
                    server.serve_as_former(turns, writes, &handed_over).await;
                    return Ok(Exit::Restart);
                }
                Some((Some(Op::Wipe), _)) => return Ok(Exit::Wipe),
                Some(_) => return Ok(Exit::Restart),
                None => env.world().heal().await,
            }
            server.converge().await.map(|()| Exit::Finished)
        };
        match process.await {
            Ok(exit) => Ok(exit),
            Err(CallError::Damaged(_)) => Ok(Exit::Damaged),
            // A service's fault can still show later, as a call that hangs or lands late.
            Err(CallError::Fault(why) | CallError::Refused(why))
                if env.world().is_healed() && !shared =>
            {
                Err(converges::call_failed(&why))
            }
            Err(error) => {
                let why = error.excused()?;
                env.world().waiting_for(format_args!("a restart that gets past this: {why}"));
                Ok(Exit::Restart)
            }
        }
    }

    /// Opens the log, and opens and checks every region that the model or the disk knows.
    async fn recover(self, env: &SimEnv) -> CallResult<Server> {
        let classify = |error: RegionError| classify_region_error(env, error, None);
        let tuning = self.settings.tuning();
        let opening = self.storage.open_log(env, &tuning);
        let look = || self.model.lock().note_rot(rotten_tail(env.disk()).unwrap_or_default());
        let log = watching_for_rot(env.disk(), look, opening)
            .await
            .map_err(|error| classify(error.into()))?;
        let (home, options) = (self.storage.home(env, &tuning), self.settings.region_options());
        let regions = Regions::open(env.clone(), home, Wal::new(log.clone()), options);
        let regions = regions.await.map_err(classify)?;
        for region in regions.list().await.map_err(classify)? {
            self.model.lock().region(region);
        }
        let (handles, generations, interrupt, reason) = Default::default();
        let server = Server {
            env: env.clone(),
            context: self,
            log,
            regions,
            handles,
            generations,
            interrupt,
            reason,
        };
        let (known, settings) = (server.known_regions().into_iter(), &server.context.settings);
        let (noop, logged): (BTreeSet<_>, _) = known.partition(|id| !settings.is_logged(*id));
        for (ids, provider) in [(logged, settings.provider.provider()), (noop, Provider::Noop)] {
            for (id, opened) in server.regions.open_regions(&ids, provider).await {
                match server.settle(id, opened, &mut *server.turn(id).await).await {
                    Ok(()) | Err(CallError::Damaged(_)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(server)
    }

    /// Has the durability oracle test what the model now promises.
    fn promise(&self) {
        let Some(node) = self.node.as_ref().filter(|_| !self.settings.is_shared()) else { return };
        node.promise(|| {
            let (base, model) = (Self { node: None, ..self.clone() }, self.model.lock().clone());
            move |env: SimEnv| {
                let context = Self { model: Arc::new(Mutex::new(model.clone())), ..base.clone() };
                async move {
                    match context.recover(&env).await {
                        Ok(_) | Err(CallError::Damaged(_)) => Ok(()),
                        Err(error) => Err(recoverable::failed(error.excused()?)),
                    }
                }
            }
        });
    }
}

impl Server {
    fn known_regions(&self) -> Vec<RegionId> {
        self.context.model.lock().regions.keys().copied().collect()
    }

    fn classify(&self, id: RegionId) -> impl Fn(RegionError) -> CallError {
        move |error| {
            self.with_model(id, |model| classify_region_error(&self.env, error, Some((id, model))))
        }
    }

    async fn turn(&self, region: RegionId) -> OwnedMutexGuard<Option<Handle>> {
        let slot = self.handles.lock().entry(region).or_default().clone();
        slot.lock_owned().await
    }

    fn last(&self, id: RegionId) -> EntryId {
        self.with_model(id, |model| model.last())
    }

    fn next_epoch(&self, id: RegionId) {
        *self.context.model.lock().epochs.entry(id).or_default() += 1;
    }

    fn generation(&self, region: RegionId) -> u64 {
        self.generations.lock().get(&region).copied().unwrap_or(0)
    }

    fn forget_handle(&self, region: RegionId, slot: &mut Option<Handle>) {
        *slot = None;
        *self.generations.lock().entry(region).or_default() += 1;
    }

    /// Opens the region if it exists, and checks it.
    async fn reopen(&self, id: RegionId, slot: &mut Option<Handle>) -> CallResult {
        self.forget_handle(id, slot);
        self.regions.close_region(id).await;
        let provider = self.context.settings.provider(id);
        self.settle(id, self.regions.open_region(id, provider).await, slot).await
    }

    /// Checks what an open has found. A region that has lost its log is dropped.
    async fn settle(
        &self,
        id: RegionId,
        opened: Result<Option<Handle>, RegionError>,
        slot: &mut Option<Handle>,
    ) -> CallResult {
        match opened.map_err(self.classify(id)) {
            Ok(Some(region)) => self.adopt(region, slot).await,
            Ok(None) => {
                self.next_epoch(id);
                self.with_model(id, |model| acked_durable::check_absent(id, model))?;
                self.with_model(id, |model| *model = RegionModel::default());
                Ok(())
            }
            Err(CallError::Wiped(_)) => self.drop_in_turn(id, slot).await,
            Err(error) => Err(error),
        }
    }

    async fn adopt(&self, region: Handle, slot: &mut Option<Handle>) -> CallResult {
        let id = region.id();
        let found = region.snapshot().await.map_err(self.classify(id))?;
        let log_end =
            self.log.last_id(id).await.map_err(|error| self.classify(id)(error.into()))?;
        let log_end = self.context.settings.is_logged(id).then_some(log_end);
        let gapless = log_end.is_none() || !self.context.settings.is_shared();
        self.next_epoch(id);
        let opened = Opened { found, log_end, gapless };
        self.with_model(id, |model| observe_open(self.env.world(), id, model, opened))?;
        *slot = Some(region);
        self.promised(id);
        Ok(())
    }

    /// A usable handle, opening or creating the region if need be.
    async fn region(&self, id: RegionId) -> CallResult<Handle> {
        let mut slot = self.turn(id).await;
        let absent = || self.with_model(id, |model| model.existence == Existence::Absent);
        if !absent() && slot.as_ref().is_none_or(|region| !region.is_usable()) {
            self.reopen(id, &mut slot).await?;
        }
        if let Some(region) = &*slot {
            return Ok(region.clone());
        }
        self.context.model.lock().region(id).existence = Existence::Either;
        let provider = self.context.settings.provider(id);
        let region = self.regions.open_or_create(id, provider).await.map_err(self.classify(id))?;
        self.adopt(region.clone(), &mut slot).await?;
        Ok(region)
    }

    /// To be called when the model of `id` promises more than it did.
    fn promised(&self, id: RegionId) {
        if self.context.node.is_some() {
            let promised = self.with_model(id, |model| model.promised);
            self.env.world().publish(format_args!("region {id} durable"), promised.0);
        }
        self.context.promise();
    }

    /// A clean close makes every acknowledged write durable.
    async fn close_log(&self) -> CallResult {
        let state = |id| (id, self.generation(id), self.last(id));
        let before: Vec<_> = self.known_regions().into_iter().map(state).collect();
        let closed = self.log.close().await;
        closed.map_err(|error| classify_region_error(&self.env, error.into(), None))?;
        for (id, generation, last) in before {
            self.promise_logged(id, generation, last);
        }
        Ok(())
    }
}
