//! Claims, by which a changefeed notices that a copy of it has written to its sink.
//!
//! Each owner creates the next numbered claim, after storing its token in the meta store. A copy of the
//! installation has another meta store from the moment of the copy on, and so does not know the token.
//! Claims are never replaced, so restoring an older sink over the files hides none of them.
//! A backup of a running installation has the newest claim, and is exposed by [marks](super::marks).

use bytes::Bytes;
use crashlab_env::{Condition, ETag, ObjectKey, ObjectStore};
use serde::{Deserialize, Serialize};

use super::{SinkError, SinkOwner};
use crate::boxed;
use crate::store::{Created, Objects};

const CLAIMS: &str = "meta/v1/claims/";
const PROBE: &str = "meta/v1/probe";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Claim {
    pub(crate) changefeed_id: String,
    pub(crate) token: u64,
}

fn key_of(number: u64) -> Result<ObjectKey, SinkError> {
    Ok(ObjectKey::new(&format!("{CLAIMS}{number:020}"))?)
}

/// The object must hold `data` already, so that a store which fails the test loses nothing.
async fn check_conditions_on(
    store: Objects<'_>,
    key: &ObjectKey,
    data: Bytes,
) -> Result<(), SinkError> {
    let other = ETag(format!("\"{:032}\"", 0));
    for condition in [Condition::Absent, Condition::Matches(other)] {
        if store.put_if(key, data.clone(), condition).await? {
            return Err(SinkError::Unconditional);
        }
    }
    Ok(())
}

/// Fails if a store ignores the conditions of puts, which are all that keeps a former writer out.
#[boxed]
pub async fn check_conditions(store: &dyn ObjectStore) -> Result<(), SinkError> {
    let store = Objects(store);
    let key = ObjectKey::new(PROBE)?;
    store.put(&key, PROBE.into()).await?;
    let checked = check_conditions_on(store, &key, PROBE.into()).await;
    store.delete(&key).await?;
    checked
}

impl SinkOwner {
    /// The number of the newest claim, or 0.
    pub(crate) async fn last_claim(&self) -> Result<u64, SinkError> {
        let keys = self.objects().list(CLAIMS).await?;
        let numbers =
            keys.iter().filter_map(|key| key.as_str().strip_prefix(CLAIMS)?.parse::<u32>().ok());
        Ok(numbers.max().unwrap_or_default().into())
    }

    pub(crate) async fn claim(&self, number: u64) -> Result<Option<Claim>, SinkError> {
        let key = key_of(number)?;
        let Some(object) = self.objects().get(&key).await? else { return Ok(None) };
        serde_json::from_slice(&object.data).map_err(|error| SinkError::malformed(key, error))
    }

    /// Says whether the number was free.
    pub(crate) async fn lay_claim(&self, number: u64, claim: &Claim) -> Result<bool, SinkError> {
        let key = key_of(number)?;
        let data = Bytes::from(serde_json::to_vec(claim).unwrap_or_default());
        if self.objects().create(&key, &data).await? == Created::Taken {
            return Ok(false);
        }
        check_conditions_on(self.objects(), &key, data).await.map(|()| true)
    }
}
