//! What the two programs share. Each takes one argument: `setup`, `run` or `check`.

use std::{env, fs};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const KEYS: [&str; 3] = ["a", "b", "c"];
pub const VALUE: &[u8] = &[7; 3000];

pub fn phase() -> String {
    env::args().nth(1).unwrap_or_default()
}

/// Fails unless `has_value` holds for every key that the workload printed before the crash.
pub fn check_acknowledged(has_value: impl Fn(&str) -> Result<bool>) -> Result {
    for key in fs::read_to_string(env::var("CRASHLAB_ACKS")?)?.lines() {
        if !has_value(key)? {
            return Err(format!("the key {key} is lost").into());
        }
    }
    Ok(())
}
