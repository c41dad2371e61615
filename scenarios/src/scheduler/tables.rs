//! Light table pipelines. Like the real sink, each goes on writing what it has admitted after it is
//! told to stop. Each write is checked against `single-writer` as it is issued.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::capture::{Catalog, Driver, FeedName, TablePipeline};
use crashlab_core::scheduler::Watermarks;
use crashlab_core::{CaptureId, TableId, Ts};
use crashlab_env::meta_store::LeaseId;
use crashlab_env::{Env, Probe};
use crashlab_sim::{SimEnv, SimMeta};
use parking_lot::Mutex;

use super::model::Model;
use crate::invariants::SINGLE_WRITER;

pub(super) const FORMER_WRITER: Probe = Probe::new("former-capture-writes-after-successor");

#[derive(Clone)]
pub(super) struct Light {
    pub(super) env: SimEnv,
    pub(super) node: u8,
    pub(super) write_ms: u16,
    pub(super) meta: SimMeta,
    pub(super) model: Arc<Mutex<Model>>,
}

impl Driver for Light {
    fn catalog(&self, ts: Ts) -> Result<Catalog, String> {
        Ok(self.model.lock().catalog(ts))
    }

    fn execute_ddl(&self, feed: &FeedName, ts: Ts) -> Result<bool, String> {
        let done = self.env.random().is_multiple_of(2);
        self.model
            .lock()
            .downstreams
            .entry(feed.to_string())
            .or_default()
            .ddls
            .extend(done.then_some(ts));
        Ok(done)
    }

    fn start_table(
        &self,
        capture: CaptureId,
        feed: &FeedName,
        table: TableId,
        start: Ts,
    ) -> Box<dyn TablePipeline> {
        self.env
            .world()
            .note(format_args!("table {table} of {feed} starts from {start} on capture {capture}"));
        let mut model = self.model.lock();
        model.pipelines_started += 1;
        let (light, feed, serial) = (self.clone(), feed.to_string(), model.pipelines_started);
        let writer =
            Arc::new(Writer { light, feed, table, capture, serial, queue: Mutex::default() });
        Box::new(Pipeline { writer, admitted: start, frozen: None })
    }
}

struct Writer {
    light: Light,
    feed: String,
    table: TableId,
    capture: CaptureId,
    serial: u64,
    /// The rows admitted and not yet written.
    queue: Mutex<VecDeque<Ts>>,
}

impl Writer {
    async fn drain(self: Arc<Self>) {
        let env = &self.light.env;
        while let Some(ts) = { self.queue.lock().front().copied() } {
            self.check_alone(ts);
            env.sleep(Duration::from_micros(
                env.random() % (1_000 * u64::from(self.light.write_ms) + 1),
            ))
            .await;
            self.light
                .model
                .lock()
                .downstreams
                .entry(self.feed.clone())
                .or_default()
                .rows
                .insert((ts, self.table));
            self.queue.lock().pop_front();
        }
    }

    fn check_alone(&self, ts: Ts) {
        let Self { light, feed, table, capture, serial, .. } = self;
        let newest = {
            let mut model = light.model.lock();
            let newest = model
                .downstreams
                .entry(feed.clone())
                .or_default()
                .writers
                .entry(*table)
                .or_insert((*serial, *capture));
            *newest = (*newest).max((*serial, *capture));
            newest.1
        };
        if newest == *capture {
            return;
        }
        light.env.probe(FORMER_WRITER);
        if light
            .meta
            .inspect(|meta| [capture, &newest].iter().all(|id| meta.due(LeaseId(id.0)).is_some()))
        {
            let message = format!(
                "capture {capture} issued the row at {ts} of table {table} of {feed} after capture {newest} had begun to write it, and both leases are live"
            );
            light
                .env
                .world()
                .fail(SINGLE_WRITER.broken(message).about(format_args!("table {table}")));
        }
    }
}

struct Pipeline {
    writer: Arc<Writer>,
    admitted: Ts,
    frozen: Option<Ts>,
}

impl Pipeline {
    fn checkpoint(&self) -> Ts {
        self.writer.queue.lock().front().map_or(self.admitted, |ts| ts.previous())
    }
}

impl TablePipeline for Pipeline {
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, String> {
        let Writer { light, table, queue, .. } = &*self.writer;
        let mut model = light.model.lock();
        if model.failing.remove(&light.node) {
            return Err(format!("table {table} was told to fail"));
        }
        let was_idle = queue.lock().is_empty();
        queue.lock().extend(
            model.rows(self.admitted, limit).filter(|(_, of)| of == table).map(|(ts, _)| ts),
        );
        self.admitted = self.admitted.max(limit);
        if was_idle && !queue.lock().is_empty() {
            light.env.spawn(self.writer.clone().drain()).detach();
        }
        Ok(Watermarks { checkpoint: self.checkpoint(), resolved: model.now })
    }

    fn stop(&mut self) -> Option<Ts> {
        let now = self.checkpoint();
        Some(*self.frozen.get_or_insert(now)).filter(|_| self.writer.queue.lock().is_empty())
    }
}
