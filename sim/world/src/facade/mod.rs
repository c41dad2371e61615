//! What crashlab-tokio puts in the place of tokio's own tasks, files and sockets. Use it through that crate.
//!
//! Each function looks for a running process. Without one it calls the real tokio, so a crate's ordinary
//! tests go on working beside its simulations. tokio documents what the functions do.
#![allow(missing_docs, reason = "these have the names and the meaning of tokio's")]

pub mod fs;
pub mod net;
pub mod signal;
pub mod task;

use std::sync::Arc;

use super::current;
use super::env::Process;

fn running() -> Option<Arc<Process>> {
    current::with(Arc::clone)
}
