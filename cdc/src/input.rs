//! Splits input into lines of text, with any line ending. The input is UTF-8, or UTF-16 with a byte
//! order mark.

use std::io::{self, BufRead, ErrorKind};

use encoding_rs::{Decoder, DecoderResult, UTF_8};

/// The most code units in one line: bytes in UTF-8, and pairs of bytes in UTF-16.
pub(crate) const LINE_SIZE_MAX: usize = 8 << 20;
const DECODED_CAPACITY: usize = 8 << 10;

/// Reads one line at a time, and never waits for input beyond it. Stop at the first error.
pub(crate) struct Lines<R> {
    input: R,
    /// The decoder starts as UTF-8, and switches by itself if it meets a byte order mark.
    decoder: Decoder,
    /// Decoded text, of which the first `taken` bytes have been used.
    decoded: String,
    taken: usize,
    /// What the input holds after the decoded text.
    next: Next,
    after_return: bool,
}

#[derive(Clone, Copy)]
enum Next {
    Unread,
    InvalidBytes,
    End,
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(input: R) -> Self {
        Self {
            input,
            decoder: UTF_8.new_decoder(),
            decoded: String::with_capacity(DECODED_CAPACITY),
            taken: 0,
            next: Next::Unread,
            after_return: false,
        }
    }

    /// Replaces the decoded text with the next piece, which stops short of any invalid bytes.
    fn decode(&mut self) -> io::Result<()> {
        let bytes = match self.input.fill_buf() {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            bytes => bytes?,
        };
        let is_last = bytes.is_empty();
        self.decoded.clear();
        self.taken = 0;
        let (result, read) =
            self.decoder.decode_to_string_without_replacement(bytes, &mut self.decoded, is_last);
        self.input.consume(read);
        self.next = match result {
            DecoderResult::Malformed(..) => Next::InvalidBytes,
            DecoderResult::InputEmpty if is_last => Next::End,
            DecoderResult::InputEmpty | DecoderResult::OutputFull => Next::Unread,
        };
        Ok(())
    }

    /// Returns the next line, trimmed. A line that is not `wanted` comes back empty, even if it is
    /// too long or is not valid text.
    pub(crate) fn next_line(&mut self, wanted: bool) -> io::Result<Option<String>> {
        let (mut line, mut size, mut has_begun) = (String::new(), 0, false);
        loop {
            let Some(character) = self.decoded[self.taken..].chars().next() else {
                match self.next {
                    Next::Unread => self.decode()?,
                    Next::InvalidBytes if wanted => {
                        return Err(invalid(format!(
                            "it is not {} text",
                            self.decoder.encoding().name()
                        )));
                    }
                    Next::InvalidBytes => {
                        self.next = Next::Unread;
                        self.after_return = false;
                        has_begun = true;
                    }
                    Next::End if has_begun => break,
                    Next::End => return Ok(None),
                }
                continue;
            };
            self.taken += character.len_utf8();
            let after_return = std::mem::replace(&mut self.after_return, character == '\r');
            match character {
                '\n' if after_return => continue,
                '\n' | '\r' => break,
                _ => has_begun = true,
            }
            if wanted {
                let is_utf8 = self.decoder.encoding() == UTF_8;
                size += if is_utf8 { character.len_utf8() } else { character.len_utf16() };
                if size > LINE_SIZE_MAX {
                    return Err(invalid(format!("it is longer than {} MiB", LINE_SIZE_MAX >> 20)));
                }
                line.push(character);
            }
        }
        // Files that were joined have a byte order mark in the middle, and old ones end in Ctrl-Z.
        let is_padding = |c: char| c.is_whitespace() || "\u{feff}\u{1a}".contains(c);
        Ok(Some(line.trim_matches(is_padding).to_owned()))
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
        for (bytes, name) in damaged().iter().zip(["UTF-8", "UTF-8", "UTF-16LE", "UTF-16LE"]) {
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
    fn joined_files_and_a_written_replacement_character_are_accepted() {
        let mut input = Lines::new("\u{feff}\u{fffd}\n\u{feff}b\u{1a}".as_bytes());
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| input.next_line(true).unwrap())),
            ["\u{fffd}", "b"]
        );
    }

    #[test]
    fn the_size_limit_counts_code_units_of_the_input() {
        let line = |size| Lines::new(&*utf16(vec![0x20ac; size])).next_line(true);
        assert_eq!(line(LINE_SIZE_MAX).unwrap().unwrap().len(), 3 * LINE_SIZE_MAX);
        assert_eq!(line(LINE_SIZE_MAX + 1).unwrap_err().to_string(), "it is longer than 8 MiB");
    }

    #[test]
    fn a_line_is_returned_without_waiting_for_more_input() {
        struct Stalled;
        impl io::Read for Stalled {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(ErrorKind::WouldBlock.into())
            }
        }
        for bytes in [&b"a\n"[..], b"a\r", b"\xff\xfea\0\n\0"] {
            let mut input = Lines::new(io::BufReader::new(io::Read::chain(bytes, Stalled)));
            assert_eq!(input.next_line(true).unwrap().unwrap(), "a");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_form_gives_the_same_lines(
            lines in prop::collection::vec("([{aé😀ਊ]{1,3})?", 1..6), ending in "\n|\r\n|\r", form in 0..4,
            read_size in 1..20_usize,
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
