//! Random shapes for property tests.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tensorferry_core::{ArrayShape, ElementType, Layout, MemorySpace, Shape, Tile};

fn tile() -> impl Strategy<Value = Tile> {
    let size = prop_oneof![4 => 1..4u64, 1 => Just(Tile::MERGE)];
    (vec(size, 0..3), 1..5u64).prop_map(|(mut sizes, last)| {
        sizes.push(last);
        Tile::new(sizes).unwrap()
    })
}

/// `base` in any layout that suits it.
pub(crate) fn relaid(base: ArrayShape) -> impl Strategy<Value = ArrayShape> {
    let order = Just((0..base.rank()).collect::<Vec<_>>()).prop_shuffle();
    let tiles = prop_oneof![Just(Vec::new()), vec(tile(), 1..3)];
    (order, tiles, select(&[1, 1, 1, 7][..]), any::<bool>(), select(&[0, 0, 1, 5][..])).prop_map(
        move |(order, tiles, tail, packed, space)| {
            let bits = match base.element_type() {
                _ if !packed => 0,
                ElementType::Pred => 1,
                other => other.bits(),
            };
            let layout = tiles.into_iter().fold(Layout::new(order).unwrap(), Layout::with_tile);
            let layout = layout.with_tail_padding(tail).with_element_bits(bits);
            base.with_layout(layout.with_memory_space(MemorySpace::new(space))).unwrap()
        },
    )
}

pub(crate) fn plain_array() -> impl Strategy<Value = ArrayShape> {
    let dim = prop_oneof![1 => Just(0), 20 => 1..5u64];
    (select(ElementType::ALL), vec(dim, 0..5))
        .prop_map(|(element, dims)| ArrayShape::new(element, dims).unwrap())
}

pub(crate) fn array() -> impl Strategy<Value = ArrayShape> {
    plain_array().prop_flat_map(relaid)
}

pub(crate) fn shape() -> impl Strategy<Value = Shape> {
    let arrays = array().prop_map(Shape::from);
    prop_oneof![6 => arrays, 1 => Just(Shape::Token), 1 => Just(Shape::Opaque)].prop_recursive(
        3,
        24,
        7,
        |element| vec(element, 0..7).prop_map(|elements| Shape::tuple(elements).unwrap()),
    )
}

/// Every index of an array, in row-major order.
pub(crate) fn indices(dims: &[u64]) -> Vec<Vec<u64>> {
    dims.iter().fold(vec![Vec::new()], |prefixes, &dim| {
        let extend = |prefix: Vec<u64>| (0..dim).map(move |at| [&prefix[..], &[at]].concat());
        prefixes.into_iter().flat_map(extend).collect()
    })
}
