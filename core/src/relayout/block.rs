//! Moves one cache-sized block of a nest, with the kernel that suits it.
//!
//! A block of a large output is *staged*: the kernel writes it to scratch memory in the destination's
//! order, from where whole rows go out. That frees the kernels from alignment and cache conflicts.

use super::ahead::{Ahead, Footprint};
use super::kernels::{Kernels, LINE, Matrix, Weave};
use super::machine::Writer;
use super::nest::{Axes, Axis, DST, Ends, Nest, SRC, Stride};
use super::rows::{Picked, Row, Side, block_counts};

/// What is common to the blocks of a nest. At most one axis of each side's row is taken in part, so
/// the tables of a smaller block at an edge are the first entries of these.
pub(super) struct Block {
    unit: usize,
    /// The nest's axes, with a whole block's counts, and the strides that the kernel writes with.
    pub(super) axes: Axes,
    kernel: Kernel,
    /// The axes that the kernel leaves, fastest first.
    loops: Picked,
    /// The axis along which the next block continues the source's rows.
    pub(super) across: Option<usize>,
    /// The bytes that one of the source's rows spans.
    pub(super) src_row: usize,
    /// The axis along which the next block continues the destination's rows.
    pub(super) along: Option<usize>,
    pub(super) stage: Option<Stage>,
    pub(super) footprint: Footprint,
}

/// The rows of a block in scratch memory.
pub(super) struct Stage {
    /// The first axes make up a row.
    row_axes: usize,
    pub(super) pitch: usize,
    /// Where each row belongs in the destination.
    pub(super) rows: Vec<isize>,
}

enum Kernel {
    Runs(usize),
    /// The axes that make up a row of the source and of the destination, and where those rows are.
    Transpose {
        src_axes: Picked,
        dst_axes: Picked,
        src_rows: Vec<isize>,
        dst_rows: Vec<isize>,
    },
    Weave {
        zips: bool,
        few: usize,
        long: usize,
    },
}

/// The offset of each point of some axes, with the first axis fastest.
fn offsets(axes: &[Axis], picked: &[usize], stride: Stride) -> Vec<isize> {
    let mut offsets = Vec::with_capacity(picked.iter().map(|&at| axes[at].count).product());
    offsets.push(0);
    for axis in picked.iter().map(|&at| &axes[at]) {
        let (inner, stride) = (offsets.len(), stride(axis));
        if inner == 1 {
            offsets.extend((1..axis.count as isize).map(|turn| turn * stride));
        } else {
            (0..inner * (axis.count - 1)).for_each(|at| offsets.push(offsets[at] + stride));
        }
    }
    offsets
}

