//! The timestamp oracle: one key, replaced by compare-and-swap, so it never goes back whatever the
//! clocks do.

use std::time::SystemTime;

use crashlab_env::Probe;
use crashlab_env::meta_store::{Revision, Txn, Write};
use serde::{Deserialize, Serialize};

use super::{Source, SourceError};
use crate::Ts;
use crate::boxed;

pub(super) const CONTENDED: Probe = Probe::new("oracle-contended");

const KEY: &str = "oracle";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Stamp {
    /// The newest timestamp that has been taken.
    pub(super) ts: Ts,
    /// The newest change to the catalog. Each is stored along with its timestamp, so none is ever
    /// unsettled.
    pub(super) catalog: Ts,
}

pub(super) type Seen = (Stamp, Revision);

impl Source {
    pub(super) async fn read_oracle(&self) -> Result<Seen, SourceError> {
        let (stamp, modified) = self.0.keys.get(KEY).await?;
        Ok((stamp.unwrap_or_default(), modified))
    }

    /// The stamp after the one seen, and the transaction that takes it.
    pub(super) fn successor(&self, (last, seen): Seen, changes_catalog: bool) -> (Stamp, Txn) {
        let now = self.env().wall_clock().duration_since(SystemTime::UNIX_EPOCH);
        let now = Ts::from_millis(now.unwrap_or_default().as_millis() as u64);
        let ts = now.max(Ts(last.ts.0.saturating_add(1)));
        let stamp = Stamp { ts, catalog: if changes_catalog { ts } else { last.catalog } };
        let mut txn = Txn::default();
        self.0.keys.swap(&mut txn, KEY, seen, &stamp);
        (stamp, txn)
    }

    pub(super) async fn take_stamp(&self) -> Result<Stamp, SourceError> {
        Ok(self.take_stamp_with(|_| None).await?.0)
    }

    /// Takes a stamp, in one transaction with the write that `more` gives for its ts.
    pub(super) async fn take_stamp_with(
        &self,
        more: impl Fn(Ts) -> Option<Write> + Sync,
    ) -> Result<Seen, SourceError> {
        let keys = &self.0.keys;
        keys.in_time(async {
            let mut cached = self.0.oracle.lock().await;
            loop {
                let seen = match cached.take() {
                    Some(seen) => seen,
                    None => self.read_oracle().await?,
                };
                let (stamp, mut txn) = self.successor(seen, false);
                txn.writes.extend(more(stamp.ts));
                if let Some(revision) = keys.commit(txn).await? {
                    return Ok(*cached.insert((stamp, revision)));
                }
                self.env().probe(CONTENDED);
            }
        })
        .await
    }

    /// Makes every later timestamp higher than `ts`.
    pub(super) async fn raise_oracle(&self, ts: Ts) -> Result<(), SourceError> {
        loop {
            let ((stamp, seen), mut txn) = (self.read_oracle().await?, Txn::default());
            self.0.keys.swap(&mut txn, KEY, seen, &Stamp { ts, ..stamp });
            if stamp.ts >= ts || self.0.keys.commit(txn).await?.is_some() {
                return Ok(());
            }
        }
    }

    /// A new timestamp, above that of everything committed before this call.
    #[boxed]
    pub async fn timestamp(&self) -> Result<Ts, SourceError> {
        Ok(self.take_stamp().await?.ts)
    }
}
