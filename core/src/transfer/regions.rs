//! Lists of byte ranges, copied in any direction with one event.

use std::ops::Range;
use std::sync::Arc;

use super::copy::{Ends, Trip};
use super::job::{Borrows, Choice, Job};
use super::work::End;
use super::{Engine, TransferOptions};
use crate::backend::StreamKind;
use crate::memory::{Allocation, ShapedBuffer};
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
    Buffer(&'a Arc<Engine>, Vec<&'a ShapedBuffer>),
    /// The caller's memory, borrowed for the call.
    Borrowed(*mut u8, usize),
    /// Pages of pinned memory that nothing else can touch: each a range of an allocation, or empty.
    Pinned(Vec<(Option<&'a Arc<Allocation>>, Range<u64>)>),
}

impl Side<'_> {
    fn check(&self, what: [&'static str; 2], (leaf, offset): (usize, u64), len: u64) -> Result<()> {
        let count = match self {
            Self::Buffer(_, leaves) => leaves.len(),
            Self::Borrowed(..) => 1,
            Self::Pinned(pages) => pages.len(),
        };
        Error::check_bounds(what[0], leaf as u64, 1, count as u64)?;
        let size = match self {
            Self::Buffer(_, leaves) => leaves[leaf].array_shape()?.byte_size(),
            Self::Borrowed(_, size) => *size as u64,
            Self::Pinned(pages) => pages[leaf].1.end - pages[leaf].1.start,
        };
        Error::check_bounds(what[1], offset, len, size)
    }

    /// Where a checked region that is not empty starts. `engine` is the other side's device.
    fn end<'a>(&'a self, engine: &'a Engine, (leaf, offset): (usize, u64)) -> End<'a> {
        const HAS_BYTES: &str = "a region with bytes lies in memory";
        match self {
            Self::Buffer(engine, leaves) => {
                End::Memory(engine, leaves[leaf].memory().expect(HAS_BYTES), offset)
            }
            Self::Borrowed(start, _) => End::Host(start.wrapping_add(offset as usize)),
            Self::Pinned(pages) => {
                End::Memory(engine, pages[leaf].0.expect(HAS_BYTES), pages[leaf].1.start + offset)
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

/// Refuses ranges that are not within the arrays of `leaves`, or that overlap and are `written`.
pub(super) fn check_ranges(
    leaves: &[&ShapedBuffer],
    ranges: &[(usize, Range<u64>)],
    written: bool,
) -> Result<()> {
    for (leaf, range) in ranges {
        Error::check_bounds("leaf", *leaf as u64, 1, leaves.len() as u64)?;
        Error::check_range("bytes", range, leaves[*leaf].array_shape()?.byte_size())?;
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
    let mut ranges = Vec::new();
    for region in regions {
        src.check(["source leaf", "source bytes"], region.ends[0], region.len)?;
        dst.check(["destination leaf", "destination bytes"], region.ends[1], region.len)?;
        let marked = |end| (region.range(end).0, region.range(end).1, end == 1);
        ranges.extend([1, 0].into_iter().take(1 + usize::from(within)).map(marked));
    }
    check_disjoint(ranges)?;
    let one_way = |operation, engine: &Arc<Engine>, kind| {
        engine
            .admit(options)
            .map(|()| Job::new(operation, Choice::new(engine, kind, options.stream)))
    };
    let (mut job, engine) = match (src, dst) {
        (Side::Buffer(from, sources), Side::Buffer(to, destinations)) => {
            let is_pinned = |leaf: &&ShapedBuffer| {
                leaf.memory().is_some_and(|memory| memory.space() == MemorySpace::PINNED_HOST)
            };
            let pinned = [sources, destinations].map(|leaves| leaves.iter().any(is_pinned));
            let has_bytes = regions.iter().any(|region| region.len > 0);
            let ends = Ends { may_share: false, same_bytes: true, has_bytes, pinned };
            (Trip::new(from, to, ends, options)?.job(), to)
        }
        (Side::Buffer(from, _), _) => (one_way("download", from, StreamKind::Download)?, from),
        (_, Side::Buffer(to, _)) => (one_way("upload", to, StreamKind::Upload)?, to),
        _ => return Err(Error::invalid("neither side of the regions is a buffer")),
    };
    let _span = tracing::debug_span!(
        "transfer",
        operation = "regions",
        device = engine.id(),
        regions = regions.len()
    )
    .entered();
    job.is_exposed = matches!(dst, Side::Pinned(_));
    job.borrows = match (src, dst) {
        (Side::Borrowed(..), _) => Borrows::Source,
        (_, Side::Borrowed(..)) => Borrows::Destination,
        _ => Borrows::Nothing,
    };
    for region in regions.iter().filter(|region| region.len > 0) {
        let (from, to) = (src.end(engine, region.ends[0]), dst.end(engine, region.ends[1]));
        if let (Side::Buffer(_, leaves), End::Memory(_, memory, _)) = (src, from) {
            job.deps.needs(&leaves[region.ends[0].0].defined);
            job.reads(memory, region.range(0).1);
        }
        if let (Side::Buffer(..), End::Memory(_, memory, _)) = (dst, to) {
            job.writes(memory, region.range(1).1);
        }
        job.work.copy(from, to, region.len);
    }
    Ok(job.start())
}
