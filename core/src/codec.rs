//! Little-endian fields, and the checksummed envelope around every file header and small file.

use bytes::{Buf, BufMut, Bytes};

/// Bytes that are not what the format says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Malformed {
    Damaged(&'static str),
    /// Intact, and in this format version, which is not ours.
    Version(u32),
}

/// Reads fields without ever trusting a length.
pub(crate) struct Reader(pub(crate) Bytes);

const SHORT: Malformed = Malformed::Damaged("it ends too soon");

impl Reader {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn u8(&mut self) -> Result<u8, Malformed> {
        self.0.try_get_u8().map_err(|_| SHORT)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Malformed> {
        self.0.try_get_u32_le().map_err(|_| SHORT)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, Malformed> {
        self.0.try_get_u64_le().map_err(|_| SHORT)
    }

    pub(crate) fn take(&mut self, len: u64) -> Result<Bytes, Malformed> {
        let len = usize::try_from(len).ok().filter(|len| *len <= self.0.len()).ok_or(SHORT)?;
        Ok(self.0.split_to(len))
    }

    /// What [`put_sized`] wrote.
    pub(crate) fn sized(&mut self) -> Result<Bytes, Malformed> {
        let len = self.u32()?;
        self.take(len.into())
    }

    pub(crate) fn text(&mut self) -> Result<String, Malformed> {
        String::from_utf8(self.sized()?.into())
            .map_err(|_| Malformed::Damaged("a text is not UTF-8"))
    }

    /// A `u32` count, and that many items. Room is taken only for those that are really there.
    pub(crate) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }

    /// Items up to the end of the input.
    pub(crate) fn rest<T>(
        mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        std::iter::from_fn(|| (!self.is_empty()).then(|| item(&mut self))).collect()
    }
}

/// Writes bytes after their length. Callers keep them under 4 GiB.
pub(crate) fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

/// `magic, version: u32, length: u64, body, crc32 of all that`. The layout is the same in every
/// version, so a later one can be told from damage.
pub(crate) struct Envelope {
    pub(crate) magic: [u8; 4],
    pub(crate) version: u32,
}

impl Envelope {
    const HEAD: usize = 16;

    pub(crate) fn seal(&self, body: impl FnOnce(&mut Vec<u8>)) -> Bytes {
        let mut out = self.magic.to_vec();
        out.put_u32_le(self.version);
        out.put_u64_le(0);
        body(&mut out);
        let len = (out.len() - Self::HEAD) as u64;
        out[8..Self::HEAD].copy_from_slice(&len.to_le_bytes());
        out.put_u32_le(crc32fast::hash(&out));
        out.into()
    }

    /// The body, and the envelope's whole length. Bytes after it are ignored.
    pub(crate) fn open(&self, bytes: &Bytes) -> Result<(Reader, usize), Malformed> {
        let mut reader = Reader(bytes.clone());
        if reader.take(4)? != self.magic[..] {
            return Err(Malformed::Damaged("it does not start with the format's magic number"));
        }
        let (version, len) = (reader.u32()?, reader.u64()?);
        let body = reader.take(len)?;
        let covered = Self::HEAD + body.len();
        if reader.u32()? != crc32fast::hash(&bytes[..covered]) {
            return Err(Malformed::Damaged("its checksum does not match"));
        }
        if version != self.version {
            return Err(Malformed::Version(version));
        }
        Ok((Reader(body), covered + 4))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const OURS: Envelope = Envelope { magic: *b"TEST", version: 1 };

    #[test]
    fn a_later_version_is_told_from_damage() {
        let later = Envelope { version: 2, ..OURS }.seal(|out| out.push(1));
        assert_eq!(OURS.open(&later).err(), Some(Malformed::Version(2)));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn any_flipped_bit_or_cut_is_damage(body: Vec<u8>, at: prop::sample::Index, bit in 0..8_u8) {
            let sealed = OURS.seal(|out| out.extend(&body));
            prop_assert_eq!(OURS.open(&sealed).unwrap().0.0, body);
            let (at, mut flipped) = (at.index(sealed.len()), sealed.to_vec());
            flipped[at] ^= 1 << bit;
            for bytes in [flipped.into(), sealed.slice(..at)] {
                prop_assert!(matches!(OURS.open(&bytes), Err(Malformed::Damaged(_))));
            }
        }
    }
}
