//! Lists of byte ranges, copied in any direction with one event.

use std::ops::Range;

use super::copy::{Ends, Trip};
use super::job::{Borrows, Choice, Job};
use super::work::End;
use super::{Engine, TransferOptions};
use crate::backend::StreamKind;
use crate::memory::{Allocation, Node, ShapedBuffer};
use crate::shape::MemorySpace;
use crate::stream::Event;
use crate::{Error, Result};

/// One run of bytes to copy. Offsets into a buffer count its device bytes, as they lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Region {
    /// The leaf and the offset at the source, and at the destination.
    ends: [(usize, u64); 2],
    len: u64,
}

impl Region {
    /// Copies `len` bytes from `src_offset` to `dst_offset`.
    pub const fn new(src_offset: u64, dst_offset: u64, len: u64) -> Self {
        Self { ends: [(0, src_offset), (0, dst_offset)], len }
    }

    /// Reads from this leaf of a tuple, counted depth first, or from this page of a list of pinned
    /// buffers. It is 0 unless set.
    #[must_use]
    pub const fn src_leaf(mut self, leaf: usize) -> Self {
        self.ends[0].0 = leaf;
        self
    }

    /// Writes to this leaf or page.
    #[must_use]
    pub const fn dst_leaf(mut self, leaf: usize) -> Self {
        self.ends[1].0 = leaf;
        self
    }

    fn range(&self, end: usize) -> (usize, Range<u64>) {
        let (leaf, offset) = self.ends[end];
        (leaf, offset..offset + self.len)
    }
}

/// One side of a list of regions.
pub(crate) enum Side<'a> {
    Buffer(&'a Engine, &'a ShapedBuffer),
    /// The caller's memory, borrowed for the call.
    Borrowed(*mut u8, usize),
    Pinned(&'a dyn PageList),
}

/// Pages of pinned memory that nothing else can touch.
pub(crate) trait PageList {
    fn count(&self) -> usize;
    /// A range of an allocation, or an empty one of none.
    fn page(&self, number: usize) -> (Option<&Allocation>, Range<u64>);
}

impl Side<'_> {
    /// Checks one end of a region, and says whether it is a buffer's pinned memory.
    fn check(
        &self,
        what: [&'static str; 2],
        (leaf, offset): (usize, u64),
        len: u64,
    ) -> Result<bool> {
        let check_leaf = |count: usize| Error::check_bounds(what[0], leaf as u64, 1, count as u64);
        let (size, pinned) = match self {
            Self::Buffer(_, value) => {
                let array = value.leaf(what[0], leaf)?.array_shape()?;
                (array.byte_size(), array.layout().memory_space() == MemorySpace::PINNED_HOST)
            }
            Self::Borrowed(_, size) => check_leaf(1).map(|()| (*size as u64, false))?,
            Self::Pinned(pages) => {
                let (_, range) = check_leaf(pages.count()).map(|()| pages.page(leaf))?;
                (range.end - range.start, false)
            }
        };
        Error::check_bounds(what[1], offset, len, size).map(|()| pinned && len > 0)
    }

    /// Where a checked region that is not empty starts, and the leaf if it is in a buffer. `engine`
    /// is the other side's device.
    fn end<'a>(
        &'a self,
        engine: &'a Engine,
        (leaf, offset): (usize, u64),
    ) -> (End<'a>, Option<&'a Node>) {
        const HAS_BYTES: &str = "a checked region with bytes lies in memory";
        match self {
            Self::Buffer(engine, value) => {
                let leaf = value.leaf("leaf", leaf).expect(HAS_BYTES);
                (End::Memory(engine, leaf.memory().expect(HAS_BYTES), offset), Some(leaf.node))
            }
            Self::Borrowed(start, _) => (End::Host(start.wrapping_add(offset as usize)), None),
            Self::Pinned(pages) => {
                let (memory, range) = pages.page(leaf);
                (End::Memory(engine, memory.expect(HAS_BYTES), range.start + offset), None)
            }
        }
    }
}

