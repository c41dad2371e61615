//! Performs each operation on the core, and tells the model and the checkers what came of it.

use crashlab_core::region::Mutation;
use crashlab_core::wal::{ENTRY_SIZE_MAX, ScanFrom};
use futures_util::TryStreamExt;

use super::{CallResult, Handle, Server};
use crate::checkers::{acked_durable, ids_increase, no_phantom, watermark_monotonic};
use crate::excuses::{ASKED_FOR, Call, CallError};
use crate::models::{Existence, RegionModel, Write, WriteId};
use crate::prelude::*;
use crate::suites::wal::plan::{Op, RowWrite};

fn key(number: u8) -> Bytes {
    format!("k{number}").into()
}

/// Values name their write, and hold no zero byte, so a lost sector always shows.
fn mutations(rows: &[RowWrite], write_id: WriteId) -> Write {
    let mutation = |(index, row): (usize, &RowWrite)| {
        let pattern = format!("{}.{index};", write_id.0).into_bytes();
        let mut value = pattern.repeat((row.size as usize).div_ceil(pattern.len()));
        value.truncate(row.size as usize);
        Mutation { key: key(row.key), value: (!row.delete).then(|| value.into()) }
    };
    rows.iter().enumerate().map(mutation).collect()
}

impl Server {
    pub async fn perform(self: Arc<Self>, op: Op) -> Verdict<Reply> {
        let id = |region: u8| RegionId(region.into());
        let turn = |region| self.turn(id(region));
        let done = |result: CallResult| result.map(|()| String::new());
        let result = match op {
            Op::Write { regions, rows, abandon } => {
                self.write(&regions.into_iter().map(id).collect::<Vec<_>>(), &rows, abandon).await
            }
            Op::Flush { region, abandon } => self.flush(id(region), abandon).await,
            Op::Compact { region, abandon } => {
                let goes_on = self.compact(id(region), abandon).await;
                goes_on.map(|goes_on| if goes_on { "more to do" } else { "done" }.to_owned())
            }
            Op::FlushDue => self.flush_due().await,
            Op::WaitDurable { region } => self.wait_durable(id(region)).await,
            Op::Read { region, key: number } => self.read(id(region), key(number)).await,
            Op::Scan { region, back } => self.scan(id(region), back).await,
            Op::Reopen { region } => done(self.reopen(id(region), &mut *turn(region).await).await),
            Op::Drop { region } => {
                done(self.drop_in_turn(id(region), &mut *turn(region).await).await)
            }
            Op::Restart => done(self.close_log().await),
            Op::Reconfigure(change) => {
                self.context.configured.lock().push(self.context.settings.changed(&change).into());
                Ok(String::new())
            }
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
            Err(CallError::Refused(why)) => Ok(Reply::Failed(why)),
            Err(error) => error.excused().map(Reply::Unknown),
        }
    }

    pub fn with_model<T>(&self, id: RegionId, look: impl FnOnce(&mut RegionModel) -> T) -> T {
        look(self.context.model.lock().region(id))
    }

    /// Runs a write, a flush or a compaction, and with `abandon` cancels it after a short random time.
    async fn change<T>(
        &self,
        (call, ids): (&Call, &[RegionId]),
        abandon: bool,
        change: impl Future<Output = Result<T, RegionError>> + Send,
    ) -> CallResult<T> {
        let count = |id: &RegionId, by| {
            let calls = &mut self.context.model.lock().unsettled_calls;
            let calls = calls.entry(*id).or_default();
            *calls = calls.saturating_add_signed(by);
        };
        let generations = Vec::from_iter(ids.iter().map(|id| self.generation(*id)));
        ids.iter().for_each(|id| count(id, 1));
        let result = match abandon {
            false => change.await,
            true => {
                let retry_policy = Duration::from_micros(1 << (self.env.random() % 13));
                let result = self.env.timeout(retry_policy, change).await;
                result.map_err(|timeout| CallError::Fault(timeout.to_string()))?
            }
        };
        let result = result.map_err(self.classify(call, ids[0]));
        if matches!(result, Ok(_) | Err(CallError::Refused(_))) {
            let same_handle = |(id, then): &(&RegionId, u64)| self.generation(**id) == *then;
            ids.iter().zip(generations).filter(same_handle).for_each(|(id, _)| count(id, -1));
        }
        self.step();
        result
    }

    /// Records a write, whose outcome is unknown until it is answered.
    pub fn begin_write(&self, ids: &[RegionId], rows: &[RowWrite]) -> (WriteId, Write) {
        let mut model = self.context.model.lock();
        model.last_write.0 += 1;
        let (write_id, write) = (model.last_write, mutations(rows, model.last_write));
        ids.iter().for_each(|id| _ = model.region(*id).unknown.insert(write_id, write.clone()));
        (write_id, write)
    }

    pub fn acknowledged(&self, id: RegionId, entry: EntryId, write: &Write) -> Verdict {
        ids_increase::check(id, self.last(id), entry)?;
        self.with_model(id, |model| model.entries.insert(entry, write.clone()));
        Ok(())
    }

