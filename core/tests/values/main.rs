//! Tests shapes and host literals through the public API.

mod generate;
mod limits;
mod literals;
mod shapes;
mod text;
mod views;

use std::fmt::Debug;

use tensorferry_core::{ArrayShape, Result, Shape};

fn shape(text: &str) -> Shape {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn array(text: &str) -> ArrayShape {
    shape(text).try_into().unwrap()
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}
