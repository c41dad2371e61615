//! This crate has no code. Its manifest says why it exists.
