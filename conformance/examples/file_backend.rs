//! A whole backend: a device whose memory is files on disk. Running it runs the conformance suite.
//!
//! Every call blocks, so a stream needs no queue and an event is complete as soon as it exists.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::process::ExitCode;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Mutex, PoisonError};

use tensorferry_conformance::{Suite, Target};
use tensorferry_core::backend::{
    Backend, CopyOp, DeviceInfo, DeviceKind, Direction, HostMemory, Place, StreamKind,
};
use tensorferry_core::shape::MemorySpace;
use tensorferry_core::{Error, Result};

struct FileBackend {
    id: String,
}

impl FileBackend {
    fn new(ordinal: usize) -> Result<Self> {
        Ok(Self { id: format!("file:{ordinal}") })
    }
}

/// One allocation: a file with no name, which goes when it is closed. The lock guards its cursor.
struct FileMemory(Mutex<File>);

impl FileMemory {
    fn at(&self, offset: u64, io: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| io(&mut file))
            .map_err(|error| Error::driver("a copy to or from a file", error))
    }

    /// Goes through a small buffer, so that a copy of any size takes little memory.
    fn copy_to(&self, from: u64, other: &Self, to: u64, len: u64) -> Result<()> {
        const STEP: u64 = 1 << 20;
        let mut buffer = vec![0; len.min(STEP) as usize];
        for done in (0..len).step_by(STEP as usize) {
            let part = &mut buffer[..(len - done).min(STEP) as usize];
            self.at(from + done, |file| file.read_exact(part))?;
            other.at(to + done, |file| file.write_all(part))?;
        }
        Ok(())
    }
}

// SAFETY: staging pointers are those of live `HostMemory`, a copy touches only the bytes that it
// names, and all work has ended before its event is made.
unsafe impl Backend for FileBackend {
    type Memory = FileMemory;
    type Staging = HostMemory;
    type Stream = ();
    type Event = ();

    fn describe(&self) -> DeviceInfo {
        DeviceInfo::new(&self.id, DeviceKind::Other)
            .with_description("temporary files")
            .with_largest_allocation(1 << 40)
    }

    fn allocate(&self, bytes: u64, _: MemorySpace) -> Result<FileMemory> {
        let file = tempfile::tempfile().and_then(|file| file.set_len(bytes).map(|()| file));
        file.map(|file| FileMemory(Mutex::new(file))).map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => Error::out_of_memory(&self.id, bytes),
            _ => Error::driver("creating a temporary file", error),
        })
    }

    fn allocate_staging(&self, bytes: usize, _: Direction) -> Result<HostMemory> {
        HostMemory::new(bytes as u64)
    }

    unsafe fn map_staging(&self, staging: &mut HostMemory, _: usize) -> Result<NonNull<u8>> {
        Ok(staging.as_ptr())
    }

    fn create_stream(&self, _: StreamKind) -> Result<()> {
        Ok(())
    }

    unsafe fn copy(&self, _: &mut (), batch: &[CopyOp<'_, FileMemory, HostMemory>]) -> Result<()> {
        batch.iter().try_for_each(|&CopyOp { src, dst, len }| match (src, dst) {
            (Place::Staging(chunk, from), Place::Memory(memory, to)) => {
                let start = chunk.as_ptr().as_ptr().wrapping_add(from as usize);
                // SAFETY: the caller guarantees that these bytes exist, and that nothing writes them.
                let bytes = unsafe { slice::from_raw_parts(start, len as usize) };
                memory.at(to, |file| file.write_all(bytes))
            }
            (Place::Memory(memory, from), Place::Staging(chunk, to)) => {
                let start = chunk.as_ptr().as_ptr().wrapping_add(to as usize);
                // SAFETY: the caller guarantees that these bytes exist, and that nothing uses them.
                let bytes = unsafe { slice::from_raw_parts_mut(start, len as usize) };
                memory.at(from, |file| file.read_exact(bytes))
            }
            (Place::Memory(src, from), Place::Memory(dst, to)) => src.copy_to(from, dst, to, len),
            (Place::Staging(..), Place::Staging(..)) => {
                Err(Error::invalid("a copy from staging to staging"))
            }
        })
    }

    fn record(&self, _: &mut ()) -> Result<()> {
        Ok(())
    }

    unsafe fn wait(&self, _: &mut (), _: &()) -> Result<()> {
        Ok(())
    }

    fn poll(&self, _: &()) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&self, _: &()) -> Result<()> {
        Ok(())
    }
}

fn main() -> ExitCode {
    let target = Target::new("file", FileBackend::new);
    // On Unix, the parts of a file that were never written take no room.
    Suite::new().with_target(if cfg!(unix) { target.with_sparse_memory() } else { target }).main()
}
