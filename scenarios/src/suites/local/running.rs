//! A copy of the installation, with no faults and no monitors, and what an operator does with it.

use std::path::Path;

use async_trait::async_trait;
use crashlab_core::binlog::{Edit, NodeOptions, Source, SourceOptions, Statement};
use crashlab_core::capture::{Admin, CaptureError, CaptureOptions, FeedName};
use crashlab_core::change::{Column, ColumnType, Value};
use crashlab_core::meta::LocalMeta;
use crashlab_core::pipeline::{self, FeedSpec, Mismatch, PipelineError};
use crashlab_core::scheduler::{FeedState, Phase};
use crashlab_core::server::{LOCAL_SINK, Local, redo_options, sink_options};
use crashlab_core::sink::Consumer;
use crashlab_env::Instant;
use crashlab_env::meta_store::MetaStore;

use super::plan;
use crate::checkers::damage_noticed::{self, Rows};
use crate::checkers::unexplained;
use crate::fixtures::local::open_folder;
use crate::fixtures::repick;
use crate::fixtures::retaining::RetainingStore;
use crate::models::key_and_text;
use crate::prelude::*;

const LOOK_EVERY: Duration = Duration::from_millis(200);
const LOOKS_MAX: u32 = 150;
const OUTAGE: &str = "the sink cannot be reached for now";

#[derive(Clone, Copy)]
pub struct Feed {
    name: &'static str,
    sink: &'static str,
}

pub const FIRST: Feed = Feed { name: "default", sink: LOCAL_SINK };
const FILTERED: Feed = Feed { name: "filtered", sink: "local://filtered" };

#[derive(Clone, Default)]
pub struct Setup {
    pub accept_loss: bool,
    /// It takes the place of the first changefeed's folder.
    pub shared_sink: Option<SimStore>,
    /// For this long after the start, most attempts to open a sink fail.
    pub sink_outage: Duration,
    /// The sink's files expire after this many days, unless it is 0.
    pub expiration_days: u32,
    /// The shared sink refuses to delete data files.
    pub retains_files: bool,
}

/// What ends the use of an installation.
pub enum Stop {
    /// The program has given an error, as it should after a mishap.
    Error(String),
    /// The same, for an error that the manual has a cure for: one of the changefeed or its sink, or a
    /// start that advises the operator to accept the loss.
    Curable(String),
    Violation(Violation),
}

impl Stop {
    pub fn into_violation(self) -> Violation {
        match self {
            Self::Error(error) | Self::Curable(error) => unexplained(error),
            Self::Violation(violation) => violation,
        }
    }
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

fn error(error: impl Display) -> Stop {
    Stop::Error(error.to_string())
}

fn curable(error: impl Display) -> Stop {
    Stop::Curable(error.to_string())
}

fn is_running(feed: &FeedState) -> bool {
    feed.info.as_ref().is_some_and(|info| info.phase == Phase::Running)
}

pub fn node_options(accept_loss: bool) -> NodeOptions {
    let mut options = NodeOptions::default();
    options.accept_loss = accept_loss;
    options
}

/// Runs `local` on a node for as long as `work` takes.
pub async fn with_local<T: Send + 'static, F>(
    node: &Node,
    setup: Setup,
    work: impl FnOnce(Running) -> F + Send + 'static,
) -> Result<T, Stop>
where
    F: Future<Output = Result<T, Stop>> + Send,
{
    let main = |env: SimEnv| async move {
        let meta: Arc<dyn MetaStore> =
            Arc::new(LocalMeta::open(env.clone().into(), "meta".into()).await.map_err(error)?);
        let host = Arc::new(Folders::new(&env, &setup));
        let address = format!("{}:7000", env.node_name());
        let options = node_options(setup.accept_loss);
        let local = Local::start(
            env.clone().into(),
            Path::new("."),
            &address,
            options,
            meta.clone(),
            host.clone(),
            Box::new(|_| {}),
        );
        let local = local.await.map_err(|refusal| match refusal.is_mismatch() {
            true => Stop::Curable(refusal.to_string()),
            false => error(refusal),
        })?;
        let source = Source::new(env.clone().into(), meta.clone(), &SourceOptions::default());
        let admin = Admin::new(env.clone().into(), meta, &CaptureOptions::default());
        let mut stop = std::future::pending();
        tokio::select! {
            biased;
            ended = work(Running { env, host, source, admin }) => ended,
            Err(failure) = local.serve(&mut stop) => Err(error(failure)),
        }
    };
    node.run(main).await.map_err(|crashed| Stop::Violation(unexplained(crashed)))?
}

