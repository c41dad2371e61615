//! What every implementation of the seam must do. A suite panics at the first broken rule.
#![allow(clippy::unwrap_used, reason = "the suites are test bodies")]

mod fs;
mod meta_store;
mod net;
mod object_store;
mod runtime;
mod shared_log;

use std::path::Path;

pub use meta_store::meta_store;
pub use object_store::object_store;
pub use shared_log::{shared_log, shared_log_appends};

use crate::Env;

/// Checks an [`Env`]: clock, tasks, randomness, the network on loopback, and the file system under
/// the empty directory `dir`.
pub async fn env<E: Env>(env: &E, dir: &Path) {
    runtime::check(env).await;
    net::check(env).await;
    fs::check(env.fs(), dir).await;
}
