//! The log's task. It seals and uploads objects, declares them durable in order, and prunes.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_env::Probe;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use super::Shared;
use super::format::Header;
use crate::store::Created;
use crate::wal::{OLD_WRITER_NOT_FENCED, WalError};

pub(super) const OVERLAPPED: Probe = Probe::new("object-log-uploads-overlap");
pub(super) const UNCONFIRMED: Probe = Probe::new("object-log-uploaded-unconfirmed");
pub(super) const REPEATED: Probe = Probe::new("object-log-upload-repeated");
pub(super) const REPLACED: Probe = Probe::new("object-log-writer-replaced");
pub(super) const PRUNED: Probe = Probe::new("object-log-pruned");

impl Shared {
    pub(super) async fn run(self: Arc<Self>) {
        let Err(error) = tokio::select! {
            biased;
            () = self.until(|state| state.stopped.as_ref().map(drop)) => return,
            result = self.upload_all() => result,
            never = self.prune() => match never {},
        };
        self.bucket.env.probe(REPLACED);
        self.state.send_modify(|state| state.stopped = Some(error));
    }

    async fn upload_all(&self) -> Result<Infallible, WalError> {
        let (env, mut uploads) = (&self.bucket.env, FuturesOrdered::new());
        loop {
            tokio::select! {
                biased;
                Some(header) = uploads.next() => {
                    let Header { link, boundary, .. } = header?;
                    self.state.send_modify(|state| {
                        assert!(link.sequence > state.durable, "objects become durable in order");
                        (state.durable, state.boundary) = (link.sequence, boundary);
                        state.pending.remove(&link.sequence);
                        state.waiting_since = (!uploads.is_empty()).then(|| env.now());
                    });
                }
                () = self.due(), if uploads.len() < self.options.uploads => {
                    let mut sealed = None;
                    self.state.send_modify(|state| {
                        state.waiting_since.get_or_insert(env.now());
                        sealed = Some(state.seal());
                    });
                    uploads.extend(sealed.map(|(header, object)| self.upload(header, object)));
                    if uploads.len() > 1 {
                        env.probe(OVERLAPPED);
                    }
                }
            }
        }
    }

    async fn due(&self) {
        loop {
            let due = self.until(|state| state.due).await;
            tokio::select! {
                biased;
                () = self.bucket.env.sleep_until(due) => return,
                () = self.until(|state| (state.due != Some(due)).then_some(())) => {}
            }
        }
    }

    /// Repeats the same bytes until they are stored. They count only if the marker has not moved by
    /// then, because a successor lists the objects after it has moved it.
    async fn upload(&self, header: Header, object: Bytes) -> Result<Header, WalError> {
        let (bucket, env) = (&self.bucket, &self.bucket.env);
        let key = bucket.key(header.link.sequence)?;
        let attempt = async || {
            if bucket.objects().create(&key, &object).await? == Created::Taken {
                return Err(WalError::Replaced);
            }
            env.probe(UNCONFIRMED);
            if env.planted(OLD_WRITER_NOT_FENCED) {
                Ok(())
            } else {
                bucket.confirm(self.owner).await
            }
        };
        let mut failures = 0;
        loop {
            match attempt().await {
                Err(WalError::Object(error)) => tracing::warn!(%error, "an upload is repeated"),
                result => return result.map(|()| header),
            }
            env.probe(REPEATED);
            self.options.retry_policy.back_off(env, failures).await;
            failures = failures.saturating_add(1);
        }
    }

    /// Deletes only below a boundary that a durable header holds.
    async fn prune(&self) -> Infallible {
        let (bucket, env, mut failures) = (&self.bucket, &self.bucket.env, 0);
        loop {
            let oldest = self
                .until(|state| state.stored.first().copied().filter(|at| *at < state.boundary))
                .await;
            match async { Ok::<_, WalError>(bucket.objects().delete(&bucket.key(oldest)?).await?) }
                .await
            {
                Ok(()) => {
                    env.probe(PRUNED);
                    failures = 0;
                    self.state.send_modify(|state| _ = state.stored.remove(&oldest));
                }
                Err(error) => {
                    tracing::warn!(%error, "pruning is put off");
                    self.options.retry_policy.back_off(env, failures).await;
                    failures = failures.saturating_add(1);
                }
            }
        }
    }
}
