//! The ways in: the command line, `cargo test`, the explorer's builder, and scripts.

mod cli;
pub mod exec;
pub mod explorer;
pub(crate) mod script;
mod test;
