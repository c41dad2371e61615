//! Buffers appends so that only an explicit flush ends a write in the middle of a page.

use bytes::Bytes;

const PAGE: usize = 4096;

pub(super) struct PageBuffer {
    buffer: Vec<u8>,
    /// Where the buffer starts in the file.
    offset: u64,
    watermark: usize,
}

impl PageBuffer {
    pub(super) fn new(watermark: usize) -> Self {
        Self { buffer: Vec::new(), offset: 0, watermark }
    }

    /// The file's length once everything has been written.
    pub(super) fn end(&self) -> u64 {
        self.offset + self.buffer.len() as u64
    }

    /// Takes `data`, and gives the writes that are now due.
    pub(super) fn push(&mut self, data: Vec<u8>) -> Vec<(u64, Bytes)> {
        let slack = (self.end().next_multiple_of(PAGE as u64) - self.end()) as usize;
        if self.buffer.len() + data.len() <= self.watermark || data.len() < slack {
            self.buffer.extend(data);
            return Vec::new();
        }
        let mut data = Bytes::from(data);
        self.buffer.extend_from_slice(&data.split_to(slack));
        let mut writes = vec![self.drain()];
        if data.len() > PAGE {
            let pages = data.split_to(data.len() / PAGE * PAGE);
            let offset = self.offset;
            self.offset += pages.len() as u64;
            writes.push((offset, pages));
        }
        self.buffer.extend_from_slice(&data);
        writes
    }

    pub(super) fn drain(&mut self) -> (u64, Bytes) {
        let offset = self.offset;
        self.offset = self.end();
        (offset, std::mem::take(&mut self.buffer).into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn writes_end_on_pages_and_add_up_to_the_input(
            watermark in 0..20_000_usize, sizes in prop::collection::vec((0..15_000_usize, any::<bool>()), 0..12),
        ) {
            let (mut pages, mut file, mut input) = (PageBuffer::new(watermark), Vec::new(), Vec::new());
            for (byte, (size, flush)) in (0_u8..).zip(sizes) {
                input.extend(vec![byte; size]);
                for (offset, data) in pages.push(vec![byte; size]) {
                    prop_assert_eq!((offset, (offset as usize + data.len()) % PAGE), (file.len() as u64, 0));
                    file.extend(data);
                }
                prop_assert!(pages.buffer.len() <= watermark + PAGE);
                if flush {
                    file.extend(pages.drain().1);
                }
            }
            file.extend(pages.drain().1);
            prop_assert_eq!(file, input);
        }
    }
}