pub struct Running {
    pub env: SimEnv,
    host: Arc<Folders>,
    pub source: Source,
    pub admin: Admin,
}

impl Running {
    pub async fn read(&self, keys: Vec<(TableName, i64)>) -> Result<Rows, Stop> {
        let mut found = Rows::new();
        for (table, key) in keys {
            let row = self.source.get(&table, vec![Value::Int(key)]).await.map_err(error)?;
            found.extend(row.and_then(|row| Some(((table, key), key_and_text(&row)?.1))));
        }
        Ok(found)
    }

    /// Rebuilds the first changefeed, after which its sink must equal the source. It says whether that was
    /// possible: it must not go into another changefeed's sink.
    pub async fn rebuild(self, keys: Vec<i64>) -> Result<bool, Stop> {
        let name = FeedName::new(FIRST.name).map_err(error)?;
        match pipeline::rebuild_feed(&self.source, &self.admin, &*self.host, &name, &|_| {}).await {
            Err(PipelineError::Mismatch { reason: Mismatch::Foreign, .. }) => return Ok(false),
            // The workload has removed it.
            Err(PipelineError::Capture(CaptureError::Refused(_))) => return Ok(false),
            rebuilt => rebuilt.map_err(error)?,
        };
        let table = TableName::new("shop", "accepted");
        self.create(&table).await?;
        self.put(&table, 0).await?;
        self.check_sink(&keys).await.map(|()| true)
    }

    /// The first changefeed's sink must come to equal the source.
    pub async fn check_sink(&self, keys: &[i64]) -> Result<(), Stop> {
        self.compare(FIRST, keys, |_| true).await
    }

    async fn compare(
        &self,
        feed: Feed,
        keys: &[i64],
        takes: impl Fn(&TableName) -> bool,
    ) -> Result<(), Stop> {
        let catalog = self.source.catalog().await.map_err(error)?;
        let names = catalog.tables(Ts::MAX).map(|table| &table.schema.name);
        let mut keys = BTreeSet::from_iter(
            names.flat_map(|name| keys.iter().chain(&[0]).map(|key| (name.clone(), *key))),
        );
        // An older meta store brings back tables that the workload had dropped, with keys of their own.
        let found = self.await_sink(feed).await?;
        keys.extend(found.keys().cloned());
        keys.retain(|(name, _)| takes(name) && catalog.named(name).is_ok());
        let expected = self.read(Vec::from_iter(keys)).await?;
        Ok(damage_noticed::check_rows("the sink", &expected, &found)?)
    }

    /// A changefeed with a filter must get the old and the new rows of its own tables, and no others.
    pub async fn check_filter(self, keys: Vec<i64>) -> Result<(), Stop> {
        let filters: [(&[&str], &[&str]); 3] = [
            (&["shop.*", "!shop.t1", "!*.later-?"], &["t1", "later-2"]),
            (&["!shop.*", "s*.*", "!shop.later-2"], &["later-2"]),
            (&["*.*", "!shop.t2", "!other.*"], &["t2"]),
        ];
        let (rules, left_out) = repick(&self.env, &filters);
        let mut spec = FeedSpec::new(FILTERED.sink);
        spec.tables = rules.iter().map(|rule| (*rule).to_owned()).collect();
        let name = FeedName::new(FILTERED.name).map_err(error)?;
        pipeline::create_feed(&self.source, &self.admin, &name, &spec).await.map_err(error)?;
        for table in ["later", "later-2"] {
            self.create(&TableName::new("shop", table)).await?;
        }
        for table in self.source.catalog().await.map_err(error)?.tables(Ts::MAX) {
            self.put(&table.schema.name, 0).await?;
        }
        self.compare(FILTERED, &keys, |name| !left_out.contains(&&*name.table)).await
    }

    pub async fn create(&self, table: &TableName) -> Result<(), Stop> {
        let columns =
            vec![Column::key("id", ColumnType::BigInt), Column::new("v", ColumnType::Varchar(400))];
        let creation = Statement::CreateTable(table.clone(), columns, vec![NodeId(1)]);
        self.source.alter(&creation).await.map(drop).map_err(error)
    }

    /// Renames a table, unless the name is taken.
    pub async fn take_name(&self, table: &TableName, name: &TableName) -> Result<(), Stop> {
        match self.source.alter(&Statement::RenameTable(table.clone(), name.clone())).await {
            Ok(_) | Err(SourceError::Refused(_)) => Ok(()),
            Err(failure) => Err(error(failure)),
        }
    }

