//! Our own record of a sink's files, by which a reader notices one that is gone or has changed.
//!
//! Each data file and schema file has an object whose key is the file's key and checksum, under a prefix
//! that no database can have. So one listing gives the whole record. It is written after its file, and
//! before an index or a checkpoint covers that.

use std::collections::BTreeMap;

use bytes::Bytes;
use crashlab_env::{BadKey, ObjectKey};
use xxhash_rust::xxh3::xxh3_64;

use super::{SinkError, ledger};
use crate::store::{Created, Objects};

pub(super) const VERSION: u32 = 1;
const FILES: &str = "meta/v1/files/";

pub(super) fn key_of(file: &ObjectKey, checksum: u64) -> Result<ObjectKey, BadKey> {
    ObjectKey::new(&format!("{FILES}{file}.{checksum:016x}"))
}

/// The file that a key records, and its checksum.
pub(super) fn parse(key: &ObjectKey) -> Option<(ObjectKey, u64)> {
    let (file, checksum) = key.as_str().strip_prefix(FILES)?.rsplit_once('.')?;
    Some((ObjectKey::new(file).ok()?, u64::from_str_radix(checksum, 16).ok()?))
}

/// Records a file after an attempt to create it with `data`. Whoever was there first may have died
/// before recording theirs. If the file `begins` a version or a directory, it also gets into the ledger.
pub(super) async fn write(
    store: Objects<'_>,
    file: &ObjectKey,
    data: &Bytes,
    created: Created,
    begins: bool,
) -> Result<(), SinkError> {
    let data = if created == Created::Taken { store.read(file).await? } else { data.clone() };
    let key = key_of(file, xxh3_64(&data))?;
    if begins {
        ledger::leave_notice(store, &key).await?;
    }
    Ok(store.put(&key, data.len().to_string().into()).await?)
}

#[derive(Default)]
pub(super) struct Record {
    /// The checksums of each file. It has several only if it was changed and then recorded again.
    listed: BTreeMap<ObjectKey, Vec<u64>>,
    /// Those in the ledger. They do not stand in for a record, whose loss shows that later ones may be lost too.
    entered: BTreeMap<ObjectKey, Vec<u64>>,
}

impl Record {
    pub(super) fn add(&mut self, file: ObjectKey, checksum: u64, is_from_ledger: bool) {
        let checksums = if is_from_ledger { &mut self.entered } else { &mut self.listed };
        checksums.entry(file).or_default().push(checksum);
    }

    /// A file that `must_be_recorded` is looked up again if it is not, since a listing can miss a new key.
    pub(super) async fn check(
        &self,
        store: Objects<'_>,
        file: &ObjectKey,
        data: &[u8],
        must_be_recorded: bool,
    ) -> Result<(), SinkError> {
        let mut checksums = self.listed.get(file).cloned().unwrap_or_default();
        if checksums.is_empty() && must_be_recorded {
            let listed = store.list(&format!("{FILES}{file}.")).await?;
            checksums.extend(listed.iter().filter_map(parse).map(|(_, checksum)| checksum));
            if checksums.is_empty() {
                return Err(SinkError::Missing(format!("the record of {file}")));
            }
        }
        checksums.extend(self.entered.get(file).into_iter().flatten());
        match checksums.iter().all(|checksum| *checksum == xxh3_64(data)) {
            true => Ok(()),
            false => Err(SinkError::malformed(file, "it has changed since it was recorded")),
        }
    }
}
