//! The CPU as a device.

use std::ptr::NonNull;

use tensorferry_core::backend::{
    Backend, CopyOp, DeviceInfo, DeviceKind, Direction, Place, StreamKind,
};
use tensorferry_core::{Error, MemorySpace, Result};

use crate::memory::CpuMemory;
use crate::stream::{Copy, CpuEvent, CpuStream};

/// How many CPU devices can be opened. They differ only in having their own streams and pools.
const COUNT: usize = 64;

/// Lists `cpu:0`, which stands for the machine. `cpu:1` to `cpu:63` can be opened as well.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(vec![CpuBackend::new(0)?.describe()])
}

/// The host's memory and threads, as a device.
#[derive(Debug)]
pub struct CpuBackend {
    ordinal: usize,
}

impl CpuBackend {
    /// Opens `cpu:ordinal`, for an ordinal below 64.
    pub fn new(ordinal: usize) -> Result<Self> {
        if ordinal >= COUNT {
            return Err(Error::unavailable(
                format_args!("cpu:{ordinal}"),
                format_args!("the last CPU device is cpu:{}", COUNT - 1),
            ));
        }
        Ok(Self { ordinal })
    }
}

// SAFETY: memory is the host's own, and a stream counts a command as done, under a lock, only after
// it has run.
unsafe impl Backend for CpuBackend {
    type Memory = CpuMemory;
    type Staging = CpuMemory;
    type Stream = CpuStream;
    type Event = CpuEvent;

    fn describe(&self) -> DeviceInfo {
        DeviceInfo::new(format!("cpu:{}", self.ordinal), DeviceKind::Host)
            .with_description(format!("host memory ({})", std::env::consts::ARCH))
            .with_alignment(64)
            .with_memory_space(MemorySpace::PINNED_HOST)
            .with_addresses()
            .with_nonblocking_streams()
    }

    fn allocate(&self, bytes: u64, _: MemorySpace) -> Result<CpuMemory> {
        CpuMemory::new(bytes)
    }

    fn allocate_staging(&self, bytes: usize, _: Direction) -> Result<CpuMemory> {
        CpuMemory::new(bytes as u64)
    }

    unsafe fn map_staging(&self, staging: &mut CpuMemory, _: usize) -> Result<NonNull<u8>> {
        Ok(staging.as_ptr())
    }

    fn create_stream(&self, _: StreamKind) -> Result<CpuStream> {
        Ok(CpuStream::default())
    }

    unsafe fn copy(
        &self,
        stream: &mut CpuStream,
        batch: &[CopyOp<'_, CpuMemory, CpuMemory>],
    ) -> Result<()> {
        let address = |(Place::Memory(memory, offset) | Place::Staging(memory, offset)): Place<
            '_,
            CpuMemory,
            CpuMemory,
        >| { memory.as_ptr().as_ptr().wrapping_add(offset as usize) };
        let copies = batch.iter().map(|copy| Copy {
            src: address(copy.src),
            dst: address(copy.dst),
            len: copy.len as usize,
        });
        // SAFETY: the caller keeps the ranges in bounds, alive and free of races.
        unsafe { stream.copy(copies.collect()) }
    }

    fn record(&self, stream: &mut CpuStream) -> Result<CpuEvent> {
        Ok(stream.record())
    }

    unsafe fn wait(&self, stream: &mut CpuStream, event: &CpuEvent) -> Result<()> {
        stream.wait(event)
    }

    fn poll(&self, event: &CpuEvent) -> Result<bool> {
        Ok(event.is_complete())
    }

    fn synchronize(&self, event: &CpuEvent) -> Result<()> {
        event.wait();
        Ok(())
    }

    fn host_pointer(&self, memory: &CpuMemory, _: Direction) -> Option<NonNull<u8>> {
        Some(memory.as_ptr())
    }

    fn address(&self, memory: &CpuMemory) -> Option<u64> {
        Some(memory.as_ptr().as_ptr().expose_provenance() as u64)
    }

    unsafe fn register_host(&self, start: NonNull<u8>, _: usize) -> Result<Option<CpuMemory>> {
        Ok(Some(CpuMemory::borrowed(start)))
    }
}
