//! The limit of any other device: one raw copy through `Backend`, with none of the library around it.

use anyhow::{Context, Result};
use tensorferry::backend::{Backend, CopyOp, Direction, Place};
use tensorferry::{MemorySpace, StreamKind};
use tensorferry_conformance::Target;

use super::timing::Contender;
use super::workload::fill_with_noise;
use crate::backends::{self, Task};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Upload,
    Download,
    Within,
}

/// Copies `bytes` on a second instance of the backend of the device `id`.
pub(super) fn contender(id: &str, way: Way, bytes: u64) -> Result<Contender<'static>> {
    struct Prepare(usize, Way, u64);

    impl Task for Prepare {
        type Output = Result<Contender<'static>>;

        fn run<B: Backend>(
            self,
            open: fn(usize) -> tensorferry::Result<B>,
            _: fn(Target<B>) -> Target<B>,
        ) -> Self::Output {
            let Self(ordinal, way, bytes) = self;
            prepare(open(ordinal)?, way, bytes)
        }
    }

    let (backend, ordinal) = backends::split_id(id)?;
    backends::dispatch(backend, Prepare(ordinal, way, bytes))?
}

fn prepare<B: Backend>(backend: B, way: Way, bytes: u64) -> Result<Contender<'static>> {
    let (name, kind) = match way {
        Way::Upload => ("pinned DMA", StreamKind::Upload),
        Way::Download => ("pinned DMA", StreamKind::Download),
        Way::Within => ("device copy", StreamKind::Peer),
    };
    let mut stream = backend.create_stream(kind)?;
    // Many leaves can have more bytes than one allocation holds.
    let most = (backend.describe().largest_allocation() / 256 * 256).max(256);
    let mut pieces = Vec::new();
    for start in (0..bytes.div_ceil(most)).map(|piece| piece * most) {
        let len = most.min(bytes - start);
        let device = || backend.allocate(len, MemorySpace::DEVICE).map(End::Memory);
        let host = |direction| End::on_host(&backend, len, direction);
        // Every source gets real data: untouched pages would all be one page of zeros.
        let upload = [Piece { from: host(Direction::Upload)?, to: device()?, len }];
        transfer(&backend, &mut stream, &batch(&upload))?;
        let [upload] = upload;
        pieces.push(match way {
            Way::Upload => upload,
            Way::Download => Piece { from: upload.to, to: host(Direction::Download)?, len },
            Way::Within => Piece { from: upload.to, to: device()?, len },
        });
    }
    Ok(Contender::with_setup(name, move |turn| {
        let batch = batch(&pieces);
        turn.time(|| transfer(&backend, &mut stream, &batch))
    }))
}

enum End<B: Backend> {
    Memory(B::Memory),
    Staging(B::Staging),
}

impl<B: Backend> End<B> {
    /// Pinned memory, or staging on a backend that has none. An upload's is filled with data.
    fn on_host(backend: &B, len: u64, direction: Direction) -> Result<Self> {
        let size = usize::try_from(len)?;
        let fill = |start: std::ptr::NonNull<u8>| {
            // SAFETY: both callers pass `size` initialised bytes that nothing else is using.
            fill_with_noise(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), size) }, 0);
        };
        if backend.describe().memory_spaces().contains(&MemorySpace::PINNED_HOST) {
            let memory = backend.allocate(len, MemorySpace::PINNED_HOST)?;
            let start = backend.host_pointer(&memory, Direction::Upload);
            fill(start.context("the backend's pinned memory has no host pointer")?);
            return Ok(Self::Memory(memory));
        }
        let mut staging = backend.allocate_staging(size.next_multiple_of(256), direction)?;
        if direction == Direction::Upload {
            // SAFETY: the chunk is new, has `size` bytes or more, and is only written.
            fill(unsafe { backend.map_staging(&mut staging, size) }?);
            // SAFETY: it has just been mapped, and the pointer is gone.
            unsafe { backend.unmap_staging(&mut staging) }?;
        }
        Ok(Self::Staging(staging))
    }

    fn place(&self) -> Place<'_, B::Memory, B::Staging> {
        match self {
            Self::Memory(memory) => Place::Memory(memory, 0),
            Self::Staging(staging) => Place::Staging(staging, 0),
        }
    }
}

/// Two allocations of at least `len` bytes, which no other piece has.
struct Piece<B: Backend> {
    from: End<B>,
    to: End<B>,
    len: u64,
}

/// The copies of some pieces, which it borrows.
struct Batch<'a, B: Backend>(Vec<CopyOp<'a, B::Memory, B::Staging>>);

fn batch<'a, B: Backend>(pieces: &'a [Piece<B>]) -> Batch<'a, B> {
    let copy = |it: &'a Piece<B>| CopyOp { src: it.from.place(), dst: it.to.place(), len: it.len };
    Batch(pieces.iter().map(copy).collect())
}

/// Submits `batch`, and waits for it.
fn transfer<B: Backend>(backend: &B, stream: &mut B::Stream, batch: &Batch<'_, B>) -> Result<()> {
    // SAFETY: pieces are in bounds and disjoint, staging is unmapped and used in its direction, and
    // all earlier work has been waited for. So is this work, even if only part of it was enqueued.
    let enqueued = unsafe { backend.copy(stream, &batch.0) };
    // Without an event the pieces would be freed under the copy, so recording gets a second try.
    let event = backend.record(stream).or_else(|_| backend.record(stream))?;
    let ended = backend.synchronize(&event);
    Ok(enqueued.and(ended)?)
}
