//! Days pass on a copy of the installation whose sink's files expire. The expired days must go, the
//! others must stay whole, and a consumer must get right rows at every step of a purge. If the store refuses
//! the purge, the changefeed must go on.

use std::time::SystemTime;

use crashlab_core::server::LOCAL_SINK;
use crashlab_core::sink::Consumer;

use super::copies::{machine, sink_in_store};
use super::plan;
use super::running::{FIRST, Running, Setup, Stop, with_local};
use crate::checkers::damage_noticed::{self, Rows};
use crate::checkers::{converges, recoverable};
use crate::fixtures::repick;
use crate::fixtures::stored_state::StoredState;
use crate::prelude::*;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A step is too short for a slot to expire.
const STEPS_PER_DAY: u32 = 3;
const STEPS: u32 = 4 * STEPS_PER_DAY;
/// The keys of the short-lived rows begin here.
const SHORT_LIVED: i64 = 1_000;
const TABLE: &str = "aged";
/// A purge has ended this long after the checkpoint that started it.
const PURGE_TIME: Duration = Duration::from_secs(3);

pub async fn run(world: &World, files: &StoredState) -> Result<(), Stop> {
    let node = machine(world, "copy", files)?;
    let sink = sink_in_store(world, files).await?;
    sink.check(|change| match change.after {
        None if change.key.as_str().contains("/CDC") => check_deletions(change.objects),
        _ => Ok(()),
    });
    let retains_files = repick(&world.env(), &[false, false, true]);
    let shared_sink = Some(sink.clone());
    let setup = Setup { shared_sink, expiration_days: 1, retains_files, ..Setup::default() };
    let table = TableName::new("shop", TABLE);
    let steps_per_process = repick(&world.env(), &[1, STEPS]);
    let mut written = Vec::new();
    for first in (0..STEPS).step_by(steps_per_process as usize) {
        let (machine, table) = (node.clone(), table.clone());
        let work = move |local: Running| async move {
            if first == 0 {
                local.create(&table).await?;
            }
            let mut rows = Vec::new();
            for step in first..first + steps_per_process {
                let key = i64::from(step);
                rows.push(((table.clone(), key), local.put(&table, key).await?));
                // Each step also replaces a short-lived row with the next one.
                local.delete(&table, SHORT_LIVED + key - 1).await?;
                local.put(&table, SHORT_LIVED + key).await?;
                local.await_checkpoint(FIRST).await?;
                if step + 1 == STEPS {
                    local.env.sleep(PURGE_TIME).await;
                } else if step + 1 < first + steps_per_process {
                    machine.advance_calendar(DAY / STEPS_PER_DAY);
                }
            }
            Ok(rows)
        };
        if first > 0 {
            node.advance_calendar(DAY / STEPS_PER_DAY);
        }
        written.extend(with_local(&node, setup.clone(), work).await?);
    }

    let objects = sink.objects();
    if !retains_files {
        // A day lasts until 02:00 of the next day but one.
        check_purged(&objects, node.wall_clock() - DAY - DAY / STEPS_PER_DAY)?;
    }
    let recent = Rows::from_iter(written.into_iter().rev().take(STEPS_PER_DAY as usize));
    let mut found = consume(&objects)?;
    found.retain(|row, _| recent.contains_key(row));
    Ok(damage_noticed::check_rows("the sink", &recent, &found)?)
}

fn consume(sink: &Objects) -> Verdict<Rows> {
    let mut consumer = Consumer::new(plan::format_of(LOCAL_SINK)).map_err(recoverable::failed)?;
    recoverable::at_once(consumer.catch_up(sink))?.map_err(recoverable::failed)?;
    Ok(damage_noticed::rows_of(consumer.replica()))
}

/// A row whose deletion has expired must not come back, so only the newest short-lived row may be there.
fn check_deletions(sink: &Objects) -> Verdict {
    let mut found = consume(sink)?;
    found.retain(|(table, key), _| table.table == TABLE && *key >= SHORT_LIVED);
    let newest = Rows::from_iter(found.clone().pop_last());
    damage_noticed::check_rows("the sink", &newest, &found)
}

/// No file, index or record may be left of a day before that of `time`.
fn check_purged(sink: &Objects, time: SystemTime) -> Verdict {
    let time = humantime::format_rfc3339(time).to_string();
    let date = &time[.."2026-01-01".len()];
    let is_earlier = |folder: &str| {
        folder < date && humantime::parse_rfc3339(&format!("{folder}T00:00:00Z")).is_ok()
    };
    match sink.0.keys().find(|key| key.as_str().split('/').any(is_earlier)) {
        Some(key) => Err(converges::not_collected(format_args!("{key} has expired, and remains"))),
        None => Ok(()),
    }
}
