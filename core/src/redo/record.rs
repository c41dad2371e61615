//! The record of uploaded logs, by which a reader notices one that is gone or cut short.
//!
//! A log is recorded after its upload, and before any of its marks counts as durable. The keys lie in a
//! folder of their own and do not repeat the logs' names, so what deletes logs by name leaves them.

use crashlab_env::ObjectKey;

use super::{Changefeed, FileName, RedoError};
use crate::Ts;
use crate::store::Objects;

const RECORD: &str = "record/v1/";

/// What the record says of one log. Its object holds the log's name.
pub(super) struct Entry {
    pub(super) key: ObjectKey,
    /// The largest commit ts in the log.
    pub(super) ts: Ts,
    pub(super) uuid: String,
    pub(super) size: usize,
}

impl Entry {
    /// `None` for any other key, and for another changefeed's entry.
    pub(super) fn parse(key: &ObjectKey, changefeed: &Changefeed) -> Option<Self> {
        let mut fields = key.as_str().strip_prefix(RECORD)?.rsplitn(4, '_');
        let size = fields.next()?.parse().ok()?;
        let uuid = fields.next()?.to_owned();
        let ts = Ts(fields.next()?.parse().ok()?);
        (fields.next()? == changefeed.short()).then(|| Self { key: key.clone(), ts, uuid, size })
    }

    /// The error for a log that is not there.
    pub(super) async fn lost(&self, store: Objects<'_>) -> RedoError {
        match store.read(&self.key).await {
            Ok(name) => RedoError::Lost(String::from_utf8_lossy(&name).into_owned()),
            Err(error) => error.into(),
        }
    }
}

pub(super) async fn write(
    store: Objects<'_>,
    name: &FileName,
    size: usize,
) -> Result<(), RedoError> {
    let FileName { changefeed, ts, uuid, .. } = name;
    let key = ObjectKey::new(&format!("{RECORD}{}_{ts}_{uuid}_{size}", changefeed.short()))?;
    Ok(store.put(&key, name.to_string().into()).await?)
}
