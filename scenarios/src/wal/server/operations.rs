//! Performs each operation on the core, and tells the model and the checkers what came of it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_core::region::{Mutation, RegionError};
use crashlab_core::wal::{Provider, ScanFrom, WalError};
use crashlab_core::{EntryId, RegionId};
use crashlab_env::Env;
use crashlab_sim::{Reply, Violation};
use futures_util::TryStreamExt;

use super::{Handle, Server};
use crate::invariants::{ACKED_DURABLE, WATERMARK_MONOTONIC};
use crate::wal::checks::{broken, log, rows};
use crate::wal::model::{Existence, RegionModel, Ticket, Write};
use crate::wal::plan::{Op, Row};
use crate::wal::trouble::Trouble;

fn key(number: u8) -> Bytes {
    format!("k{number}").into()
}

/// Values name their write, and hold no zero byte, so a lost sector always shows.
fn mutations(rows: &[Row], ticket: Ticket) -> Write {
    let mutation = |(index, row): (usize, &Row)| {
        let pattern = format!("{}.{index};", ticket.0).into_bytes();
        let mut value = pattern.repeat((row.size as usize).div_ceil(pattern.len()));
        value.truncate(row.size as usize);
        Mutation { key: key(row.key), value: (!row.delete).then(|| value.into()) }
    };
    rows.iter().enumerate().map(mutation).collect()
}

impl Server {
    pub(super) async fn perform(self: Arc<Self>, op: Op) -> Result<Reply, Violation> {
        let id = |region: u8| RegionId(region.into());
        let result = match op {
            Op::Write { regions, rows, abandon } => {
                self.write(&regions.into_iter().map(id).collect::<Vec<_>>(), &rows, abandon).await
            }
            Op::Flush { region, abandon } => self.flush(id(region), abandon).await,
            Op::FlushDue => self.flush_due().await,
            Op::WaitDurable { region } => self.wait_durable(id(region)).await,
            Op::Read { region, key: number } => self.read(id(region), key(number)).await,
            Op::Scan { region, back } => self.scan(id(region), back).await,
            Op::Reopen { region } => self
                .reopen(id(region), &mut *self.turn(id(region)).await)
                .await
                .map(|()| String::new()),
            Op::Drop { region } => self.drop_region(id(region)).await,
            Op::Restart => self.close_log().await.map(|()| String::new()),
            Op::Handover { .. } | Op::Wipe => {
                *self.reason.lock() = Some(op);
                self.interrupt.notify_one();
                Ok(String::new())
            }
        };
        if self.log.stopped().is_some() {
            self.interrupt.notify_one();
        }
        match result {
            Ok(detail) => Ok(Reply::Acknowledged(detail)),
            Err(Trouble::Refused(why)) => Ok(Reply::Failed(why)),
            Err(
                Trouble::Fault(why)
                | Trouble::LogDown(why)
                | Trouble::Damaged(why)
                | Trouble::Wiped(why),
            ) => Ok(Reply::Unknown(why)),
            Err(Trouble::Broken(violation)) => Err(violation),
        }
    }

    pub(super) fn with_model<T>(
        &self,
        id: RegionId,
        look: impl FnOnce(&mut RegionModel) -> T,
    ) -> T {
        look(self.judge.model.lock().region(id))
    }

    /// Runs `call`, and with `abandon` cancels it after a short random time.
    async fn patiently<T>(
        &self,
        abandon: bool,
        call: impl Future<Output = T> + Send,
    ) -> Result<T, Trouble> {
        if !abandon {
            return Ok(call.await);
        }
        let patience = Duration::from_micros(1 << (self.env.random() % 13));
        self.env
            .timeout(patience, call)
            .await
            .map_err(|timeout| Trouble::Fault(timeout.to_string()))
    }

    /// Its outcome is unknown until it is answered.
    pub(super) fn begin_write(&self, ids: &[RegionId], rows: &[Row]) -> (Ticket, Write) {
        let mut model = self.judge.model.lock();
        model.last_ticket.0 += 1;
        let (ticket, write) = (model.last_ticket, mutations(rows, model.last_ticket));
        ids.iter().for_each(|id| _ = model.region(*id).unknown.insert(ticket, write.clone()));
        (ticket, write)
    }

    pub(super) async fn write(
        &self,
        ids: &[RegionId],
        rows: &[Row],
        abandon: bool,
    ) -> Result<String, Trouble> {
        let mut regions = Vec::new();
        for id in ids {
            regions.push(self.region(*id).await?);
        }
        let (ticket, write) = self.begin_write(ids, rows);
        let batch = regions.iter().map(|region| (&**region, write.to_vec())).collect();
        let result = self.patiently(abandon, self.regions.write_batch(batch)).await?;
        let result = result.map_err(self.blame(ids[0]));
        if matches!(result, Ok(_) | Err(Trouble::Refused(_))) {
            ids.iter()
                .for_each(|id| _ = self.with_model(*id, |model| model.unknown.remove(&ticket)));
        }
        let entries = result?;
        for (id, entry) in &entries {
            self.with_model(*id, |model| {
                log::check_new_id(*id, model, *entry)
                    .map(|()| model.entries.insert(*entry, write.clone()))
            })?;
        }
        if !self.judge.settings.acks_early() {
            entries
                .iter()
                .for_each(|(id, entry)| self.promise_logged(*id, self.generation(*id), *entry));
        }
        let entries: Vec<String> = entries.values().map(|entry| format!("entry {entry}")).collect();
        Ok(entries.join(" and "))
    }

