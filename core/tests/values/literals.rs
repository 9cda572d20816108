//! Owned literals: typed reads (S4), ownership, tuples and equality.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use proptest::prelude::*;
use tensorferry_core::{
    ArrayMut, ArrayRef, Complex, ElementType, Layout, Literal, LiteralRef, ShapeTree,
};

use crate::{array, assert_refused, generate, shape};

fn of_bytes(bytes: &[u8], text: &str) -> Literal {
    Literal::from_bytes(bytes.to_vec(), array(text)).unwrap()
}

const _: fn() = || {
    fn shared<T: Send + Sync>() {}
    shared::<(Literal, LiteralRef<'_>, ArrayRef<'_>, ArrayMut<'_>, ShapeTree<()>)>();
};

#[test]
fn packing_puts_the_first_element_lowest() {
    let values = Literal::from((0..=8u8).collect::<Vec<_>>());
    let values = values.with_element_type(ElementType::U4).unwrap();
    let packed = values.to_layout("{0:E(4)}".parse().unwrap()).unwrap();
    assert_eq!(packed.as_bytes().unwrap(), [0x10, 0x32, 0x54, 0x76, 0x08]);
    assert_eq!(packed.to_vec::<u8>().unwrap(), values.as_slice::<u8>().unwrap());
}

#[test]
fn typed_reads_sign_extend_or_mask() {
    assert_eq!(of_bytes(&[0x8f, 0x07], "s4[3]{0:E(4)}").to_vec::<i8>().unwrap(), [-1, -8, 7]);
    assert_eq!(of_bytes(&[1, 2], "s1[2]").to_vec::<i8>().unwrap(), [-1, 0]);
    assert_eq!(of_bytes(&[0xfe], "u2[]").to_vec::<u8>().unwrap(), [2]);
    assert_eq!(of_bytes(&[0xff], "f6e2m3fn[]").to_vec::<u8>().unwrap(), [0x3f]);
    assert_eq!(of_bytes(&[0xff], "f8e5m2[]").to_vec::<u8>().unwrap(), [0xff]);
    assert_eq!(of_bytes(&[5], "pred[3]{0:E(1)}").to_vec::<bool>().unwrap(), [true, false, true]);
    assert_refused(of_bytes(&[0], "s4[]").to_vec::<u8>(), "read as `i8`");
    assert_refused(of_bytes(&[0], "u8[]").to_vec::<bool>(), "expected pred");
}

#[test]
fn a_slice_is_lent_only_when_it_is_valid() {
    assert_eq!(of_bytes(&[1, 0], "pred[1,2]{0,1}").as_slice::<bool>().unwrap(), [true, false]);
    assert_eq!(of_bytes(&[0xff], "s4[]").as_slice::<i8>().unwrap(), [-1]);
    let mut flags = vec![1; 1000];
    flags[999] = 2;
    assert_refused(of_bytes(&flags, "pred[1000]").as_slice::<bool>(), "range; use `to_vec`");
    assert_refused(of_bytes(&[0x0f], "s4[]").as_slice::<i8>(), "range");
    assert_refused(of_bytes(&[0; 4], "u8[2,2]{0,1}").as_slice::<u8>(), "layout");
    assert_refused(of_bytes(&[0; 2], "u4[2]{0:L(4)E(4)}").as_slice::<u8>(), "layout");

    struct Odd([u16; 2]);
    impl AsRef<[u8]> for Odd {
        fn as_ref(&self) -> &[u8] {
            &bytemuck::bytes_of(&self.0)[1..3]
        }
    }
    let odd = Literal::from_bytes(Odd([0x0707; 2]), array("u16[]")).unwrap();
    assert_refused(odd.as_slice::<u16>(), "not aligned");
    let aligned = odd.as_array().unwrap().to_literal().unwrap();
    assert_eq!(aligned.as_slice::<u16>().unwrap(), [0x0707]);
}

#[test]
fn the_owner_lives_as_long_as_any_sharer() {
    struct Owner([u8; 2], Arc<AtomicBool>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.store(true, Ordering::Relaxed);
        }
    }
    let dropped = Arc::new(AtomicBool::new(false));
    let literal = Literal::from_bytes(Owner([1, 2], dropped.clone()), array("u8[1,2]")).unwrap();
    let tuple = Literal::tuple([literal.to_layout(Layout::column_major(2)).unwrap()]).unwrap();
    drop(literal);
    assert!(!dropped.load(Ordering::Relaxed));
    assert_eq!(tuple.element(0).unwrap().as_bytes().unwrap(), [1, 2]);
    drop(tuple);
    assert!(dropped.load(Ordering::Relaxed));
}

