//! Light table pipelines. Like the real sink, each goes on writing what it has admitted after it is
//! told to stop. Each write is checked against `single-writer` as it is issued.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::capture::{
    Catalog, Driver, DriverError, Duties, FeedName, TablePipeline, Tables,
};
use crashlab_core::scheduler::{FeedInfo, Watermarks};
use crashlab_core::{CaptureId, TableId, Ts};
use crashlab_env::Env;
use crashlab_env::meta_store::LeaseId;
use crashlab_sim::{SimEnv, SimMeta};
use parking_lot::Mutex;

use super::model::Model;
use crate::cluster::FORMER_WRITER;
use crate::invariants::SINGLE_WRITER;

#[derive(Clone)]
pub(super) struct Light {
    pub(super) env: SimEnv,
    pub(super) node: u8,
    pub(super) write_ms: u16,
    pub(super) meta: SimMeta,
    pub(super) model: Arc<Mutex<Model>>,
}

/// One changefeed on one capture.
struct Feed {
    light: Light,
    capture: CaptureId,
    feed: String,
}

impl Driver for Light {
    fn own(
        &self,
        capture: CaptureId,
        feed: &FeedName,
        _: &FeedInfo,
        _: Ts,
    ) -> Result<Box<dyn Duties>, DriverError> {
        Ok(Box::new(Feed { light: self.clone(), capture, feed: feed.to_string() }))
    }

    fn process(
        &self,
        capture: CaptureId,
        feed: &FeedName,
        _: &FeedInfo,
    ) -> Result<Box<dyn Tables>, DriverError> {
        Ok(Box::new(Feed { light: self.clone(), capture, feed: feed.to_string() }))
    }
}

impl Duties for Feed {
    fn catalog(&mut self, ts: Ts) -> Catalog {
        self.light.model.lock().catalog(ts)
    }

    fn execute_ddl(&mut self, ts: Ts) -> bool {
        let (done, mut model) =
            (self.light.env.random().is_multiple_of(2), self.light.model.lock());
        model.downstreams.entry(self.feed.clone()).or_default().ddls.extend(done.then_some(ts));
        done
    }
}

impl Tables for Feed {
    fn start_table(&mut self, table: TableId, start: Ts) -> Box<dyn TablePipeline> {
        let (light, feed, capture) = (self.light.clone(), self.feed.clone(), self.capture);
        let world = light.env.world();
        world
            .note(format_args!("table {table} of {feed} starts from {start} on capture {capture}"));
        let mut model = self.light.model.lock();
        model.pipelines_started += 1;
        let serial = model.pipelines_started;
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
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, DriverError> {
        let Writer { light, table, queue, .. } = &*self.writer;
        let mut model = light.model.lock();
        if model.failing.remove(&light.node) {
            return Err(format!("table {table} was told to fail").into());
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
