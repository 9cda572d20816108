//! Bringing a large array to row-major order one block at a time.
//!
//! On the device an array is a dense grid of cells: tiles, or single elements. A block of whole cells
//! is a list of runs there, and those runs end to end are a small array in the same layout. In the
//! file the block is another list of runs. Blocks are shaped to make both kinds long.

use std::ops::Range;

use tensorferry_core::{
    ArrayMut, ArrayRef, ArrayShape, Buffer, ElementType, Layout, Literal, Region, Result, Tile,
    TransferOptions,
};

use crate::runs::Runs;

/// A write to a file costs about this many times as much as a region of a download.
const WRITE_COST: u64 = 16;

/// A way to cut one array.
pub(super) struct Blocks<'a> {
    stored: &'a ArrayShape,
    /// The device's layout without its tail padding, which a block does not have.
    layout: Layout,
    /// A cell's size in each dimension, in elements.
    cell: Vec<u64>,
    /// The elements that a cell takes on the device, padding included.
    cell_places: u64,
    device_bits: u32,
    /// A block's size in each dimension, in elements: a multiple of the cell's.
    block: Vec<u64>,
}

impl<'a> Blocks<'a> {
    /// Cuts an array that is not empty into blocks of about `most` bytes. There is no way to if tiles
    /// merge dimensions or reach across each other, or if packed rows end within a byte.
    pub(super) fn new(device: &ArrayShape, stored: &'a ArrayShape, most: u64) -> Option<Self> {
        let (order, tiles) = (device.layout().minor_to_major(), device.layout().tiles());
        let outer = tiles.first().map_or(&[][..], Tile::sizes);
        let is_plain =
            |tile: &Tile| tile.sizes().len() <= outer.len() && !tile.sizes().contains(&Tile::MERGE);
        if !tiles.iter().all(is_plain) {
            return None;
        }
        let mut cell = vec![1; device.rank()];
        order.iter().zip(outer.iter().rev()).for_each(|(&dim, &size)| cell[dim] = size);
        let layout = device.layout().clone().with_tail_padding(1);
        let places = tiles.iter().cloned().fold(Layout::new(order).ok()?, Layout::with_tile);
        let bytes = ArrayShape::new(ElementType::U8, &cell).ok()?;
        let cell_places = bytes.with_layout(places).ok()?.byte_size();
        let device_bits = device.stored_bits();
        let mut blocks =
            Self { stored, layout, block: cell.clone(), cell, cell_places, device_bits };
        // Eight of anything are whole bytes, so only the ends of the minor dimensions can fall short.
        for dim in [*order.first()?, device.rank() - 1] {
            blocks.block[dim] = blocks.cell[dim].checked_mul(8)?;
        }
        let cells_in_row = device.dims()[order[0]].div_ceil(blocks.cell[order[0]]);
        let ends_on_byte = |count: u64, bits: u32| (count % 8 * u64::from(bits)).is_multiple_of(8);
        let whole_rows = ends_on_byte(cells_in_row * cell_places, device_bits)
            && ends_on_byte(device.dims()[device.rank() - 1], stored.stored_bits());
        whole_rows.then(|| blocks.grown(most))
    }

    /// Doubles the block along whichever side has the costlier runs, while it stays within `most`.
    fn grown(mut self, most: u64) -> Self {
        let dims = self.stored.dims();
        loop {
            let first = self.ranges(&vec![0; dims.len()]);
            let elements: u64 = first.iter().map(|range| range.end).product();
            let is_cut = |dim: &usize| self.block[*dim] < dims[*dim];
            let next =
                if self.in_file(&first).run_len() / WRITE_COST < self.on_device(&first).run_len() {
                    (0..dims.len()).rev().find(is_cut)
                } else {
                    self.layout.minor_to_major().iter().copied().find(is_cut)
                };
            match next {
                Some(dim) if elements * self.stored.element_type().bytes() <= most / 2 => {
                    self.block[dim] *= 2;
                }
                _ => return self,
            }
        }
    }

    /// The elements of the block that starts at `corner`.
    fn ranges(&self, corner: &[u64]) -> Vec<Range<u64>> {
        let ends = corner.iter().zip(&self.block).zip(self.stored.dims());
        ends.map(|((&start, &size), &dim)| start..dim.min(start.saturating_add(size))).collect()
    }

    /// A block's runs on the device, in elements.
    fn on_device(&self, ranges: &[Range<u64>]) -> Runs {
        let cells = |&dim: &usize| {
            let (range, size) = (&ranges[dim], self.cell[dim]);
            (self.stored.dims()[dim].div_ceil(size), range.start / size..range.end.div_ceil(size))
        };
        Runs::new(self.layout.minor_to_major().iter().map(cells), self.cell_places)
    }

    /// A block's runs in the file, in elements.
    fn in_file(&self, ranges: &[Range<u64>]) -> Runs {
        Runs::new(self.stored.dims().iter().copied().zip(ranges.iter().cloned()).rev(), 1)
    }

    /// Gives `sink` each block in the file's layout, with its runs of bytes in the file.
    pub(super) fn download(
        &self,
        buffer: &Buffer,
        mut sink: impl FnMut(Runs, Literal) -> Result<()>,
    ) -> Result<()> {
        const WHOLE_BYTES: &str = "blocks are cut between bytes";
        let dims = self.stored.dims();
        let (mut corner, mut bytes) = (vec![0; dims.len()], Vec::new());
        loop {
            let ranges = self.ranges(&corner);
            let sizes: Vec<_> = ranges.iter().map(|range| range.end - range.start).collect();
            let shape = ArrayShape::new(self.stored.element_type(), sizes)?;
            let (from, to) = (self.layout.clone(), self.stored.layout().clone());
            let (from, to) = (shape.with_layout(from)?, shape.with_layout(to)?);

            let runs = self.on_device(&ranges).in_bytes(self.device_bits).expect(WHOLE_BYTES);
            let len = runs.run_len();
            let region = |(run, at): (Range<u64>, u64)| Region::new(run.start, at * len, len);
            let regions: Vec<_> = runs.iter().zip(0..).map(region).collect();
            bytes.resize(from.byte_size() as usize, 0);
            buffer.read_regions(&mut bytes, &regions, &TransferOptions::new())?;

            let mut block = vec![0; to.byte_size() as usize];
            ArrayRef::from_bytes(&bytes, from)?
                .copy_to(ArrayMut::from_bytes(&mut block, to.clone())?)?;
            let runs = self.in_file(&ranges).in_bytes(to.stored_bits()).expect(WHOLE_BYTES);
            sink(runs, Literal::from_bytes(block, to)?)?;

            let Some(dim) = (0..dims.len()).rfind(|&dim| ranges[dim].end < dims[dim]) else {
                return Ok(());
            };
            corner[dim] = ranges[dim].end;
            corner[dim + 1..].fill(0);
        }
    }
}
