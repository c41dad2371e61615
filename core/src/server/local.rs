//! A data node and a capture in one process, on a meta store of their own.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use crashlab_env::meta_store::{MetaStore, Txn, Write};
use crashlab_env::{DynEnv, DynListener};

use super::{open_node, serve_control, start_capture};
use crate::binlog::{
    DataNode, ErrorReport, IDENTITY, NodeOptions, Source, SourceError, SourceOptions,
};
use crate::boxed;
use crate::capture::{Admin, Capture, CaptureOptions, FeedName};
use crate::files::{ensure_dir, ignore_kind, names_in};
use crate::pipeline::{FeedSpec, Host, create_feed};
use crate::region::RegionError;
use crate::wal::LogStore;
use crate::{FileError, NodeId};

/// The sink of the first changefeed. A host takes `local://NAME` for the folder `out/NAME`.
pub const LOCAL_SINK: &str = "local://sink";
/// The redo log of the first changefeed.
pub const LOCAL_REDO: &str = "local://redo";
const FEED: &str = "default";
/// Exists once the first changefeed has been made, so that one which is removed stays so.
const STARTED: &str = "local/v1/started";

/// What `crashlab-cdc local` runs. It keeps its files in `node/`, `staging/` and `out/`.
pub struct Local {
    env: DynEnv,
    meta: Arc<dyn MetaStore>,
    node: DataNode,
    log: Arc<dyn LogStore>,
    listener: DynListener,
    capture: Capture,
}

impl fmt::Debug for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Local").field(&self.address()).finish()
    }
}

impl Local {
    /// Starts in `dir`, with its control port at `address` and a data node with these options. Its first start creates the changefeed
    /// `default`. `report` hears of each error that the data node gets over.
    #[boxed]
    pub async fn start(
        env: DynEnv,
        dir: &Path,
        address: &str,
        node_options: NodeOptions,
        meta: Arc<dyn MetaStore>,
        host: Arc<dyn Host>,
        report: ErrorReport,
    ) -> Result<Self, SourceError> {
        let source = Source::new(env.clone(), meta.clone(), &SourceOptions::default());
        let is_new = meta.list(STARTED).await?.keys.is_empty();
        if is_new && has_data(&env, dir).await.map_err(RegionError::File)? {
            return Err(SourceError::Refused(format!(
                "{} has data, and its meta store is new; restore the newest meta/, or get the tables back with `redo apply`",
                dir.display()
            )));
        }
        for folder in ["node", "out"].into_iter().chain(is_new.then_some("out/sink")) {
            ensure_dir(env.fs(), &dir.join(folder)).await.map_err(RegionError::File)?;
        }
        let (node, log) =
            open_node(source.clone(), NodeId(1), &dir.join("node"), node_options, report).await?;
        if is_new {
            create_first_feed(&source, &meta).await?;
        }

        let listener = env.net().listen(address).await.map_err(|error| SourceError::Listen {
            address: address.to_owned(),
            reason: error.to_string(),
        })?;
        let options = CaptureOptions { address: listener.address().into(), ..Default::default() };
        let capture = start_capture(source, meta.clone(), host, dir.join("staging"), options);
        Ok(Self { env, meta, node, log, listener, capture })
    }

    /// Where its control port can be reached.
    pub fn address(&self) -> &str {
        self.listener.address()
    }

    /// Serves until `stop` completes, and then stops cleanly. It fails if its data node's log does.
    #[boxed]
    pub async fn serve(
        self,
        stop: &mut (dyn Future<Output = ()> + Send + Unpin),
    ) -> Result<(), SourceError> {
        let Self { env, meta, node, log, listener, capture } = self;
        let mut serving = env.spawn(node.serve());
        tokio::select! {
            biased;
            () = stop => {}
            ended = &mut serving => {
                let (node, reason) = (NodeId(1), "it has panicked".to_owned());
                return Err(ended.unwrap_or(SourceError::Unavailable { node, reason }));
            }
            never = serve_control(&env, listener, &capture, Some(meta)) => match never {},
        }
        capture.stop().await;
        serving.cancel().await;
        Ok(log.close().await.map_err(RegionError::Wal)?)
    }
}

/// Tables and output mean nothing without the meta store that they were written under.
async fn has_data(env: &DynEnv, dir: &Path) -> Result<bool, FileError> {
    let names = async |folder| {
        let listed = names_in(env.fs(), &dir.join(folder)).await;
        ignore_kind(ErrorKind::NotFound, listed).map(Option::unwrap_or_default)
    };
    let is_table = |name: &String| name.parse::<u64>().is_ok_and(|id| id < IDENTITY);
    Ok(names("node/regions").await?.iter().any(is_table)
        || names("out/sink").await?.iter().any(|name| name == "metadata"))
}

async fn create_first_feed(source: &Source, meta: &Arc<dyn MetaStore>) -> Result<(), SourceError> {
    let admin = Admin::new(source.env().clone(), meta.clone(), &CaptureOptions::default());
    let spec = FeedSpec { redo: Some(LOCAL_REDO.to_owned()), ..FeedSpec::new(LOCAL_SINK) };
    match create_feed(source, &admin, &FeedName(FEED.to_owned()), &spec).await {
        // It is refused only if it exists, from a first start that was cut short.
        Ok(_) | Err(SourceError::Refused(_)) => {}
        Err(error) => return Err(error),
    }
    let writes = vec![Write::Put(STARTED.to_owned(), Default::default(), None)];
    meta.commit(Txn { compares: Vec::new(), writes }).await?;
    Ok(())
}
