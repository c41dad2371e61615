//! The small blocks that a run has freed, kept on its thread for its next allocations.
//!
//! A run frees and allocates the same few sizes all the time, and a `pipeline` run takes about a seventh
//! longer without these lists. The general allocators that are faster read the clock and make system calls, which
//! inside a simulated process are that process's own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::null_mut;

/// The sizes of the classes are the multiples of this, and it is their alignment.
const STEP: usize = 16;
const CLASSES: usize = 64;
/// The most bytes that one run keeps.
const SPARE_MAX: usize = 4 << 20;

struct Spare {
    /// The first block of each class. The first word of a block points to the next.
    lists: [Cell<*mut u8>; CLASSES],
    /// How many more bytes may be kept. It is 0 outside a run.
    room: Cell<usize>,
}

thread_local! {
    /// This thread-local has no destructor, so it can be used at any point of a thread's life.
    static SPARE: Spare =
        const { Spare { lists: [const { Cell::new(null_mut()) }; CLASSES], room: Cell::new(0) } };
}

/// An index of [`Spare::lists`].
#[derive(Clone, Copy)]
pub(super) struct SizeClass(usize);

impl SizeClass {
    #[inline]
    pub(super) fn of(layout: Layout) -> Option<Self> {
        let index = layout.size().wrapping_sub(1) / STEP;
        (index < CLASSES && layout.align() <= STEP).then_some(Self(index))
    }

    #[inline]
    pub(super) fn layout(self) -> Layout {
        // SAFETY: the alignment is a power of two, and the size is small.
        unsafe { Layout::from_size_align_unchecked((self.0 + 1) * STEP, STEP) }
    }

    /// A kept block, or else a new one.
    #[inline]
    pub(super) fn take(self) -> *mut u8 {
        SPARE.with(|spare| {
            let block = spare.lists[self.0].get();
            if block.is_null() {
                // SAFETY: the size is not 0.
                return unsafe { System.alloc(self.layout()) };
            }
            // SAFETY: `put` wrote the link, and nobody else has the block.
            spare.lists[self.0].set(unsafe { block.cast::<*mut u8>().read() });
            spare.room.set(spare.room.get() + self.layout().size());
            block
        })
    }

    /// Keeps a block if there is room, and frees it otherwise.
    ///
    /// # Safety
    ///
    /// `System` must have allocated it with this class's layout, and the caller must not use it again.
    #[inline]
    pub(super) unsafe fn put(self, block: *mut u8) {
        SPARE.with(|spare| match spare.room.get().checked_sub(self.layout().size()) {
            Some(room) => {
                spare.room.set(room);
                // SAFETY: the block is ours now, and is large enough and aligned for a pointer.
                unsafe { block.cast::<*mut u8>().write(spare.lists[self.0].replace(block)) };
            }
            // SAFETY: the caller has promised this.
            None => unsafe { System.dealloc(block, self.layout()) },
        });
    }
}

/// Keeps the blocks that `run` frees on this thread, until it ends.
pub(crate) fn reusing_blocks<T>(run: impl FnOnce() -> T) -> T {
    struct FreeAll;
    impl Drop for FreeAll {
        fn drop(&mut self) {
            for class in (0..CLASSES).map(SizeClass) {
                while SPARE.with(|spare| !spare.lists[class.0].get().is_null()) {
                    // SAFETY: a kept block has the layout of its class, and nobody else has it.
                    unsafe { System.dealloc(class.take(), class.layout()) };
                }
            }
            SPARE.with(|spare| spare.room.set(0));
        }
    }
    SPARE.with(|spare| spare.room.set(SPARE_MAX));
    let _free_all = FreeAll;
    run()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_kept_only_during_a_run() {
        let class = SizeClass::of(Layout::new::<[u8; 33]>()).unwrap();
        let kept = || SPARE.with(|spare| spare.lists[class.0].get());
        let free_one = || {
            let block = class.take();
            // SAFETY: it has the layout of its class, and is not used again.
            unsafe { class.put(block) };
            block
        };
        reusing_blocks(|| assert_eq!([free_one(), free_one()], [kept(); 2]));
        free_one();
        assert!(kept().is_null());
    }
}
