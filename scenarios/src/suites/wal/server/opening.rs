//! Opens the log and the regions, and has each region checked as it opens.

use crashlab_core::region::Regions;
use crashlab_core::wal::{LogStore, Wal};

use super::{CallResult, Context, Handle, Server};
use crate::checkers::{acked_durable, no_phantom};
use crate::excuses::*;
use crate::fixtures::storage::Tuning;
use crate::models::{Existence, RegionModel};
use crate::monitors::{Opened, observe_open};
use crate::prelude::*;

/// A rival starts within this time of the process that it races with.
const RIVAL_DELAY_MAX_US: u64 = 12_000;

impl Context {
    async fn open_log(&self, call: &Call) -> CallResult<Result<Arc<dyn LogStore>, WalError>> {
        let (env, disk, tuning) = (&call.env, call.env.disk(), self.settings.tuning());
        let is_torn = tuning.absolute && has_torn_tail(disk);
        let open = |tuning| async move {
            let look = || self.model.lock().note_rot(rotten_tail(disk).unwrap_or_default());
            watching_for_rot(env, look, self.storage.open_log(env, &tuning)).await
        };
        match open(tuning).await {
            Err(error @ WalError::File(FileError::Damaged { .. })) if is_torn => {
                call.accept(Some(TORN_TAIL), error)?;
                Ok(open(Tuning { absolute: false, ..tuning }).await)
            }
            Ok(log) => Ok(no_phantom::check_tail_was_whole(is_torn).map(|()| Ok(log))?),
            Err(error) => Ok(Err(error)),
        }
    }

    /// Opens the log and the place of the regions, and none of those yet.
    async fn open(self, env: &SimEnv) -> CallResult<(Server, Vec<RegionId>)> {
        let tuning = self.settings.tuning();
        let (call, log_use) =
            (Call::begin(env, tuning.retry_policy().deadline), self.storage.log_use(&tuning));
        let classify =
            |error| classify_region_error((&call, &log_use), &self.model.lock(), None, &error);
        let log = self.open_log(&call).await?.map_err(|error| classify(error.into()))?;
        let (home, options) = (self.storage.home(env, &tuning), self.settings.region_options());
        let regions = Regions::open(env.clone(), home, Wal::new(log.clone()), options);
        let regions = regions.await.map_err(classify)?;
        let listed = regions.list().await.map_err(classify)?;
        let (handles, generations, interrupt, reason, steps) = Default::default();
        let (env, context) = (env.clone(), self);
        let server = Server {
            env,
            context,
            log,
            log_use,
            regions,
            handles,
            generations,
            interrupt,
            reason,
            steps,
        };
        Ok((server, listed))
    }

    /// Opens the log, and opens and checks every region that the model or the disk knows.
    pub(super) async fn recover(self, env: &SimEnv) -> CallResult<Server> {
        let (server, listed) = self.open(env).await?;
        if !server.context.settings.is_shared() {
            for id in server.known_regions().into_iter().filter(|id| !listed.contains(id)) {
                server.with_model(id, |model| acked_durable::check_absent(id, model))?;
            }
        }
        listed.into_iter().for_each(|id| server.with_model(id, |_| ()));
        let (known, settings) = (server.known_regions().into_iter(), &server.context.settings);
        let (noop, logged): (BTreeSet<_>, _) =
            known.partition(|id| settings.provider(*id) == Provider::Noop);
        for (ids, provider) in [(logged, settings.provider.provider()), (noop, Provider::Noop)] {
            let call = server.begin_call();
            for (id, opened) in server.regions.open_regions(&ids, provider).await {
                match server.settle(&call, id, opened, &mut *server.turn(id).await).await {
                    Ok(()) | Err(CallError::Damaged(_)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(server)
    }

    /// Opens the log while another node does, and then leaves. That must harm nothing.
    pub async fn open_as_rival(self, env: SimEnv) {
        env.sleep(Duration::from_micros(env.random() % RIVAL_DELAY_MAX_US)).await;
        if let Err(CallError::Broken(violation)) = self.open(&env).await {
            env.world().fail(violation);
        }
    }
}

impl Server {
    /// Opens the region if it exists, and checks it.
    pub(super) async fn reopen(&self, id: RegionId, slot: &mut Option<Handle>) -> CallResult {
        let call = self.begin_call();
        self.forget_handle(id, slot);
        self.regions.close_region(id).await;
        let provider = self.context.settings.provider(id);
        self.settle(&call, id, self.regions.open_region(id, provider).await, slot).await
    }

    /// Checks what an open has found. A region that has lost its log is dropped, and one that is
    /// configured with another provider than its own is opened with its own.
    async fn settle(
        &self,
        call: &Call,
        id: RegionId,
        opened: Result<Option<Handle>, RegionError>,
        slot: &mut Option<Handle>,
    ) -> CallResult {
        let mut opened = opened.map_err(self.classify(call, id));
        if let Err(CallError::OtherProvider(_)) = opened {
            let own = self.regions.open_region(id, self.context.provider(id));
            opened = own.await.map_err(self.classify(call, id));
        }
        self.step();
        match opened {
            Ok(Some(region)) => self.adopt(call, region, slot).await,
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

    async fn adopt(&self, call: &Call, region: Handle, slot: &mut Option<Handle>) -> CallResult {
        let (id, settings) = (region.id(), &self.context.settings);
        let found = region.snapshot().await.map_err(self.classify(call, id))?;
        let log_end =
            self.log.last_id(id).await.map_err(|error| self.classify(call, id)(error.into()))?;
        let log_end = self.context.is_logged(id).then_some(log_end);
        let gapless = log_end.is_none() || !settings.is_shared();
        let accepts_missing_history = settings.region_options().accept_missing_history;
        self.next_epoch(id);
        self.context.model.lock().unsettled_calls.remove(&id);
        let opened = Opened { found, log_end, gapless, accepts_missing_history };
        self.with_model(id, |model| observe_open(self.env.world(), id, model, opened))?;
        *slot = Some(region);
        self.promised(id);
        Ok(())
    }

    /// A handle, opening or creating the region if need be. While faults fall, half of the calls that
    /// find the region in doubt use it as it is.
    pub(super) async fn region(&self, id: RegionId) -> CallResult<Handle> {
        let mut slot = self.turn(id).await;
        let absent = || self.with_model(id, |model| model.existence == Existence::Absent);
        let is_careless = || !self.env.world().is_healed() && self.env.random().is_multiple_of(2);
        if !absent() && slot.as_ref().is_none_or(|region| !region.is_usable() && !is_careless()) {
            self.reopen(id, &mut slot).await?;
        }
        if let Some(region) = &*slot {
            return Ok(region.clone());
        }
        let (call, provider) = (self.begin_call(), self.context.settings.provider(id));
        self.with_model(id, |model| {
            (model.existence, model.provider) = (Existence::Either, Some(provider))
        });
        let region =
            self.regions.open_or_create(id, provider).await.map_err(self.classify(&call, id))?;
        self.adopt(&call, region.clone(), &mut slot).await?;
        Ok(region)
    }
}
