//! The shape of a tuple, with totals cached so that limits cost no walk of the tree (S5).

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{MAX_NODES, Shape, check_depth, check_nodes, check_size};
use crate::Result;

/// The shapes of a tuple's elements. Made by [`Shape::tuple`], and cheap to clone.
#[derive(Clone)]
pub struct TupleShape(Arc<Inner>);

struct Inner {
    elements: Vec<Shape>,
    /// Each element's distance from this node in preorder. Empty when no element is a tuple.
    starts: Vec<u32>,
    totals: Totals,
}

/// Sums over a node and all that is below it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Totals {
    pub(super) depth: usize,
    pub(super) nodes: usize,
    pub(super) leaves: usize,
    pub(super) bytes: u64,
    /// Checked too, so that `with_default_layout` cannot overflow by unpacking.
    default_bytes: u64,
    pub(super) default_layout: bool,
    pub(super) sub_byte: bool,
}

impl Totals {
    const EMPTY_TUPLE: Self = Self {
        depth: 1,
        nodes: 1,
        leaves: 0,
        bytes: 0,
        default_bytes: 0,
        default_layout: true,
        sub_byte: false,
    };
    const LEAF: Self = Self { depth: 0, leaves: 1, ..Self::EMPTY_TUPLE };

    #[inline]
    pub(super) fn of(shape: &Shape) -> Self {
        match shape {
            Shape::Array(array) => Self {
                bytes: array.byte_size(),
                default_bytes: array.element_count() * array.element_type().bytes(),
                default_layout: array.has_default_layout(),
                sub_byte: array.element_type().is_sub_byte(),
                ..Self::LEAF
            },
            Shape::Tuple(tuple) => tuple.0.totals,
            Shape::Token | Shape::Opaque => Self::LEAF,
        }
    }

    /// No sum overflows, because both of its terms are within the limits.
    fn add(&mut self, element: Self) -> Result<()> {
        self.depth = self.depth.max(element.depth + 1);
        self.nodes += element.nodes;
        self.leaves += element.leaves;
        self.bytes += element.bytes;
        self.default_bytes += element.default_bytes;
        self.default_layout &= element.default_layout;
        self.sub_byte |= element.sub_byte;
        check_depth(self.depth)?;
        check_nodes(self.nodes)?;
        check_size("the tuple's size in bytes", self.bytes.max(self.default_bytes))
    }
}

impl TupleShape {
    /// Stops at the first error or passed limit, so the iterator may be endless.
    pub(super) fn new(shapes: impl Iterator<Item = Result<Shape>>) -> Result<Self> {
        let expected = shapes.size_hint().0;
        check_nodes(expected.min(MAX_NODES) + 1)?;
        let mut elements = Vec::with_capacity(expected);
        let mut totals = Totals::EMPTY_TUPLE;
        for shape in shapes {
            let shape = shape?;
            totals.add(Totals::of(&shape))?;
            elements.push(shape);
        }
        let mut starts = Vec::new();
        if totals.depth > 1 {
            starts.extend(elements.iter().scan(1, |next, element| {
                Some(std::mem::replace(next, *next + element.node_count() as u32))
            }));
        }
        Ok(Self(Arc::new(Inner { elements, starts, totals })))
    }

    /// The shapes of the elements.
    #[inline]
    pub fn elements(&self) -> &[Shape] {
        &self.0.elements
    }

    /// How many nodes after this one `element`, which must exist, comes in preorder.
    pub(super) fn start_of(&self, element: usize) -> usize {
        self.0.starts.get(element).map_or(element + 1, |&start| start as usize)
    }

    pub(super) fn same_elements(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.elements(), other.elements());
        Arc::ptr_eq(&self.0, &other.0)
            || (ours.len() == theirs.len()
                && ours.iter().zip(theirs).all(|(a, b)| a.same_elements(b)))
    }
}

impl PartialEq for TupleShape {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.0.totals == other.0.totals && self.elements() == other.elements())
    }
}

impl Eq for TupleShape {}

impl Hash for TupleShape {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.elements().hash(state);
    }
}
