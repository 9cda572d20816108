//! Moving bytes through staging, chunk by chunk, with the host's part overlapping the device's.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::execute::Lane;
use super::host::{self, Part, Producer};
use super::work::{Span, Staged};
use crate::Result;
use crate::backend::Direction;
use crate::backend::erased::{RawCopy, RawPlace};
use crate::memory::Chunk;
use crate::relayout::{Plan, Stripes};
use crate::stream::Fence;

/// A part of one move, and where it lies in a chunk.
pub(super) struct Piece<T> {
    pub(super) of: T,
    /// How many bytes of the move come before it, and how many are done with it.
    pub(super) range: Range<u64>,
    /// Which bytes of the move it is: `range`, unless a plan chose others.
    pub(super) stripes: Stripes,
    pub(super) at: usize,
    /// Where the move starts on the device.
    base: Span,
    /// The slack that comes along after it.
    slack: u64,
}

/// Chooses the next piece of a whole move that does not fit, given the bytes done and the most to take.
type Cut<'a> = Option<&'a dyn Fn(u64, u64) -> Stripes>;

/// The plan of one chunk, made before a chunk is taken.
struct Packing<T> {
    pieces: Vec<Piece<T>>,
    used: usize,
    capacity: usize,
}

impl<T: Copy> Packing<T> {
    fn new(capacity: usize) -> Self {
        Self { pieces: Vec::new(), used: 0, capacity }
    }

    /// Adds as much of `range` as fits, and returns where that ends: at the start if the chunk is full.
    fn add(&mut self, of: T, whole: Staged, range: Range<u64>, cut: Cut<'_>) -> u64 {
        let span = whole.span.skip(range.start);
        // Copies are quickest between offsets that are aligned alike.
        let at = match self.pieces.last() {
            Some(last) if last.base.skip(last.range.end + last.slack).is(span) => self.used,
            _ => self.used.next_multiple_of(16) + (span.offset % 16) as usize,
        };
        let free = self.capacity.saturating_sub(at) as u64;
        let most = free / 256 * 256;
        // Once a plan has chosen a piece, what is left need not be one range.
        let fits = range.end - range.start <= free && (range.start == 0 || cut.is_none());
        let stripes = match cut {
            _ if fits => range.clone().into(),
            _ if free < self.capacity as u64 / 3 => return range.start,
            Some(cut) => cut(range.start, most),
            None => (range.start..range.start + most).into(),
        };
        let (len, end) = (stripes.bytes(), range.start + stripes.bytes());
        let slack = if end == whole.len && len + whole.slack <= free { whole.slack } else { 0 };
        self.used = at + (len + slack) as usize;
        self.pieces.push(Piece {
            of,
            range: range.start..end,
            stripes,
            at,
            base: whole.span,
            slack,
        });
        end
    }

    /// Enqueues the chunk's copies, with neighbours merged.
    ///
    /// # Safety
    /// The job keeps the device memory alive and may access it, and the chunk is unmapped.
    unsafe fn submit(
        &self,
        lane: &Lane<'_>,
        chunk: &Chunk,
        direction: Direction,
    ) -> (Option<Arc<Fence>>, Result<()>) {
        let mut batch: Vec<RawCopy<'_>> = Vec::new();
        let mut next = None;
        for piece in &self.pieces {
            let (mut at, mut ranges) = (piece.at as u64, piece.stripes.ranges().peekable());
            while let Some(range) = ranges.next() {
                let slack = if ranges.peek().is_none() { piece.slack } else { 0 };
                let (span, len) = (piece.base.skip(range.start), range.end - range.start + slack);
                match (batch.last_mut(), next) {
                    (Some(last), Some((end, offset))) if span.is(end) && at == offset => {
                        last.len += len
                    }
                    _ => {
                        // SAFETY: the caller's guarantee.
                        let memory = unsafe { span.place() };
                        let staging = RawPlace::Staging(chunk.raw(), at);
                        batch.push(match direction {
                            Direction::Upload => RawCopy { src: staging, dst: memory, len },
                            Direction::Download => RawCopy { src: memory, dst: staging, len },
                        });
                    }
                }
                at += len;
                next = Some((span.skip(len), at));
            }
        }
        // SAFETY: pieces are disjoint in the chunk, a job's destinations are disjoint, and the caller
        // guarantees the rest.
        lane.stream.submit(&[], |raw| unsafe { lane.engine.hardware.driver.copy(raw, &batch) })
    }
}

/// Gathers uploads into chunks, and sends each chunk when it is full.
pub(super) struct Uploader<'a> {
    lane: &'a Lane<'a>,
    packing: Packing<Producer>,
    /// The fence behind all that has been sent.
    pub(super) last: Option<Arc<Fence>>,
}

impl<'a> Uploader<'a> {
    pub(super) fn new(lane: &'a Lane<'a>) -> Self {
        Self { lane, packing: Packing::new(lane.engine.staging.chunk_size()), last: None }
    }

