//! A run that starts on the files of a released build, which hold every type of column and of value.
//! Faults strike from the first start on. The monitors do not watch it, since they have not seen its past.

use std::path::Path;

use crashlab_core::binlog::{Edit, NodeOptions, Source, SourceOptions, Statement};
use crashlab_core::capture::{Admin, CaptureError, CaptureOptions, FeedName};
use crashlab_core::change::{Double, Row, Value};
use crashlab_core::meta::LocalMeta;
use crashlab_core::server::{Local, Remote};
use crashlab_core::sink::Consumer;
use crashlab_env::meta_store::MetaError;

use super::plan::{self, Op};
use super::running::{Folders, Setup};
use crate::checkers::{acked_durable, damage_noticed, recoverable, unexplained};
use crate::excuses::{Call, DISK_FAULT, is_outage};
use crate::fixtures::local::{ADDRESS, NODE};
use crate::fixtures::source::plan::SourceOp;
use crate::fixtures::stored_state::StoredState;
use crate::fixtures::{RESTART_DELAY_MAX, STANDSTILL};
use crate::models::added_column;
use crate::prelude::*;

const LOOK_EVERY: Duration = Duration::from_millis(200);
const KEYS: i64 = 12;

/// A changefeed of the released build.
struct Feed {
    name: &'static str,
    folder: &'static str,
    parameters: &'static str,
}

/// The second one has been left paused.
const FEEDS: [Feed; 2] = [
    Feed { name: "default", folder: "out/sink/", parameters: "" },
    Feed { name: "other", folder: "out/other/", parameters: "protocol=csv" },
];

/// The rows that the released build was given, as `.ci/released` has them. Each table has the keys 1 to 3.
fn released_rows() -> [(TableName, [Row; 3]); 2] {
    let text = |text: &str| Value::Text(text.into());
    let plain = |key, v, note| vec![Value::Int(key), text(v), text(note)];
    let numbers = |signed: i64, unsigned, double| {
        let small = Value::Int(signed.signum());
        let large = Value::Unsigned(unsigned);
        [small, Value::Unsigned(7), Value::Int(signed), large, Value::Double(Double(double))]
    };
    let others = |decimal, word, bytes: &[u8], time, json| {
        [text(decimal), text(word), Value::Binary(bytes.to_vec().into()), text(time), text(json)]
    };
    let typed =
        |key, values: &[&[Value]]| [&[Value::Int(key), text("old")], &values.concat()[..]].concat();
    let written = others("-0.25", "é", &[0, 255], "2026-01-31 23:59:59.125", "{\"a\":1}");
    let defaults = others("1.50", "none", b"abc", "2000-01-01 00:00:00.000", "[]");
    [
        (
            TableName::new("shop", "plain"),
            [plain(1, "changed", "late"), plain(2, "first", "added"), plain(3, "unsent", "added")],
        ),
        (
            TableName::new("shop", "typed"),
            [
                typed(1, &[&numbers(i64::MIN, u64::MAX, -1e300), &written]),
                typed(2, &[&numbers(5, 9, 0.5), &defaults]),
                typed(3, &[&vec![Value::Null; 10]]),
            ],
        ),
    ]
}

/// What a key may hold: the newest write that was acknowledged, or one that had no answer.
#[derive(Default)]
struct Possible {
    acknowledged: (Ts, Option<Row>),
    unanswered: Vec<Option<Row>>,
}

#[derive(Clone)]
struct Run {
    world: World,
    source: Source,
    admin: Arc<Admin>,
    keys: Arc<Mutex<BTreeMap<(TableName, i64), Possible>>>,
}

