//! Borrowed arrays: strides, bounds, slices, and typed destinations (V2, V13).

use proptest::collection::vec;
use proptest::prelude::*;
use tensorferry_core::{ArrayMut, ArrayRef, ElementType, Error, bf16};

use crate::{array, assert_refused, generate};

#[test]
fn data_must_match_its_shape() {
    assert_refused(ArrayRef::new(&[0f32; 5], [2, 3]), "6 elements for f32[2,3]{1,0}, but found 5");
    assert_refused(ArrayMut::new(&mut [0f32; 7], [2, 3]), "found 7");
    assert_refused(ArrayRef::from_bytes(&[0; 4], array("u8[3]{0:T(8)}")), "8 bytes");
    assert_refused(ArrayRef::from_bytes(&[], array("string[3]")), "Literal::strings");
    assert_refused(ArrayRef::strided(&[0u8; 4], [2, 2], [1], 0), "one for each");
    assert_refused(ArrayRef::from(&[0u8; 2]).copy_to((&mut [0i8; 2]).into()), "s8[2]");
    assert_refused(ArrayRef::from(&[0u8; 2]).to_vec::<f32>(), "expected f32 elements");
}

#[test]
fn extreme_strides_are_refused_unless_unused() {
    let data = [1u32, 2, 3];
    for stride in [i64::MIN, -(1 << 62), 1 << 61, i64::MAX] {
        assert!(ArrayRef::strided(&data, [2], [stride], 0).is_err(), "{stride}");
        let row = ArrayRef::strided(&data, [1, 2], [stride, 2], 0).unwrap();
        assert_eq!(row.to_vec::<u32>().unwrap(), [1, 3]);
        let empty = ArrayRef::strided(&data, [2, 0], [stride, 1], 99).unwrap();
        assert_eq!(empty.to_vec::<u32>().unwrap(), []);
    }
    assert_refused(ArrayRef::strided(&data, [1], [1], usize::MAX), "the slice has 3");
}

#[test]
fn a_destination_cannot_overlap_itself() {
    assert_refused(ArrayMut::strided(&mut [0u8; 4], [2], [0], 0), "overlap");
    assert_refused(ArrayMut::strided(&mut [0u8; 4], [2, 2], [1, 1], 0), "overlap");
}

#[test]
fn a_result_too_large_for_memory_is_an_error() {
    let broadcast = ArrayRef::strided(&[1u8], [1 << 62], [0], 0).unwrap();
    assert!(matches!(broadcast.to_vec::<u8>(), Err(Error::OutOfMemory { .. })));
    assert!(matches!(broadcast.to_literal(), Err(Error::OutOfMemory { .. })));
}

#[test]
fn raw_parts_need_no_alignment() {
    let (bytes, mut copy) = ([9, 1, 1, 9, 2, 2u8], [7u8; 6]);
    // SAFETY: each view has the bytes 1, 2, 4 and 5 of an array that nothing else uses.
    let (source, destination) = unsafe {
        (
            ArrayRef::from_raw_parts(bytes.as_ptr().add(1), ElementType::U16, [2], [3]),
            ArrayMut::from_raw_parts(copy.as_mut_ptr().add(4), ElementType::U16, [2], [-3]),
        )
    };
    source.unwrap().copy_to(destination.unwrap()).unwrap();
    assert_eq!(copy, [7, 2, 2, 7, 1, 1]);
}

#[test]
fn safe_code_never_sees_an_invalid_bool() {
    let source = ArrayRef::from_bytes(&[0, 2, 255, 1], array("pred[4]")).unwrap();
    let mut values = [false; 4];
    source.copy_to((&mut values).into()).unwrap();
    assert_eq!(values.map(u8::from), [0, 1, 1, 1]);
    assert_refused(ArrayMut::from(&mut values).with_element_type(ElementType::U8), "`bool`");

    let mut raw = [0; 4];
    source.copy_to(ArrayMut::from_bytes(&mut raw, array("pred[4]")).unwrap()).unwrap();
    assert_eq!(raw, [0, 2, 255, 1]);
}

