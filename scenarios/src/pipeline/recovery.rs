//! Checks what a changefeed's objects alone give: its consumer must reach the source's state at the
//! checkpoint, and applying the redo log on top the state at the resolved ts.

use crashlab_core::redo::{Changefeed, apply};
use crashlab_core::sink::{Consumer, SinkOptions};
use crashlab_env::ObjectKey;
use crashlab_sim::{Objects, Violation};
use futures_util::FutureExt;

use super::output::Output;
use crate::invariants::{RECOVERABLE, REDO_COVERS_WATERMARK, TABLE_ORDER};
use crate::shards::Model;

fn under(objects: &Objects, prefix: &str) -> Objects {
    let strip = |key: &ObjectKey| ObjectKey::new(&key.as_str()[prefix.len()..]).ok();
    Objects(
        objects.under(prefix).filter_map(|(key, data)| Some((strip(key)?, data.clone()))).collect(),
    )
}

/// Runs real reading code on a snapshot, which never makes it wait.
fn at_once<T, E: std::fmt::Display>(
    read: impl Future<Output = Result<T, E>>,
) -> Result<T, Violation> {
    let result =
        read.now_or_never().ok_or_else(|| RECOVERABLE.broken("recovery waits for nothing"))?;
    result.map_err(|error| RECOVERABLE.broken(format!("recovery fails: {error}")))
}

pub(super) fn check(
    (model, options): (&Model, &SinkOptions),
    objects: &Objects,
    uri: &str,
    output: &Output,
) -> Result<(), Violation> {
    let Output { feed, id, start, .. } = output;
    let mut consumer = at_once(async { Consumer::new(options.clone()) })?;
    if let Some(checkpoint) = at_once(consumer.catch_up(&under(objects, &format!("{uri}/sink/"))))?
    {
        let differs = |ts| model.difference(*start, ts, consumer.replica());
        // A DDL at the checkpoint itself may not have run yet.
        let is_commit = model.facts(checkpoint.previous(), checkpoint).next().is_some();
        if let Some(difference) =
            differs(checkpoint).filter(|_| is_commit || differs(checkpoint.previous()).is_some())
        {
            let message =
                format!("the consumer of {feed} is at {}, and {difference}", model.at(checkpoint));
            return Err(TABLE_ORDER.broken(message));
        }
    }
    if output.meta.is_none() || output.removed {
        return Ok(());
    }
    let (mut replica, logs) = (consumer.replica().clone(), under(objects, &format!("{uri}/redo/")));
    let meta = at_once(async { apply(&logs, &Changefeed::new(id, feed)?, &mut replica).await })?;
    model.difference(*start, meta.resolved, &replica).map_or(Ok(()), |difference| {
        let message = format!(
            "sink and redo of {feed} are not the source at {}: {difference}",
            model.at(meta.resolved)
        );
        Err(REDO_COVERS_WATERMARK.broken(message))
    })
}
