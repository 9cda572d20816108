//! A description of the bytes that one job moves, sorted by the way that they will travel.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Engine;
use super::host::{ByteSource, Part, Producer, Run};
use crate::Result;
use crate::backend::Direction;
use crate::backend::erased::{Object, RawPlace};
use crate::memory::Allocation;
use crate::relayout::{Geometry, Plan};
use crate::shape::{ArrayShape, MemorySpace};

/// One end of a move.
#[derive(Clone, Copy)]
pub(super) enum End<'a> {
    Host(*mut u8),
    /// An offset in memory that a device reaches, or that the host does. A move may run on through
    /// the allocation's neighbours in its block, since keeping one keeps them all.
    Memory(&'a Engine, &'a Allocation, u64),
}

/// A place in a backend's memory. The job that holds it keeps the memory alive.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) memory: *const Object,
    pub(super) offset: u64,
}

impl Span {
    pub(super) fn skip(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    pub(super) fn is(self, other: Self) -> bool {
        std::ptr::eq(self.memory, other.memory) && self.offset == other.offset
    }

    /// # Safety
    /// The memory lives for `'a`.
    pub(super) unsafe fn place<'a>(self) -> RawPlace<'a> {
        // SAFETY: the caller's guarantee.
        RawPlace::Memory(unsafe { &*self.memory }, self.offset)
    }
}

/// Bytes of a device that pass through staging, with the slack that may come along.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    pub(super) span: Span,
    pub(super) len: u64,
    pub(super) slack: u64,
}

/// Where the bytes of a staged download go.
#[derive(Clone, Copy)]
pub(super) enum Sink {
    Bytes(*mut u8),
    Converted(*mut u8, *const Plan),
    /// On to another device, or another place on this one, unchanged.
    Relay(Staged),
}

/// A change of layout whose source the host can only get a chunk at a time.
pub(super) struct Conversion {
    pub(super) from: Origin,
    pub(super) plan: *const Plan,
    pub(super) to: Target,
}

#[derive(Clone, Copy)]
pub(super) enum Origin {
    Device(Staged),
    Source(Producer, u64),
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    Host(*mut u8),
    Device(Staged),
}

#[derive(Default)]
pub(super) struct Work {
    pub(super) runs: SmallVec<[Run; 1]>,
    pub(super) parts: Vec<Part>,
    pub(super) uploads: Vec<(Producer, Staged)>,
    pub(super) downloads: Vec<(Staged, Sink)>,
    pub(super) conversions: Vec<Conversion>,
    /// Source, destination and length of the copies that a device does by itself.
    pub(super) copies: Vec<(Span, Span, u64)>,
    pub(super) fills: Vec<(Span, u64, u32)>,
    /// The source and destination devices, when the copies go directly between two.
    pub(super) peers: Option<[Engine; 2]>,
    /// Whether to go through the host even where a device could copy by itself.
    pub(super) through_host: bool,
    /// The bytes written.
    pub(super) bytes: u64,
    /// The bytes that the whole operation writes, if this is one of its batches.
    pub(super) all_bytes: u64,
    memory: SmallVec<[Allocation; 2]>,
    owners: Vec<Box<dyn Send>>,
}

// SAFETY: the pointers lead into memory that `memory` and `owners` keep, or that a caller who waits
// for the job has borrowed. All of it may be used from any thread.
unsafe impl Send for Work {}

/// A plan between two layouts of one array, unless the bytes are the same.
#[inline]
pub(super) fn plan_between(src: &ArrayShape, dst: &ArrayShape) -> Result<Option<Plan>> {
    if src == dst || src.same_bytes(dst) {
        return Ok(None);
    }
    Ok(Some(Plan::new(&Geometry::of(src), &Geometry::of(dst))?).filter(|plan| !plan.is_copy()))
}

impl End<'_> {
    #[inline(always)]
    fn direct(self, direction: Direction) -> Option<*mut u8> {
        match self {
            Self::Host(start) => Some(start),
            Self::Memory(engine, memory, offset) => {
                Some(engine.direct(memory, direction)?.wrapping_add(offset as usize))
            }
        }
    }

    /// The end as its device copies it. Slack comes along only with all of an allocation.
    fn staged(self, len: u64) -> Option<Staged> {
        let Self::Memory(engine, allocation, offset) = self else { return None };
        let (memory, start) = allocation.memory_on(engine.hardware.key)?;
        let slack = if len == allocation.len() { allocation.slack() } else { 0 };
        Some(Staged { span: Span { memory, offset: start + offset }, len, slack })
    }

    #[inline(always)]
    fn target(self, len: u64, direction: Direction) -> Target {
        let direct = self.direct(direction).map(Target::Host);
        direct
            .or_else(|| self.staged(len).map(Target::Device))
            .expect("memory is on the host or on its device")
    }
}

impl Work {
    /// Keeps `owner` until the job is complete.
    pub(super) fn keep(&mut self, owner: impl Send + 'static) {
        self.owners.push(Box::new(owner));
    }

    #[inline(always)]
    pub(super) fn keep_memory(&mut self, memory: &Allocation) {
        if !self.memory.iter().rev().take(2).any(|known| known.keeps(memory)) {
            self.memory.push(memory.clone());
        }
    }

    #[inline(always)]
    fn keep_end(&mut self, end: End<'_>) {
        if let End::Memory(_, memory, _) = end {
            self.keep_memory(memory);
        }
    }

