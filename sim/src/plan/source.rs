//! Seeded draws from proptest strategies.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use crate::Error;
use crate::dice::derive;

/// One stream of draws. Settings and operations each have their own, so that pinning a setting
/// disturbs the rest little.
pub(super) struct Source(TestRunner);

impl Source {
    pub(super) fn new(seed: u64, stream: &str) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        key[8..16].copy_from_slice(&derive(0, stream).to_le_bytes());
        let config = Config { failure_persistence: None, ..Config::default() };
        Self(TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &key)))
    }

    pub(super) fn draw<S: Strategy>(&mut self, strategy: S) -> Result<S::Value, Error> {
        match strategy.new_tree(&mut self.0) {
            Ok(tree) => Ok(tree.current()),
            Err(reason) => Err(Error::Plan(format!("a strategy gave up: {reason}"))),
        }
    }
}
