//! The cure for a changefeed that has expired, or whose sink or redo log is damaged: a new one takes its
//! place, and begins with a snapshot. No file of the sink is deleted, but a consumer passes the old ones over.

use std::time::Duration;

use super::feed::{self, Config};
use super::{FeedSpec, Host, Mismatch, PipelineError};
use crate::binlog::Source;
use crate::capture::{Admin, CaptureError, FeedName};
use crate::scheduler::FeedInfo;
use crate::sink::{Mark, SinkError, SinkOwner};
use crate::{CaptureId, boxed};

const LOOK_EVERY: Duration = Duration::from_millis(100);

async fn open_sink(
    source: &Source,
    host: &dyn Host,
    uri: &str,
) -> Result<SinkOwner, PipelineError> {
    let (store, options) = host.sink(CaptureId(0), uri).await?;
    Ok(SinkOwner::new(source.env().clone(), store, options)?)
}

/// Removes a changefeed, waits until a capture has done that, and creates it again with
/// [`replace_feed`]. It refuses a sink that another changefeed has written. `removing` is given the
/// changefeed's settings first, since they are gone if this is cut short after the removal.
#[boxed]
pub async fn rebuild_feed(
    source: &Source,
    admin: &Admin,
    host: &dyn Host,
    name: &FeedName,
    removing: &(dyn Fn(&FeedSpec) + Sync),
) -> Result<FeedInfo, PipelineError> {
    let refused =
        |why: &str| PipelineError::from(CaptureError::Refused(format!("changefeed {name} {why}")));
    let mut status = admin.status().await?;
    let info = status.feeds.remove(name).and_then(|feed| feed.info);
    let info = info.ok_or_else(|| refused("does not exist"))?;
    if info.target_ts.is_some() {
        return Err(refused("has a target ts, which a new snapshot would be past"));
    }
    let config = Config::of(name, &info)?;
    match open_sink(source, host, &config.sink).await?.metadata().await {
        Ok(Some(metadata)) if config.is_foreign(&metadata, info.start_ts) => {
            return Err(PipelineError::Mismatch { uri: config.sink, reason: Mismatch::Foreign });
        }
        Ok(_) | Err(SinkError::Malformed { .. }) => {}
        Err(error) => return Err(error.into()),
    }
    let spec = FeedSpec { redo: config.redo, tables: config.tables, ..FeedSpec::new(config.sink) };
    removing(&spec);
    admin.remove(name).await?;
    while admin.status().await?.feeds.get(name).is_some_and(|feed| feed.info.is_some()) {
        source.env().sleep(LOOK_EVERY).await;
    }
    replace_feed(source, admin, host, name, &spec).await
}

/// Creates a changefeed whose snapshot replaces whatever its sink holds.
#[boxed]
pub async fn replace_feed(
    source: &Source,
    admin: &Admin,
    host: &dyn Host,
    name: &FeedName,
    spec: &FeedSpec,
) -> Result<FeedInfo, PipelineError> {
    let sink = open_sink(source, host, &spec.sink).await?;
    let checkpoint = match sink.metadata().await {
        Err(SinkError::Malformed { .. }) => sink.delete_metadata().await.map(|()| None)?,
        read => read?.map(|metadata| metadata.checkpoint_ts),
    };
    // After a restore the oracle can be behind the sink, and the snapshot must come after all that is there.
    let versions = sink.versions().await?.into_iter().map(|(_, version)| version);
    let marks = [sink.newest_mark(Mark::Checkpoint).await?, sink.newest_mark(Mark::Rows).await?];
    source.raise_oracle(versions.chain(marks).chain(checkpoint).max().unwrap_or_default()).await?;
    source.timestamp().await?;
    let spec = FeedSpec { snapshot: true, start_ts: None, ..spec.clone() };
    Ok(feed::create(source, admin, name, &spec, true).await?)
}
