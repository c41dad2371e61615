//! `local`: a meta store, a data node and a capture in one process, and how other commands find it.

use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::NodeId;
use crashlab_core::binlog::NodeOptions;
use crashlab_core::capture::FeedName;
use crashlab_core::meta::LocalMeta;
use crashlab_core::pipeline::{FeedSpec, create_feed};
use crashlab_env::meta_store::{MetaStore, Txn, Write};
use crashlab_env::{Env, Listener};
use crashlab_real::RealEnv;
use serde::{Deserialize, Serialize};

use crate::args::Serving;
use crate::client::Client;
use crate::control::{self, Call, Remote};
use crate::serve::{listen, occupy, open_node, start_capture, told_to_stop};
use crate::stores::Stores;
use crate::{Error, metrics};

pub(crate) const CLUSTER: &str = "crashlab";
pub(crate) const SINK: &str = "local://sink";
pub(crate) const REDO: &str = "local://redo";
const FEED: &str = "default";
/// Exists once the first changefeed has been made, so that one which is removed stays so.
const STARTED: &str = "local/v1/started";
const ENDPOINT: &str = "endpoint.json";
/// A command waits this long for a `local` that is starting.
pub(crate) const STARTUP: Duration = Duration::from_secs(5);

/// Written at each start. Whoever can read it is let in.
#[derive(Serialize, Deserialize)]
struct Endpoint {
    address: String,
    token: String,
}

impl Endpoint {
    /// It counts for as long as the file that this returns is open.
    fn publish(&self, dir: &Path) -> std::io::Result<std::fs::File> {
        let staging = dir.join("endpoint.new");
        let mut options = std::fs::OpenOptions::new();
        let mut file =
            options.write(true).create(true).truncate(true).mode(0o600).open(&staging)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.lock()?;
        std::fs::rename(staging, dir.join(ENDPOINT)).map(|()| file)
    }
}

/// The way to the `local` that is running in `dir` now.
async fn running(env: RealEnv, dir: &Path) -> Option<(RealEnv, String)> {
    let file = std::fs::File::open(dir.join(ENDPOINT)).ok()?;
    // One that a killed process has left is not locked, and its port may be anyone's by now.
    file.try_lock_shared().err()?;
    let Endpoint { address, token } = serde_json::from_reader(file).ok()?;
    let env = env.with_token(&token).ok()?;
    Remote::new(env.clone(), address.clone()).call(&Call::List(STARTED.to_owned())).await.ok()?;
    Some((env, address))
}

/// The same, with time for it to start.
pub(crate) async fn find(
    env: RealEnv,
    dir: &Path,
    patience: Duration,
) -> Result<(RealEnv, String), Error> {
    let deadline = env.now() + patience;
    while env.now() < deadline {
        match running(env.clone(), dir).await {
            Some(found) => return Ok(found),
            None => env.sleep(Duration::from_millis(20)).await,
        }
    }
    Err(Error::Failed(format!("`crashlab-cdc local` is not running in {}", dir.display())))
}

pub(crate) async fn run(env: RealEnv, dir: &Path, serving: &Serving) -> Result<(), Error> {
    let (stop, _lock) = (told_to_stop()?, occupy(&env, dir).await?);
    let token = format!("{:016x}{:016x}", env.random(), env.random());
    let private = env.clone().with_token(&token).map_err(Error::cannot("make a token"))?;
    let meta = Arc::new(LocalMeta::open(env.clone(), dir.join("meta")).await?);
    let client = Client::new(private.clone(), meta.clone(), CLUSTER, Some(dir.to_owned()));
    let _metrics = metrics::serve(&env, serving, Some(&client)).await?;
    let (_node_lock, _out_lock) =
        (occupy(&env, &dir.join("node")).await?, occupy(&env, &dir.join("out")).await?);
    let is_new = meta.list(STARTED).await?.keys.is_empty();
    if is_new {
        check_unused(dir)?;
    }
    let (node, log) =
        open_node(&client, NodeId(1), &dir.join("node"), NodeOptions::default()).await?;
    if is_new {
        create_first_feed(&client).await?;
    }

    let listener = listen(&private, "127.0.0.1:0").await?;
    let address = listener.address().to_owned();
    let capture = start_capture(&client, dir.join("staging"), &address, client.options.lease_ttl);
    let _endpoint =
        Endpoint { address, token }.publish(dir).map_err(Error::cannot("publish the address"))?;
    tracing::info!("ready in {}", dir.display());
    let mut serving = env.spawn(node.serve());
    tokio::select! {
        never = control::serve(&private, listener, &capture, Some(meta.clone())) => match never {},
        ended = &mut serving => return Err(ended.map_or_else(Error::cannot("serve"), Error::from)),
        error = meta.failed() => return Err(error.into()),
        () = stop => {}
    }
    capture.stop().await;
    serving.cancel().await;
    Ok(log.close().await?)
}

/// Tables and output mean nothing without the meta store that they were written under.
fn check_unused(dir: &Path) -> Result<(), Error> {
    let mut regions = std::fs::read_dir(dir.join("node/regions")).into_iter().flatten().flatten();
    if regions.any(|entry| entry.path().is_dir()) || dir.join("out/sink/metadata").exists() {
        return Err(Error::Usage(format!(
            "{} has data, and its meta store is new; restore meta/, or get the tables back with `redo apply`",
            dir.display()
        )));
    }
    Ok(())
}

async fn create_first_feed(client: &Client) -> Result<(), Error> {
    let Client { meta, source, admin, env, dir, .. } = client;
    Stores { env: env.clone(), dir: dir.clone() }.open(SINK, true).await?;
    if admin.status().await?.feeds.is_empty() {
        let mut spec = FeedSpec::new(SINK);
        spec.redo = Some(REDO.to_owned());
        create_feed(source, admin, &FeedName::new(FEED)?, &spec).await?;
    }
    let writes = vec![Write::Put(STARTED.to_owned(), Default::default(), None)];
    meta.commit(Txn { compares: Vec::new(), writes }).await?;
    Ok(())
}
