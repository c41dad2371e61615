//! A file's bytes, as copy-on-write blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
// It has no weak references, so a write to a block that is not shared costs no atomic exchange.
use triomphe::Arc;
use xxhash_rust::xxh3::xxh3_64;

use super::BLOCK;
use crate::random::mix;

/// A read of this many bytes is kept, since the next recovery is likely to make it again.
const LARGE_READ: u64 = 1 << 20;

/// Images share most of their blocks, so each block remembers its hash.
#[derive(Debug, Default)]
struct Block {
    bytes: Vec<u8>,
    /// It is 0 until it has been computed.
    hash: AtomicU64,
}

impl Clone for Block {
    fn clone(&self) -> Self {
        Self { bytes: self.bytes.clone(), hash: AtomicU64::new(0) }
    }
}

impl Block {
    fn edit(block: &mut Arc<Self>) -> &mut Vec<u8> {
        let block = Arc::make_mut(block);
        *block.hash.get_mut() = 0;
        &mut block.bytes
    }

    fn without_last_zeros(&self) -> &[u8] {
        &self.bytes[..self.bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
    }

    /// `None` if it holds only zeros, as an absent block does.
    fn hash(&self) -> Option<u64> {
        const OF_ZEROS: u64 = 1;
        if self.hash.load(Ordering::Relaxed) == 0 {
            let bytes = self.without_last_zeros();
            let hash = if bytes.is_empty() { OF_ZEROS } else { xxh3_64(bytes) | 2 };
            self.hash.store(hash, Ordering::Relaxed);
        }
        Some(self.hash.load(Ordering::Relaxed)).filter(|hash| *hash != OF_ZEROS)
    }
}

/// Images also share most of their files, so a file's blocks remember their hash too.
#[derive(Debug, Default)]
struct Blocks {
    slots: Vec<Option<Arc<Block>>>,
    /// It is 0 until it has been computed.
    hash: AtomicU64,
}

impl Clone for Blocks {
    fn clone(&self) -> Self {
        Self { slots: self.slots.clone(), hash: AtomicU64::new(0) }
    }
}

impl Blocks {
    fn edit(blocks: &mut Option<Arc<Self>>) -> &mut Vec<Option<Arc<Block>>> {
        let blocks = Arc::make_mut(blocks.get_or_insert_default());
        *blocks.hash.get_mut() = 0;
        &mut blocks.slots
    }

    fn hash(&self) -> u64 {
        if self.hash.load(Ordering::Relaxed) == 0 {
            let blocks = (0..).zip(&self.slots);
            let hashes =
                blocks.filter_map(|(index, block)| Some(mix(index, block.as_ref()?.hash()?)));
            self.hash.store(hashes.fold(0, mix), Ordering::Relaxed);
        }
        self.hash.load(Ordering::Relaxed)
    }
}

/// A block may be shorter than [`BLOCK`] or absent; the rest reads as zeros. No block holds bytes
/// past `len`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Data {
    len: u64,
    /// `None` until something is written, so that an empty file costs no allocation.
    blocks: Option<Arc<Blocks>>,
    /// The true value of each byte that rot has changed.
    rotten: Option<Arc<BTreeMap<u64, u8>>>,
    /// The offset and the bytes of the last large read, until the file changes.
    last_read: Option<Arc<(u64, Bytes)>>,
}

/// Cuts `range` at multiples of `unit`, giving each piece with the index of its unit.
pub(crate) fn pieces(range: Range<u64>, unit: u64) -> impl Iterator<Item = (u64, Range<u64>)> {
    let indexes =
        if range.is_empty() { 0..0 } else { range.start / unit..range.end.div_ceil(unit) };
    indexes.map(move |i| (i, range.start.max(i * unit)..range.end.min((i + 1) * unit)))
}

impl Data {
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    fn slots(&self) -> &[Option<Arc<Block>>] {
        self.blocks.as_deref().map_or(&[], |blocks| &blocks.slots)
    }

