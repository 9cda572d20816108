//! A mapping shows what copies wrote, and copies see what was written to a mapping.

use tensorferry_core::backend::{Backend, Direction, Place, StreamKind};

use super::rig::{Rig, op};
use crate::bytes::expect_bytes;
use crate::verdict::{Step, on_threads};

super::cases![
    B3 upload_chunks_are_reused,
    B3 download_chunks_are_reused,
    B3 chunks_are_mapped_together_and_used_on_other_threads,
    B3 one_upload_chunk_feeds_several_streams,
];

const SIZE: usize = 64 << 10;
const LENGTHS: [usize; 6] = [SIZE, SIZE, 1, 4099, 256, SIZE];

fn upload_chunks_are_reused<B: Backend>(rig: &Rig<B>) -> Step {
    let mut chunk = rig.chunk(Direction::Upload, SIZE)?;
    let memory = rig.memory_with(&rig.pattern(1, SIZE))?;
    for (round, len) in LENGTHS.into_iter().enumerate() {
        let bytes = rig.pattern(round, len);
        rig.write_chunk(&mut chunk, &bytes)?;
        rig.copy_now(op(Place::Staging(&*chunk, 0), Place::Memory(&*memory, 0), len))?;
        let cause = "`unmap_staging` does not flush all that the host wrote";
        rig.expect(&format!("use {round} of an upload chunk"), &memory, &bytes, cause)?;
    }
    Ok(())
}

fn download_chunks_are_reused<B: Backend>(rig: &Rig<B>) -> Step {
    let mut chunk = rig.chunk(Direction::Download, SIZE)?;
    for (round, len) in LENGTHS.into_iter().enumerate() {
        let bytes = rig.pattern(round, len);
        let memory = rig.memory_with(&bytes)?;
        rig.copy_now(op(Place::Memory(&*memory, 0), Place::Staging(&*chunk, 0), len))?;
        let cause = "`map_staging` shows stale bytes: the host's cache is not invalidated";
        let what = format!("use {round} of a download chunk");
        expect_bytes(&what, &bytes, &rig.read_chunk(&mut chunk, len)?, cause)?;
    }
    Ok(())
}

fn chunks_are_mapped_together_and_used_on_other_threads<B: Backend>(rig: &Rig<B>) -> Step {
    const CAUSE: &str = "chunks share memory, or a mapping holds only on the thread that made it";
    let memory = rig.memory_with(&rig.pattern(1, 3 * SIZE))?;
    for direction in [Direction::Upload, Direction::Download] {
        let mut chunks = (0..3).map(|_| rig.chunk(direction, SIZE)).collect::<Step<Vec<_>>>()?;
        let part = |index| Place::Memory(&*memory, (index * SIZE) as u64);
        let mut starts = Vec::new();
        for (index, chunk) in chunks.iter_mut().enumerate() {
            if direction == Direction::Download {
                rig.copy_now(op(part(index), Place::Staging(&**chunk, 0), SIZE))?;
            }
            // SAFETY: the chunk is idle, unmapped and of this size.
            let start = unsafe { rig.backend.map_staging(chunk, SIZE) }?;
            starts.push(start.as_ptr().expose_provenance());
        }
        on_threads(3, |index| {
            let bytes = rig.pattern(2 * index, SIZE);
            let start = std::ptr::with_exposed_provenance_mut::<u8>(starts[index]);
            if direction == Direction::Upload {
                // SAFETY: the chunk is mapped, and this thread alone uses it.
                unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), SIZE) };
                return Ok(());
            }
            // SAFETY: as above.
            let found = unsafe { std::slice::from_raw_parts(start, SIZE) };
            expect_bytes(&format!("chunk {index} of 3"), &bytes, found, CAUSE)
        })?;
        for (index, chunk) in chunks.iter_mut().enumerate() {
            // SAFETY: the threads that used the mapping have ended.
            unsafe { rig.backend.unmap_staging(chunk) }?;
            if direction == Direction::Upload {
                rig.copy_now(op(Place::Staging(&**chunk, 0), part(index), SIZE))?;
            }
        }
    }
    Ok(())
}

fn one_upload_chunk_feeds_several_streams<B: Backend>(rig: &Rig<B>) -> Step {
    let bytes = rig.pattern(0, SIZE);
    let chunk = rig.upload_chunk(&bytes)?;
    on_threads(2, |_| {
        let mut stream = rig.stream(StreamKind::Upload)?;
        for _ in 0..2 {
            let memory = rig.memory_with(&rig.pattern(1, SIZE))?;
            let copy = op(Place::Staging(&*chunk, 0), Place::Memory(&*memory, 0), SIZE);
            rig.copy(&mut stream, &[copy])?;
            rig.finish(&mut stream)?;
            let cause = "a chunk is recycled or mapped again after its first copy";
            rig.expect("an upload from a shared chunk", &memory, &bytes, cause)?;
        }
        Ok(())
    })
}
