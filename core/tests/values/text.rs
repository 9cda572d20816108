//! The text form (S1, S2), and the facts known from XLA.

use proptest::prelude::*;
use tensorferry_core::{
    ArrayShape, ElementType, Error, Layout, MemorySpace, Shape, ShapeIndex, Tile, TupleShape,
};

use crate::{array, assert_refused, generate, shape};

#[test]
fn facts_from_xla_hold() {
    let rows = include_str!("layout-facts.tsv").lines().filter(|row| !row.starts_with('#'));
    for row in rows {
        let [kind, text, index, expected, _] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{row} does not have five columns");
        };
        let found = match kind {
            "size" => shape(text).byte_size().to_string(),
            "offset" => {
                let index: Vec<u64> =
                    index.split_terminator(',').map(|at| at.parse().unwrap()).collect();
                array(text).element_offset(&index).unwrap().to_string()
            }
            "valid" | "invalid" => text.parse::<Shape>().map_or("error", |_| "ok").to_owned(),
            _ => panic!("{row} is of no known kind"),
        };
        assert_eq!(found, expected, "{row}");
    }
}

#[test]
fn shapes_print_as_in_xla() {
    for (text, printed) in [
        ("f32[2,3]", "f32[2,3]{1,0}"),
        (" f32 [ 02 ] /* é */ {0:} // end", "f32[2]{0}"),
        ("f32[]{:S(0)}", "f32[]"),
        ("f32[]{:S(1)}", "f32[]{:S(1)}"),
        ("f32[2]{0:L(1)E(0)}", "f32[2]{0}"),
        ("f32[2]{0:E(32)}", "f32[2]{0:E(32)}"),
        ("s4[2,3]{0,1:T(*,8)(2,1)L(4)E(4)S(5)}", "s4[2,3]{0,1:T(*,8)(2,1)L(4)E(4)S(5)}"),
        ("(token[],(),(opaque[]))", "(token[], (), (opaque[]))"),
        ("((),(),(),(),(),(),())", "((), (), (), (), (), /*index=5*/(), ())"),
    ] {
        assert_eq!(shape(text).to_string(), printed);
    }
}

#[test]
fn parts_are_read_and_printed_alone() {
    for &element in ElementType::ALL {
        assert_eq!(element.to_string().parse::<ElementType>().unwrap(), element);
    }
    let tile = Tile::new([8, Tile::MERGE, 128]).unwrap();
    assert_eq!("(8,*,128)".parse::<Tile>().unwrap(), tile);
    let layout = Layout::column_major(2).with_tile(tile);
    assert_eq!("{0,1:T(8,*,128)}".parse::<Layout>().unwrap(), layout);
    assert_eq!("5".parse::<MemorySpace>().unwrap(), MemorySpace::PINNED_HOST);
    assert_eq!("{1,0}".parse::<ShapeIndex>().unwrap(), ShapeIndex::root().child(1).child(0));
    assert_eq!(ShapeIndex::root().to_string(), "{}");
    assert_refused("()".parse::<ArrayShape>(), "expected an array");
    assert_refused("f32[]".parse::<TupleShape>(), "expected a tuple");
}

#[test]
fn forms_that_are_not_built_are_refused_by_name() {
    for (text, name) in [
        ("f32[<=4]", "`<=`"),
        ("f32[2,?]", "`?`"),
        ("f32[2]{0:S(1)SC(0:1)}", "`SC`"),
        ("f32[2]{0:M(8)}", "`M`"),
        ("f32[2]{0:d(1)}", "`d`"),
        ("f32[2]{0:#(s32)}", "`#`"),
        ("b(f32[2])", "buffer"),
        ("f32[2]{0:E(64)}", "widening"),
        ("s4[2]{0:E(8)}", "widening"),
        ("pred[2]{0:E(4)}", "use `E(1)`"),
    ] {
        assert!(matches!(text.parse::<Shape>(), Err(Error::Unsupported { .. })), "{text}");
        assert_refused(text.parse::<Shape>(), name);
    }
}

#[test]
fn bad_text_gets_the_place_and_the_cause() {
    for (text, cause) in [
        ("", "byte 0: expected an element type"),
        (
            "(f32[], float[2])",
            "byte 8: expected an element type such as `f32` or `s8`, but found `float`",
        ),
        ("f32[2 3]", "byte 6: expected `,` or `]`"),
        ("f32[2,]", "byte 6: expected a number"),
        ("(f32[],)", "byte 7"),
        ("token[2]", "byte 6: expected `]`"),
        ("f32[2]\u{1b}[0m", "found `\\u{1b}`"),
        ("f32[9223372036854775808]", "too large"),
        ("f32[2]{0:S(4294967296)}", "too large"),
        ("f32[2]{0:S(1)T(2)}", "in that order"),
        ("f32[2]{0:T(2,*)}", "cannot end with `*`"),
        ("f32[2]{0:L(0)}", "at least 1"),
        ("f32[2]{0:E(4)}", "f32 has 32 bits"),
        ("string[2]{0:E(8)}", "remove `E`"),
        ("f32[2]{1,0}", "has rank 2"),
    ] {
        assert_refused(text.parse::<Shape>(), cause);
    }
}

proptest! {
    #[test]
    fn printed_shapes_are_read_back(shape in generate::shape()) {
        prop_assert_eq!(&shape.to_string().parse::<Shape>()?, &shape);
        for array in shape.leaves().filter_map(Shape::as_array) {
            prop_assert_eq!(&array.layout().to_string().parse::<Layout>()?, array.layout());
        }
    }

    #[test]
    fn damaged_text_is_refused_or_read_consistently(
        shape in generate::shape(),
        at: prop::sample::Index,
        removed in 0..3usize,
        inserted in r"[\[\](){}*,:/TLES0-9 é-]{0,2}",
    ) {
        let mut text = shape.to_string();
        let at = at.index(text.len());
        text.replace_range(at..text.len().min(at + removed), &inserted);
        match text.parse::<Shape>() {
            Ok(read) => prop_assert_eq!(read.to_string().parse::<Shape>()?, read),
            Err(Error::Parse { position, .. }) => prop_assert!(text.is_char_boundary(position)),
            Err(_) => {}
        }
    }
}

#[test]
fn rust_and_numpy_type_names_are_told_ours() {
    for (theirs, ours) in [("i32", "s32"), ("int64", "s64"), ("bfloat16", "bf16"), ("bool", "pred")]
    {
        let message = format!("{theirs}[2]").parse::<Shape>().unwrap_err().to_string();
        assert!(message.contains(&format!("such as `{ours}`, but")), "{message}");
    }
}
