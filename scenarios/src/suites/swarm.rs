//! What the scenarios draw alike. Each seed has its own mix of operations, and leaves some kinds
//! out altogether.

use std::fmt::Debug;

use proptest::prelude::*;
use proptest::strategy::Union;

/// A list of tens to hundreds of operations. The first kind is in every mix; each other is absent,
/// at its given weight, or at four times that.
pub fn operations<Op: Debug + 'static>(
    kinds: Vec<(u32, BoxedStrategy<Op>)>,
) -> impl Strategy<Value = Vec<Op>> {
    operations_up_to(&[10, 30, 30, 80, 200], kinds)
}

/// The same, from half of one of these lengths to all of it.
pub fn operations_up_to<Op: Debug + 'static>(
    lengths: &'static [usize],
    kinds: Vec<(u32, BoxedStrategy<Op>)>,
) -> impl Strategy<Value = Vec<Op>> {
    let factors = prop::collection::vec(prop::sample::select(&[0, 1, 1, 4][..]), kinds.len());
    let length = prop::sample::select(lengths);
    (factors, length).prop_flat_map(move |(mut factors, length)| {
        factors[0] = factors[0].max(1);
        let mix = kinds
            .iter()
            .zip(factors)
            .map(|((weight, kind), factor)| (weight * factor, kind.clone()));
        let mix = Union::new_weighted(mix.filter(|(weight, _)| *weight > 0).collect());
        prop::collection::vec(mix, length / 2..=length)
    })
}

/// One of these values.
pub fn one_of<T: Clone + Debug + 'static>(values: &'static [T]) -> impl Strategy<Value = T> {
    prop::sample::select(values)
}

/// Makes each of these kinds of operation a variant of a scenario's own type.
pub fn wrapped<T: Debug + 'static, Op: Debug + 'static>(
    kinds: Vec<(u32, BoxedStrategy<T>)>,
    variant: fn(T) -> Op,
) -> impl Iterator<Item = (u32, BoxedStrategy<Op>)> {
    kinds.into_iter().map(move |(weight, kind)| (weight, kind.prop_map(variant).boxed()))
}