    /// Uploads `range` of the producer's bytes to the same range of `to`.
    ///
    /// # Safety
    /// The producer stays valid until the next [`Self::flush`] returns. The job keeps `to` alive, and
    /// may write it.
    pub(super) unsafe fn add(
        &mut self,
        from: Producer,
        to: Staged,
        mut range: Range<u64>,
    ) -> Result<()> {
        let plan = match from {
            // SAFETY: the producer is valid.
            Producer::Converted(_, plan) if range == (0..to.len) => Some(unsafe { &*plan }),
            _ => None,
        };
        let cut = plan.map(|plan| |done, most| plan.output_stripes(done, most));
        while !range.is_empty() {
            range.start =
                self.packing.add(from, to, range.clone(), cut.as_ref().map(|cut| cut as _));
            if !range.is_empty() {
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Fills a chunk with what has been added and sends it, without waiting for it to arrive.
    pub(super) fn flush(&mut self) -> Result<()> {
        let (lane, used) = (self.lane, self.packing.used);
        if used == 0 {
            return Ok(());
        }
        let mut chunk = lane.engine.staging.take(Direction::Upload, used, lane.stream.key)?;
        let fill = |start: std::ptr::NonNull<u8>| {
            let part = |piece: &Piece<Producer>| {
                let out = start.as_ptr().wrapping_add(piece.at);
                match piece.of {
                    Producer::Converted(src, plan) => {
                        Part::Gather { plan, src, chunk: piece.stripes, out }
                    }
                    from => Part::Produce { from, range: piece.range.clone(), out },
                }
            };
            // SAFETY: `add`'s caller vouches for the producers, and the pieces are disjoint parts of
            // the mapping.
            unsafe { host::run(&self.packing.pieces.iter().map(part).collect::<Vec<_>>(), false) }
        };
        // SAFETY: the chunk is idle, large enough, and only written.
        unsafe { chunk.mapped(used, fill) }?;
        // SAFETY: `add`'s caller vouches for the destinations, and the chunk is unmapped again.
        let (fence, result) = unsafe { self.packing.submit(lane, &chunk, Direction::Upload) };
        self.packing.pieces.clear();
        self.packing.used = 0;
        if let Some(fence) = &fence {
            lane.stream.watch(fence, lane.ticket, chunk);
        }
        self.last = fence;
        result
    }
}

/// Downloads `reads`, and calls `drain` with each chunk's pieces and address, in order, while the next
/// chunks are on their way. `plan_of` gives the plan that will scatter a read, which chooses its pieces.
///
/// # Safety
/// The job keeps the memory of `reads` alive, and may read it.
pub(super) unsafe fn download<'a, T: Copy>(
    lane: &Lane<'_>,
    reads: &[(Staged, T)],
    plan_of: impl Fn(T) -> Option<&'a Plan>,
    mut drain: impl FnMut(&[Piece<T>], *const u8) -> Result<()>,
) -> Result<()> {
    let (staging, hardware) = (&lane.engine.staging, &lane.engine.hardware);
    let (mut index, mut start) = (0, 0);
    let mut next_packing = || {
        let mut packing = Packing::new(staging.chunk_size());
        while let Some(&(whole, of)) = reads.get(index) {
            let cut = plan_of(of).map(|plan| |done, most| plan.input_stripes(done, most));
            start = packing.add(of, whole, start..whole.len, cut.as_ref().map(|cut| cut as _));
            if start < whole.len {
                break;
            }
            (index, start) = (index + 1, 0);
        }
        (packing.used > 0).then_some(packing)
    };
    let mut flying = Flying { lane, chunks: VecDeque::new() };
    let mut waiting = next_packing();
    loop {
        while let Some(packing) = waiting.take() {
            // Waiting for a chunk while holding one could deadlock.
            let chunk = match flying.chunks.is_empty() {
                true => Some(staging.take(Direction::Download, packing.used, lane.stream.key)?),
                false => staging.try_take(Direction::Download, packing.used, lane.stream.key)?,
            };
            let Some(chunk) = chunk else {
                waiting = Some(packing);
                break;
            };
            // SAFETY: the caller's guarantee, and a chunk is handed out unmapped.
            let (fence, result) = unsafe { packing.submit(lane, &chunk, Direction::Download) };
            flying.chunks.extend(fence.map(|fence| (fence, chunk, packing)));
            result?;
            waiting = next_packing();
        }
        let Some((fence, mut chunk, packing)) = flying.chunks.pop_front() else { return Ok(()) };
        hardware.synchronize(&fence)?;
        // SAFETY: the chunk's copies have completed, and it is only read.
        unsafe { chunk.mapped(packing.used, |start| drain(&packing.pieces, start.as_ptr())) }?;
    }
}

/// Chunks that the device may be writing. After a failure they are kept until it has stopped.
struct Flying<'a, T> {
    lane: &'a Lane<'a>,
    chunks: VecDeque<(Arc<Fence>, Chunk, Packing<T>)>,
}

impl<T> Drop for Flying<'_, T> {
    fn drop(&mut self) {
        for (fence, chunk, _) in self.chunks.drain(..) {
            self.lane.stream.watch(&fence, self.lane.ticket, chunk);
        }
    }
}