impl Block {
    /// `nest` has at least one axis.
    pub(super) fn new(nest: &Nest, writer: Writer) -> Self {
        let (src, dst) = (Side::new(nest, SRC), Side::new(nest, DST));
        let counts = block_counts(&src, &dst, writer.machine);
        let (src_row, dst_row) = (src.row(&counts), dst.row(&counts));
        let mut axes: Axes =
            nest.axes.iter().zip(&counts).map(|(axis, &count)| Axis { count, ..*axis }).collect();
        let bytes = nest.unit * counts.iter().product::<usize>();
        // The axes outside a row, with the one that may be cut short at an edge last.
        let outside = |row: &Row| {
            let mut rest: Picked =
                (0..counts.len()).filter(|at| counts[*at] > 1 && !row.axes.contains(at)).collect();
            rest.sort_by_key(|&at| counts[at] < nest.axes[at].count);
            rest
        };

        let mut kernel = Kernel::choose(nest, &counts);
        let row_bytes = nest.unit * dst_row.axes.iter().map(|&at| counts[at]).product::<usize>();
        let scatters =
            matches!(kernel, Kernel::Transpose { .. }) && nest.bytes() > writer.machine.least_block;
        let long = row_bytes >= if dst_row.next.is_some() { 2 * LINE } else { 4 * LINE };
        let staged = row_bytes == dst_row.span && long && (writer.streaming || scatters);
        let stage = staged.then(|| {
            let rest = outside(&dst_row);
            // An odd number of lines, with one to spare before each row.
            let pitch = ((row_bytes.div_ceil(LINE) + 1) | 1) * LINE;
            let rows = offsets(&axes, &rest, DST);
            let mut stride = pitch;
            for at in rest {
                axes[at].dst = stride as isize;
                stride *= counts[at];
            }
            Stage { row_axes: dst_row.axes.len(), pitch, rows }
        });
        if let Kernel::Transpose { src_axes, dst_axes, src_rows, dst_rows } = &mut kernel {
            *src_rows = offsets(&axes, dst_axes, SRC);
            *dst_rows = offsets(&axes, src_axes, DST);
        }

        let mut loops: Picked =
            (0..counts.len()).filter(|&at| counts[at] > 1 && !kernel.covers(at)).collect();
        if staged {
            loops.sort_by_key(|&at| axes[at].src.unsigned_abs());
        }

        let mut footprint = Footprint::default();
        if bytes < nest.bytes() && (writer.streaming || nest.bytes() > writer.machine.most_block) {
            let mut rest = outside(&src_row);
            rest.retain(|at| axes[*at].src != 0);
            let back: isize = src_row
                .axes
                .iter()
                .map(|&at| axes[at].src.min(0) * (counts[at] - 1) as isize)
                .sum();
            let mut rows = offsets(&axes, &rest, SRC);
            rows.iter_mut().for_each(|row| *row += back);
            footprint = Footprint::new(&rows, src_row.span, if staged { 2 * bytes } else { bytes });
        }
        let across = src_row.next.filter(|_| src_row.next != dst_row.next);
        Self {
            unit: nest.unit,
            axes,
            kernel,
            loops,
            across,
            src_row: src_row.span,
            along: dst_row.next,
            stage,
            footprint,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.axes.iter().fold(self.unit, |bytes, axis| bytes * axis.count)
    }

    /// The bytes of each staged row of a block with these counts, and how many rows there are.
    pub(super) fn staged_rows(&self, stage: &Stage, counts: &[usize]) -> (usize, usize) {
        let (row, rest) = counts.split_at(stage.row_axes);
        (self.unit * row.iter().product::<usize>(), rest.iter().product())
    }

    /// Moves one block, to scratch memory if it is staged.
    ///
    /// # Safety
    /// The block's bytes are valid at both ends, and `counts` are those of a block of the nest.
    pub(super) unsafe fn run(
        &self,
        kernels: &Kernels,
        ends: Ends,
        counts: &[usize],
        ahead: &mut Ahead,
    ) {
        let axis = |at: usize| Axis { count: counts[at], ..self.axes[at] };
        let len = |picked: &Picked| picked.iter().map(|&at| counts[at]).product::<usize>();
        let (unit, loops): (_, Axes) = (self.unit, self.loops.iter().map(|&at| axis(at)).collect());
        // SAFETY: the kernel's axes and the loops are together those of the block.
        unsafe {
            match &self.kernel {
                Kernel::Runs(at) => {
                    ends.for_each(&loops, |ends| (kernels.runs)(ends, unit, axis(*at), ahead))
                }
                Kernel::Transpose { src_axes, dst_axes, src_rows, dst_rows } => {
                    let (src_rows, dst_rows) =
                        (&src_rows[..len(dst_axes)], &dst_rows[..len(src_axes)]);
                    let matrix = Matrix { unit, src_rows, dst_rows };
                    ends.for_each(&loops, |ends| (kernels.transpose)(ends, matrix, ahead));
                }
                &Kernel::Weave { zips, few, long } => {
                    let (&repeat, loops) = loops.split_first().unwrap_or((&Axis::ONCE, &[]));
                    let (kernel, stride) = match zips {
                        true => (kernels.zip, axis(few).src),
                        false => (kernels.unzip, axis(few).dst),
                    };
                    let weave =
                        Weave { unit, rows: counts[few], stride, len: counts[long], repeat };
                    ends.for_each(loops, |ends| kernel(ends, weave, ahead));
                }
            }
        }
    }
}

impl Kernel {
    fn choose(nest: &Nest, counts: &[usize]) -> Self {
        let (unit, axes) = (nest.unit, &nest.axes);
        let find = |stride: Stride, bytes: usize| {
            (0..axes.len()).find(|&at| counts[at] > 1 && stride(&axes[at]) == bytes as isize)
        };
        let (Some(read), Some(written), 1 | 2 | 4 | 8 | 16) =
            (find(SRC, unit), find(DST, unit), unit)
        else {
            // The finest axis of the destination, unless it is too short to repay a call.
            let worthy = (0..axes.len()).find(|&at| counts[at] >= 8 || counts[at] * unit >= 512);
            return Self::Runs(
                worthy.or((0..axes.len()).max_by_key(|&at| counts[at])).unwrap_or(0),
            );
        };
        for (zips, few, long, woven) in [(true, written, read, DST), (false, read, written, SRC)] {
            let rows = axes[few].count;
            let is_few = rows == counts[few] && rows <= [8, 8, 4, 3, 0][unit.ilog2() as usize];
            if is_few && woven(&axes[long]) == (rows * unit) as isize && counts[long] * unit >= 32 {
                return Self::Weave { zips, few, long };
            }
        }
        // The shorter side's row takes in the axis that continues it, while there is one.
        let mut sides = [(Picked::from_elem(read, 1), SRC), (Picked::from_elem(written, 1), DST)];
        loop {
            let next = |side: usize| {
                let (picked, stride) = &sides[side];
                let bytes = unit * picked.iter().map(|&at| counts[at]).product::<usize>();
                let whole = picked.iter().all(|&at| counts[at] == axes[at].count);
                let at =
                    find(*stride, bytes).filter(|at| whole && !sides[1 - side].0.contains(at))?;
                Some((bytes, side, at))
            };
            let Some((_, side, at)) = [next(0), next(1)].into_iter().flatten().min() else { break };
            sides[side].0.push(at);
        }
        let [(src_axes, _), (dst_axes, _)] = sides;
        Self::Transpose { src_axes, dst_axes, src_rows: Vec::new(), dst_rows: Vec::new() }
    }

    fn covers(&self, at: usize) -> bool {
        match self {
            Self::Runs(axis) => at == *axis,
            Self::Transpose { src_axes, dst_axes, .. } => {
                src_axes.contains(&at) || dst_axes.contains(&at)
            }
            Self::Weave { few, long, .. } => at == *few || at == *long,
        }
    }
}
