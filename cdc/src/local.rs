//! `local`: a meta store, a data node and a capture in one process, and how other commands find it.

use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::meta::LocalMeta;
use crashlab_core::server::{Local, Remote};
use crashlab_env::Env;
use crashlab_env::meta_store::MetaStore;
use crashlab_real::RealEnv;
use serde::{Deserialize, Serialize};

use crate::args::{Node, Serving};
use crate::client::Client;
use crate::serve::{node_options, occupy, report, told_to_stop};
use crate::stores::Stores;
use crate::{Error, metrics};

pub(crate) const CLUSTER: &str = "crashlab";
const ENDPOINT: &str = "endpoint.json";
const RESERVE: &str = "RESERVE";
const RESERVE_SIZE_MAX: u64 = 16 << 20;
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

/// The endpoint of the `local` that is running in `dir` now.
fn published(dir: &Path) -> Option<Endpoint> {
    let file = std::fs::File::open(dir.join(ENDPOINT)).ok()?;
    // One that a killed process has left is not locked, and its port may be anyone's by now.
    file.try_lock_shared().err()?;
    serde_json::from_reader(file).ok()
}

/// The way to the `local` in `dir`, with time for it to start. `None` if it is not running, and an
/// error if it is running and does not answer.
pub(crate) async fn find(
    env: RealEnv,
    dir: &Path,
    wait_max: Duration,
) -> Result<Option<(RealEnv, String)>, Error> {
    let deadline = env.now() + wait_max;
    loop {
        let mut failure = None;
        if let Some(Endpoint { address, token }) = published(dir) {
            let env = env.clone().with_token(&token).map_err(Error::cannot("use the token"))?;
            match Remote::new(env.clone().into(), address.clone()).list("local/").await {
                Ok(_) => return Ok(Some((env, address))),
                Err(error) => failure = Some(error),
            }
        }
        if env.now() >= deadline {
            let Some(error) = failure.filter(|_| published(dir).is_some()) else { return Ok(None) };
            return Err(Error::Failed(format!(
                "`crashlab-cdc local` is running in {}, and does not answer: {error}",
                dir.display()
            )));
        }
        env.sleep(Duration::from_millis(20)).await;
    }
}

/// Holds back an eighth of the free space, and gives up what the last start held back. So a start on a
/// full disk has room to remove or resume the changefeed that has filled it, and leaves some for the next.
fn renew_reserve(dir: &Path) -> std::io::Result<()> {
    let mut options = std::fs::OpenOptions::new();
    let file =
        options.write(true).create(true).truncate(true).mode(0o600).open(dir.join(RESERVE))?;
    let disk = rustix::fs::fstatvfs(&file)?;
    let size = RESERVE_SIZE_MAX.min(disk.f_bavail.saturating_mul(disk.f_frsize) / 8);
    // The file's length stays 0 where that is possible, so that a backup copies nothing.
    #[cfg(target_os = "linux")]
    let flags = rustix::fs::FallocateFlags::KEEP_SIZE;
    #[cfg(not(target_os = "linux"))]
    let flags = rustix::fs::FallocateFlags::empty();
    Ok(rustix::fs::fallocate(&file, flags, 0, size.max(1))?)
}

pub(crate) async fn run(
    env: RealEnv,
    dir: &Path,
    settings: &Node,
    serving: &Serving,
) -> Result<(), Error> {
    let (stop, _lock) = (told_to_stop()?, occupy(&env, dir).await?);
    if let Err(error) = renew_reserve(dir) {
        tracing::warn!(%error, "cannot hold space back for a start on a full disk");
    }
    let token = format!("{:016x}{:016x}", env.random(), env.random());
    let private = env.clone().with_token(&token).map_err(Error::cannot("make a token"))?;
    let meta = Arc::new(LocalMeta::open(env.clone().into(), dir.join("meta")).await?);
    let client = Client::new(private.clone(), meta.clone(), CLUSTER, Some(dir.to_owned()));
    let _metrics = metrics::serve(&env, serving, Some(&client)).await?;
    let (_node_lock, _out_lock) =
        (occupy(&env, &dir.join("node")).await?, occupy(&env, &dir.join("out")).await?);
    let host = Arc::new(Stores { env: private.clone(), dir: Some(dir.to_owned()) });
    let local = Local::start(
        private.into(),
        dir,
        "127.0.0.1:0",
        node_options(settings),
        meta.clone(),
        host,
        Box::new(report),
    )
    .await?;
    let endpoint = Endpoint { address: local.address().to_owned(), token };
    let _endpoint = endpoint.publish(dir).map_err(Error::cannot("publish the address"))?;
    tracing::info!("ready in {}", dir.display());
    let mut stop = std::pin::pin!(stop);
    tokio::select! {
        served = local.serve(&mut stop) => Ok(served?),
        error = meta.failed() => Err(error.into()),
    }
}
