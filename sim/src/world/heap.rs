//! Counts the bytes that each thread has allocated. A run has a thread to itself, so this shows how
//! much a simulated process frees when it is killed.
//!
//! An allocator takes `unsafe`.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// It has no destructor, so it can be used at any point of a thread's life.
    static LIVE: Cell<isize> = const { Cell::new(0) };
}

/// The system's allocator, with a count. A [bound on memory](crate::RestLimits::memory) is checked
/// only in a program that has this as its `#[global_allocator]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountingAllocator;

fn count(bytes: isize) {
    LIVE.set(LIVE.get().wrapping_add(bytes));
}

// SAFETY: each method passes its arguments on to `System`, and counting allocates nothing.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        unsafe { System.dealloc(block, layout) }
    }
}

/// Gives freed memory back to the system. glibc would keep as much as the largest run has used.
pub(crate) fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no preconditions, and touches no block that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Runs `work`, and says how many more bytes it has freed than allocated.
pub(super) fn freed_by<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let (before, output) = (LIVE.get(), work());
    (output, before.wrapping_sub(LIVE.get()).try_into().unwrap_or(0))
}
