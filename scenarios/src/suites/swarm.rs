//! What the scenarios draw alike. Each seed has its own mix of operations, and leaves some kinds
//! out altogether.

use std::fmt::Debug;

use proptest::prelude::*;
use proptest::strategy::Union;

/// One seed in this many has ten times the longest of the usual lists, which reaches the limits
/// that count operations.
const LONG_LISTS: u32 = 500;
/// In one seed of four, this many kinds are as common as the first, so that rare operations meet.
const FAVOURED_KINDS: usize = 3;

/// A list of tens to hundreds of operations. The first kind is in every mix; each other is absent,
/// at its given weight, or at four times that. One list in three is made of [`repetitions`].
pub fn operations<Op: Clone + Debug + 'static>(
    kinds: Vec<(u32, BoxedStrategy<Op>)>,
) -> impl Strategy<Value = Vec<Op>> {
    operations_up_to(&[10, 30, 30, 80, 200], kinds)
}

/// The same, from half of one of these lengths to all of it.
pub fn operations_up_to<Op: Clone + Debug + 'static>(
    lengths: &'static [usize],
    kinds: Vec<(u32, BoxedStrategy<Op>)>,
) -> impl Strategy<Value = Vec<Op>> {
    let factors = prop::collection::vec(prop::sample::select(&[0, 1, 1, 4][..]), kinds.len());
    let long = 10 * lengths.iter().max().copied().unwrap_or_default();
    let length = prop_oneof![LONG_LISTS - 1 => prop::sample::select(lengths), 1 => Just(long)];
    let favoured = prop::collection::vec(0..kinds.len(), FAVOURED_KINDS);
    let favoured = prop_oneof![3 => Just(Vec::new()), 1 => favoured];
    let repeated = repetitions(lengths, &kinds);
    let mixed =
        (factors, favoured, length).prop_flat_map(move |(mut factors, favoured, length)| {
            factors[0] = factors[0].max(1);
            let weight = |index: usize| match favoured.contains(&index) {
                true => kinds[0].0,
                false => kinds[index].0 * factors[index],
            };
            let mix =
                kinds.iter().enumerate().map(|(index, (_, kind))| (weight(index), kind.clone()));
            let mix = Union::new_weighted(mix.filter(|(weight, _)| *weight > 0).collect());
            prop::collection::vec(mix, length / 2..=length)
        });
    prop_oneof![8 => mixed, 4 => repeated]
}

/// A few operations, over and over. They meet on the same keys and with the same sizes, and a rare kind
/// is as common as any other.
fn repetitions<Op: Clone + Debug + 'static>(
    lengths: &'static [usize],
    kinds: &[(u32, BoxedStrategy<Op>)],
) -> impl Strategy<Value = Vec<Op>> + use<Op> {
    let usual = prop::collection::vec(kinds[0].1.clone(), 1..=3);
    let any = prop::collection::vec(Union::new(kinds.iter().map(|(_, kind)| kind.clone())), 1..=4);
    (usual, any, prop::sample::select(lengths)).prop_flat_map(|(usual, any, length)| {
        prop::collection::vec(prop::sample::select([usual, any].concat()), length / 2..=length)
    })
}

/// One of these values.
pub fn one_of<T: Clone + Debug + 'static>(values: &'static [T]) -> impl Strategy<Value = T> {
    prop::sample::select(values)
}

/// True in one seed of `seeds`.
pub fn one_in(seeds: u32) -> impl Strategy<Value = bool> {
    (0..seeds).prop_map(|drawn| drawn == 0)
}

/// Whether a seed runs the core with its default options.
pub fn shipped() -> impl Strategy<Value = bool> {
    one_in(12)
}

/// The deadline of a storage call, in seconds: below a lease, between the two leases, and the default.
pub fn store_deadline_s() -> impl Strategy<Value = u16> {
    one_of(&[1, 1, 1, 1, 1, 5, 5, 300])
}

/// The least time that a call to an object store takes. S3 takes 100 ms and more.
pub fn store_latency_ms() -> impl Strategy<Value = u8> {
    one_of(&[0, 0, 0, 0, 0, 0, 0, 100])
}

/// Makes each of these kinds of operation a variant of a scenario's own type.
pub fn wrapped<T: Debug + 'static, Op: Debug + 'static>(
    kinds: Vec<(u32, BoxedStrategy<T>)>,
    variant: fn(T) -> Op,
) -> impl Iterator<Item = (u32, BoxedStrategy<Op>)> {
    kinds.into_iter().map(move |(weight, kind)| (weight, kind.prop_map(variant).boxed()))
}
