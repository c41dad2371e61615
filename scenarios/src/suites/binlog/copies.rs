//! A run in which a data node's directory is copied to other machines, and each copy is started beside its
//! original under a supervisor. The monitors do not watch it, since they know one disk for each node.

use std::path::Path;

use crashlab_core::binlog::{self, Edit, NodeOptions, Reader, SlotName, Source, Start, Statement};
use crashlab_core::change::{Column, ColumnType, Value};
use crashlab_core::server::open_node;

use super::plan::{Op, Settings};
use crate::checkers::{acked_durable, recoverable, unexplained};
use crate::excuses::{RIVAL, is_outage};
use crate::fixtures::source::plan::SourceOp;
use crate::fixtures::stored_state::StoredState;
use crate::fixtures::{RESTART_DELAY_MAX, STANDSTILL, meta_faults, millis, repick};
use crate::prelude::*;

pub const TAKEN_OVER: Probe = Probe::new("node-copy-took-over");

const MACHINES: [&str; 4] = ["original", "copy-1", "copy-2", "copy-3"];
const ID: NodeId = NodeId(1);
const RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
struct State {
    /// The machine that has last begun to serve.
    serving: usize,
    /// Whether each write was acknowledged. Its key is its place here.
    writes: Vec<bool>,
    delivered: BTreeSet<i64>,
    complete: Ts,
}

#[derive(Clone)]
struct Run {
    world: World,
    meta: SimMeta,
    settings: Settings,
    /// A client keeps its connection to a process that has been replaced, so there are several.
    clients: [Source; 2],
    state: SharedState<State>,
}

fn table() -> TableName {
    TableName::new("shop", "t1")
}

pub fn targets() -> Vec<Target> {
    let crashes = [FaultKind::Kill, FaultKind::PowerLoss, FaultKind::SlowDisk];
    let faults = [&crashes, FaultKind::NETWORK, FaultKind::TIME].concat();
    let machines = MACHINES.map(|name| Target::new(name, &faults).aim(binlog::PROBES));
    machines.into_iter().chain([Target::new("meta", &meta_faults())]).collect()
}

pub async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
    let meta = SimMeta::new(&world, "meta");
    let client = || source_on(&world.env(), &meta, &settings);
    let (clients, following) = ([client(), client()], client());
    let run = Run { world, meta, settings, clients, state: SharedState::new(State::default()) };
    run.start(0);
    let id = run.create_table().await?;
    let work = async {
        workload.drive(&run.world.env(), |op| run.clone().perform(op)).await;
        run.world.heal().await;
        run.world.track_progress(2 * STANDSTILL, || ());
        run.check().await
    };
    tokio::select! {
        biased;
        verdict = work => verdict,
        verdict = run.follow(following, id) => verdict,
        Err(violation) = run.make_copies() => Err(violation),
    }
}

fn source_on(env: &SimEnv, meta: &SimMeta, settings: &Settings) -> Source {
    Source::new(env.clone().into(), meta.client(env), &settings.topology().source())
}

impl Run {
    fn start(&self, machine: usize) {
        let (meta, settings, state) =
            (self.meta.clone(), self.settings.clone(), self.state.clone());
        let host = self.world.node(MACHINES[machine]).host(move |env| {
            let (source, state) = (source_on(&env, &meta, &settings), state.clone());
            async move {
                let mut options = NodeOptions::default();
                options.address = format!("{}:7000", env.node_name());
                let opened = open_node(source, ID, Path::new("."), options, Box::new(|_| {}));
                let error = match opened.await {
                    Ok((node, _)) => {
                        if state.update(|state| std::mem::replace(&mut state.serving, machine))
                            < machine
                        {
                            env.probe(TAKEN_OVER);
                        }
                        node.serve().await
                    }
                    Err(error) => error,
                };
                if error.is_mismatch() || matches!(error, SourceError::Fenced(_)) {
                    env.world().accept(RIVAL, error);
                } else if !is_outage(&error) {
                    return Err(unexplained(error));
                }
                Ok(())
            }
        });
        host.restart_delay(Duration::from_millis(20)).restart_backoff(RESTART_DELAY_MAX);
    }

