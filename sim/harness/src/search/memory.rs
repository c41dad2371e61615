//! Keeps the memory of a long search flat. Calls into glibc take `unsafe`.
#![allow(unsafe_code)]

/// Makes all threads allocate from glibc's main arena. Call it before any thread starts.
///
/// `release_free_memory` cannot shorten the other arenas, each of which would keep up to 64 MB. The
/// threads of a run take turns, so they do not compete for the one.
pub fn use_one_arena() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call takes only integers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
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
