//! The shape of any value: a tree of tuples whose leaves are arrays, tokens and opaque objects.

use super::tuple::Totals;
use super::{ArrayShape, ElementType, Leaves, ShapeIndex, TupleShape};
use crate::{Error, Result};

/// The shape of a value, such as `(f32[2,3]{1,0}, token[])`. Cheap to clone.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Shape {
    /// An array, or a scalar.
    Array(ArrayShape),
    /// A sequence of other values.
    Tuple(TupleShape),
    /// `token[]`: no data, only a place in the order of work.
    Token,
    /// `opaque[]`: a shared object that stays on the host.
    Opaque,
}

impl Shape {
    /// Makes an array's shape with the default layout.
    pub fn array(element_type: ElementType, dims: impl AsRef<[u64]>) -> Result<Self> {
        ArrayShape::new(element_type, dims).map(Self::Array)
    }

    /// Makes a tuple's shape, within [`MAX_DEPTH`](super::MAX_DEPTH),
    /// [`MAX_NODES`](super::MAX_NODES) and [`MAX_SIZE`](super::MAX_SIZE).
    pub fn tuple(elements: impl IntoIterator<Item = Shape>) -> Result<Self> {
        TupleShape::new(elements.into_iter().map(Ok)).map(Self::Tuple)
    }

    /// The error for a call that needs an array of numbers, which this is not.
    #[cold]
    pub(crate) fn not_numbers(&self) -> Error {
        let hint = if self.as_tuple().is_some() { ", such as one `element` or leaf" } else { "" };
        Error::mismatch(format_args!("an array of numbers{hint}"), self.brief())
    }

    /// The array's shape, if this is an array.
    #[inline]
    pub fn as_array(&self) -> Option<&ArrayShape> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    /// The shapes of the elements, if this is a tuple.
    #[inline]
    pub fn as_tuple(&self) -> Option<&[Shape]> {
        match self {
            Self::Tuple(tuple) => Some(tuple.elements()),
            _ => None,
        }
    }

    /// The nodes that are not tuples, depth first.
    pub fn leaves(&self) -> impl Iterator<Item = &Shape> {
        Leaves::new(self, Self::as_tuple)
    }

    /// The number of nodes that are not tuples.
    #[inline]
    pub fn leaf_count(&self) -> usize {
        Totals::of(self).leaves
    }

    /// The number of nodes, with this one and all other tuples.
    #[inline]
    pub fn node_count(&self) -> usize {
        Totals::of(self).nodes
    }

    /// The sum of the arrays' sizes. Tuple index tables are not counted.
    #[inline]
    pub fn byte_size(&self) -> u64 {
        Totals::of(self).bytes
    }

    /// The node at `index`, if there is one.
    pub fn subshape(&self, index: &ShapeIndex) -> Option<&Shape> {
        index.path().iter().try_fold(self, |shape, &element| shape.as_tuple()?.get(element))
    }

    /// Whether both are the same but for their layouts.
    pub fn same_elements(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Array(ours), Self::Array(theirs)) => ours.same_elements(theirs),
            (Self::Tuple(ours), Self::Tuple(theirs)) => ours.same_elements(theirs),
            _ => self == other,
        }
    }

    /// Whether every array is row-major and has no attributes.
    pub fn has_default_layout(&self) -> bool {
        Totals::of(self).default_layout
    }

    /// Whether any array has elements that are narrower than a byte.
    pub(crate) fn has_sub_byte(&self) -> bool {
        Totals::of(self).sub_byte
    }

    /// The same tree with the default layout for every array.
    #[must_use]
    pub fn with_default_layout(&self) -> Self {
        match self {
            Self::Array(array) => Self::Array(array.with_default_layout()),
            Self::Tuple(tuple) if !self.has_default_layout() => {
                Self::tuple(tuple.elements().iter().map(Self::with_default_layout))
                    .expect("a tuple's size in the default layout is checked when it is made")
            }
            _ => self.clone(),
        }
    }

    /// The same tree with each array replaced by what `change` makes of it, depth first.
    pub fn map_arrays(
        &self,
        mut change: impl FnMut(&ArrayShape) -> Result<ArrayShape>,
    ) -> Result<Self> {
        self.map_with(&mut change)
    }

    fn map_with(&self, change: &mut impl FnMut(&ArrayShape) -> Result<ArrayShape>) -> Result<Self> {
        match self {
            Self::Array(array) => change(array).map(Self::Array),
            Self::Tuple(tuple) => {
                let elements = tuple.elements().iter().map(|element| element.map_with(change));
                TupleShape::new(elements).map(Self::Tuple)
            }
            Self::Token | Self::Opaque => Ok(self.clone()),
        }
    }
}

impl From<ArrayShape> for Shape {
    fn from(array: ArrayShape) -> Self {
        Self::Array(array)
    }
}

impl From<TupleShape> for Shape {
    fn from(tuple: TupleShape) -> Self {
        Self::Tuple(tuple)
    }
}

impl TryFrom<Shape> for ArrayShape {
    type Error = Error;

    fn try_from(shape: Shape) -> Result<Self> {
        match shape {
            Shape::Array(array) => Ok(array),
            other => Err(Error::mismatch("an array", other.brief())),
        }
    }
}
