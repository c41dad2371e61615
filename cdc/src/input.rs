//! Splits input into lines of text, with any line ending. The input is UTF-8, or UTF-16 with a byte
//! order mark.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// The most bytes in one line, as UTF-8.
const LINE_SIZE_MAX: usize = 8 << 20;

/// Reads one line at a time, and never waits for input beyond it. Stop at the first error.
pub(crate) struct Lines<R> {
    bytes: io::Bytes<BufReader<DecodeReaderBytes<R, Vec<u8>>>>,
    /// The decoder turns half of a surrogate pair into U+FFFD, which would be stored as a wrong value.
    is_utf16: bool,
    after_return: bool,
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(mut input: R) -> Self {
        let is_utf16 = matches!(input.fill_buf(), Ok([0xfe | 0xff, ..]));
        let utf8 = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        Self { bytes: BufReader::new(utf8).bytes(), is_utf16, after_return: false }
    }

    /// Returns the next line, trimmed. A line that is not `wanted` comes back empty, even if it is
    /// too long or is not valid text.
    pub(crate) fn next_line(&mut self, wanted: bool) -> io::Result<Option<String>> {
        let mut line = Vec::new();
        let mut has_begun = false;
        for byte in &mut self.bytes {
            let byte = byte?;
            if std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n' {
                continue;
            }
            has_begun = true;
            if byte == b'\r' || byte == b'\n' {
                break;
            } else if line.len() == LINE_SIZE_MAX {
                return Err(invalid(format!("it is longer than {} MiB", LINE_SIZE_MAX >> 20)));
            }
            line.extend(wanted.then_some(byte));
        }
        let line = String::from_utf8(line).map_err(|_| invalid("it is not UTF-8 text".into()))?;
        if self.is_utf16 && line.contains(char::REPLACEMENT_CHARACTER) {
            return Err(invalid("it is not UTF-16 text".into()));
        }
        Ok(has_begun.then(|| line.trim().to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn utf16(units: impl IntoIterator<Item = u16>) -> Vec<u8> {
        [0xfeff].into_iter().chain(units).flat_map(u16::to_le_bytes).collect()
    }

    /// Three lines in each encoding, of which the second is not valid text.
    fn damaged() -> [Vec<u8>; 4] {
        let around = |unit| utf16("a\n".encode_utf16().chain([unit]).chain("\nc".encode_utf16()));
        [
            b"a\ncaf\xe9\nc".to_vec(),
            b"\xef\xbb\xbfa\r\xff\nc".to_vec(),
            around(0xd800),
            around(0xdc00),
        ]
    }

    #[test]
    fn invalid_text_is_refused_at_its_own_line() {
        for (bytes, name) in damaged().iter().zip(["UTF-8", "UTF-8", "UTF-16", "UTF-16"]) {
            let mut input = Lines::new(&**bytes);
            assert_eq!(input.next_line(true).unwrap().unwrap(), "a");
            assert_eq!(
                input.next_line(true).unwrap_err().to_string(),
                format!("it is not {name} text")
            );
        }
    }

    #[test]
    fn a_skipped_line_may_hold_invalid_text() {
        for bytes in damaged() {
            let mut input = Lines::new(&*bytes);
            let lines = [true, false, true, true].map(|wanted| input.next_line(wanted).unwrap());
            assert_eq!(
                lines.each_ref().map(Option::as_deref),
                [Some("a"), Some(""), Some("c"), None]
            );
        }
    }

    #[test]
    fn input_that_ends_inside_a_character_is_refused() {
        for bytes in [&b"a\xc3"[..], b"\xff\xfea\0b", b"\xef\xbb", b"\xff"] {
            assert_eq!(
                Lines::new(bytes).next_line(true).unwrap_err().kind(),
                ErrorKind::InvalidData
            );
        }
    }

    #[test]
    fn a_line_is_returned_without_waiting_for_more_input() {
        struct Stalled;
        impl io::Read for Stalled {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(ErrorKind::WouldBlock.into())
            }
        }
        for bytes in [&b"a \n"[..], b"a \r", b"\xff\xfea\0\n\0"] {
            let mut input = Lines::new(io::BufReader::new(io::Read::chain(bytes, Stalled)));
            assert_eq!(input.next_line(true).unwrap().unwrap(), "a");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_form_gives_the_same_lines(
            lines in prop::collection::vec("([{aé😀ਊ]{1,3})?", 1..6), ending in "\n|\r\n|\r", form in 0..4,
            read_size in 3..20_usize,
        ) {
            let text = lines.iter().map(|line| format!("{line}{ending}")).collect::<String>();
            let marked = format!("\u{feff}{text}");
            let bytes = match form {
                0 => text.into_bytes(),
                1 => marked.into_bytes(),
                2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            };
            let mut input = Lines::new(io::BufReader::with_capacity(read_size, &*bytes));
            prop_assert_eq!(Vec::from_iter(std::iter::from_fn(|| input.next_line(true).unwrap())), lines);
        }
    }
}
