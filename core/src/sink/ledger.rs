//! The ledger, by which a reader notices files that are gone together with their records, as they are
//! after a clean-up by name or by age.
//!
//! It repeats the record of each schema file, and of the first data file of each directory.
//! Their writers leave a notice,
//! and before a checkpoint the owner moves the notices to the ledger's next page. The metadata counts the pages.

use std::collections::BTreeSet;

use crashlab_env::{BadKey, ObjectKey};
use futures_util::{StreamExt, TryStreamExt, stream};
use xxhash_rust::xxh3::xxh3_128;

use super::SinkError;
use crate::store::{Created, Objects};

const NOTICES: &str = "meta/v1/notices/";
const PAGES: &str = "meta/v1/ledger/";
const CALLS_AT_ONCE: usize = 16;

/// Each changefeed has a ledger of its own, so that a rebuild leaves the damage behind.
fn page_key(changefeed: &str, number: u64) -> Result<ObjectKey, BadKey> {
    ObjectKey::new(&format!("{PAGES}{changefeed}_{number}"))
}

/// The file of that record must exist already.
pub(super) async fn leave_notice(store: Objects<'_>, record: &ObjectKey) -> Result<(), SinkError> {
    let key = ObjectKey::new(&format!("{NOTICES}{:032x}", xxh3_128(record.as_str().as_bytes())))?;
    Ok(store.put(&key, record.to_string().into()).await?)
}

/// The number of the last page that is there, or 0.
pub(super) async fn last_page(store: Objects<'_>, changefeed: &str) -> Result<u64, SinkError> {
    let prefix = format!("{PAGES}{changefeed}_");
    let keys = store.list(&prefix).await?;
    let numbers =
        keys.iter().filter_map(|key| key.as_str().strip_prefix(&prefix)?.parse::<u32>().ok());
    Ok(numbers.max().unwrap_or_default().into())
}

/// Moves the notices to a page after `last`, and raises that. A former owner may be doing the same.
pub(super) async fn take_notices(
    store: Objects<'_>,
    changefeed: &str,
    last: &mut u64,
) -> Result<(), SinkError> {
    let notices = store.list(NOTICES).await?;
    let read = |key: ObjectKey| async move { store.get(&key).await };
    let found: Vec<_> =
        stream::iter(notices.clone()).map(read).buffered(CALLS_AT_ONCE).try_collect().await?;
    let files =
        BTreeSet::from_iter(found.iter().flatten().map(|it| String::from_utf8_lossy(&it.data)));
    if files.is_empty() {
        return Ok(());
    }
    let page = serde_json::to_vec(&files).unwrap_or_default().into();
    loop {
        let created = store.create(&page_key(changefeed, *last + 1)?, &page).await?;
        *last += 1;
        if created != Created::Taken {
            break;
        }
    }
    let delete = |key: ObjectKey| async move { store.delete(&key).await };
    Ok(stream::iter(notices).map(Ok).try_for_each_concurrent(CALLS_AT_ONCE, delete).await?)
}

/// The pages that a consumer has read.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    changefeed: String,
    pages: u64,
    pub(super) records: BTreeSet<ObjectKey>,
}

impl Ledger {
    pub(super) async fn read_through(
        &mut self,
        store: Objects<'_>,
        changefeed: &str,
        last: u64,
    ) -> Result<(), SinkError> {
        if self.changefeed != changefeed {
            *self = Self { changefeed: changefeed.to_owned(), ..Self::default() };
        }
        while self.pages < last {
            let key = page_key(changefeed, self.pages + 1)?;
            let page = store.get(&key).await?;
            let page =
                page.ok_or_else(|| SinkError::Missing(format!("the record of its files, {key}")))?;
            let files: Vec<String> = serde_json::from_slice(&page.data)
                .map_err(|error| SinkError::malformed(&key, error))?;
            for file in files {
                self.records.insert(
                    ObjectKey::new(&file).map_err(|error| SinkError::malformed(&key, error))?,
                );
            }
            self.pages += 1;
        }
        Ok(())
    }
}