    /// Records that the log has promised `entry`, unless the region has been reopened since.
    pub(super) fn promise_logged(&self, id: RegionId, generation: u64, entry: EntryId) {
        let logged = self.judge.settings.provider(id) != Provider::Noop;
        if logged
            && generation == self.generation(id)
            && self.with_model(id, |model| model.promised < entry)
        {
            self.with_model(id, |model| model.promise(entry));
            self.promised(id);
        }
    }

    pub(super) async fn flush(&self, id: RegionId, abandon: bool) -> Result<String, Trouble> {
        let region = self.region(id).await?;
        let (generation, acknowledged) =
            (self.generation(id), self.with_model(id, |model| model.last()));
        let watermark = self.patiently(abandon, region.flush()).await?.map_err(self.blame(id))?;
        if watermark < acknowledged {
            let rest = format_args!(
                "flushed through entry {watermark}, after acknowledging entry {acknowledged}"
            );
            return Err(broken(WATERMARK_MONOTONIC, id, rest).into());
        }
        if generation == self.generation(id) {
            self.with_model(id, |model| model.flushed(watermark));
            self.env.world().publish(format_args!("region {id} watermark"), watermark.0);
            self.promised(id);
        }
        Ok(format!("watermark {watermark}"))
    }

    async fn flush_due(&self) -> Result<String, Trouble> {
        let due = self.regions.due_for_flush();
        for region in &due {
            self.flush(region.id(), false).await?;
        }
        Ok(format!("{} flushed", due.len()))
    }

    async fn wait_durable(&self, id: RegionId) -> Result<String, Trouble> {
        let region = self.region(id).await?;
        let (generation, last) = (self.generation(id), self.with_model(id, |model| model.last()));
        region.wait_durable(last).await.map_err(self.blame(id))?;
        self.promise_logged(id, generation, last);
        Ok(format!("through entry {last}"))
    }

    async fn read(&self, id: RegionId, key: Bytes) -> Result<String, Trouble> {
        let region = self.region(id).await?;
        let (generation, since) = (self.generation(id), self.with_model(id, |model| model.last()));
        let found = region.snapshot().await.map_err(self.blame(id))?;
        let value = region.get(&key).await.map_err(self.blame(id))?;
        if generation == self.generation(id) {
            if found.entry < since {
                let rest = format_args!(
                    "acknowledged entry {since}, and then showed entry {}",
                    found.entry
                );
                return Err(broken(ACKED_DURABLE, id, rest).into());
            }
            self.with_model(id, |model| {
                rows::check_snapshot(id, model, &found)?;
                rows::check_get(id, model, found.entry, &key, value.as_ref())
            })?;
        }
        Ok(format!("{} rows at entry {}", found.rows.len(), found.entry))
    }

    async fn scan(&self, id: RegionId, back: u8) -> Result<String, Trouble> {
        let region = self.region(id).await?;
        let (generation, tail) = (self.generation(id), self.with_model(id, |model| model.last()));
        let before =
            self.with_model(id, |model| model.entries.keys().nth_back(back.into()).copied());
        let from = before.unwrap_or_default().next();
        let scan =
            async { region.transactions(ScanFrom::Id(from)).await?.try_collect::<Vec<_>>().await };
        let found = match scan.await {
            _ if generation != self.generation(id) => return Ok("overtaken".to_owned()),
            Err(RegionError::Wal(WalError::Trimmed { wanted, .. }))
                if wanted <= region.watermark() =>
            {
                return Err(Trouble::Refused(format!("entry {wanted} is flushed and trimmed")));
            }
            found => found.map_err(self.blame(id))?,
        };
        let tail =
            if self.judge.settings.provider(id) == Provider::Noop { EntryId(0) } else { tail };
        self.with_model(id, |model| {
            log::check_scan(id, model, (from, tail, !self.judge.settings.is_shared()), &found)
        })?;
        Ok(format!("{} entries", found.len()))
    }

    async fn drop_region(&self, id: RegionId) -> Result<String, Trouble> {
        self.drop_in_turn(id, &mut *self.turn(id).await).await.map(|()| String::new())
    }

    pub(super) async fn drop_in_turn(
        &self,
        id: RegionId,
        slot: &mut Option<Handle>,
    ) -> Result<(), Trouble> {
        self.forget_handle(id, slot);
        self.with_model(id, |model| {
            if model.existence == Existence::Present {
                model.existence = Existence::Either;
            }
        });
        self.regions.drop_region(id).await.map_err(self.blame(id))?;
        self.with_model(id, |model| *model = RegionModel::default());
        *self.judge.model.lock().settlings.entry(id).or_default() += 1;
        self.judge.promise();
        Ok(())
    }
}
