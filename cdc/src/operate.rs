//! The operator's commands: `changefeed`, `status`, `move` and `rebalance`.

use std::time::{Duration, UNIX_EPOCH};

use crashlab_core::capture::{FeedName, Request, Status};
use crashlab_core::pipeline::{self, FeedSpec, create_feed};
use crashlab_core::scheduler::{FeedState, Phase};
use crashlab_core::server::{Remote, sink_options};
use crashlab_core::{CaptureId, Ts};
use crashlab_real::RealEnv;
use serde_json::{Value, json};

use crate::args::{Feed, FeedCommand};
use crate::client::Client;
use crate::stores::{Place, Stores};
use crate::values::table_name;
use crate::{Error, say};

pub(crate) async fn changefeed(env: RealEnv, command: FeedCommand) -> Result<(), Error> {
    use FeedCommand::{Create, Pause, Remove, Resume};
    let (Create { feed, .. } | Pause(feed) | Resume { feed, .. } | Remove(feed)) = &command;
    let Feed { name, target } = feed;
    let (name, client) = (FeedName::new(name.trim())?, Client::connect(env, target).await?);
    match command {
        Create { sink, redo, .. } => create(&client, &name, sink, redo).await,
        Pause(_) => Ok(client.admin.pause(&name).await?),
        Resume { accept_loss, .. } => {
            if accept_loss {
                pipeline::accept_loss(&client.admin, &name).await?;
            }
            Ok(client.admin.resume(&name).await?)
        }
        Remove(_) => Ok(client.admin.remove(&name).await?),
    }
}

async fn create(
    client: &Client,
    name: &FeedName,
    sink: String,
    redo: Option<String>,
) -> Result<(), Error> {
    let stores = Stores { env: client.env.clone(), dir: client.dir.clone() };
    let location = sink_options(&sink)?.1;
    let place = stores.place(&location)?;
    let logs = redo.as_deref().map(|redo| stores.place(redo)).transpose()?;
    if logs.as_ref().is_some_and(|logs| logs.overlaps(&place)) {
        return Err(Error::Usage("the sink and the redo log need places of their own".to_owned()));
    }
    if let Some(dir) = &client.dir {
        let dir = std::path::absolute(dir).map_err(Error::cannot("find the directory"))?;
        let own = ["meta", "node", "staging"].map(|part| Place::Directory(dir.join(part)));
        if logs.iter().chain([&place]).any(|place| own.iter().any(|own| own.overlaps(place))) {
            return Err(Error::Usage("`local` keeps its own files there".to_owned()));
        }
    }
    for (other, info) in
        client.admin.status().await?.feeds.iter().filter_map(|(n, f)| Some((n, f.info.as_ref()?)))
    {
        let place_of = |key| stores.place(info.config.get(key)?.split('?').next()?).ok();
        let (its_sink, its_logs) = (place_of("sink"), place_of("redo"));
        let clashes = its_sink.iter().chain(&its_logs).any(|taken| taken.overlaps(&place))
            || its_sink.zip(logs.as_ref()).is_some_and(|(taken, logs)| taken.overlaps(logs));
        if other == name || clashes {
            let what = if other == name { "exists" } else { "writes there" };
            return Err(Error::Usage(format!("changefeed {other} {what} already")));
        }
    }
    // A place that cannot be used would otherwise show only in the captures' logs.
    if !stores.open(&location, true).await?.list("", None).await?.keys.is_empty() {
        return Err(Error::Usage(format!("{location} is not empty")));
    } else if let Some(redo) = &redo {
        stores.open(redo, true).await?.list("", None).await?;
    }
    let mut spec = FeedSpec::new(sink);
    spec.redo = redo;
    let info = create_feed(&client.source, &client.admin, name, &spec).await?;
    say(format_args!("changefeed {name} starts at ts {}", info.start_ts))
}

fn calendar(ts: Ts) -> String {
    format!(
        "{ts} ({})",
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(ts.millis()))
    )
}

