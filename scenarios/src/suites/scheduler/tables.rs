//! Mock table pipelines. Like the real sink, each goes on writing what it has admitted after it is
//! told to stop, and even after it is dropped, for as long as its changefeed has a table left on the
//! capture. Each write is checked against `single-writer` as it is issued.

use std::sync::Weak;

use crashlab_core::capture::{
    Catalog, Driver, DriverError, FeedName, OwnerTasks, TablePipeline, Tables,
};
use crashlab_core::scheduler::FeedInfo;

use crate::checkers::{checkpoint_covered, single_writer};
use crate::fixtures::cluster::{Departures, FORMER_WRITER, has_lease, node_name};
use crate::models::SchedulerModel;
use crate::prelude::*;

#[derive(Clone)]
pub struct MockDriver {
    pub env: SimEnv,
    pub node: u8,
    pub write_ms: u16,
    pub meta: SimMeta,
    pub model: Arc<Mutex<SchedulerModel>>,
    pub departures: Departures,
}

/// One changefeed on one capture.
struct Feed {
    driver: MockDriver,
    capture: CaptureId,
    feed: String,
    start: Ts,
    /// Stands for the sink that its tables share.
    sink: Arc<()>,
}

impl MockDriver {
    fn feed(&self, capture: CaptureId, feed: &FeedName, info: &FeedInfo) -> Box<Feed> {
        let (driver, feed) = (self.clone(), feed.to_string());
        Box::new(Feed { driver, capture, feed, start: info.start_ts, sink: Arc::default() })
    }
}

impl Driver for MockDriver {
    fn own(
        &self,
        capture: CaptureId,
        feed: &FeedName,
        info: &FeedInfo,
        _: Ts,
    ) -> Result<Box<dyn OwnerTasks>, DriverError> {
        Ok(self.feed(capture, feed, info))
    }

    fn process(
        &self,
        capture: CaptureId,
        feed: &FeedName,
        info: &FeedInfo,
    ) -> Result<Box<dyn Tables>, DriverError> {
        Ok(self.feed(capture, feed, info))
    }
}

impl OwnerTasks for Feed {
    fn catalog(&mut self, ts: Ts) -> Catalog {
        self.driver.model.lock().catalog(ts)
    }

    fn execute_ddl(&mut self, ts: Ts) -> bool {
        let verdict =
            checkpoint_covered::check_ddl(&self.driver.model.lock(), &self.feed, self.start, ts);
        verdict.unwrap_or_else(|violation| self.driver.env.world().fail(violation));
        let done = self.driver.env.random().is_multiple_of(2);
        self.driver.model.lock().downstream(&self.feed).ddls.extend(done.then_some(ts));
        done
    }
}

impl Tables for Feed {
    fn start_table(&mut self, table: TableId, start: Ts) -> Box<dyn TablePipeline> {
        let (driver, feed, capture) = (self.driver.clone(), self.feed.clone(), self.capture);
        let note = format_args!("table {table} of {feed} starts from {start} on capture {capture}");
        driver.env.world().note_about(format_args!("table {table}"), note);
        let mut model = self.driver.model.lock();
        model.pipelines_started += 1;
        let (serial, sink) = (model.pipelines_started, Arc::downgrade(&self.sink));
        let writer = Arc::new(Writer {
            driver,
            feed,
            table,
            capture,
            serial,
            sink,
            queue: Mutex::default(),
        });
        Box::new(MockPipeline { writer, admitted: start, frozen: None, _sink: self.sink.clone() })
    }
}

struct Writer {
    driver: MockDriver,
    feed: String,
    table: TableId,
    capture: CaptureId,
    serial: u64,
    sink: Weak<()>,
    /// The rows admitted and not yet written.
    queue: Mutex<VecDeque<Ts>>,
}

impl Writer {
    async fn drain(self: Arc<Self>) {
        let env = &self.driver.env;
        while let Some(ts) = { self.queue.lock().front().copied() } {
            if self.sink.strong_count() == 0 {
                return;
            }
            self.observe_write(ts);
            let micros = env.random() % (1_000 * u64::from(self.driver.write_ms) + 1);
            env.sleep(Duration::from_micros(micros)).await;
            let mut model = self.driver.model.lock();
            model.downstream(&self.feed).rows.insert((ts, self.table));
            model.writes += 1;
            self.queue.lock().pop_front();
        }
    }

    fn observe_write(&self, ts: Ts) {
        let Self { driver, feed, table, capture, serial, .. } = self;
        let newest = {
            let mut model = driver.model.lock();
            let newest =
                model.downstream(feed).writers.entry(*table).or_insert((*serial, *capture));
            *newest = (*newest).max((*serial, *capture));
            newest.1
        };
        if newest == *capture {
            return;
        }
        driver.env.probe(FORMER_WRITER);
        if has_lease(&driver.meta, *capture) && has_lease(&driver.meta, newest) {
            let row = format_args!("the row at {ts} of table {table} of {feed}");
            let violation = driver
                .meta
                .inspect(|meta| single_writer::second_writer(meta, row, *capture, Some(newest)));
            driver.env.world().fail(violation.about(format_args!("table {table}")));
        }
    }
}

struct MockPipeline {
    writer: Arc<Writer>,
    admitted: Ts,
    frozen: Option<Ts>,
    _sink: Arc<()>,
}

impl MockPipeline {
    fn checkpoint(&self) -> Ts {
        self.writer.queue.lock().front().map_or(self.admitted, |ts| ts.previous())
    }
}

impl TablePipeline for MockPipeline {
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, DriverError> {
        let Writer { driver, table, queue, .. } = &*self.writer;
        let mut model = driver.model.lock();
        if model.failing.remove(&driver.node) {
            driver.departures.expect(driver.env.world(), node_name(driver.node));
            return Err(format!("table {table} was told to fail").into());
        }
        if let Some(frozen) = self.frozen {
            // A table that has been told to stop admits nothing more.
            return Ok(Watermarks::at(frozen));
        }
        let was_idle = queue.lock().is_empty();
        queue.lock().extend(
            model.rows(self.admitted, limit).filter(|(_, of)| of == table).map(|(ts, _)| ts),
        );
        self.admitted = self.admitted.max(limit);
        if was_idle && !queue.lock().is_empty() {
            driver.env.spawn(self.writer.clone().drain()).detach();
        }
        Ok(Watermarks { checkpoint: self.checkpoint(), resolved: model.now })
    }

    fn workload(&self) -> u32 {
        self.writer.driver.model.lock().workload(self.writer.table)
    }

    fn stop(&mut self) -> Option<Ts> {
        let now = self.checkpoint();
        Some(*self.frozen.get_or_insert(now)).filter(|_| self.writer.queue.lock().is_empty())
    }
}