    pub async fn write(
        &self,
        ids: &[RegionId],
        rows: &[RowWrite],
        abandon: bool,
    ) -> CallResult<String> {
        let (call, mut regions) = (self.begin_call(), Vec::new());
        for id in ids {
            regions.push(self.region(*id).await?);
        }
        let (write_id, write) = self.begin_write(ids, rows);
        let batch = regions.iter().map(|region| (&**region, write.to_vec())).collect();
        let is_too_large = rows.iter().any(|row| !row.delete && row.size as usize > ENTRY_SIZE_MAX);
        let written = async {
            match self.regions.write_batch(batch).await {
                Err(error @ RegionError::Wal(WalError::TooLarge { .. })) if is_too_large => {
                    Ok(Err(error))
                }
                result => result.map(Ok),
            }
        };
        let result = self.change((&call, ids), abandon, written).await.and_then(|written| {
            written.or_else(|error| {
                call.accept(Some(ASKED_FOR), &error)?;
                Err(CallError::Refused(error.to_string()))
            })
        });
        if matches!(result, Ok(_) | Err(CallError::Refused(_))) {
            ids.iter()
                .for_each(|id| _ = self.with_model(*id, |model| model.unknown.remove(&write_id)));
        }
        let entries = result?;
        for (id, entry) in &entries {
            self.acknowledged(*id, *entry, &write)?;
        }
        if !self.context.settings.acks_early() {
            entries
                .iter()
                .for_each(|(id, entry)| self.promise_logged(*id, self.generation(*id), *entry));
        }
        let entries: Vec<String> = entries.values().map(|entry| format!("entry {entry}")).collect();
        Ok(entries.join(" and "))
    }

    /// Records that the log has promised `entry`, unless the region has been reopened since.
    pub fn promise_logged(&self, id: RegionId, generation: u64, entry: EntryId) {
        let logged = self.context.is_logged(id);
        if logged
            && generation == self.generation(id)
            && self.with_model(id, |model| model.promised < entry)
        {
            self.with_model(id, |model| model.promise(entry));
            self.promised(id);
        }
    }

    pub async fn flush(&self, id: RegionId, abandon: bool) -> CallResult<String> {
        let (call, region) = (self.begin_call(), self.region(id).await?);
        let (generation, acknowledged) = (self.generation(id), self.last(id));
        let watermark = self.change((&call, &[id]), abandon, region.flush()).await?;
        watermark_monotonic::check_region(id, acknowledged, watermark)?;
        if generation == self.generation(id) {
            self.with_model(id, |model| model.flushed(watermark));
            self.env.world().publish(format_args!("region {id} watermark"), watermark.0);
            self.promised(id);
        }
        Ok(format!("watermark {watermark}"))
    }

    /// Says whether more steps follow. No step may change a row, so the model hears nothing of it.
    pub async fn compact(&self, id: RegionId, abandon: bool) -> CallResult<bool> {
        let call = self.begin_call();
        let region = self.region(id).await?;
        self.change((&call, &[id]), abandon, region.compact()).await
    }

    async fn flush_due(&self) -> CallResult<String> {
        let due = self.regions.due_for_flush();
        for region in &due {
            self.flush(region.id(), false).await?;
        }
        Ok(format!("{} flushed", due.len()))
    }

    async fn wait_durable(&self, id: RegionId) -> CallResult<String> {
        let (call, region) = (self.begin_call(), self.region(id).await?);
        let (generation, last) = (self.generation(id), self.last(id));
        region.wait_durable(last).await.map_err(self.classify(&call, id))?;
        self.promise_logged(id, generation, last);
        Ok(format!("through entry {last}"))
    }

    async fn read(&self, id: RegionId, key: Bytes) -> CallResult<String> {
        let (call, region) = (self.begin_call(), self.region(id).await?);
        let (generation, since) = (self.generation(id), self.last(id));
        let found = region.snapshot().await.map_err(self.classify(&call, id))?;
        let value = region.get(&key).await.map_err(self.classify(&call, id))?;
        if generation == self.generation(id) {
            acked_durable::check_read_end(id, since, found.entry)?;
            self.with_model(id, |model| {
                acked_durable::check_rows(id, model, &found)?;
                // The point read may see any state from the snapshot on.
                let later = model.entries.range(found.entry..).map(|(entry, _)| *entry);
                let states = later.chain([found.entry]).map(|entry| model.rows_at(entry));
                no_phantom::check_value(id, &key, value.as_ref(), states)
            })?;
        }
        Ok(format!("{} rows at entry {}", found.rows.len(), found.entry))
    }

    async fn scan(&self, id: RegionId, back: u8) -> CallResult<String> {
        let (call, region) = (self.begin_call(), self.region(id).await?);
        let (generation, tail) = (self.generation(id), self.last(id));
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
                let why = format!("entry {wanted} is flushed and trimmed");
                call.accept(Some(ASKED_FOR), &why)?;
                return Err(CallError::Refused(why));
            }
            found => found.map_err(self.classify(&call, id))?,
        };
        let is_logged = self.context.is_logged(id);
        let (settings, mut model) = (&self.context.settings, self.context.model.lock());
        let next =
            no_phantom::check_scan(id, model.region(id), from, !settings.is_shared(), &found)?;
        if is_logged && model.region(id).entries.contains_key(&tail) {
            acked_durable::check_read_end(id, tail, EntryId(next.0 - 1))?;
        }
        Ok(format!("{} entries", found.len()))
    }

    pub async fn drop_in_turn(&self, id: RegionId, slot: &mut Option<Handle>) -> CallResult {
        let call = self.begin_call();
        self.forget_handle(id, slot);
        self.with_model(id, |model| {
            if model.existence == Existence::Present {
                model.existence = Existence::Either;
            }
        });
        self.regions.drop_region(id).await.map_err(self.classify(&call, id))?;
        self.step();
        self.with_model(id, |model| *model = RegionModel::default());
        self.next_epoch(id);
        self.context.promise();
        Ok(())
    }
}
