//! Lines of text, as people save them: UTF-8 or UTF-16, with any line ending.

use std::io::{self, BufRead, ErrorKind};

/// The most bytes in one line.
pub(crate) const LINE_SIZE_MAX: usize = 8 << 20;

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

/// It ends at the first error.
pub(crate) struct Lines<R> {
    input: io::Bytes<R>,
    /// Known from the first byte on.
    encoding: Option<Encoding>,
    after_return: bool,
}

fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.into())
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(input: R) -> Self {
        Self { input: input.bytes(), encoding: None, after_return: false }
    }

    /// The next byte, or pair of bytes.
    fn unit(&mut self) -> io::Result<Option<u16>> {
        let Some(first) = self.input.next().transpose()? else { return Ok(None) };
        let encoding = *self.encoding.get_or_insert(match first {
            0xff => Encoding::Utf16(u16::from_le_bytes),
            0xfe => Encoding::Utf16(u16::from_be_bytes),
            _ => Encoding::Utf8,
        });
        let Encoding::Utf16(join) = encoding else { return Ok(Some(first.into())) };
        let second =
            self.input.next().unwrap_or_else(|| Err(invalid("it ends inside a character")))?;
        Ok(Some(join([first, second])))
    }

    /// A line that is not `wanted` comes back empty, whatever it holds.
    pub(crate) fn next_line(&mut self, wanted: bool) -> io::Result<Option<String>> {
        const FEED: u16 = b'\n' as u16;
        const RETURN: u16 = b'\r' as u16;
        let mut units = Vec::new();
        loop {
            let unit = self.unit()?;
            match (unit, std::mem::replace(&mut self.after_return, unit == Some(RETURN))) {
                (Some(FEED), true) => {}
                (None, _) if units.is_empty() => return Ok(None),
                (None | Some(FEED | RETURN), _) => break,
                _ if !wanted => units.resize(1, b' '.into()),
                _ if units.len() == LINE_SIZE_MAX => {
                    return Err(invalid(format!("it is longer than {} MiB", LINE_SIZE_MAX >> 20)));
                }
                (Some(unit), _) => units.push(unit),
            }
        }
        let text = match self.encoding {
            Some(Encoding::Utf16(_)) => String::from_utf16(&units).ok(),
            _ => String::from_utf8(units.into_iter().map(|unit| unit as u8).collect()).ok(),
        };
        let text = text.ok_or_else(|| invalid("it is not UTF-8 text"))?;
        // Files that were joined have a byte order mark in the middle, and old ones end in Ctrl-Z.
        Ok(Some(
            text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\u{1a}".contains(c))
                .to_owned(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_form_gives_the_same_lines(
            lines in prop::collection::vec("([{aé😀ਊ]{1,3})?", 1..6), ending in "\n|\r\n|\r", form in 0..4,
        ) {
            let text = lines.iter().map(|line| format!("{line}{ending}")).collect::<String>();
            let marked = format!("\u{feff}{text}");
            let bytes = match form {
                0 => text.into_bytes(),
                1 => marked.into_bytes(),
                2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            };
            let mut input = Lines::new(&*bytes);
            prop_assert_eq!(Vec::from_iter(std::iter::from_fn(|| input.next_line(true).unwrap())), lines);
        }
    }
}
