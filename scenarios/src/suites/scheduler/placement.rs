//! Creates a table once the cluster is at rest, to see where it is placed.

use super::LOOK_EVERY;
use crate::checkers::converges;
use crate::models::{SchedulerModel, captures, json_at, tables_in};
use crate::prelude::*;

/// No operation of a plan names this table.
const NEW_TABLE: TableId = TableId(1_000);

/// The tables of `feed-1` on each capture's node.
type Shares = BTreeMap<(u64, String), BTreeSet<TableId>>;

/// The shares, once no table is on its way and each one's workload has been reported. They are empty
/// if the changefeed does not run.
fn settled_shares(meta: &MetaState, model: &SchedulerModel) -> Result<Shares, String> {
    let mut shares = Shares::new();
    if json_at(meta, "changefeed/info/feed-1")["phase"] != "running" {
        return Ok(shares);
    }
    for (id, node) in captures(meta) {
        let [status, reported] =
            ["status", "workload"].map(|kind| json_at(meta, &format!("task/{kind}/{id}/feed-1")));
        let tables = tables_in(&status, "tables");
        let is_reported = |table: &TableId| {
            reported[table.to_string()].as_u64().unwrap_or(1) == u64::from(model.workload(*table))
        };
        if !tables_in(&status, "operations").is_empty() || !tables.iter().all(is_reported) {
            return Err(format!("{node} to run its tables and report their workloads"));
        }
        shares.insert((id, node), tables);
    }
    let placed = BTreeSet::from_iter(shares.values().flatten().copied());
    match placed == model.catalog(model.now).tables {
        true => Ok(shares),
        false => Err("the owner to give each table of feed-1 a capture".to_owned()),
    }
}

pub async fn add_a_table(world: &World, meta: &SimMeta, model: &Mutex<SchedulerModel>) -> Verdict {
    let settle = async || {
        let mut shares = Shares::new();
        let look =
            || meta.inspect(|meta| settled_shares(meta, &model.lock())).map(|found| shares = found);
        world.wait_until(LOOK_EVERY, look).await;
        shares
    };
    let before = settle().await;
    model.lock().create_or_drop(NEW_TABLE);
    let mut after = settle().await;
    let holder = after
        .iter_mut()
        .find_map(|((_, node), tables)| tables.remove(&NEW_TABLE).then(|| node.clone()));
    // A capture can still lose its lease to a call that has hung, and then other tables move too.
    let Some(holder) = holder.filter(|_| after == before) else { return Ok(()) };
    let model = model.lock();
    let total =
        |tables: &BTreeSet<TableId>| tables.iter().map(|table| model.workload(*table)).sum();
    let totals = before.iter().map(|((_, node), tables)| (node.as_str(), total(tables)));
    converges::check_placement(&holder, &totals.collect())
}
