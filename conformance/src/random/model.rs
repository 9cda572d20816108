//! The plain model: each leaf is a row-major matrix of bytes, and every step takes effect at once.

use std::ops::Range;

use tensorferry_core::{ArrayShape, ElementType, Slice};

use super::Random;
use crate::bytes::pattern;
use crate::verdict::Step;

#[derive(Clone)]
pub(super) struct Leaf {
    pub(super) shape: ArrayShape,
    pub(super) bytes: Vec<u8>,
    /// For each byte, whether its last write failed (O6).
    failed: Vec<bool>,
}

/// Rows and columns of a leaf.
pub(super) struct Window([Range<usize>; 2]);

/// A matrix: mostly small, often of several small staging chunks, and now and then empty or too
/// large to copy on the calling thread.
pub(super) fn random_shape(random: &mut Random) -> Step<ArrayShape> {
    let element = random.pick(&[ElementType::U8, ElementType::U16, ElementType::U32]);
    let dims = match random.below(200) {
        0 => [256 + random.below(9), 1100 / element.bytes() as usize],
        1..6 => [0, 3],
        6..36 => [20 + random.below(40), (400 + random.below(800)) / element.bytes() as usize],
        // Sizes that recur get each other's memory from the pool.
        36..100 => [8, 32],
        _ => [1 + random.below(12), 1 + random.below(40)],
    };
    Ok(ArrayShape::new(element, dims.map(|dim| dim as u64))?)
}

impl Leaf {
    pub(super) fn of(shape: ArrayShape, bytes: Vec<u8>) -> Self {
        Self { shape, failed: vec![false; bytes.len()], bytes }
    }

    pub(super) fn random(shape: ArrayShape, random: &mut Random) -> Self {
        let bytes = pattern(random.next(), random.next(), shape.byte_size() as usize);
        Self::of(shape, bytes)
    }

    pub(super) fn all(&self) -> Range<usize> {
        0..self.bytes.len()
    }

    /// The rows, the columns and the bytes of an element.
    pub(super) fn sizes(&self) -> [usize; 3] {
        let dims = self.shape.dims();
        [dims[0], dims[1], self.shape.element_type().bytes()].map(|size| size as usize)
    }

    pub(super) fn has_failed(&self, range: Range<usize>) -> bool {
        self.failed[range].contains(&true)
    }

    pub(super) fn write(&mut self, start: usize, bytes: &[u8], failed: bool) {
        self.bytes[start..][..bytes.len()].copy_from_slice(bytes);
        self.failed[start..][..bytes.len()].fill(failed);
    }

    pub(super) fn fail(&mut self) {
        self.failed.fill(true);
    }

    /// An immutable leaf has one event, so it fails whole.
    pub(super) fn frozen(mut self) -> Self {
        if self.has_failed(self.all()) {
            self.fail();
        }
        self
    }

    /// The bytes in column-major order.
    pub(super) fn by_columns(&self) -> Vec<u8> {
        let [rows, columns, size] = self.sizes();
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for column in 0..columns {
            for row in 0..rows {
                bytes.extend_from_slice(&self.bytes[(row * columns + column) * size..][..size]);
            }
        }
        bytes
    }
}

impl Window {
    pub(super) fn random(leaf: &Leaf, random: &mut Random) -> Self {
        let [rows, columns, _] = leaf.sizes();
        Self([random.range(rows), random.range(columns)])
    }

    pub(super) fn slice(&self, leaf: usize) -> Slice {
        Slice::new(self.0.iter().map(|range| range.start as u64..range.end as u64)).leaf(leaf)
    }

    pub(super) fn shape(&self, leaf: &Leaf) -> Step<ArrayShape> {
        let dims = self.0.each_ref().map(|range| range.len() as u64);
        Ok(ArrayShape::new(leaf.shape.element_type(), dims)?)
    }

    /// The bytes of each of its rows.
    pub(super) fn rows(&self, leaf: &Leaf) -> Vec<Range<usize>> {
        let ([rows, part], [_, columns, size]) = (&self.0, leaf.sizes());
        let at = |row: usize, column: usize| (row * columns + column) * size;
        rows.clone().map(|row| at(row, part.start)..at(row, part.end)).collect()
    }
}
