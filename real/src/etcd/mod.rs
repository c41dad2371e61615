//! The meta store, on etcd 3.4 or later.

mod members;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::meta_store::{
    Changes, Compare, LEASE_TTL_MIN, LeaseId, MetaError, MetaStore, Revision, Stored, Txn, Watch,
    Write,
};
use etcd_client::{
    Certificate, CompareOp, ConnectOptions, EventType, GetOptions, Identity, KeyValue, PutOptions,
    ResponseHeader, TlsOptions, TxnOp, WatchOptions, WatchStream,
};
use tonic::Code;

use members::{Answer, Members, Repeat};

/// A client of an etcd cluster. It does not compact the history, so the server should.
///
/// A call goes on to the next endpoint when a member is down, hangs or has no leader. So only a
/// transaction that is under way when its member or the leader dies can end with an unknown outcome.
#[derive(Clone)]
pub struct Etcd(Arc<Members>);

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Etcd").finish_non_exhaustive()
    }
}

fn failure(error: etcd_client::Error) -> MetaError {
    use etcd_client::Error::{GRpcStatus, InvalidArgs, InvalidUri, LeaseKeepAliveError};
    match error {
        GRpcStatus(status) => match (status.code(), status.message().to_owned()) {
            (Code::NotFound, text) if text.contains("lease not found") => MetaError::LeaseEnded,
            (Code::OutOfRange, text) if text.contains("compacted") => MetaError::Compacted,
            (Code::InvalidArgument | Code::PermissionDenied, text) => MetaError::Refused(text),
            (Code::FailedPrecondition, text) if text.contains("authentication is not enabled") => {
                MetaError::Refused(format!("{text}, so connect without a user"))
            }
            // The other reasons for this code, a full store and too many requests, can pass.
            (Code::ResourceExhausted, text) if text.contains("larger than max") => {
                MetaError::Refused(text)
            }
            (_, text) => MetaError::Unavailable(text),
        },
        // The server's own answer is a success with a time to live of 0.
        LeaseKeepAliveError(text) if text.contains("lease not found") => MetaError::LeaseEnded,
        InvalidArgs(_) | InvalidUri(_) => MetaError::Refused(error.to_string()),
        _ => MetaError::Unavailable(error.to_string()),
    }
}

fn revision(header: Option<&ResponseHeader>) -> Result<Revision, MetaError> {
    let missing = || MetaError::Unavailable("a reply has no header".to_owned());
    Ok(Revision(header.ok_or_else(missing)?.revision() as u64))
}

/// A key that is not text cannot be one of ours.
fn entry(pair: &KeyValue, exists: bool) -> Option<(String, Option<Stored>)> {
    let stored = || Stored {
        value: Bytes::copy_from_slice(pair.value()),
        created: Revision(pair.create_revision() as u64),
        modified: Revision(pair.mod_revision() as u64),
        lease: (pair.lease() != 0).then_some(LeaseId(pair.lease() as u64)),
    };
    Some((pair.key_str().ok()?.to_owned(), exists.then(stored)))
}

/// What a client needs for TLS, in PEM.
#[derive(Clone, Default)]
pub struct Certificates {
    /// The authority that has signed the servers' certificates. By default the system's are trusted.
    pub authority: Option<Vec<u8>>,
    /// The client's own certificate and its key, if the servers ask for one.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Etcd {
    /// A client of these endpoints, such as `http://127.0.0.1:2379`, with a user and a password if
    /// the cluster wants them.
    pub async fn connect(
        endpoints: &[String],
        login: Option<(String, String)>,
    ) -> Result<Self, MetaError> {
        Self::connect_with(endpoints, login, Certificates::default()).await
    }

    /// The same, with certificates for endpoints that begin with `https://`.
    pub async fn connect_with(
        endpoints: &[String],
        login: Option<(String, String)>,
        certificates: Certificates,
    ) -> Result<Self, MetaError> {
        // Without a leader, a member's watches would go silent.
        let mut options = ConnectOptions::new()
            .with_require_leader(true)
            .with_connect_timeout(Duration::from_secs(5))
            .with_keep_alive(Duration::from_secs(10), Duration::from_secs(10))
            // etcd drops a client that pings while it has no call open.
            .with_keep_alive_while_idle(false);
        let Certificates { authority, identity } = certificates;
        let is_secure = |endpoint: &String| endpoint.starts_with("https://");
        if authority.is_some() || identity.is_some() || endpoints.iter().any(is_secure) {
            if !endpoints.iter().all(is_secure) {
                return Err(MetaError::Refused(
                    "with TLS, every endpoint must begin with https://".to_owned(),
                ));
            }
            let mut tls = match authority {
                Some(pem) => TlsOptions::new().ca_certificate(Certificate::from_pem(pem)),
                None => TlsOptions::new().with_native_roots(),
            };
            if let Some((certificate, key)) = identity {
                tls = tls.identity(Identity::from_pem(certificate, key));
            }
            options = options.with_tls(tls);
        }
        if let Some((user, password)) = login {
            options = options.with_user(user, password).with_auto_token_refresh(true);
        }
        let etcd = Self(Arc::new(Members::new(endpoints, options)?));
        // This checks the endpoint and the login. Without a login it sends nothing.
        etcd.repeatable(|_| async { Ok(()) }).await.map(|()| etcd)
    }

    async fn repeatable<T, F>(
        &self,
        call: impl Fn(etcd_client::Client) -> F,
    ) -> Result<T, MetaError>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        Ok(self.0.call(Repeat::Freely, call).await?.value)
    }
}

