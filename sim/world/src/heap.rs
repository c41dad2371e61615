//! Counts the bytes that each thread has allocated. A run has a thread to itself, so this shows how
//! much a simulated process frees when it is killed.
//!
//! An allocator takes `unsafe`.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// This thread-local has no destructor, so it can be used at any point of a thread's life.
    static LIVE: Cell<isize> = const { Cell::new(0) };
}

/// The system's allocator, with a count. A [bound on memory](crate::RestLimits::memory) needs
/// this as the program's `#[global_allocator]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountingAllocator;

#[inline]
fn count(bytes: isize) {
    LIVE.set(LIVE.get().wrapping_add(bytes));
}

// SAFETY: every call is passed on to `System` as it is. Counting allocates nothing.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        unsafe { System.realloc(block, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        unsafe { System.dealloc(block, layout) }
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
    use super::*;

    #[test]
    fn a_block_counts_with_its_latest_size_until_it_is_freed() {
        let small = Layout::new::<[u8; 10]>();
        let large = Layout::new::<[u8; 300]>();
        let before = LIVE.get();
        // SAFETY: the block is resized and freed with the layout that it has then.
        let block =
            unsafe { CountingAllocator.realloc(CountingAllocator.alloc_zeroed(small), small, 300) };
        let ((), freed) = freed_by(|| unsafe { CountingAllocator.dealloc(block, large) });
        assert_eq!((freed, LIVE.get()), (300, before));
    }
}
