//! Runs a closure in a forked copy of the process, where it can harm nothing else.
//!
//! `fork` takes `unsafe`.
#![allow(unsafe_code)]

use std::io::{self, Read, Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Another thread may hold a lock at the moment of the fork, and the child would then wait for it
/// for ever. It is killed after this many seconds.
const SECONDS_MAX: u32 = 60;

/// Shows that the caller runs in a forked child, with no thread beside those that it starts.
#[derive(Clone, Copy)]
pub(super) struct Forked(());

/// Gives the messages that `body` sent before it ended or died.
pub(super) fn run<T: Serialize + DeserializeOwned>(
    body: impl FnOnce(Forked, &mut dyn FnMut(T)),
) -> Result<Vec<T>, String> {
    let failed = |error: io::Error| format!("a second process could not be run: {error}");
    // A pipe would not do: another thread's child could inherit its end, and keep it open.
    let mut messages = tempfile::tempfile().map_err(failed)?;
    // SAFETY: the child never returns into the caller's code. It runs arbitrary code although the parent has
    // other threads, so it may find a lock held for ever. glibc's allocator is safe across a fork, and the
    // alarm ends a child that waits for any other lock.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        // SAFETY: neither call touches memory. Without the first, a user's own handler could
        // take the alarm.
        unsafe {
            libc::signal(libc::SIGALRM, libc::SIG_DFL);
            libc::alarm(SECONDS_MAX);
        }
        // The parent takes a missing answer for a failure.
        let mut send =
            |message| _ = serde_json::to_vec(&message).map(|json| messages.write_all(&json));
        _ = catch_unwind(AssertUnwindSafe(|| body(Forked(()), &mut send)));
        // SAFETY: it ends the process without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    } else if pid < 0 {
        return Err(failed(io::Error::last_os_error()));
    }
    // SAFETY: the status may be null.
    while unsafe { libc::waitpid(pid, std::ptr::null_mut(), 0) } < 0
        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    {}
    let mut answer = Vec::new();
    messages.rewind().and_then(|()| messages.read_to_end(&mut answer)).map_err(failed)?;
    Ok(serde_json::Deserializer::from_slice(&answer).into_iter().map_while(Result::ok).collect())
}