/// Refuses ranges of which a written one overlaps any other. Each is a leaf, a range and whether it
/// is written.
pub(super) fn check_disjoint(mut ranges: Vec<(usize, Range<u64>, bool)>) -> Result<()> {
    ranges.retain(|(_, range, _)| !range.is_empty());
    ranges.sort_unstable_by_key(|(leaf, range, _)| (*leaf, range.start));
    let (mut current, mut any_end, mut written_end) = (0, 0, 0);
    for (leaf, range, written) in ranges {
        if leaf != current {
            (current, any_end, written_end) = (leaf, 0, 0);
        }
        if range.start < if written { any_end } else { written_end } {
            let byte = range.start;
            return Err(Error::invalid(format!(
                "byte {byte} of leaf {leaf} is written by one range and named by another"
            )));
        }
        any_end = any_end.max(range.end);
        written_end = if written { range.end } else { written_end };
    }
    Ok(())
}

/// Refuses ranges that are not within the arrays of `value`, or that overlap and are `written`.
pub(super) fn check_ranges(
    value: &ShapedBuffer,
    ranges: &[(usize, Range<u64>)],
    written: bool,
) -> Result<()> {
    for (leaf, range) in ranges {
        Error::check_range("bytes", range, value.leaf("leaf", *leaf)?.array_shape()?.byte_size())?;
    }
    check_disjoint(ranges.iter().map(|(leaf, range)| (*leaf, range.clone(), written)).collect())
}

/// Copies `regions` from `src`, or within `dst` if there is none. At least one side is a buffer, and
/// a destination buffer is writable.
///
/// # Safety
/// A borrowed side is valid during the call, for reads as a source and writes as a destination.
/// Nothing else touches pinned pages until the event completes.
pub(crate) unsafe fn copy_regions(
    src: Option<&Side<'_>>,
    dst: &Side<'_>,
    regions: &[Region],
    options: &TransferOptions,
) -> Result<Event> {
    let (within, src) = (src.is_none(), src.unwrap_or(dst));
    let (mut ranges, mut pinned) = (Vec::new(), [false; 2]);
    for region in regions {
        pinned[0] |= src.check(["source leaf", "source bytes"], region.ends[0], region.len)?;
        pinned[1] |=
            dst.check(["destination leaf", "destination bytes"], region.ends[1], region.len)?;
        let marked = |end| (region.range(end).0, region.range(end).1, end == 1);
        ranges.extend([1, 0].into_iter().take(1 + usize::from(within)).map(marked));
    }
    check_disjoint(ranges)?;
    let one_way = |operation, engine: &Engine, kind| {
        engine.admit(options)?;
        Ok::<_, Error>((Job::new(operation, Choice::new(engine, kind, options.stream)), None))
    };
    let ((mut job, route), engine, value) = match (src, dst) {
        (Side::Buffer(from, _), Side::Buffer(to, value)) => {
            let has_bytes = regions.iter().any(|region| region.len > 0);
            let ends = Ends { may_share: false, same_bytes: true, has_bytes, pinned };
            let trip = Trip::new(from, to, ends, options)?;
            ((trip.job(), Some(trip.route)), to, value)
        }
        (Side::Buffer(from, value), _) => {
            (one_way("download", from, StreamKind::Download)?, from, value)
        }
        (_, Side::Buffer(to, value)) => (one_way("upload", to, StreamKind::Upload)?, to, value),
        _ => return Err(Error::invalid("neither side of the regions is a buffer")),
    };
    let _span = engine.span("regions", &value.device_shape, options.stream, route);
    job.describe(&value.device_shape, route);
    job.is_exposed = matches!(dst, Side::Pinned(_));
    job.borrows = match (src, dst) {
        (Side::Borrowed(..), _) => Borrows::Source,
        (_, Side::Borrowed(..)) => Borrows::Destination,
        _ => Borrows::Nothing,
    };
    for region in regions.iter().filter(|region| region.len > 0) {
        let ((from, source), (to, destination)) =
            (src.end(engine, region.ends[0]), dst.end(engine, region.ends[1]));
        if let (Some(leaf), End::Memory(_, memory, _)) = (source, from) {
            job.deps.needs(&leaf.defined);
            job.reads(memory, region.range(0).1);
        }
        if let (Some(_), End::Memory(_, memory, _)) = (destination, to) {
            job.writes(memory, region.range(1).1);
        }
        job.work.copy(from, to, region.len);
    }
    Ok(job.start())
}
