//! Staging chunks made of wgpu's mappable buffers.
//!
//! The host is never given a pointer into one. When a device is lost, whichever thread polls it next
//! frees all its buffers, after waiting for their mappings to end: a lasting pointer would dangle,
//! or hang that thread. So the host works on a shadow, and a buffer is mapped for one `memcpy`.

use std::ops::Range;
use std::ptr::NonNull;

use tensorferry_core::backend::{Direction, HostMemory};
use tensorferry_core::{Error, Result};
use wgpu::{BufferUsages, MapMode};

use crate::context::Context;
use crate::memory::{WORD, WgpuMemory};
use crate::process::Guarded;

#[derive(Debug)]
pub(crate) struct Chunk {
    shadow: HostMemory,
    /// How many bytes of the shadow the host was last given.
    len: usize,
    /// What copies name. For uploads it is the mappable buffer itself.
    device_side: WgpuMemory,
    /// For downloads, the mappable buffer. Commands cannot read one, which they must to write part
    /// of a word, so copies land in `device_side` and are passed on.
    readback: Option<Guarded<wgpu::Buffer>>,
}

impl Chunk {
    pub(crate) fn new(context: &Context, bytes: usize, direction: Direction) -> Result<Self> {
        let buffer = |usage| context.buffer(bytes as u64, usage);
        let (buffer, readback) = match direction {
            Direction::Upload => (buffer(BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?, None),
            Direction::Download => (
                buffer(BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?,
                Some(Guarded::new(buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST)?)),
            ),
        };
        let device_side = WgpuMemory::new(buffer, None);
        Ok(Self { shadow: HostMemory::new(bytes as u64)?, len: 0, device_side, readback })
    }

    pub(crate) fn device_side(&self) -> &WgpuMemory {
        &self.device_side
    }

    /// Passes the whole words `written` of a download on to where the host reads them.
    pub(super) fn pass_on(&self, encoder: &mut wgpu::CommandEncoder, written: Range<u64>) {
        if let Some(readback) = &self.readback {
            let (at, len) = (written.start, written.end - written.start);
            encoder.copy_buffer_to_buffer(&self.device_side.buffer, at, readback, at, len);
        }
    }

    pub(crate) fn map(&mut self, context: &Context, len: usize) -> Result<NonNull<u8>> {
        self.len = len.min(self.shadow.size());
        if let Some(readback) = &self.readback {
            self.exchange(context, readback, MapMode::Read)?;
        }
        Ok(self.shadow.as_ptr())
    }

    pub(crate) fn unmap(&mut self, context: &Context) -> Result<()> {
        match self.readback {
            Some(_) => Ok(()),
            None => self.exchange(context, &self.device_side.buffer, MapMode::Write),
        }
    }

    /// Copies between the shadow and `buffer`.
    fn exchange(&self, context: &Context, buffer: &wgpu::Buffer, mode: MapMode) -> Result<()> {
        let size = Some((self.len as u64).next_multiple_of(WORD));
        // A view from `wgpu` itself would make the user's `Device::destroy` panic meanwhile.
        // SAFETY: the buffer is ours alone, and is unmapped again below, as `wgpu` believes it is.
        let buffer = unsafe { buffer.as_core() };
        let buffer = buffer.ok_or_else(|| Error::driver("wgpu map", "the buffer is not native"))?;
        let copy = || {
            let after = context.checked("map", 0, || Ok(buffer.map_async(mode, 0, size, None)))?;
            while !context.wait(after, None)? {}
            let view = buffer.get_mapped_range(0, size);
            let view = view.map_err(|error| Error::driver("wgpu map", error))?;
            let (mapped, shadow) = (view.ptr().as_ptr(), self.shadow.as_ptr().as_ptr());
            let (src, dst) =
                if mode == MapMode::Read { (mapped, shadow) } else { (shadow, mapped) };
            // SAFETY: both hold `len` bytes, the view keeps the buffer mapped, and the host has no
            // use of the shadow between an unmap and the end of the next map.
            unsafe { HostMemory::copy(src, dst, self.len) };
            Ok(())
        };
        let result = copy();
        buffer.unmap();
        context.check_alive().and(result)
    }
}
