//! Checks that each published watermark covers what it claims: the rows and the DDLs below it.

use crashlab_core::scheduler::Watermarks;
use crashlab_sim::{Violation, World};

use super::model::Model;
use crate::cluster::Publication;
use crate::cluster::meta::ts;
use crate::invariants::CHECKPOINT_COVERED;

pub(super) fn covered(
    world: &World,
    model: &Model,
    published: Publication,
) -> Result<(), Violation> {
    let Publication { feed, info, before, job: Watermarks { checkpoint, resolved } } = published;
    world.publish(format_args!("{feed} checkpoint"), checkpoint.0);
    world.publish(format_args!("{feed} resolved"), resolved.0);
    let downstream = model.downstreams.get(&feed);
    let mut rows = model.rows(before, checkpoint);
    if let Some((ts, table)) = rows.find(|row| downstream.is_none_or(|d| !d.rows.contains(row))) {
        let message = format!(
            "{feed} has checkpoint {checkpoint}, and the row at {ts} of table {table} is not downstream"
        );
        return Err(CHECKPOINT_COVERED.broken(message).about(format_args!("table {table}")));
    }
    let mut passed =
        model.catalogs.keys().filter(|ddl| **ddl > ts(&info, "start-ts") && **ddl < resolved);
    match passed.find(|ddl| downstream.is_none_or(|d| !d.ddls.contains(ddl))) {
        Some(ddl) => Err(CHECKPOINT_COVERED
            .broken(format!("{feed} has passed the DDL at {ddl}, which has not run"))),
        None => Ok(()),
    }
}
