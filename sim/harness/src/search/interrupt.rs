//! A request to stop, and to keep what has been found.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

/// The command line sets this on SIGINT and SIGTERM.
pub static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}
