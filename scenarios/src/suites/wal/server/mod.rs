//! One run of the node's process: recover, serve the workload, and once faults stop, converge.

mod convergence;
mod handover;
mod opening;
mod operations;

use std::sync::atomic::{AtomicU64, Ordering};

use crashlab_core::region::{Region, Regions};
use crashlab_core::wal::LogStore;
use tokio::sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard};

use super::plan::{Op, Settings};
use crate::checkers::{converges, recoverable};
use crate::excuses::{Call, CallError, LogUse, classify_region_error};
use crate::fixtures::storage::LogServices;
use crate::models::{Existence, WalModel};
use crate::prelude::*;

pub enum Exit {
    Finished,
    Restart,
    /// An excused error has kept it from starting, or from converging.
    Failed,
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
    /// The settings of this process, and all that the run has had. The next process takes the last.
    settings: Arc<Settings>,
    configured: Arc<Mutex<Vec<Arc<Settings>>>>,
    model: Arc<Mutex<WalModel>>,
    /// The most steps that any one process has taken since faults stopped.
    furthest: Arc<AtomicU64>,
}

type CallResult<T = ()> = Result<T, CallError>;
type Handle = Arc<Region>;

struct Server {
    env: SimEnv,
    context: Context,
    log: Arc<dyn LogStore>,
    log_use: LogUse,
    regions: Regions,
    /// Each region's handle, once it has been checked. Other calls race freely with opens and
    /// drops, which take turns so that the model knows their order.
    handles: Mutex<BTreeMap<RegionId, Arc<AsyncMutex<Option<Handle>>>>>,
    /// Counts each region's opens and drops. A read that spans one is not checked.
    generations: Mutex<BTreeMap<RegionId, u64>>,
    /// Ends the workload on this node: for the operation in `reason`, or else for a restart.
    interrupt: Notify,
    reason: Mutex<Option<Op>>,
    steps: AtomicU64,
}

impl Context {
    pub fn new(world: &World, settings: Settings) -> Self {
        let storage = Arc::new(LogServices::new(world, "topic", settings.service_limits()));
        let (node, settings) = (Some(world.node("node-1")), Arc::new(settings));
        let (configured, (model, furthest)) =
            (Arc::new(vec![settings.clone()].into()), Default::default());
        Self { node, storage, settings, configured, model, furthest }
    }

    pub fn progress(&self) -> impl Fn() -> u64 + use<> {
        let furthest = self.furthest.clone();
        move || furthest.load(Ordering::Relaxed)
    }

    /// The provider that a region has, or would be created with.
    fn provider(&self, id: RegionId) -> Provider {
        let own = self.model.lock().regions.get(&id).and_then(|region| region.provider);
        own.unwrap_or(self.settings.provider(id))
    }

    fn is_logged(&self, id: RegionId) -> bool {
        self.provider(id) != Provider::Noop
    }

    pub fn wipe(&self, now: Duration) {
        self.storage.wipe_log();
        let mut model = self.model.lock();
        model.wiped_at = Some(now);
        for region in model.regions.values_mut() {
            let logged = region.provider != Some(Provider::Noop);
            region.wiped = logged && region.existence != Existence::Absent;
        }
    }

    pub async fn serve(
        mut self,
        env: SimEnv,
        workload: Workload<Op>,
        handed_over: Arc<Notify>,
    ) -> Verdict<Exit> {
        let newest = self.configured.lock().last().cloned();
        self.settings = newest.unwrap_or(self.settings);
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
                Ok(Exit::Failed)
            }
        }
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

    fn begin_call(&self) -> Call {
        Call::begin(&self.env, self.context.settings.tuning().retry_policy().deadline)
    }

    fn classify(
        &self,
        call: &Call,
        id: impl Into<Option<RegionId>> + Copy,
    ) -> impl Fn(RegionError) -> CallError {
        move |error| {
            // A log that has stopped may say only that it is closed. What counts is why it has.
            let error = match error {
                RegionError::Wal(WalError::Closed) => self.log.stopped().map_or(error, Into::into),
                error => error,
            };
            classify_region_error(
                (call, &self.log_use),
                &self.context.model.lock(),
                id.into(),
                &error,
            )
        }
    }

    /// Counts a step towards the end of the run.
    fn step(&self) {
        if self.env.world().is_healed() {
            let steps = self.steps.fetch_add(1, Ordering::Relaxed) + 1;
            self.context.furthest.fetch_max(steps, Ordering::Relaxed);
        }
    }

    fn note_closing(&self, region: RegionId) {
        self.context.model.lock().closed_at.insert(region, self.env.world().now());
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
        self.note_closing(region);
        *self.generations.lock().entry(region).or_default() += 1;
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
        let call = self.begin_call();
        self.context.model.lock().log_closed_at = Some(call.since);
        self.log.close().await.map_err(|error| self.classify(&call, None)(error.into()))?;
        for (id, generation, last) in before {
            self.promise_logged(id, generation, last);
        }
        Ok(())
    }
}