#[test]
fn typed_writes_sign_extend_and_leave_the_gaps() {
    let source = ArrayRef::from_bytes(&[0x0f, 0xf7, 0x08, 0x31], array("s4[2,2]")).unwrap();
    for (strides, first, expected) in [
        ([3, 1], 0, [-1, 7, 99, -8, 1, 99]),
        ([1, -3], 4, [99, 7, 1, 99, -1, -8]),
        ([-3, 2], 3, [-8, 99, 1, -1, 99, 7]),
    ] {
        let mut values = [99i8; 6];
        let destination = ArrayMut::strided(&mut values, [2, 2], strides, first).unwrap();
        source.copy_to(destination.with_element_type(ElementType::S4).unwrap()).unwrap();
        assert_eq!(values, expected);
    }
}

#[test]
fn bytes_can_be_taken_as_a_type_of_their_size() {
    let bits = ArrayRef::scalar(&0x3f80u16);
    assert_refused(bits.clone().with_element_type(ElementType::F32), "2 bytes, not 4");
    assert_refused(bits.clone().with_element_type(ElementType::String), "2 bytes, not 0");
    let mut value = bf16::ZERO;
    let source = bits.with_element_type(ElementType::Bf16).unwrap();
    source.copy_to(ArrayMut::scalar(&mut value)).unwrap();
    assert_eq!(value, bf16::ONE);
}

#[test]
fn slices_follow_the_layout() {
    let by_column = ArrayRef::from_bytes(&[1, 4, 2, 5, 3, 6], array("u8[2,3]{0,1}")).unwrap();
    let block = by_column.slice([0, 1], [2, 2]).unwrap();
    assert_eq!(block.to_vec::<u8>().unwrap(), [2, 3, 5, 6]);
    assert_eq!(block.slice([1, 0], [1, 2]).unwrap().to_vec::<u8>().unwrap(), [5, 6]);
    assert_eq!(block.slice([2, 0], [0, 2]).unwrap().shape(), &array("u8[0,2]"));
    assert_refused(block.slice([1, 0], [2, 1]), "outside 0..2");
    assert_refused(block.slice([u64::MAX, 0], [2, 1]), "outside 0..2");
    assert_refused(block.slice([0], [1]), "needs 2 starts");
    for text in ["u8[2]{0:T(2)}", "u4[4]{0:E(4)}"] {
        let whole = ArrayRef::from_bytes(&[0; 2], array(text)).unwrap();
        assert_refused(whole.slice([0], [1]), "tiled or packed");
    }

    let mut values = [0u8; 4];
    let mut whole = ArrayMut::from(&mut values);
    ArrayRef::from(&[1u8]).copy_to(whole.reborrow().slice([0], [1]).unwrap()).unwrap();
    ArrayRef::from(&[2u8, 3]).copy_to(whole.slice([2], [2]).unwrap()).unwrap();
    assert_eq!(values, [1, 0, 2, 3]);
}

proptest! {
    #[test]
    fn strides_are_accepted_exactly_when_in_bounds(
        axes in vec((1..4u64, -7..8i64), 0..4),
        first in 0..32usize,
    ) {
        let data: Vec<u16> = (1000..1030).collect();
        let (dims, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let value_at = |index: &Vec<u64>| {
            let offset: i64 = index.iter().zip(&strides).map(|(&at, step)| at as i64 * step).sum();
            data.get(usize::try_from(first as i64 + offset).ok()?).copied()
        };
        let expected: Option<Vec<u16>> = generate::indices(&dims).iter().map(value_at).collect();
        let view = ArrayRef::strided(&data, &dims, &strides, first).ok();
        prop_assert_eq!(view.map(|view| view.to_vec::<u16>().unwrap()), expected);
    }
}