    /// Each copy is made around a write, or in the pause after it.
    async fn make_copies(&self) -> Verdict {
        let env = self.world.env();
        for (machine, name) in MACHINES.iter().enumerate().skip(1) {
            let due = self.state.lock().writes.len() + repick(&env, &[1, 2, 5]);
            self.state.until(|state| (state.writes.len() >= due).then_some(())).await;
            env.sleep(Duration::from_micros(env.random() % repick(&env, &[1, 5_000, 50_000])))
                .await;
            let from = MACHINES[self.state.lock().serving];
            self.world.note(format_args!("the files of {from} are copied to {name}"));
            let files = StoredState::of(&self.world.node(from).disk());
            let copied = files.and_then(|files| files.write_to(&self.world.node(name).disk()));
            copied.map_err(recoverable::failed)?;
            self.start(machine);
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
                    self.world.sleep(RETRY_DELAY).await;
                }
                result => return result.map_err(unexplained),
            }
        }
    }

    /// A slot retains all of the table's records.
    async fn create_table(&self) -> Verdict<TableId> {
        let source = &self.clients[0];
        let creation =
            Statement::CreateTable(table(), vec![Column::key("id", ColumnType::BigInt)], vec![ID]);
        let slot = SlotName::new("all").map_err(unexplained)?;
        // Either is refused once an earlier try has landed, and the table also until the node has started.
        while source.slot(&slot).await.is_err() {
            _ = source.register_slot(&slot, None, None).await;
            self.world.sleep(RETRY_DELAY).await;
        }
        loop {
            _ = source.alter(&creation).await;
            if let Ok(state) = self.retry(|| source.catalog()).await?.named(&table()) {
                return Ok(state.id);
            }
            self.world.sleep(RETRY_DELAY).await;
        }
    }

    async fn follow(&self, source: Source, table: TableId) -> Verdict {
        let slot = SlotName::new("all").map_err(unexplained)?;
        let start = self.retry(|| source.slot(&slot)).await?.checkpoint;
        let mut options = self.settings.topology().reader(self.settings.batch_records);
        options.idle_sleep = Duration::from_millis(5);
        let read = || async {
            let after = Start::After(self.state.lock().complete.max(start));
            let mut reader = Reader::start(source.clone(), table, after, options.clone()).await?;
            loop {
                let batch = reader.next().await?;
                let keys = batch.records.iter().filter_map(|record| match record.values[..] {
                    [Value::Int(key)] => Some(key),
                    _ => None,
                });
                self.state.update(|state| {
                    state.delivered.extend(keys);
                    state.complete = batch.through;
                });
            }
        };
        self.retry(read).await
    }

    /// Each write inserts a key of its own, so that no later one hides its loss.
    async fn write(&self, source: &Source) -> Result<Ts, SourceError> {
        let key = self.state.update(|state| {
            state.writes.push(false);
            state.writes.len() - 1
        });
        let mut ts = Ts(0);
        for placed in source.split(&table(), vec![Edit::Put(vec![Value::Int(key as i64)])]).await? {
            ts = source.commit(placed).await?.ts;
        }
        self.state.update(|state| state.writes[key] = true);
        Ok(ts)
    }

    async fn perform(self, op: Op) -> Verdict<Reply> {
        let Op::Source(SourceOp::Write { .. }) = op else {
            return Ok(Reply::Failed("a run with copies has no such step".to_owned()));
        };
        let env = self.world.env();
        let written = self.write(&self.clients[repick(&env, &[0, 1])]).await;
        // A copy can take over only while nothing commits.
        env.sleep(millis(repick(&env, &[0_u8, 10, 40, 200]))).await;
        match written {
            Ok(_) => Ok(Reply::Acknowledged(String::new())),
            Err(error) if is_outage(&error) => Ok(Reply::Unknown(error.to_string())),
            Err(error) => Err(unexplained(error)),
        }
    }

    async fn check(&self) -> Verdict {
        let source = &self.clients[0];
        let last = self.retry(|| self.write(source)).await?;
        self.world.waiting_for("the reader to reach the last commit");
        self.state.until(|state| (state.complete >= last).then_some(())).await;
        let (name, writes) = (table(), self.state.lock().writes.clone());
        for (key, is_acknowledged) in (0..).zip(writes) {
            let is_stored =
                self.retry(|| source.get(&name, vec![Value::Int(key)])).await?.is_some();
            let is_delivered = self.state.lock().delivered.contains(&key);
            acked_durable::check_beside_copy(key, is_acknowledged, is_stored, is_delivered)?;
        }
        Ok(())
    }
}
