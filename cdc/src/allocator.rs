//! Settings for glibc's allocator, under which resident memory follows what is in use.
//!
//! By default it raises its threshold for large blocks as it goes, and gives most threads an arena.
//! Each arena then keeps room for the largest buffers that it has ever held.
#![allow(unsafe_code)]

/// Call it before any thread starts.
pub(crate) fn configure() {
    // SAFETY: the calls take only integers, and no other thread is allocating.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}
