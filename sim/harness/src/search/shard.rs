//! One of several searches that share out the seeds with no coordinator.

use std::num::NonZeroU64;
use std::str::FromStr;

use crate::trial::parse_number;
use crate::words::unwrap_pasted;

pub const SHARDS_MAX: u64 = 10_000;

/// A part of a search that takes every `of`-th seed, from the `index`-th on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub index: u64,
    pub of: NonZeroU64,
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, of: NonZeroU64::MIN };
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (index, of) = unwrap_pasted(text).split_once('/').ok_or("expected I/N, such as 0/4")?;
        let index = parse_number(index)?;
        let of = parse_number(of)?;
        match NonZeroU64::new(of).filter(|of| of.get() <= SHARDS_MAX) {
            None => Err(format!("N must be from 1 to {SHARDS_MAX}")),
            Some(of) if index < of.get() => Ok(Self { index, of }),
            Some(_) => Err(format!("I counts from 0, so the last of {of} is {}/{of}", of - 1)),
        }
    }
}
