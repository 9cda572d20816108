//! Memory of the CPU device.

use std::ptr::NonNull;

use tensorferry_core::Result;
use tensorferry_core::backend::HostMemory;

/// An allocation of the CPU device, or a user's memory that it has been told of.
#[derive(Debug)]
pub struct CpuMemory {
    start: NonNull<u8>,
    _owned: Option<HostMemory>,
}

// SAFETY: it points to plain bytes, which it never touches itself.
unsafe impl Send for CpuMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for CpuMemory {}

impl CpuMemory {
    pub(crate) fn new(bytes: u64) -> Result<Self> {
        let memory = HostMemory::new(bytes)?;
        Ok(Self { start: memory.as_ptr(), _owned: Some(memory) })
    }

    pub(crate) fn borrowed(start: NonNull<u8>) -> Self {
        Self { start, _owned: None }
    }

    /// The first byte.
    pub(crate) fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }
}