#[test]
fn a_source_copies_only_what_it_borrows() {
    let (borrowed, owned) = ([Complex::new(1.0f64, 2.0)], vec![3i32, 4]);
    let address = owned.as_ptr();
    let source = LiteralRef::tuple([LiteralRef::from(&borrowed), owned.into()]).unwrap();
    let literal = source.to_literal().unwrap();
    assert_eq!(literal.shape(), &shape("(c128[1], s32[2])"));
    assert_eq!(literal.element(0).unwrap().as_slice::<Complex<f64>>().unwrap(), borrowed);
    assert_eq!(literal.element(1).unwrap().as_slice::<i32>().unwrap().as_ptr(), address);
}

#[test]
fn a_tuple_holds_every_kind_of_leaf() {
    let words = Literal::strings(vec!["a".into(), "é".into()], [2]).unwrap();
    let leaves = [words, Literal::opaque(Arc::new(7u32)), Literal::token()];
    let inner = Literal::tuple(leaves.clone()).unwrap();
    let tuple = Literal::tuple([Literal::tuple([]).unwrap(), inner]).unwrap();
    assert_eq!(tuple.shape(), &shape("((), (string[2], opaque[], token[]))"));
    assert!(tuple.leaves().eq(&leaves));
    assert_eq!(leaves[0].as_strings().unwrap(), ["a", "é"]);
    assert_eq!(leaves[1].as_opaque().unwrap().downcast_ref(), Some(&7u32));

    assert_refused(tuple.element(2), "outside 0..2");
    assert_refused(tuple.as_bytes(), "expected an array");
    assert_refused(tuple.to_layout(Layout::row_major(0)), "expected an array");
    assert_refused(leaves[0].as_array(), "found string[2]");
    assert_refused(leaves[0].with_element_type(ElementType::U8), "found string[2]");
    assert_refused(leaves[2].elements(), "expected a tuple");
    assert_refused(Literal::strings(Vec::new(), [2]), "2 strings");
}

#[test]
fn equality_is_by_the_bits_of_the_elements() {
    assert_eq!(Literal::scalar(f32::NAN), Literal::scalar(f32::NAN));
    assert_ne!(Literal::scalar(0.0f32), Literal::scalar(-0.0f32));
    assert_ne!(Literal::scalar(0u32), Literal::scalar(0i32));
    assert_eq!(of_bytes(&[1, 9], "u8[1]{0:L(2)}"), of_bytes(&[1, 0], "u8[1]{0:L(2)}"));
    assert_eq!(of_bytes(&[0x0f], "s4[]"), of_bytes(&[0xff], "s4[]"));
    assert_ne!(of_bytes(&[1, 2, 3, 4], "u8[2,2]"), of_bytes(&[1, 2, 3, 4], "u8[2,2]{0,1}"));
    assert_ne!(Literal::opaque(Arc::new(1)), Literal::opaque(Arc::new(1)));
    let word = |text: &str| Literal::strings(vec![text.into()], []).unwrap();
    assert_ne!(word("a"), word("b"));
}

#[test]
fn large_literals_are_compared_to_their_last_element() {
    let mut values: Vec<u32> = (0..1100 * 1001).collect();
    let rows = Literal::from_vec(values.clone(), [1100, 1001]).unwrap();
    let columns = rows.to_layout(Layout::column_major(2)).unwrap();
    assert_eq!(rows, columns);
    *values.last_mut().unwrap() = 0;
    assert_ne!(Literal::from_vec(values, [1100, 1001]).unwrap(), columns);
}

proptest! {
    #[test]
    fn any_layout_keeps_the_value(
        target in generate::array()
            .prop_filter("has bytes", |array| array.element_type() != ElementType::String),
        seed: u8,
    ) {
        let plain = target.with_default_layout();
        let largest = if plain.element_type() == ElementType::Pred { 1 } else { u8::MAX };
        let byte = |at: u64| (at * 131 + at / 7 + u64::from(seed)) as u8 & largest;
        let bytes: Vec<u8> = (0..plain.byte_size()).map(byte).collect();
        let literal = Literal::from_bytes(bytes, plain.clone())?;
        let changed = literal.to_layout(target.layout().clone())?;
        prop_assert_eq!(changed.shape().as_array(), Some(&target));
        prop_assert_eq!(&changed, &literal);
        prop_assert_eq!(changed.to_layout(plain.layout().clone())?, literal);
    }
}