pub async fn run(world: &World, workload: Workload<Op>) -> Verdict {
    let node = world.node(NODE);
    let files = StoredState::of_release().map_err(recoverable::failed)?;
    files.write_to(&node.disk()).map_err(recoverable::failed)?;
    let host = node.host(|env| async move {
        let call = Call::begin(&env, Duration::ZERO);
        let Err(error) = serve(&env).await else { return Ok(()) };
        // Whether each error is the right one is left to the runs that the monitors watch.
        call.accept(call.struck(|_| true).then_some(DISK_FAULT), error)
    });
    let _host = host.restart_delay(Duration::from_millis(20)).restart_backoff(RESTART_DELAY_MAX);

    let remote = Arc::new(Remote::new(world.env().into(), ADDRESS.to_owned()));
    let admin =
        Arc::new(Admin::new(world.env().into(), remote.clone(), &CaptureOptions::default()));
    let source = Source::new(world.env().into(), remote, &SourceOptions::default());
    let mut keys = BTreeMap::new();
    for (table, rows) in released_rows() {
        for key in 0..KEYS {
            let row = rows.iter().find(|row| row[0] == Value::Int(key)).cloned();
            keys.insert(
                (table.clone(), key),
                Possible { acknowledged: (Ts(0), row), unanswered: Vec::new() },
            );
        }
    }
    let run = Run { world: world.clone(), source, admin, keys: Arc::new(Mutex::new(keys)) };
    workload.drive(&world.env(), |op| run.clone().perform(op)).await;
    world.heal().await;
    world.track_progress(2 * STANDSTILL, || ());
    run.check().await
}

async fn serve(env: &SimEnv) -> Result<(), SourceError> {
    let meta =
        LocalMeta::open(env.clone().into(), "meta".into()).await.map_err(RegionError::Wal)?;
    let meta = Arc::new(meta);
    let host = Arc::new(Folders::new(env, &Setup::default()));
    let options = NodeOptions::default();
    let report = Box::new(|_: &SourceError| {});
    let local = Local::start(
        env.clone().into(),
        Path::new("."),
        ADDRESS,
        options,
        meta.clone(),
        host,
        report,
    );
    let local = local.await?;
    let mut stop = std::future::pending();
    tokio::select! {
        biased;
        served = local.serve(&mut stop) => served,
        error = meta.failed() => Err(RegionError::Wal(error).into()),
    }
}

impl Run {
    async fn perform(self, op: Op) -> Verdict<Reply> {
        match op {
            Op::Source(op) => self.change_source(op).await,
            Op::Pause { other } => self.switch(&FEEDS[usize::from(other)], false).await,
            Op::Resume { other } => self.switch(&FEEDS[usize::from(other)], true).await,
            _ => Ok(Reply::Failed("an upgrade has no such step".to_owned())),
        }
    }

    /// Resumes or pauses a changefeed, which must still exist.
    async fn switch(&self, feed: &Feed, runs: bool) -> Verdict<Reply> {
        let name = FeedName::new(feed.name).map_err(unexplained)?;
        let switched = if runs { self.admin.resume(&name) } else { self.admin.pause(&name) };
        match switched.await {
            Ok(()) => Ok(Reply::Acknowledged(String::new())),
            Err(
                error @ (CaptureError::TimedOut | CaptureError::Meta(MetaError::Unavailable(_))),
            ) => Ok(Reply::Unknown(error.to_string())),
            Err(error) => Err(unexplained(error)),
        }
    }

    async fn change_source(&self, op: SourceOp) -> Verdict<Reply> {
        let [plain, typed] = released_rows();
        let (table, [template, ..]) = if op.table() == 1 { typed } else { plain };
        let result = match op {
            SourceOp::Write { edits, .. } => {
                let Some(edit) = edits.first() else {
                    return Ok(Reply::Acknowledged(String::new()));
                };
                let key = i64::from(edit.key) % KEYS;
                let text = Value::Text(format!("{:x}", self.world.env().random()).into());
                let row = [&[Value::Int(key), text], &template[2..]].concat();
                self.write(table, key, (!edit.delete).then_some(row)).await
            }
            SourceOp::AddColumn { first, .. } => self
                .source
                .alter(&Statement::AddColumn(table, added_column(first).0))
                .await
                .map(drop),
            _ => return Ok(Reply::Failed("an upgrade has no such step".to_owned())),
        };
        match result {
            Ok(()) => Ok(Reply::Acknowledged(String::new())),
            Err(error) if is_outage(&error) => Ok(Reply::Unknown(error.to_string())),
            Err(SourceError::Refused(why)) if why.contains("twice") => Ok(Reply::Failed(why)),
            Err(error) => Err(unexplained(error)),
        }
    }