    /// Puts a row, and gives its text.
    pub async fn put(&self, table: &TableName, key: i64) -> Result<Arc<str>, Stop> {
        let text: Arc<str> = self.env.node_name().into();
        self.edit(table, Edit::Put(vec![Value::Int(key), Value::Text(text.clone())])).await?;
        Ok(text)
    }

    pub async fn delete(&self, table: &TableName, key: i64) -> Result<(), Stop> {
        self.edit(table, Edit::Delete(vec![Value::Int(key)])).await
    }

    async fn edit(&self, table: &TableName, edit: Edit) -> Result<(), Stop> {
        for placed in self.source.split(table, vec![edit]).await.map_err(error)? {
            self.source.commit(placed).await.map_err(error)?;
        }
        Ok(())
    }

    /// Why `status` shows a changefeed as not running well, if it does. An outage passes, and does not count.
    async fn failure(&self, feed: Feed) -> Result<Option<String>, Stop> {
        let name = FeedName::new(feed.name).map_err(error)?;
        let state = self.admin.status().await.map_err(error)?.feeds.remove(&name);
        Ok(match state.filter(is_running) {
            Some(state) => state.errors.into_values().find(|error| !error.contains(OUTAGE)),
            None => Some("the changefeed is shown as not running".to_owned()),
        })
    }

    pub async fn comes_to_fail(&self) -> Result<bool, Stop> {
        for _ in 0..LOOKS_MAX {
            self.env.sleep(LOOK_EVERY).await;
            if self.failure(FIRST).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The rows of a changefeed's sink, once that has every commit so far.
    pub async fn await_sink(&self, feed: Feed) -> Result<Rows, Stop> {
        self.await_checkpoint(feed).await?;
        let mut consumer = Consumer::new(plan::format_of(feed.sink)).map_err(error)?;
        let sink = self.host.open(feed.sink).await.map_err(error)?;
        consumer.catch_up(&*sink).await.map_err(curable)?;
        Ok(damage_noticed::rows_of(consumer.replica()))
    }

    /// Waits until a changefeed's sink has every commit so far.
    pub async fn await_checkpoint(&self, feed: Feed) -> Result<(), Stop> {
        let last = self.source.timestamp().await.map_err(error)?;
        let consumer = Consumer::new(plan::format_of(feed.sink)).map_err(error)?;
        let sink = self.host.open(feed.sink).await.map_err(error)?;
        let mut has_caught_up = false;
        for _ in 0..LOOKS_MAX {
            self.env.sleep(LOOK_EVERY).await;
            if let Some(failure) = self.failure(feed).await? {
                return Err(curable(failure));
            }
            // Another installation's checkpoint in the sink says nothing of this one's rows.
            let name = FeedName::new(feed.name).map_err(error)?;
            let state = self.admin.status().await.map_err(error)?.feeds.remove(&name);
            let published = state.and_then(|state| state.job).map(|job| job.checkpoint);
            has_caught_up =
                consumer.checkpoint(&*sink).await.map_err(curable)?.min(published) >= Some(last);
            if has_caught_up {
                break;
            }
        }
        Ok(damage_noticed::check_progress(has_caught_up)?)
    }
}

pub struct Folders {
    env: SimEnv,
    setup: Setup,
    outage_end: Instant,
}

impl Folders {
    pub fn new(env: &SimEnv, setup: &Setup) -> Self {
        let outage_end = env.now() + setup.sink_outage;
        Self { env: env.clone(), setup: setup.clone(), outage_end }
    }

    async fn open(&self, uri: &str) -> Result<Arc<dyn ObjectStore>, PipelineError> {
        match &self.setup.shared_sink {
            Some(store) if uri == LOCAL_SINK && self.setup.retains_files => {
                Ok(Arc::new(RetainingStore(store.client(&self.env))))
            }
            Some(store) if uri == LOCAL_SINK => Ok(store.client(&self.env)),
            _ => open_folder(&self.env, uri).await,
        }
    }
}

#[async_trait]
impl pipeline::Host for Folders {
    async fn sink(
        &self,
        _: CaptureId,
        uri: &str,
    ) -> Result<(Arc<dyn ObjectStore>, SinkOptions), PipelineError> {
        if self.env.now() < self.outage_end && repick(&self.env, &[true, true, false]) {
            return Err(PipelineError::Config(OUTAGE.to_owned()));
        }
        let (mut options, _) = sink_options(uri)?;
        options.file_expiration_days = self.setup.expiration_days;
        Ok((self.open(uri).await?, options))
    }

    async fn redo(&self, uri: &str) -> Result<(Arc<dyn ObjectStore>, RedoOptions), PipelineError> {
        Ok((self.open(uri).await?, redo_options()))
    }
}
