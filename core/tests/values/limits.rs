//! Each limit is reached, and one step past it is refused (S5).

use tensorferry_core::shape::{MAX_DEPTH, MAX_NODES, MAX_RANK, MAX_SIZE};
use tensorferry_core::{ArrayShape, ElementType, Layout, Literal, LiteralRef, Shape, Tile};

use crate::{array, assert_refused, shape};

/// A tuple with `2^(times + 1) - 1` nodes, in `times` allocations.
fn doubled(times: u32) -> Shape {
    (0..times).fold(shape("u8[]"), |half, _| Shape::tuple([half.clone(), half]).unwrap())
}

#[test]
fn rank_is_limited() {
    let largest = ArrayShape::new(ElementType::F32, [1; MAX_RANK]).unwrap();
    assert_eq!(array(&largest.to_string()), largest);
    let cause = "the rank is 65, but the limit is 64";
    assert_refused(ArrayShape::new(ElementType::F32, [1; MAX_RANK + 1]), cause);
    assert_refused(Layout::new([0; MAX_RANK + 1]), cause);
    assert_refused(Tile::new([1; MAX_RANK + 1]), cause);
    for start in ["f32[", "f32[]{", "f32[]{:T("] {
        assert_refused(format!("{start}{}", "1,".repeat(100_000)).parse::<Shape>(), cause);
    }
    assert_refused(largest.with_layout(Layout::row_major(usize::MAX)), "has rank");
}

#[test]
fn tile_levels_are_limited() {
    let text = |levels| format!("u8[2]{{0:T{}}}", "(1)".repeat(levels));
    let largest = array(&text(16));
    assert_refused(text(100_000).parse::<Shape>(), "tile levels is 17");
    let more = largest.layout().clone().with_tile(Tile::new([1]).unwrap());
    assert_refused(largest.with_layout(more), "tile levels is 17");
}

#[test]
fn depth_is_limited() {
    let deepest = shape(&["(".repeat(MAX_DEPTH), ")".repeat(MAX_DEPTH)].concat());
    assert_refused(Shape::tuple([deepest]), "depth of tuples is 65");
    assert_refused("(".repeat(1_000_000).parse::<Shape>(), "depth of tuples is 65");
}

#[test]
fn nodes_are_limited_without_walking_them() {
    let half = doubled(23);
    assert_eq!(Shape::tuple([half.clone()]).unwrap().node_count(), MAX_NODES);
    assert_refused(Shape::tuple([half, Shape::Token]), "number of nodes");
    assert_refused(Shape::tuple(std::iter::repeat(Shape::Token)), "number of nodes");
    assert_refused(Shape::tuple(std::iter::from_fn(|| Some(doubled(20)))), "number of nodes");

    let double = |half: Literal, _| Literal::tuple([half.clone(), half]);
    assert_refused((0..30).try_fold(Literal::token(), double), "number of nodes");
    assert_refused(LiteralRef::tuple(std::iter::repeat(&[1u8])), "number of nodes");
}

#[test]
fn a_huge_tree_is_described_briefly() {
    assert!(format!("{:?}", doubled(23)).len() < 1100);
    let message = ArrayShape::try_from(doubled(23)).unwrap_err().to_string();
    assert!(message.len() < 150 && message.ends_with("..."), "{message}");
}

#[test]
fn sizes_are_checked() {
    assert_eq!(shape(&format!("u8[{MAX_SIZE}]")).byte_size(), MAX_SIZE);
    assert_eq!(shape(&format!("u1[{MAX_SIZE}]{{0:E(1)}}")).byte_size(), 1 << 60);
    for text in [
        format!("u16[{MAX_SIZE}]"),
        format!("string[{MAX_SIZE},2]"),
        format!("u8[{MAX_SIZE}]{{0:T(2)}}"),
        format!("u1[{MAX_SIZE}]{{0:L(2)E(1)}}"),
        format!("u8[1]{{0:T({MAX_SIZE},{MAX_SIZE})}}"),
        "u8[4294967296,4294967296]".to_owned(),
    ] {
        assert_refused(text.parse::<Shape>(), "too large");
    }
    assert_refused(ArrayShape::new(ElementType::U8, [0, u64::MAX]), "a dimension");

    // The second fits while it is packed, but has no default layout that does.
    for element in [format!("u8[{MAX_SIZE}]"), format!("u1[{MAX_SIZE}]{{0:E(1)}}")] {
        assert_refused(Shape::tuple([shape(&element), shape("u8[]")]), "size in bytes");
    }
}

#[test]
fn an_empty_array_may_have_any_other_dimensions() {
    let empty = array(&format!("f32[{MAX_SIZE},{MAX_SIZE},0]{{0,1,2:T(*,8)L(4)}}"));
    assert_eq!((empty.element_count(), empty.byte_size()), (0, 0));
    let literal = Literal::from_bytes([], empty).unwrap();
    assert_eq!(literal.to_vec::<f32>().unwrap(), []);
    assert_eq!(literal.as_slice::<f32>().unwrap(), []);
    assert_eq!(literal.to_layout(Layout::row_major(3)).unwrap(), literal);
}