/// Whether a transaction's own effect makes its compares fail, so that it lands at most once however
/// often it is sent.
fn lands_at_most_once(Txn { compares, writes }: &Txn) -> bool {
    let is_put =
        |key| writes.iter().any(|write| matches!(write, Write::Put(put, ..) if put == key));
    compares.iter().any(|compare| matches!(compare, Compare::Modified(key, _) if is_put(key)))
}

fn translate(Txn { compares, writes }: Txn) -> Result<etcd_client::Txn, MetaError> {
    let unknown = || MetaError::Refused("this client does not know the operation".to_owned());
    let compares = compares.into_iter().map(|compare| match compare {
        Compare::Modified(key, at) => {
            Ok(etcd_client::Compare::mod_revision(key, CompareOp::Equal, at.0 as i64))
        }
        Compare::Exists(key) => {
            Ok(etcd_client::Compare::create_revision(key, CompareOp::Greater, 0))
        }
        _ => Err(unknown()),
    });
    let writes = writes.into_iter().map(|write| match write {
        Write::Put(key, value, lease) => Ok(TxnOp::put(
            key,
            value,
            lease.map(|lease| PutOptions::new().with_lease(lease.0 as i64)),
        )),
        Write::Delete(key) => Ok(TxnOp::delete(key, None)),
        _ => Err(unknown()),
    });
    Ok(etcd_client::Txn::new()
        .when(compares.collect::<Result<Vec<_>, _>>()?)
        .and_then(writes.collect::<Result<Vec<_>, _>>()?))
}

#[async_trait]
impl MetaStore for Etcd {
    async fn list(&self, prefix: &str) -> Result<Changes, MetaError> {
        let found = self.repeatable(|client| async move {
            let mut client = client.kv_client().max_decoding_message_size(usize::MAX);
            client.get(prefix, Some(GetOptions::new().with_prefix())).await
        });
        let found = found.await?;
        let keys = found.kvs().iter().filter_map(|pair| entry(pair, true)).collect();
        Ok(Changes { revision: revision(found.header())?, keys })
    }

    async fn commit(&self, txn: Txn) -> Result<Revision, MetaError> {
        let repeat = if lands_at_most_once(&txn) { Repeat::Freely } else { Repeat::OnlyIfRejected };
        let txn = &translate(txn)?;
        let send = |mut client: etcd_client::Client| async move { client.txn(txn.clone()).await };
        let Answer { value: done, follows_unknown_try } = self.0.call(repeat, send).await?;
        match done.succeeded() {
            true => revision(done.header()),
            false if follows_unknown_try => Err(MetaError::Unavailable(
                "a member did not answer, and the transaction may have been committed".to_owned(),
            )),
            false => Err(MetaError::CompareFailed),
        }
    }

    async fn watch(&self, prefix: &str, after: Revision) -> Result<Box<dyn Watch>, MetaError> {
        let stream = self.repeatable(|client| async move {
            // From `after` itself: a watch that starts at the compacted revision misses its
            // deletions, and this way that one is cancelled instead.
            let start = after.0.max(1) as i64;
            let options = WatchOptions::new().with_prefix().with_start_revision(start);
            let mut client = client.watch_client().max_decoding_message_size(usize::MAX);
            client.watch(prefix, Some(options)).await
        });
        Ok(Box::new(Watcher { stream: stream.await?, after }))
    }

    async fn grant(&self, ttl: Duration) -> Result<LeaseId, MetaError> {
        let seconds = ttl.max(LEASE_TTL_MIN).as_secs_f64().ceil() as i64;
        // A lease from an earlier try has no keys, and expires.
        let granted =
            self.repeatable(|mut client| async move { client.lease_grant(seconds, None).await });
        Ok(LeaseId(granted.await?.id() as u64))
    }

    async fn keep_alive(&self, LeaseId(id): LeaseId) -> Result<(), MetaError> {
        // Opening the stream renews the lease once.
        self.repeatable(
            |mut client| async move { client.lease_keep_alive(id as i64).await.map(drop) },
        )
        .await
    }

    async fn revoke(&self, LeaseId(id): LeaseId) -> Result<(), MetaError> {
        self.repeatable(|mut client| async move { client.lease_revoke(id as i64).await.map(drop) })
            .await
    }
}

struct Watcher {
    stream: WatchStream,
    after: Revision,
}

#[async_trait]
impl Watch for Watcher {
    async fn next(&mut self) -> Result<Vec<Changes>, MetaError> {
        let mut revisions: Vec<Changes> = Vec::new();
        while revisions.is_empty() {
            let message = self.stream.message().await.map_err(failure)?;
            let message =
                message.ok_or_else(|| MetaError::Unavailable("the watch has ended".to_owned()))?;
            if message.compact_revision() > 0 {
                return Err(MetaError::Compacted);
            } else if message.canceled() {
                return Err(MetaError::Unavailable(message.cancel_reason().to_owned()));
            }
            for event in message.events() {
                let Some(pair) = event.kv() else { continue };
                let revision = Revision(pair.mod_revision() as u64);
                let change = entry(pair, event.event_type() == EventType::Put);
                match (revisions.last_mut(), change.filter(|_| revision > self.after)) {
                    (_, None) => {}
                    (Some(last), Some(change)) if last.revision == revision => {
                        last.keys.push(change)
                    }
                    (_, Some(change)) => revisions.push(Changes { revision, keys: vec![change] }),
                }
            }
        }
        Ok(revisions)
    }
}
