//! A borrowed array that is written.

use std::fmt::{self, Debug, Formatter};
use std::marker::PhantomData;

use smallvec::SmallVec;

use super::element::has_spare_bits;
use super::view::View;
use super::{Element, normalize};
use crate::relayout::Geometry;
use crate::shape::{ArrayShape, ElementType};
use crate::{Error, Result};

/// A borrowed destination in host memory, with any layout, or any strides that do not overlap.
///
/// One made [`from_bytes`](Self::from_bytes) gets the bytes as they are. Any other gets typed
/// values: `pred` as 0 or 1, and sub-byte types masked or sign-extended.
///
/// ```
/// use tensorferry_core::{ArrayMut, ArrayRef};
///
/// let mut canvas = [0u8; 6];
/// let column = ArrayMut::new(&mut canvas, [2, 3])?.slice([0, 1], [2, 1])?;
/// ArrayRef::new(&[7u8, 8], [2, 1])?.copy_to(column)?;
/// assert_eq!(canvas, [0, 7, 0, 0, 8, 0]);
/// # Ok::<(), tensorferry_core::Error>(())
/// ```
pub struct ArrayMut<'a> {
    view: View,
    /// Whether the memory holds Rust values. Then it has no tiles, packing or padding.
    typed: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a unique borrow of plain bytes.
unsafe impl Send for ArrayMut<'_> {}
// SAFETY: nothing is read or written through a shared reference to it.
unsafe impl Sync for ArrayMut<'_> {}

impl<'a> ArrayMut<'a> {
    #[inline]
    fn typed(view: View) -> Self {
        Self { view, typed: true, borrow: PhantomData }
    }

    /// Takes the dimensions of `target`, if this is a dense vector of its elements.
    pub(crate) fn unflatten(self, target: &ArrayShape) -> Self {
        Self { view: self.view.unflatten(target), ..self }
    }

    fn disjoint(view: View) -> Result<Self> {
        if view.strides.is_some() {
            view.geometry().check_writable()?;
        }
        Ok(Self::typed(view))
    }

    /// Borrows `data` as a row-major array. It must have exactly the elements of `dims`.
    #[inline]
    pub fn new<T: Element>(data: &'a mut [T], dims: impl AsRef<[u64]>) -> Result<Self> {
        View::of_elements(&raw mut *data, dims.as_ref()).map(Self::typed)
    }

    /// Borrows one value as an array of rank 0.
    pub fn scalar<T: Element>(value: &'a mut T) -> Self {
        Self::typed(View::of_scalar(&raw mut *value))
    }

    /// Borrows exactly the bytes of `shape`, to be written as its layout says, at any alignment.
    #[inline]
    pub fn from_bytes(bytes: &'a mut [u8], shape: ArrayShape) -> Result<Self> {
        let view = View::of_bytes(&raw mut *bytes, shape)?;
        Ok(Self { view, typed: false, borrow: PhantomData })
    }

    /// As [`ArrayRef::strided`](super::ArrayRef::strided), but each stride must step over all the
    /// dimensions with smaller strides, so that no elements overlap.
    pub fn strided<T: Element>(
        data: &'a mut [T],
        dims: impl AsRef<[u64]>,
        strides: impl AsRef<[i64]>,
        first: usize,
    ) -> Result<Self> {
        Self::disjoint(View::within(&raw mut *data, dims.as_ref(), strides.as_ref(), first)?)
    }

    /// Borrows an unpacked array from a pointer to element 0 and strides in bytes.
    ///
    /// # Safety
    /// All elements lie in one allocation and are initialized, and nothing else reads or writes
    /// them during `'a`. No alignment is needed, and the gaps between elements are never touched.
    pub unsafe fn from_raw_parts(
        first: *mut u8,
        element_type: ElementType,
        dims: impl AsRef<[u64]>,
        byte_strides: impl AsRef<[i64]>,
    ) -> Result<Self> {
        Self::disjoint(View::strided(first, element_type, dims.as_ref(), byte_strides.as_ref())?)
    }