    async fn write(&self, table: TableName, key: i64, row: Option<Row>) -> Result<(), SourceError> {
        let edit = row.clone().map_or(Edit::Delete(vec![Value::Int(key)]), Edit::Put);
        for placed in self.source.split(&table, vec![edit]).await? {
            let committed = self.source.commit(placed).await;
            let mut keys = self.keys.lock();
            let possible = keys.entry((table.clone(), key)).or_default();
            match &committed {
                Ok(done) if done.ts > possible.acknowledged.0 => {
                    possible.acknowledged = (done.ts, row.clone())
                }
                Ok(_) => {}
                Err(_) => possible.unanswered.push(row.clone()),
            }
            committed?;
        }
        Ok(())
    }

    async fn retry<T, F>(&self, call: impl Fn() -> F) -> Verdict<T>
    where
        F: Future<Output = Result<T, SourceError>>,
    {
        loop {
            match call().await {
                Err(error) if is_outage(&error) => {
                    self.world.waiting_for(format_args!("the source to answer ({error})"));
                    self.world.sleep(LOOK_EVERY).await;
                }
                result => return result.map_err(unexplained),
            }
        }
    }

    /// The source and both sinks must each hold the released rows, and what has been written since.
    async fn check(&self) -> Verdict {
        let last = self.retry(|| self.source.timestamp()).await?;
        let mut sinks = Vec::new();
        for feed in &FEEDS {
            let sink = self.sink_at(feed, last).await?;
            let tables = Vec::from_iter(sink.replica().tables().keys().cloned());
            let expected = released_rows().map(|(table, _)| table);
            acked_durable::check_upgraded_tables(feed.folder, &tables, &expected)?;
            sinks.push((feed.folder, sink));
        }
        let keys = std::mem::take(&mut *self.keys.lock());
        for ((table, key), Possible { acknowledged, mut unanswered }) in keys {
            unanswered.push(acknowledged.1);
            let id = vec![Value::Int(key)];
            let in_source = self.retry(|| self.source.get(&table, id.clone())).await?;
            let check = |place, found| {
                acked_durable::check_upgraded((&table, key), place, found, &unanswered)
            };
            check("the source", in_source.as_ref())?;
            for (folder, sink) in &sinks {
                let rows = sink.replica().tables().get(&table).map(|table| &table.rows);
                check(folder, rows.and_then(|rows| rows.get(&id)))?;
            }
        }
        Ok(())
    }

    async fn sink_at(&self, feed: &Feed, ts: Ts) -> Verdict<Consumer> {
        self.world.waiting_for(format_args!("{} to reach the last commit", feed.folder));
        loop {
            // A pause that had no answer can still land, so the changefeed is resumed each time.
            self.switch(feed, true).await?;
            self.world.sleep(LOOK_EVERY).await;
            let files =
                StoredState::of(&self.world.node(NODE).disk()).map_err(recoverable::failed)?;
            let objects = files.objects_under(feed.folder);
            let mut consumer =
                Consumer::new(plan::format_of(feed.parameters)).map_err(recoverable::failed)?;
            let checkpoint = recoverable::at_once(consumer.catch_up(&objects))?;
            if checkpoint.map_err(recoverable::failed)? >= Some(ts) {
                let Some(file) = damage_noticed::unrecorded(&objects) else { return Ok(consumer) };
                self.world.waiting_for(format_args!("a record of {}{file}", feed.folder));
            }
        }
    }
}
