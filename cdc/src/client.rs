//! A way to a cluster, or to a running `local`.

use std::path::PathBuf;
use std::sync::Arc;

use crashlab_core::binlog::{Source, SourceOptions};
use crashlab_core::capture::{Admin, CaptureOptions};
use crashlab_core::server::Remote;
use crashlab_env::meta_store::MetaStore;
use crashlab_real::RealEnv;

use crate::args::{Cluster, Target};
use crate::{Error, local};

pub(crate) struct Client {
    pub(crate) env: RealEnv,
    pub(crate) meta: Arc<dyn MetaStore>,
    pub(crate) source: Source,
    pub(crate) admin: Admin,
    pub(crate) options: CaptureOptions,
    /// The directory of `local`, if that is who it talks to.
    pub(crate) dir: Option<PathBuf>,
}

impl Client {
    pub(crate) fn new(
        env: RealEnv,
        meta: Arc<dyn MetaStore>,
        cluster: &str,
        dir: Option<PathBuf>,
    ) -> Self {
        let (mut options, mut of_source) = (CaptureOptions::default(), SourceOptions::default());
        (options.cluster, of_source.cluster) = (cluster.to_owned(), cluster.to_owned());
        let source = Source::new(env.clone().into(), meta.clone(), &of_source);
        Self {
            admin: Admin::new(env.clone().into(), meta.clone(), &options),
            env,
            meta,
            source,
            options,
            dir,
        }
    }

    pub(crate) async fn connect(env: RealEnv, target: &Target) -> Result<Self, Error> {
        match &target.dir {
            Some(dir) => Self::of_local(env, dir.clone()).await,
            None => Self::of_cluster(env, &target.cluster).await,
        }
    }

    pub(crate) async fn of_local(env: RealEnv, dir: PathBuf) -> Result<Self, Error> {
        let (env, address) = local::find(env, &dir, local::STARTUP).await?.ok_or_else(|| {
            Error::Failed(format!("`crashlab-cdc local` is not running in {}", dir.display()))
        })?;
        Ok(Self::new(
            env.clone(),
            Arc::new(Remote::new(env.into(), address)),
            local::CLUSTER,
            Some(dir),
        ))
    }

    pub(crate) async fn of_cluster(
        env: RealEnv,
        Cluster { etcd, cluster }: &Cluster,
    ) -> Result<Self, Error> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if etcd.is_empty() {
            return Err(Error::Usage("--etcd is required".to_owned()));
        } else if etcd.iter().any(|url| url.contains('@')) {
            return Err(Error::Usage(
                "put credentials in ETCD_USER and ETCD_PASSWORD, not in --etcd".to_owned(),
            ));
        } else if !(1..=64).contains(&cluster.len()) || !cluster.chars().all(is_plain) {
            return Err(Error::Usage(
                "a cluster's name is 1 to 64 letters, digits, - and _".to_owned(),
            ));
        }
        Ok(Self::new(env, connect_to_etcd(etcd).await?, cluster, None))
    }
}

#[cfg(feature = "etcd")]
async fn connect_to_etcd(endpoints: &[String]) -> Result<Arc<dyn MetaStore>, Error> {
    let (user, password) = (crate::variable("ETCD_USER"), crate::variable("ETCD_PASSWORD"));
    if user.is_some() != password.is_some() {
        return Err(Error::Usage("set both ETCD_USER and ETCD_PASSWORD, or neither".to_owned()));
    }
    let login = user.zip(password);
    Ok(Arc::new(crashlab_real::etcd::Etcd::connect(endpoints, login).await?))
}

#[cfg(not(feature = "etcd"))]
async fn connect_to_etcd(_: &[String]) -> Result<Arc<dyn MetaStore>, Error> {
    Err(Error::Usage(
        "this build has no etcd client; build it with `--features etcd,s3`".to_owned(),
    ))
}
