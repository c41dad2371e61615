//! Other ways to end a run, in each of which the installation is copied and the copy is put to some use.
//! The monitors do not watch the copies, since their past is no longer theirs.

use crashlab_env::Condition;
use futures_util::future::join;

use super::running::{Running, Setup, Stop, with_local};
use crate::checkers::{damage_noticed, recoverable, unexplained};
use crate::excuses::HARMED_STATE;
use crate::fixtures::stored_state::StoredState;
use crate::fixtures::{millis, repick};
use crate::prelude::*;

pub const RESTORE_NOTICED: Probe = Probe::new("restore-over-newer-files-noticed");
pub const TWIN_REPLACED: Probe = Probe::new("twin-replaced-by-a-rebuild");

/// What is done with the copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CopyUse {
    /// A backup of the running process is copied over its newer files.
    Restored,
    /// Two installations start from it, on one sink.
    Twinned,
    /// It gets a second changefeed, of some of its tables.
    Filtered,
    /// It is taken to its limits.
    Strained,
    /// Days pass, and its sink's files expire.
    Aged,
}

/// `keys` are all that the workload has ever written.
pub async fn run(world: &World, usage: CopyUse, files: StoredState, keys: Vec<i64>) -> Verdict {
    world.note(format_args!("the installation is copied, to be {usage:?}"));
    world.waiting_for("the copy to give an error or its rows");
    let keys = Vec::from_iter(keys.into_iter().chain(NEW_KEYS));
    let ended = match usage {
        CopyUse::Restored => restore(world, &files, keys).await,
        CopyUse::Twinned => run_twins(world, &files, keys).await,
        CopyUse::Strained => {
            let node = machine(world, "copy", &files)?;
            match with_local(&node, Setup::default(), |local| local.try_limits(keys)).await {
                // Its last step retires the data node, and the process may stop before that step has ended.
                Err(Stop::Error(error)) if error == SourceError::Fenced(NodeId(1)).to_string() => {
                    Ok(())
                }
                ended => ended,
            }
        }
        CopyUse::Aged => super::ageing::run(world, &files).await,
        CopyUse::Filtered => {
            let node = machine(world, "copy", &files)?;
            with_local(&node, Setup::default(), |local| local.check_filter(keys)).await
        }
    };
    ended.map_err(Stop::into_violation)
}

/// No workload writes these.
const NEW_KEYS: [i64; 4] = [1_000, 1_001, 1_002, 1_003];

fn new_table() -> TableName {
    TableName::new("shop", "new")
}

fn later_table() -> TableName {
    TableName::new("shop", "later")
}

pub fn machine(world: &World, name: &str, files: &StoredState) -> Verdict<Node> {
    let node = world.node(name);
    files.write_to(&node.disk()).map(|()| node).map_err(recoverable::failed)
}

fn files_of(local: &Running) -> Result<StoredState, Stop> {
    StoredState::of(local.env.disk()).map_err(|error| recoverable::failed(error).into())
}

/// Waits for up to a few of the pipeline's intervals.
async fn wait_a_while(env: &SimEnv) {
    env.sleep(millis(env.random() % repick(env, &[1, 800, 2_000]))).await;
}

/// Whether the program has given an error that the manual has a cure for.
fn is_noticed(world: &World, ended: Result<(), Stop>) -> Result<bool, Stop> {
    match ended {
        Err(Stop::Curable(error)) => world.accept(HARMED_STATE, error),
        ended => return ended.map(|()| false),
    }
    Ok(true)
}

