//! The embedded meta store's log entries. `docs/formats.md` has the layout.

use bytes::{BufMut, Bytes};
use crashlab_env::meta_store::{Changes, LeaseId, Revision, Stored};

use crate::codec::{Malformed, Reader, put_sized};

const VERSION: u8 = 1;

/// The store after a change.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Record {
    /// It has every key, and not just those that changed.
    pub(super) whole: bool,
    pub(super) leases_granted: u64,
    pub(super) changes: Changes,
}

impl Record {
    pub(super) fn encode(&self) -> Bytes {
        let mut out = vec![VERSION, self.whole.into()];
        out.put_u64_le(self.leases_granted);
        out.put_u64_le(self.changes.revision.0);
        for (key, stored) in &self.changes.keys {
            put_sized(&mut out, key.as_bytes());
            out.put_u8(stored.is_some().into());
            if let Some(Stored { value, created, modified, lease }) = stored {
                put_sized(&mut out, value);
                for word in [created.0, modified.0, lease.map_or(0, |lease| lease.0)] {
                    out.put_u64_le(word);
                }
            }
        }
        out.into()
    }

    pub(super) fn decode(entry: Bytes) -> Result<Self, Malformed> {
        let mut reader = Reader(entry);
        let whole = match reader.u8()? {
            VERSION => reader.u8()? != 0,
            other => return Err(Malformed::Version(other.into())),
        };
        let (leases_granted, revision) = (reader.u64()?, Revision(reader.u64()?));
        let stored = |reader: &mut Reader| {
            // Copied, or one value would keep a whole entry alive.
            let value = Bytes::copy_from_slice(&reader.sized()?);
            let (created, modified) = (Revision(reader.u64()?), Revision(reader.u64()?));
            let lease = Some(LeaseId(reader.u64()?)).filter(|lease| lease.0 != 0);
            Ok(Stored { value, created, modified, lease })
        };
        let keys = reader.rest(|reader| {
            Ok((reader.text()?, (reader.u8()? != 0).then(|| stored(reader)).transpose()?))
        })?;
        Ok(Self { whole, leases_granted, changes: Changes { revision, keys } })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn records_round_trip(whole: bool, number: u64, keys: Vec<(String, Option<(Vec<u8>, bool)>)>) {
            let stored = |(value, leased): (Vec<u8>, bool)| Stored {
                value: value.into(), created: Revision(1), modified: Revision(number), lease: leased.then_some(LeaseId(3)),
            };
            let keys = keys.into_iter().map(|(key, value)| (key, value.map(stored))).collect();
            let record = Record { whole, leases_granted: number, changes: Changes { revision: Revision(9), keys } };
            prop_assert_eq!(Record::decode(record.encode()), Ok(record));
        }
    }
}
