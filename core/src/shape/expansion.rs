//! The one expansion of dimensions by tiles that gives both sizes and offsets (S3).

use smallvec::SmallVec;

use super::{Layout, Tile};

#[derive(Clone, Copy)]
struct Axis {
    size: u64,
    index: u64,
}

type Axes = SmallVec<[Axis; 16]>;

/// Where an element lies, and among how many places, both counted in elements.
pub(super) struct Position {
    pub(super) offset: u64,
    /// Includes the padding of tiles, but not that of the tail.
    pub(super) places: u64,
}

/// Locates the element at `index(dim)` of a non-empty array. `None` means that a size overflows.
pub(super) fn locate(
    dims: &[u64],
    layout: &Layout,
    index: impl Fn(usize) -> u64,
) -> Option<Position> {
    let major_to_minor = layout.minor_to_major().iter().rev();
    let mut axes: Axes =
        major_to_minor.map(|&dim| Axis { size: dims[dim], index: index(dim) }).collect();
    for tile in layout.tiles() {
        apply(tile.sizes(), &mut axes)?;
    }
    let whole = axes.into_iter().try_fold(UNIT, merge)?;
    Some(Position { offset: whole.index, places: whole.size })
}

const UNIT: Axis = Axis { size: 1, index: 0 };

fn merge(major: Axis, minor: Axis) -> Option<Axis> {
    // The index is below the size, so it cannot overflow once the size has not.
    let size = major.size.checked_mul(minor.size)?;
    Some(Axis { size, index: major.index * minor.size + minor.index })
}

fn apply(tile: &[u64], axes: &mut Axes) -> Option<()> {
    while axes.len() < tile.len() {
        axes.insert(0, UNIT);
    }
    let covered: Axes = axes.drain(axes.len() - tile.len()..).collect();
    let mut inner = Axes::new();
    let mut merged = UNIT;
    for (axis, &size) in covered.into_iter().zip(tile) {
        merged = merge(merged, axis)?;
        if size != Tile::MERGE {
            axes.push(Axis { size: merged.size.div_ceil(size), index: merged.index / size });
            inner.push(Axis { size, index: merged.index % size });
            merged = UNIT;
        }
    }
    axes.extend(inner);
    Some(())
}
