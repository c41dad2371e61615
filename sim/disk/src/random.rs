//! Seeded randomness: independent ChaCha streams, and a stateless hash for single choices.

use std::hash::{Hash, Hasher};

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng as _, SeedableRng};
use xxhash_rust::xxh3::xxh3_64;

/// Combines two words so that every bit of the result depends on every bit of both.
pub const fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(27) ^ b).wrapping_add(a).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// A seed that differs from run to run. It is short enough to type, and exact in any JSON reader.
pub fn random_seed() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0) >> 24
}

/// The seed of the stream called `name` under `seed`.
pub fn derive(seed: u64, name: &str) -> u64 {
    mix(seed, xxh3_64(name.as_bytes()))
}

/// Scales a random word into `0..bound`; 0 if that is empty.
pub fn scale(word: u64, bound: u64) -> u64 {
    ((u128::from(word) * u128::from(bound)) >> 64) as u64
}

/// A hash that is the same in every process.
pub fn hash_of(value: impl Hash) -> u64 {
    struct Mixer(u64);
    impl Hasher for Mixer {
        fn write(&mut self, bytes: &[u8]) {
            self.0 = mix(self.0, xxh3_64(bytes));
        }
        fn finish(&self) -> u64 {
            self.0
        }
    }
    let mut hasher = Mixer(0);
    value.hash(&mut hasher);
    hasher.finish()
}

/// A probability: the first number of times out of the second.
#[derive(Clone, Copy, Debug)]
pub struct Ratio(pub u64, pub u64);

impl Ratio {
    pub const HALF: Self = Self(1, 2);

    pub fn percent(percent: u8) -> Self {
        Self(percent.into(), 100)
    }
}

/// One stream of random numbers.
#[derive(Clone, Debug)]
pub struct Rng(ChaCha8Rng);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    pub fn word(&mut self) -> u64 {
        self.0.next_u64()
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        scale(self.word(), bound)
    }

    pub fn chance(&mut self, Ratio(times, out_of): Ratio) -> bool {
        self.below(out_of) < times
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        items.get(self.below(items.len() as u64) as usize)
    }

    pub fn one_of<T: Copy, const N: usize>(&mut self, items: [T; N]) -> T {
        const { assert!(N > 0) };
        items[self.below(N as u64) as usize]
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.fill_bytes(&mut bytes);
        bytes
    }
}
