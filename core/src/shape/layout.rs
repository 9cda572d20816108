//! How an array's elements lie in memory: dimension order, tiles, packing and memory space.

use smallvec::SmallVec;

use super::{MAX_RANK, check_rank, check_size};
use crate::{Error, Result};

/// Which of a device's memories holds an array: `S(n)` in the text form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemorySpace(u32);

impl MemorySpace {
    /// The device's main memory, and the default.
    pub const DEVICE: Self = Self(0);
    /// Small, fast memory, on a device that declares it.
    pub const FAST: Self = Self(1);
    /// Host memory that the device reaches directly.
    pub const PINNED_HOST: Self = Self(5);

    /// The space with this number.
    pub const fn new(id: u32) -> Self {
        Self(id)
    }

    /// The space's number.
    pub const fn id(self) -> u32 {
        self.0
    }
}

/// One level of tiling, such as `(8,128)`: sizes for the most minor dimensions, major first.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tile(SmallVec<[u64; 2]>);

impl Tile {
    /// Stands for `*` among the sizes: the dimension is merged into the next more minor one.
    pub const MERGE: u64 = u64::MAX;

    /// Makes a tile. Sizes are positive, and the last is not [`Tile::MERGE`].
    pub fn new(sizes: impl AsRef<[u64]>) -> Result<Self> {
        let sizes = sizes.as_ref();
        check_rank(sizes.len())?;
        match sizes.last() {
            None => return Err(Error::invalid("a tile needs at least one size")),
            Some(&Self::MERGE) => {
                return Err(Error::invalid(
                    "a tile cannot end with `*`, which merges a dimension into the next one",
                ));
            }
            Some(_) => {}
        }
        if sizes.contains(&0) {
            return Err(Error::invalid("a tile's sizes must be at least 1"));
        }
        for &size in sizes.iter().filter(|&&size| size != Self::MERGE) {
            check_size("a tile's size", size)?;
        }
        Ok(Self(SmallVec::from_slice(sizes)))
    }

    /// The sizes from major to minor, with [`Tile::MERGE`] for each `*`.
    pub fn sizes(&self) -> &[u64] {
        &self.0
    }
}

/// How an array's elements lie in memory, such as `{1,0:T(8,128)E(4)S(1)}`.
///
/// The builders cannot fail: [`ArrayShape::with_layout`](super::ArrayShape::with_layout) checks
/// the whole layout against the array.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Layout {
    minor_to_major: SmallVec<[usize; 4]>,
    tiles: Vec<Tile>,
    tail_padding: u64,
    /// 0 when the layout has no `E`, as in XLA.
    element_bits: u32,
    memory_space: MemorySpace,
}

impl Layout {
    /// Makes a layout from the dimension numbers, the one that varies fastest first.
    pub fn new(minor_to_major: impl AsRef<[usize]>) -> Result<Self> {
        let order = minor_to_major.as_ref();
        let rank = order.len();
        check_rank(rank)?;
        let mut seen = [false; MAX_RANK];
        for &dim in order {
            if dim >= rank || std::mem::replace(&mut seen[dim], true) {
                return Err(Error::invalid(format_args!(
                    "the layout's order {order:?} must name each dimension from 0 to {} once",
                    rank - 1
                )));
            }
        }
        Ok(Self::plain(SmallVec::from_slice(order)))
    }

    /// The default layout, in which the last dimension varies fastest.
    ///
    /// A rank above [`MAX_RANK`] gives a layout that no shape accepts.
    pub fn row_major(rank: usize) -> Self {
        Self::plain((0..rank.min(MAX_RANK + 1)).rev().collect())
    }

    /// The layout in which the first dimension varies fastest.
    ///
    /// A rank above [`MAX_RANK`] gives a layout that no shape accepts.
    pub fn column_major(rank: usize) -> Self {
        Self::plain((0..rank.min(MAX_RANK + 1)).collect())
    }

    fn plain(minor_to_major: SmallVec<[usize; 4]>) -> Self {
        Self {
            minor_to_major,
            tiles: Vec::new(),
            tail_padding: 1,
            element_bits: 0,
            memory_space: MemorySpace::DEVICE,
        }
    }

    /// Adds a level of tiling, which applies to the result of the levels before it.
    #[must_use]
    pub fn with_tile(mut self, tile: Tile) -> Self {
        self.tiles.push(tile);
        self
    }

    /// Packs elements into `bits` each, the first in the lowest bits (S4); 0 turns packing off.
    ///
    /// `bits` must be the element type's own width, or 1 for `pred`.
    #[must_use]
    pub fn with_element_bits(mut self, bits: u32) -> Self {
        self.element_bits = bits;
        self
    }

    /// Pads the array's end until its element count is a multiple of `elements`.
    #[must_use]
    pub fn with_tail_padding(mut self, elements: u64) -> Self {
        self.tail_padding = elements;
        self
    }

    /// Places the array in `space`.
    #[must_use]
    pub fn with_memory_space(mut self, space: MemorySpace) -> Self {
        self.memory_space = space;
        self
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.minor_to_major.len()
    }

    /// The dimension numbers, the one that varies fastest first.
    pub fn minor_to_major(&self) -> &[usize] {
        &self.minor_to_major
    }

    /// The levels of tiling, `T`, outermost first.
    pub fn tiles(&self) -> &[Tile] {
        &self.tiles
    }

    /// The multiple to which the element count is padded, `L`; 1 by default.
    pub fn tail_padding(&self) -> u64 {
        self.tail_padding
    }

    /// The bits of each element, `E`, if the layout names them.
    pub fn element_bits(&self) -> Option<u32> {
        (self.element_bits != 0).then_some(self.element_bits)
    }

    /// The memory space, `S`.
    pub fn memory_space(&self) -> MemorySpace {
        self.memory_space
    }

    pub(super) fn has_attributes(&self) -> bool {
        !self.tiles.is_empty()
            || self.tail_padding != 1
            || self.element_bits != 0
            || self.memory_space != MemorySpace::DEVICE
    }

    pub(super) fn is_default(&self) -> bool {
        !self.has_attributes() && self.minor_to_major.is_sorted_by(|a, b| a > b)
    }
}
