//! The log's prefix in the object store: its numbered objects, and the marker of its owner.

use crashlab_env::{DynEnv, ObjectKey};

use super::format::{Header, Owner};
use crate::StoreId;
use crate::store::{Objects, RetryingStore};
use crate::wal::{Entry, WalError};

/// A node that loses the race for the marker this often gives up.
const CLAIMS_MAX: usize = 4;

pub(super) struct Bucket {
    pub(super) env: DynEnv,
    pub(super) store: RetryingStore,
    pub(super) prefix: String,
}

impl Bucket {
    pub(super) fn objects(&self) -> Objects<'_> {
        Objects(&self.store)
    }

    pub(super) fn key(&self, sequence: u64) -> Result<ObjectKey, WalError> {
        Ok(ObjectKey::new(&format!("{}/{sequence:014}.wal", self.prefix))?)
    }

    fn marker(&self) -> Result<ObjectKey, WalError> {
        Ok(ObjectKey::new(&format!("{}/OWNER", self.prefix))?)
    }

    pub(super) async fn sequences(&self) -> Result<Vec<u64>, WalError> {
        let prefix = format!("{}/", self.prefix);
        let number = |key: &ObjectKey| {
            key.as_str().strip_prefix(&prefix)?.strip_suffix(".wal")?.parse().ok()
        };
        Ok(self.objects().list(&prefix).await?.iter().filter_map(number).collect())
    }

    /// `None` if it is not there. One that is damaged is fetched once more.
    pub(super) async fn read(
        &self,
        sequence: u64,
    ) -> Result<Option<(Header, Vec<Entry>)>, WalError> {
        let key = self.key(sequence)?;
        let fetch = async || {
            let object = self.objects().get(&key).await?;
            Ok::<_, WalError>(
                object.map(|object| Header::decode(&object.data, sequence)).transpose(),
            )
        };
        match fetch().await? {
            Ok(found) => Ok(found),
            Err(_) => Ok(fetch().await?.map_err(|bad| bad.at(key.as_str().as_ref(), 0))?),
        }
    }

    /// Advances the marker. From then on a former writer can confirm nothing.
    pub(super) async fn claim(&self) -> Result<Owner, WalError> {
        let key = self.marker()?;
        for _ in 0..CLAIMS_MAX {
            let (found, unchanged) = self.objects().current(&key).await?;
            let former = found.as_ref().map(Owner::decode).transpose();
            let former = former.map_err(|bad| bad.at(key.as_str().as_ref(), 0))?;
            let owner = Owner {
                store: former.map_or_else(|| StoreId(self.env.random()), |former| former.store),
                epoch: former.map_or(1, |former| former.epoch.saturating_add(1)),
                token: self.env.random(),
            };
            if self.objects().swap(&key, owner.encode(), unchanged).await?.is_some() {
                return Ok(owner);
            }
        }
        Err(WalError::Replaced)
    }

    /// Fails unless the marker is still this owner's.
    pub(super) async fn confirm(&self, owner: Owner) -> Result<(), WalError> {
        let (found, _) = self.objects().current(&self.marker()?).await?;
        if found == Some(owner.encode()) { Ok(()) } else { Err(WalError::Replaced) }
    }
}
