//! Counts the bytes that each thread has allocated. A run has a thread to itself, so this shows how
//! much a simulated process frees when it is killed.
//!
//! An allocator takes `unsafe`.
#![allow(unsafe_code)]

mod spare;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use spare::SizeClass;

pub(super) use spare::reusing_blocks;

thread_local! {
    /// This thread-local has no destructor, so it can be used at any point of a thread's life.
    static LIVE: Cell<isize> = const { Cell::new(0) };
}

/// The system's allocator, with a count. A [bound on memory](crate::RestLimits::memory) needs
/// this as the program's `#[global_allocator]`. It also makes a run faster, since
/// the run uses its small blocks again without giving them back in between.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountingAllocator;

#[inline]
fn count(bytes: isize) {
    LIVE.set(LIVE.get().wrapping_add(bytes));
}

// SAFETY: every block comes from `System` and goes back to it. A small one does both with the layout of its
// size class, which holds any layout of that class. Counting allocates nothing.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        match SizeClass::of(layout) {
            Some(class) => class.take(),
            None => unsafe { System.alloc(layout) },
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc_zeroed(SizeClass::of(layout).map_or(layout, SizeClass::layout)) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let resized = unsafe { Layout::from_size_align_unchecked(size, layout.align()) };
        if SizeClass::of(layout).or(SizeClass::of(resized)).is_none() {
            count(size as isize - layout.size() as isize);
            return unsafe { System.realloc(block, layout, size) };
        }
        unsafe {
            let moved = self.alloc(resized);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        match SizeClass::of(layout) {
            Some(class) => unsafe { class.put(block) },
            None => unsafe { System.dealloc(block, layout) },
        }
    }
}

/// Whether the program's allocator is the [`CountingAllocator`].
pub(crate) fn is_counting() -> bool {
    let block = std::hint::black_box(Box::new(0_u8));
    freed_by(|| drop(block)).1 > 0
}

/// Runs `work`, and says how many more bytes it has freed than allocated.
pub(super) fn freed_by<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before = LIVE.get();
    let output = work();
    (output, before.wrapping_sub(LIVE.get()).try_into().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        /// Each step frees, resizes or makes one of a few blocks, and each block is filled with its number.
        #[test]
        fn blocks_keep_their_bytes_and_their_alignment_and_are_all_counted(
            steps in prop::collection::vec((0..6_u8, 1..1_500_usize, 0..7_u32, any::<bool>()), 0..200),
        ) {
            let mut blocks = [None::<(*mut u8, Layout)>; 6];
            // SAFETY: each block is used within its layout, and freed once.
            let ((), freed) = freed_by(|| reusing_blocks(|| unsafe {
                let holds = |block: *mut u8, size, byte| std::slice::from_raw_parts(block, size).iter().all(|b| *b == byte);
                for (slot, size, shift, coin) in steps {
                    let fresh = Layout::from_size_align(size, 1 << shift).unwrap();
                    let (block, layout) = match (blocks[usize::from(slot)].take(), coin) {
                        (Some((block, layout)), true) => {
                            assert!(holds(block, layout.size(), slot));
                            CountingAllocator.dealloc(block, layout);
                            continue;
                        }
                        (Some((block, layout)), false) => {
                            let block = CountingAllocator.realloc(block, layout, size);
                            assert!(holds(block, size.min(layout.size()), slot));
                            (block, Layout::from_size_align(size, layout.align()).unwrap())
                        }
                        (None, true) => (CountingAllocator.alloc(fresh), fresh),
                        (None, false) => {
                            let block = CountingAllocator.alloc_zeroed(fresh);
                            assert!(holds(block, size, 0));
                            (block, fresh)
                        }
                    };
                    assert!(block.addr().is_multiple_of(layout.align()));
                    block.write_bytes(slot, size);
                    blocks[usize::from(slot)] = Some((block, layout));
                }
                blocks.iter().flatten().for_each(|(block, layout)| CountingAllocator.dealloc(*block, *layout));
            }));
            prop_assert_eq!((freed, LIVE.get()), (0, 0));
        }
    }
}
