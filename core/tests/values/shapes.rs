//! Offsets (S3), comparisons, and walks of shape trees.

use std::collections::HashSet;

use proptest::prelude::*;
use tensorferry_core::{Shape, ShapeIndex, ShapeTree};

use crate::{array, assert_refused, generate, shape};

#[test]
fn same_bytes_ignores_only_what_moves_no_byte() {
    for (a, b, same) in [
        ("f32[2,3]", "f32[2,3]{1,0:E(32)S(5)}", true),
        ("f32[1,3,1,2]", "f32[1,3,1,2]{0,3,2,1}", true),
        ("f32[0,3,2]", "f32[0,3,2]{0,1,2:T(8)}", true),
        ("f32[1,1,5]{2,1,0:T(2,2)}", "f32[1,1,5]{2,0,1:T(2,2)}", true),
        ("f32[1,4]{1,0:T(2,2)L(64)}", "f32[1,4]{0,1:T(2,2)L(64)}", false),
        ("f32[2,3]", "f32[2,3]{0,1}", false),
        ("f32[2,3]", "f32[3,2]", false),
        ("f32[2,3]", "s32[2,3]", false),
        ("f32[2,3]", "f32[2,3]{1,0:L(8)}", false),
        ("f32[4,4]", "f32[4,4]{1,0:T(2,2)}", false),
        ("s4[4]", "s4[4]{0:L(8)E(4)}", false),
    ] {
        assert_eq!(array(a).same_bytes(&array(b)), same, "{a} and {b}");
    }
}

#[test]
fn a_wrong_index_is_refused() {
    assert_refused(array("f32[2,3]").element_offset(&[1]), "needs 2 numbers");
    assert_refused(array("f32[2,3]").element_offset(&[1, 3]), "3 is outside 0..3");
    assert_refused(array("f32[0]").element_offset(&[0]), "outside 0..0");
}

#[test]
fn a_tree_is_walked_depth_first() {
    let nested = shape("((u8[3], (), token[]), s4[3,3]{0,1:E(4)})");
    assert_eq!((nested.node_count(), nested.leaf_count(), nested.byte_size()), (6, 3, 8));
    let leaves: Vec<_> = nested.leaves().map(Shape::to_string).collect();
    assert_eq!(leaves, ["u8[3]{0}", "token[]", "s4[3,3]{0,1:E(4)}"]);
    assert_eq!(nested.with_default_layout(), shape("((u8[3], (), token[]), s4[3,3])"));
    assert!(!nested.same_elements(&shape("((u8[3], (), opaque[]), s4[3,3])")));
    assert!(!nested.same_elements(&shape("((u8[3], (), token[]))")));

    let tree = ShapeTree::from_preorder(nested.clone(), "abcdef".chars().collect()).unwrap();
    let label = |(index, value): (ShapeIndex, &char)| format!("{value}{index}");
    assert_eq!(tree.iter().map(label).collect::<String>(), "a{}b{0}c{0,0}d{0,1}e{0,2}f{1}");
    assert_eq!(tree.leaves().map(label).collect::<String>(), "c{0,0}e{0,2}f{1}");
    assert_eq!(tree.root(), &'a');
    for missing in [ShapeIndex::new([2]), [1, 0].into(), [0, 1, 0].into()] {
        assert_eq!((tree.get(&missing), nested.subshape(&missing)), (None, None));
    }
    assert_refused(ShapeTree::from_preorder(nested, vec![0]), "6 values");
}

proptest! {
    #[test]
    fn every_element_has_its_own_place(array in generate::array()) {
        let mut seen = HashSet::new();
        for index in generate::indices(array.dims()) {
            let offset = array.element_offset(&index)?;
            prop_assert!(seen.insert(offset));
            prop_assert!((offset + 1) * u64::from(array.stored_bits()) <= array.byte_size() * 8);
        }
        prop_assert_eq!(seen.len() as u64, array.element_count());
    }

    #[test]
    fn same_bytes_means_same_offsets(
        (a, b) in generate::plain_array()
            .prop_flat_map(|base| (generate::relaid(base.clone()), generate::relaid(base))),
    ) {
        if a.same_bytes(&b) && a.byte_size() > 0 {
            for index in generate::indices(a.dims()) {
                prop_assert_eq!(a.element_offset(&index)?, b.element_offset(&index)?);
            }
        }
    }

    #[test]
    fn cached_totals_match_a_walk(shape in generate::shape()) {
        let tree = ShapeTree::from_preorder(shape.clone(), (0..shape.node_count()).collect())?;
        prop_assert_eq!(tree.iter().count(), shape.node_count());
        for (index, value) in tree.iter() {
            prop_assert_eq!(tree.get(&index), Some(value));
        }
        prop_assert!(tree.leaves().map(|(at, _)| shape.subshape(&at).unwrap()).eq(shape.leaves()));
        prop_assert_eq!(shape.leaves().count(), shape.leaf_count());
        prop_assert_eq!(shape.leaves().map(Shape::byte_size).sum::<u64>(), shape.byte_size());
        let plain = shape.map_arrays(|array| Ok(array.with_default_layout()))?;
        prop_assert!(plain.same_elements(&shape) && plain.has_default_layout());
        prop_assert_eq!(plain, shape.with_default_layout());
    }
}
