//! SIGINT and SIGTERM, as a request to stop and keep what there is.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use libc::{SIGINT, SIGTERM};

use crate::terminal::warn;

pub(super) const SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on, either signal only sets a flag. `timeout` and CI runners send more than one.
#[cfg(feature = "cli")]
pub(crate) fn catch_interrupts() {
    for signal in SIGNALS {
        if let Err(error) = signal_hook::flag::register(signal, INTERRUPTED.clone()) {
            warn(format_args!("warning: cannot catch signal {signal}: {error}"));
        }
    }
}

pub(crate) fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}