pub(crate) async fn status(client: &Client, as_json: bool) -> Result<(), Error> {
    let (Status { captures, owner, feeds, .. }, catalog) =
        (client.admin.status().await?, client.source.catalog().await?);
    let tables = |feed: &FeedState| -> Vec<(String, CaptureId)> {
        let held = feed
            .statuses
            .iter()
            .flat_map(|(capture, status)| status.held().map(|table| (table, *capture)));
        let name = |table| catalog.table(table, Ts::MAX).map(|state| state.schema.name.to_string());
        held.map(|(table, capture)| (name(table).unwrap_or_else(|| table.to_string()), capture))
            .collect()
    };
    let (mut lines, mut of_captures, mut of_feeds) = (Vec::new(), Vec::new(), Vec::new());
    for (id, address) in &captures {
        let is_owner = owner == Some(*id);
        lines.push(format!(
            "capture {id} at {address}{}",
            if is_owner { ", the owner" } else { "" }
        ));
        // Ids and timestamps are text, since they do not fit a JavaScript number.
        of_captures.push(json!({ "id": id.to_string(), "address": address, "owner": is_owner }));
    }
    for (name, feed) in &feeds {
        let Some(info) = &feed.info else { continue };
        let (sink, redo, phase) =
            (info.config.get("sink"), info.config.get("redo"), json!(info.phase));
        let (checkpoint, resolved) =
            feed.job.map_or((info.start_ts, info.start_ts), |job| (job.checkpoint, job.resolved));
        let is_failing = info.phase == Phase::Running && !feed.errors.is_empty();
        lines.push(format!(
            "changefeed {name}: {}, to {}",
            if is_failing { "failing" } else { phase.as_str().unwrap_or_default() },
            sink.map_or("", |s| s)
        ));
        lines.push(format!(
            "  checkpoint {}\n  resolved   {}",
            calendar(checkpoint),
            calendar(resolved)
        ));
        lines.extend(
            tables(feed).iter().map(|(table, capture)| format!("  {table} on capture {capture}")),
        );
        let errors = feed.errors.iter();
        lines.extend(errors.clone().map(|(id, error)| format!("  error on capture {id}: {error}")));
        let errors =
            errors.map(|(id, error)| json!({ "capture": id.to_string(), "message": error }));
        let tables = tables(feed)
            .into_iter()
            .map(|(name, capture)| json!({ "name": name, "capture": capture.to_string() }));
        of_feeds.push(json!({
            "name": name.to_string(), "phase": phase, "sink": sink, "redo": redo,
            "checkpoint_ts": checkpoint.to_string(), "resolved_ts": resolved.to_string(),
            "tables": tables.collect::<Value>(),
            "failing": is_failing, "errors": errors.collect::<Value>(),
        }));
    }
    match as_json {
        true => {
            say(format_args!("{:#}", json!({ "captures": of_captures, "changefeeds": of_feeds })))
        }
        false if lines.is_empty() => say("no captures, and no changefeeds"),
        false => say(lines.join("\n")),
    }
}

/// The owner's port, once the changefeed is known to exist.
async fn owner(client: &Client, feed: &str) -> Result<(Remote, Status), Error> {
    let status = client.admin.status().await?;
    if !status.feeds.contains_key(&FeedName::new(feed)?) {
        return Err(Error::Usage(format!("changefeed {feed} does not exist")));
    }
    let address = status.owner.and_then(|owner| status.captures.get(&owner)).cloned();
    let address = address.ok_or_else(|| Error::Failed("no capture is running".to_owned()))?;
    Ok((Remote::new(client.env.clone().into(), address), status))
}

pub(crate) async fn move_table(
    client: &Client,
    feed: &str,
    table: &str,
    to: u64,
) -> Result<(), Error> {
    let (remote, status) = owner(client, feed).await?;
    let table = client.source.catalog().await?.named(&table_name(table).map_err(Error::Usage)?)?.id;
    if !status.captures.contains_key(&CaptureId(to)) {
        return Err(Error::Usage(format!("there is no capture {to}; `status` lists them")));
    }
    remote.request(Request::Move(FeedName::new(feed)?, table, CaptureId(to))).await?;
    say("the owner has the request")
}

pub(crate) async fn rebalance(client: &Client, feed: &str) -> Result<(), Error> {
    owner(client, feed).await?.0.request(Request::Rebalance(FeedName::new(feed)?)).await?;
    say("the owner has the request")
}