    /// The blocks that hold anything but zeros, with their offsets.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let blocks =
            (0..).zip(self.slots()).filter_map(|(index, block)| Some((index, block.as_ref()?)));
        blocks
            .filter(|(_, block)| block.hash().is_some())
            .map(|(index, block)| (index * BLOCK, &block.bytes[..]))
    }

    /// It is the same for the same bytes, however they were written.
    pub(crate) fn hash(&self) -> u64 {
        mix(self.len, self.blocks.as_deref().map_or(0, Blocks::hash))
    }

    /// The part of `range` that lies within the file.
    pub(crate) fn read(&self, range: Range<u64>) -> Vec<u8> {
        let range = range.start..range.end.min(self.len);
        let mut out = Vec::with_capacity(range.end.saturating_sub(range.start) as usize);
        for (index, piece) in pieces(range.clone(), BLOCK) {
            if let Some(Block { bytes: block, .. }) =
                self.slots().get(index as usize).and_then(Option::as_deref)
            {
                let within = |offset: u64| ((offset - index * BLOCK) as usize).min(block.len());
                out.extend_from_slice(&block[within(piece.start)..within(piece.end)]);
            }
            out.resize((piece.end - range.start) as usize, 0);
        }
        out
    }

    /// As `read`, but a large read that is repeated copies nothing.
    pub(crate) fn read_shared(&mut self, range: Range<u64>) -> Bytes {
        let len = range.end.min(self.len).saturating_sub(range.start);
        if len < LARGE_READ {
            return self.read(range).into();
        }
        match self.last_read.as_deref() {
            Some((offset, bytes)) if (*offset, bytes.len() as u64) == (range.start, len) => {
                bytes.clone()
            }
            _ => {
                let bytes = Bytes::from(self.read(range.clone()));
                self.last_read = Some(Arc::new((range.start, bytes.clone())));
                bytes
            }
        }
    }

    pub(crate) fn forget_read(&mut self) {
        self.last_read = None;
    }

    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        self.forget_read();
        let range = offset..offset + bytes.len() as u64;
        self.len = self.len.max(range.end);
        if let Some(rotten) = &mut self.rotten {
            Arc::make_mut(rotten).retain(|at, _| !range.contains(at));
        }
        let blocks = Blocks::edit(&mut self.blocks);
        let needed = range.end.div_ceil(BLOCK) as usize;
        if blocks.len() < needed {
            blocks.resize(needed, None);
        }
        for (index, piece) in pieces(range, BLOCK) {
            let source = &bytes[(piece.start - offset) as usize..(piece.end - offset) as usize];
            let block = Block::edit(blocks[index as usize].get_or_insert_default());
            let start = (piece.start % BLOCK) as usize;
            if block.capacity() < start + source.len() && start > 0 {
                // A block that grows once is likely to grow again.
                block.reserve_exact(BLOCK as usize - block.len());
            }
            if block.len() <= start {
                block.resize(start, 0);
                block.extend_from_slice(source);
            } else {
                block.resize(block.len().max(start + source.len()), 0);
                block[start..start + source.len()].copy_from_slice(source);
            }
        }
    }

    pub(crate) fn resize(&mut self, len: u64) {
        self.forget_read();
        if len < self.len {
            let blocks = Blocks::edit(&mut self.blocks);
            blocks.truncate(len.div_ceil(BLOCK) as usize);
            if let Some(Some(last)) = blocks.get_mut((len / BLOCK) as usize) {
                Block::edit(last).truncate((len % BLOCK) as usize);
            }
            if let Some(rotten) = &mut self.rotten {
                Arc::make_mut(rotten).retain(|at, _| *at < len);
            }
        }
        self.len = len;
    }

    /// Replaces bytes as rot does, remembering what they should be.
    pub(crate) fn corrupt(&mut self, offset: u64, bytes: &[u8]) {
        let mut truth = self.rotten.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        let before = self.read(offset..offset + bytes.len() as u64);
        for ((at, old), new) in (offset..).zip(before).zip(bytes) {
            if *truth.entry(at).or_insert(old) == *new {
                truth.remove(&at);
            }
        }
        self.write(offset, bytes);
        self.rotten = Some(Arc::new(truth));
    }

    /// Each rotten byte's offset and true value.
    pub(crate) fn rotten(&self) -> impl Iterator<Item = (u64, u8)> {
        self.rotten.iter().flat_map(|map| map.iter().map(|(at, truth)| (*at, *truth)))
    }

    /// Reads `range` as it would be without rot.
    pub(crate) fn read_sound(&self, range: Range<u64>) -> Vec<u8> {
        let mut sound = self.read(range.clone());
        for (at, truth) in self.rotten().filter(|(at, _)| range.contains(at)) {
            sound[(at - range.start) as usize] = truth;
        }
        sound
    }

    /// Takes `range` from `source`, rot included.
    pub(crate) fn copy_from(&mut self, source: &Self, range: Range<u64>) {
        let bytes = source.read(range.clone());
        let sound = source.read_sound(range.clone());
        self.write(range.start, &sound);
        if sound != bytes {
            self.corrupt(range.start, &bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_read_is_shared_until_the_file_changes() {
        let mut data = Data::default();
        let all = 0..2 * LARGE_READ;
        data.write(0, &vec![1; all.end as usize]);
        let changes: [fn(&mut Data); 3] = [
            |data| data.write(5, &[2]),
            |data| data.corrupt(9, &[3]),
            |data| [7, 2 * LARGE_READ].into_iter().for_each(|len| data.resize(len)),
        ];
        for change in changes {
            let before = data.read_shared(all.clone());
            assert_eq!(data.read_shared(all.clone()).as_ptr(), before.as_ptr());
            change(&mut data);
            for range in [all.clone(), 0..LARGE_READ, 1..LARGE_READ + 1] {
                assert!(data.read_shared(range.clone()) == data.read(range));
            }
            assert!(data.read_shared(all.clone()) != before);
        }
    }
}