    /// Takes the same bytes as another type of the same unpacked size: `i8` data as `s4`, say.
    /// `bool` data can only be `pred`.
    pub fn with_element_type(self, element_type: ElementType) -> Result<Self> {
        let own = self.shape().element_type();
        if element_type == own {
            return Ok(self);
        }
        if self.typed && own == ElementType::Pred {
            return Err(Error::invalid(format_args!(
                "`bool` memory cannot receive {element_type} elements; use `u8` memory"
            )));
        }
        Ok(Self { view: self.view.with_element_type(element_type)?, ..self })
    }

    /// Narrows the borrow to the block of `sizes` at `start`. It must not be tiled or packed.
    pub fn slice(self, start: impl AsRef<[u64]>, sizes: impl AsRef<[u64]>) -> Result<Self> {
        Ok(Self { view: self.view.slice(start.as_ref(), sizes.as_ref())?, ..self })
    }

    /// Lends the array to one call, and keeps it for later ones.
    pub fn reborrow(&mut self) -> ArrayMut<'_> {
        ArrayMut { view: self.view.clone(), typed: self.typed, borrow: PhantomData }
    }

    /// The shape. An array made from strides shows the default layout.
    #[inline]
    pub fn shape(&self) -> &ArrayShape {
        &self.view.shape
    }

    /// Element 0, which may dangle if the array is empty. Call [`finish`](Self::finish) after
    /// writing through it.
    #[inline]
    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.view.start
    }

    pub(crate) fn geometry(&self) -> Geometry {
        self.view.geometry()
    }

    /// Whether the bytes lie exactly as the layout of [`shape`](Self::shape) says.
    #[inline]
    pub(crate) fn is_laid_out(&self) -> bool {
        self.view.strides.is_none()
    }

    /// Makes the elements valid typed values again (V13). A writer calls it before the borrow
    /// ends, even after a failure.
    ///
    /// # Safety
    /// Every write through [`as_mut_ptr`](Self::as_mut_ptr) has ended.
    #[inline]
    pub(crate) unsafe fn finish(&mut self) {
        let shape = self.shape();
        if !self.typed || !has_spare_bits(shape.element_type()) || shape.element_count() == 0 {
            return;
        }
        let mut axes = SmallVec::<[(usize, isize); 6]>::new();
        match &self.view.strides {
            None => axes.push((shape.element_count() as usize, 1)),
            Some(strides) => {
                let all = shape.dims().iter().zip(strides.iter()).filter(|(dim, _)| **dim > 1);
                axes.extend(all.map(|(&dim, &stride)| (dim as usize, stride as isize)));
                axes.sort_unstable_by_key(|(_, stride)| std::cmp::Reverse(stride.unsigned_abs()));
            }
        }
        // SAFETY: the axes reach just the elements, which have a byte each and are ours alone.
        unsafe { normalize_axes(shape.element_type(), self.view.start, &axes) }
    }
}

/// # Safety
/// Each byte that the sizes and strides of `axes` reach from `first` may be read and written.
unsafe fn normalize_axes(element_type: ElementType, first: *mut u8, axes: &[(usize, isize)]) {
    // SAFETY: each run holds only bytes that the axes reach.
    unsafe {
        match *axes {
            [] => normalize(element_type, std::slice::from_raw_parts_mut(first, 1)),
            [(size, 1)] => normalize(element_type, std::slice::from_raw_parts_mut(first, size)),
            [(size, stride), ref inner @ ..] => (0..size as isize).for_each(|index| {
                normalize_axes(element_type, first.offset(index * stride), inner);
            }),
        }
    }
}

impl Debug for ArrayMut<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.view.debug("ArrayMut", f)
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ArrayMut<'a> {
    fn from(data: &'a mut [T]) -> Self {
        Self::typed(View::of_vector(&raw mut *data))
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for ArrayMut<'a> {
    fn from(data: &'a mut [T; N]) -> Self {
        data.as_mut_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for ArrayMut<'a> {
    fn from(data: &'a mut Vec<T>) -> Self {
        data.as_mut_slice().into()
    }
}
