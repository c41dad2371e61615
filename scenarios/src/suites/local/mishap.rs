//! One way to end a run: the installation is copied to another machine, with one part of its files
//! harmed, and is used there. The monitors do not watch that copy, since its past is no longer theirs.

use crashlab_core::server::LOCAL_SINK;
use crashlab_core::sink::Consumer;

use super::plan::{self, Settings};
use super::running::{FIRST, Running, Setup, Stop, with_local};
use crate::checkers::damage_noticed::{self, Rows};
use crate::checkers::recoverable;
use crate::excuses::HARMED_STATE;
use crate::fixtures::stored_state::{Harm, StoredState};
use crate::prelude::*;

pub const NOTICED: Probe = Probe::new("harm-noticed");
pub const ACCEPTED: Probe = Probe::new("harm-accepted");
pub const HARMLESS: Probe = Probe::new("harm-changed-no-row");

/// No workload writes this key.
const NEW_KEY: i64 = 1_000;

/// What the installation held before the mishap.
pub struct Before {
    pub files: StoredState,
    pub backup: StoredState,
    pub tables: Vec<TableName>,
    /// The keys that the workload has ever written, and the rows that the source has of them.
    pub keys: Vec<(TableName, i64)>,
    pub in_source: Rows,
    /// The rows of the sink of the changefeed `default`, if that has caught up.
    pub in_sink: Option<Rows>,
}

impl Before {
    pub fn key_numbers(&self) -> Vec<i64> {
        Vec::from_iter(BTreeSet::from_iter(self.keys.iter().map(|(_, key)| *key)))
    }
}

pub async fn run(world: &World, settings: &Settings, before: Before) -> Verdict {
    let other = match settings.harm {
        Harm::Foreign => another_installation(world).await?,
        _ => before.backup.clone(),
    };
    let files = before.files.harmed(settings.harmed, settings.harm, &other);
    let (node, is_harmed) = (world.node("copy"), files != before.files);
    world.note(format_args!("a copy starts; {:?} is {:?}", settings.harmed, settings.harm));
    world.waiting_for("the copy to give an error or its rows");
    if let Some(rows) = &before.in_sink
        && matches!(settings.harm, Harm::Missing | Harm::CutShort | Harm::Changed)
    {
        consume_alone(&files, rows)?;
    }
    files.write_to(&node.disk()).map_err(recoverable::failed)?;
    let keys = [before.key_numbers(), vec![NEW_KEY]].concat();
    match with_local(&node, Setup::default(), move |local| local.carry_on(before)).await {
        Ok(()) => world.env().probe(HARMLESS),
        Err(Stop::Error(error)) if is_harmed => {
            world.accept(HARMED_STATE, error);
            world.env().probe(NOTICED);
        }
        Err(Stop::Curable(error)) if is_harmed => {
            world.accept(HARMED_STATE, error);
            world.env().probe(ACCEPTED);
            let setup = Setup { accept_loss: true, ..Setup::default() };
            let accepted = with_local(&node, setup, |local| local.rebuild(keys)).await;
            accepted.map_err(Stop::into_violation)?;
            // From then on it starts as any other does.
            with_local(&node, Setup::default(), async |_| Ok(()))
                .await
                .map_err(Stop::into_violation)?;
        }
        Err(stop) => return Err(stop.into_violation()),
    }
    Ok(())
}

/// A consumer may come to the sink before any process has looked at it.
fn consume_alone(files: &StoredState, rows: &Rows) -> Verdict {
    let mut consumer = Consumer::new(plan::format_of(LOCAL_SINK)).map_err(recoverable::failed)?;
    match recoverable::at_once(consumer.catch_up(&files.objects_under("out/sink/")))? {
        Ok(None) | Err(_) => Ok(()),
        Ok(Some(_)) => damage_noticed::check_rows(
            "the sink",
            rows,
            &damage_noticed::rows_of(consumer.replica()),
        ),
    }
}

/// The files of an installation that has replicated one row of its own table `t1`.
async fn another_installation(world: &World) -> Verdict<StoredState> {
    let (node, table) = (world.node("another"), TableName::new("shop", "t1"));
    let fill = |local: Running| async move {
        local.create(&table).await?;
        local.put(&table, 0).await?;
        local.await_sink(FIRST).await.map(drop)
    };
    with_local(&node, Setup::default(), fill).await.map_err(Stop::into_violation)?;
    StoredState::of(&node.disk()).map_err(recoverable::failed)
}

impl Running {
    /// Creates one more table, reads every row, writes one to each table, and consumes the sink.
    async fn carry_on(self, before: Before) -> Result<(), Stop> {
        let Before { mut tables, mut keys, in_source, in_sink, .. } = before;
        let new = TableName::new("shop", "new");
        self.create(&new).await?;
        keys.extend(keys.clone().into_iter().map(|(_, key)| (new.clone(), key)));
        tables.push(new);

        let found = self.read(keys).await?;
        damage_noticed::check_rows("the source", &in_source, &found)?;

        let Some(mut expected) = in_sink else { return Ok(()) };
        for table in tables {
            let text = self.put(&table, NEW_KEY).await?;
            expected.insert((table, NEW_KEY), text);
        }
        let found = self.await_sink(FIRST).await?;
        damage_noticed::check_rows("the sink", &expected, &found).map_err(Stop::Violation)
    }
}
