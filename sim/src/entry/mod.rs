//! The ways in: the command line, `cargo test`, the explorer's builder, and scripts.

#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "exec")]
pub mod exec;
pub mod explorer;
pub(crate) mod script;
#[cfg(feature = "tokio")]
pub mod simulation;
mod test;