async fn restore(world: &World, files: &StoredState, keys: Vec<i64>) -> Result<(), Stop> {
    let back_up_and_go_on = |local: Running| async move {
        local.create(&new_table()).await?;
        local.put(&new_table(), NEW_KEYS[0]).await?;
        wait_a_while(&local.env).await;
        let backup = files_of(&local)?;
        match repick(&local.env, &[true, true, false]) {
            true => _ = local.put(&new_table(), NEW_KEYS[1]).await?,
            false => local.create(&later_table()).await?,
        }
        wait_a_while(&local.env).await;
        Ok(files_of(&local)?.under(&backup, repick(&local.env, &["", "out/"])))
    };
    let copy = machine(world, "copy", files)?;
    let mixed = with_local(&copy, Setup::default(), back_up_and_go_on);
    let node = machine(world, "restored", &mixed.await?)?;
    let known = keys.clone();
    let sink_outage = millis(repick(&world.env(), &[0_u16, 3_000]));
    let go_on = move |local: Running| async move {
        if !sink_outage.is_zero() {
            local.put(&new_table(), NEW_KEYS[2]).await?;
            local.env.sleep(sink_outage).await;
        }
        // A table that only the sink knows would stand in the way of this.
        local.take_name(&new_table(), &later_table()).await?;
        local.check_sink(&known).await
    };
    let ended = with_local(&node, Setup { sink_outage, ..Setup::default() }, go_on).await;
    if let Err(Stop::Error(error)) = &ended {
        // The segments of a log are of two ages, which only another restore cures.
        world.accept(HARMED_STATE, error);
        return Ok(());
    } else if !is_noticed(world, ended)? {
        return Ok(());
    }
    world.env().probe(RESTORE_NOTICED);
    let setup = Setup { accept_loss: true, ..Setup::default() };
    with_local(&node, setup, |local| local.rebuild(keys)).await.map(drop)
}

/// An object store that holds the first changefeed's sink.
pub async fn sink_in_store(world: &World, files: &StoredState) -> Verdict<SimStore> {
    let sink = SimStore::new(world, "shared");
    for (key, data) in files.objects_under("out/sink/").0 {
        let client = sink.client(&world.env());
        client.put(&key, data, Condition::Always).await.map_err(unexplained)?;
    }
    Ok(sink)
}

async fn run_twins(world: &World, files: &StoredState, keys: Vec<i64>) -> Result<(), Stop> {
    let sink = sink_in_store(world, files).await?;
    let setup = Setup { shared_sink: Some(sink), ..Setup::default() };
    let twins = [machine(world, "twin-1", files)?, machine(world, "twin-2", files)?];
    let write = async |twin: usize| {
        wait_a_while(&world.env()).await;
        let keys = keys.clone();
        let work = move |local: Running| async move {
            local.create(&new_table()).await?;
            local.put(&new_table(), NEW_KEYS[twin]).await?;
            local.check_sink(&keys).await
        };
        is_noticed(world, with_local(&twins[twin], setup.clone(), work).await)
    };
    let (first, second) = join(write(0), write(1)).await;
    let has_written = [!first?, !second?];
    damage_noticed::check_one_twin_writes(has_written)?;

    // The operator rebuilds the other's changefeed, and forgets to stop the one that is writing.
    let (writer, other) =
        (&twins[usize::from(has_written[1])], &twins[usize::from(has_written[0])]);
    let has_rebuilt = SharedState::new(None);
    let outcome = has_rebuilt.clone();
    let go_on = |local: Running| async move {
        if outcome.until(|has_rebuilt| *has_rebuilt).await {
            local.env.probe(TWIN_REPLACED);
            local.put(&new_table(), NEW_KEYS[2]).await?;
            damage_noticed::check_replaced_twin_fails(local.comes_to_fail().await?)?;
        }
        Ok(())
    };
    let rebuild = async {
        wait_a_while(&world.env()).await;
        let keys = keys.clone();
        let rebuilt = with_local(other, setup.clone(), |local| local.rebuild(keys)).await;
        has_rebuilt.update(|has_rebuilt| *has_rebuilt = Some(matches!(rebuilt, Ok(true))));
        is_noticed(world, rebuilt.map(drop)).map(drop)
    };
    let (written, rebuilt) = join(with_local(writer, setup.clone(), go_on), rebuild).await;
    written.and(rebuilt)
}
