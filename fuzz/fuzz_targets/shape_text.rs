//! Any text is refused, or gives a shape that prints, reads back and holds its elements.
#![no_main]

use libfuzzer_sys::fuzz_target;
use tensorferry_core::{Error, Layout, Shape};

fuzz_target!(|text: &str| {
    if let Ok(layout) = text.parse::<Layout>() {
        assert_eq!(layout.to_string().parse::<Layout>().unwrap(), layout);
    }
    match text.parse::<Shape>() {
        Ok(shape) => check(&shape),
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            if let Error::Parse { position, .. } = error {
                assert!(text.is_char_boundary(position));
            }
        }
    }
});

fn check(shape: &Shape) {
    assert_eq!(&shape.to_string().parse::<Shape>().unwrap(), shape);
    assert!(shape.with_default_layout().same_elements(shape));
    assert_eq!(shape.leaves().count(), shape.leaf_count());
    for array in shape.leaves().filter_map(Shape::as_array) {
        if array.element_count() > 0 {
            let last: Vec<u64> = array.dims().iter().map(|dim| dim - 1).collect();
            let end = u128::from(array.element_offset(&last).unwrap()) + 1;
            assert!(end * u128::from(array.stored_bits()) <= u128::from(array.byte_size()) * 8);
        }
    }
}
