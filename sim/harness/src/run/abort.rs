//! Names the run in flight when the process aborts: a stack overflow, a panic while unwinding, or
//! a call of `abort`.
//!
//! Only a signal handler sees those, and installing one takes `unsafe`.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Once;

const MESSAGE_MAX: usize = 512;
/// The exit status of a run that cannot be trusted.
const UNTRUSTED: i32 = 3;

thread_local! {
    /// Constant-initialised and without a destructor, so that a signal handler may read it.
    static MESSAGE: Cell<([u8; MESSAGE_MAX], usize)> = const { Cell::new(([0; MESSAGE_MAX], 0)) };
}

/// While this lives, an abort on this thread reports the run.
pub struct Named(());

pub fn name_this_run(label: &str) -> Named {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let handler: extern "C" fn(libc::c_int) = on_abort;
        // SAFETY: the handler calls only async-signal-safe functions.
        unsafe { libc::signal(libc::SIGABRT, handler as libc::sighandler_t) };
    });
    let mut buffer = [0; MESSAGE_MAX];
    let mut len = 0;
    let text = ["\ncrashlab: the process aborted while running ", label, "\n"];
    for (slot, byte) in buffer.iter_mut().zip(text.iter().flat_map(|part| part.bytes())) {
        *slot = byte;
        len += 1;
    }
    MESSAGE.set((buffer, len));
    Named(())
}

impl Drop for Named {
    fn drop(&mut self) {
        MESSAGE.set(([0; MESSAGE_MAX], 0));
    }
}

extern "C" fn on_abort(signal: libc::c_int) {
    let (buffer, len) = MESSAGE.get();
    // SAFETY: `len` is within `buffer`, and all four calls are async-signal-safe.
    unsafe {
        if len > 0 {
            libc::write(libc::STDERR_FILENO, buffer.as_ptr().cast(), len);
            libc::_exit(UNTRUSTED);
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
