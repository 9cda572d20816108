//! Arrays of `ndarray` 0.17, with any strides.
//!
//! ```
//! use tensorferry::interop::ndarray017::{self, ndarray::{Array2, array, s}};
//!
//! # #[cfg(feature = "cpu")] {
//! let matrix = array![[1, 2, 3], [4, 5, 6]];
//! let cpu = tensorferry::open("cpu:0")?;
//! let buffer = cpu.upload(ndarray017::array_ref(matrix.slice(s![.., ..;-2]))?)?;
//! let back: Array2<i32> = ndarray017::download(&buffer)?;
//! assert_eq!(back, array![[3, 1], [6, 4]]);
//! # }
//! # Ok::<(), tensorferry::Error>(())
//! ```

pub use ndarray;
use ndarray::{Array, ArrayView, ArrayViewMut, Dimension, IxDyn};

use crate::{ArrayMut, ArrayRef, BufferRef, Element, Error, Literal, Result, Shape};

/// The dimensions, and the strides in bytes.
fn geometry<T>(dims: &[usize], strides: &[isize]) -> (Vec<u64>, Vec<i64>) {
    // `ndarray` bounds only the strides that are ever used.
    let in_bytes = |&stride: &isize| (stride as i64).wrapping_mul(size_of::<T>() as i64);
    (dims.iter().map(|&dim| dim as u64).collect(), strides.iter().map(in_bytes).collect())
}

/// Borrows a view as the source of an upload, with no copy.
pub fn array_ref<T: Element, D: Dimension>(view: ArrayView<'_, T, D>) -> Result<ArrayRef<'_>> {
    let (dims, strides) = geometry::<T>(view.shape(), view.strides());
    // SAFETY: the view borrows exactly the elements that its pointer and strides name.
    unsafe { ArrayRef::from_raw_parts(view.as_ptr().cast(), T::TYPE, dims, strides) }
}

/// Borrows a view as the destination of a download, with no copy.
pub fn array_mut<T: Element, D: Dimension>(
    mut view: ArrayViewMut<'_, T, D>,
) -> Result<ArrayMut<'_>> {
    let (dims, strides) = geometry::<T>(view.shape(), view.strides());
    // SAFETY: as in `array_ref`, and the borrow is unique.
    unsafe { ArrayMut::from_raw_parts(view.as_mut_ptr().cast(), T::TYPE, dims, strides) }
}

/// Downloads an array in standard order, and waits for it.
pub fn download<T: Element, D: Dimension>(buffer: &BufferRef) -> Result<Array<T, D>> {
    shaped(buffer.shape(), buffer.to_vec()?)
}

/// Copies a literal's array in standard order.
pub fn to_array<T: Element, D: Dimension>(literal: &Literal) -> Result<Array<T, D>> {
    shaped(literal.shape(), literal.to_vec()?)
}

fn shaped<T, D: Dimension>(shape: &Shape, values: Vec<T>) -> Result<Array<T, D>> {
    let dims = shape.as_array().map_or(&[][..], |array| array.dims());
    let dims: Vec<usize> = dims
        .iter()
        .map(|&dim| usize::try_from(dim))
        .collect::<Result<_, _>>()
        .map_err(Error::other)?;
    let array = Array::from_shape_vec(IxDyn(&dims), values).map_err(Error::other)?;
    array
        .into_dimensionality()
        .map_err(|_| Error::mismatch(format_args!("rank {}", D::NDIM.unwrap_or_default()), shape))
}
