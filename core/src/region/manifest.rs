//! A region's root: which data files it has, and how much of its log they cover.

use bytes::{BufMut, Bytes};

use crate::codec::{Envelope, Malformed};
use crate::wal::{Durable, History, Provider};
use crate::{EntryId, RegionId, StoreId};

const MANIFEST: Envelope = Envelope { magic: *b"CLMF", version: 1 };

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Manifest {
    pub(super) region: RegionId,
    pub(super) provider: Provider,
    /// The region is being dropped, and an open must finish that.
    pub(super) dropped: bool,
    /// The data files cover every entry up to its watermark.
    pub(super) history: History,
    /// Above every sequence number in the data files.
    pub(super) next_sequence: u64,
    /// The data files' numbers, oldest first.
    pub(super) files: Vec<u64>,
}

impl Manifest {
    /// With one more data file. The watermark moves only as far as the log is proved durable: if
    /// a crash could take those entries, their ids would be issued again and then never replayed.
    pub(super) fn with_file(&self, file: u64, covers: Durable, next_sequence: u64) -> Self {
        assert!(covers.through() > self.history.watermark, "a new data file raises the watermark");
        let history = History { watermark: covers.through(), ..self.history };
        let files = self.files.iter().copied().chain([file]).collect();
        Self { history, next_sequence, files, ..*self }
    }

    pub(super) fn encode(&self) -> Bytes {
        MANIFEST.seal(|out| {
            out.put_u64_le(self.region.0);
            out.put_u8(match self.provider {
                Provider::Noop => 0,
                Provider::Local => 1,
                Provider::Object => 2,
                Provider::Broker => 3,
            });
            out.put_u8(self.dropped.into());
            out.put_u64_le(self.history.store.0);
            out.put_u64_le(self.history.watermark.0);
            out.put_u64_le(self.next_sequence);
            self.files.iter().for_each(|file| out.put_u64_le(*file));
        })
    }

    pub(super) fn decode(file: &Bytes, region: RegionId) -> Result<Self, Malformed> {
        let (mut body, _) = MANIFEST.open(file)?;
        if body.u64()? != region.0 {
            return Err(Malformed::Damaged("it is another region's manifest"));
        }
        Ok(Self {
            region,
            provider: match body.u8()? {
                0 => Provider::Noop,
                1 => Provider::Local,
                2 => Provider::Object,
                3 => Provider::Broker,
                _ => return Err(Malformed::Damaged("it names no known provider")),
            },
            dropped: body.u8()? != 0,
            history: History { store: StoreId(body.u64()?), watermark: EntryId(body.u64()?) },
            next_sequence: body.u64()?,
            files: body.rest(|body| body.u64())?,
        })
    }
}