    fn keep_plan(&mut self, plan: Plan) -> *const Plan {
        let plan = Arc::new(plan);
        let address = Arc::as_ptr(&plan);
        self.keep(plan);
        address
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Adds a move of `len` bytes as they are.
    #[inline(always)]
    pub(super) fn copy(&mut self, src: End<'_>, dst: End<'_>, len: u64) {
        self.keep_end(src);
        if let Some((from, to)) = self.by_device(src, dst, len) {
            self.keep_end(dst);
            self.bytes += len;
            let len = len + from.slack.min(to.slack);
            match self.copies.last_mut() {
                Some((src, dst, last))
                    if src.skip(*last).is(from.span) && dst.skip(*last).is(to.span) =>
                {
                    *last += len
                }
                _ => self.copies.push((from.span, to.span, len)),
            }
            return;
        }
        match src.target(len, Direction::Download) {
            Target::Host(start) => self.produce(Producer::Bytes(start), dst, len),
            Target::Device(from) => {
                self.keep_end(dst);
                self.bytes += len;
                let sink = match dst.target(len, Direction::Upload) {
                    Target::Host(start) => Sink::Bytes(start),
                    Target::Device(to) => Sink::Relay(to),
                };
                self.downloads.push((from, sink));
            }
        }
    }

    /// Both ends as a device sees them, if it should copy between them by itself.
    #[inline(always)]
    fn by_device(&self, src: End<'_>, dst: End<'_>, len: u64) -> Option<(Staged, Staged)> {
        let (End::Memory(from, source, _), End::Memory(to, destination, _)) = (src, dst) else {
            return None;
        };
        let pinned = |memory: &Allocation| memory.space() == MemorySpace::PINNED_HOST;
        let wanted = match from == to {
            true if from.is_host() && !from.options.force_staging => false,
            true => !(pinned(source) && pinned(destination)),
            false => self.peers.is_some(),
        };
        (wanted && !self.through_host).then(|| src.staged(len).zip(dst.staged(len)))?
    }

    /// Adds a move of `src_len` bytes to `dst_len`, through `plan` if there is one.
    #[inline(always)]
    pub(super) fn convert(
        &mut self,
        src: End<'_>,
        src_len: u64,
        plan: Option<Plan>,
        dst: End<'_>,
        dst_len: u64,
    ) {
        match plan {
            None => self.copy(src, dst, dst_len),
            Some(plan) => self.change((src, src_len), plan, (dst, dst_len)),
        }
    }

    fn change(
        &mut self,
        (src, src_len): (End<'_>, u64),
        plan: Plan,
        (dst, dst_len): (End<'_>, u64),
    ) {
        let plan = self.keep_plan(plan);
        self.keep_end(src);
        self.keep_end(dst);
        self.bytes += dst_len;
        match (src.target(src_len, Direction::Download), dst.target(dst_len, Direction::Upload)) {
            (Target::Host(src), Target::Host(dst)) => {
                self.parts.push(Part::Convert { plan, src, dst, len: dst_len })
            }
            (Target::Host(src), Target::Device(to)) => {
                self.uploads.push((Producer::Converted(src, plan), to))
            }
            (Target::Device(from), Target::Host(dst)) => {
                self.downloads.push((from, Sink::Converted(dst, plan)))
            }
            (Target::Device(from), to) => {
                self.conversions.push(Conversion { from: Origin::Device(from), plan, to })
            }
        }
    }

    /// Adds reading one leaf of `source`, as [`Self::convert`] adds a move.
    pub(super) fn read(
        &mut self,
        (source, leaf, src_len): (&Arc<dyn ByteSource>, usize, u64),
        plan: Option<Plan>,
        dst: End<'_>,
        dst_len: u64,
    ) {
        self.keep(source.clone());
        let from = Producer::Source(Arc::as_ptr(source), leaf);
        let Some(plan) = plan else { return self.produce(from, dst, dst_len) };
        let plan = self.keep_plan(plan);
        self.keep_end(dst);
        self.bytes += dst_len;
        let to = dst.target(dst_len, Direction::Upload);
        self.conversions.push(Conversion { from: Origin::Source(from, src_len), plan, to });
    }

    /// Adds filling `len` bytes with `pattern`, over and over.
    pub(super) fn fill(&mut self, pattern: [u8; 16], dst: End<'_>, len: u64) {
        let word = u32::from_le_bytes([pattern[0], pattern[1], pattern[2], pattern[3]]);
        let is_word = pattern[4..] == pattern[..12];
        let (Target::Device(to), End::Memory(engine, memory, offset), true) =
            (dst.target(len, Direction::Upload), dst, is_word)
        else {
            return self.produce(Producer::Repeated(pattern), dst, len);
        };
        // The device fills whole words. The odd bytes at either end are uploaded.
        let head = (to.span.offset.wrapping_neg() % 4).min(len);
        let words = (len - head + to.slack) / 4 * 4;
        let done = len.min(head + words);
        for (start, end) in [(0, head), (done, len)] {
            let mut pattern = pattern;
            pattern.rotate_left((start % 4) as usize);
            if start < end {
                self.produce(
                    Producer::Repeated(pattern),
                    End::Memory(engine, memory, offset + start),
                    end - start,
                );
            }
        }
        self.keep_end(dst);
        self.bytes += done - head;
        let (span, word) = (to.span.skip(head), word.rotate_right(8 * head as u32));
        match self.fills.last_mut() {
            _ if words == 0 => {}
            Some((last, len, same)) if last.skip(*len).is(span) && *same == word => *len += words,
            _ => self.fills.push((span, words, word)),
        }
    }

    #[inline(always)]
    fn produce(&mut self, from: Producer, dst: End<'_>, len: u64) {
        self.keep_end(dst);
        self.bytes += len;
        match (from, dst.target(len, Direction::Upload)) {
            (Producer::Bytes(src), Target::Host(out)) => self.runs.push(Run { src, out, len }),
            (_, Target::Host(out)) => self.parts.push(Part::Produce { from, range: 0..len, out }),
            (_, Target::Device(to)) => self.uploads.push((from, to)),
        }
    }
}
