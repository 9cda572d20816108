//! A range of a buffer's memory, in the forms that cudarc takes.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use tensorferry_core::native::Extent;
use tensorferry_core::{ArrayShape, Error, Result};

use crate::CudaBackend;

/// Where an array, a range of one, or a tuple's table is.
///
/// It is a pointer argument to a kernel, and a slice to cudarc's copies and libraries. It owns nothing:
/// [`launch`](super::launch) and [`lend`](super::lend) say when and how it may be used.
#[derive(Debug, Clone)]
pub struct Span<T = u8> {
    address: u64,
    bytes: u64,
    shape: Option<ArrayShape>,
    stream: Arc<CudaStream>,
    element: PhantomData<T>,
}

impl Span {
    pub(super) fn new(extent: &Extent<'_, CudaBackend>, stream: &Arc<CudaStream>) -> Self {
        Self {
            address: extent.memory.map_or(0, |memory| memory.address() + extent.offset),
            bytes: extent.len,
            shape: extent.shape.cloned(),
            stream: stream.clone(),
            element: PhantomData,
        }
    }
}

impl<T> Span<T> {
    /// The address of the first byte; 0 where there is no memory.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    pub fn byte_size(&self) -> u64 {
        self.bytes
    }

    /// The device shape of the whole array; `None` for a table.
    pub fn shape(&self) -> Option<&ArrayShape> {
        self.shape.as_ref()
    }

    /// The same bytes as a slice of `U`, whatever the array's element type.
    ///
    /// # Errors
    /// The bytes are not aligned for `U`, or are not a whole number of them.
    pub fn cast<U: DeviceRepr>(&self) -> Result<Span<U>> {
        let (&Self { address, bytes, .. }, size) = (self, size_of::<U>() as u64);
        if size == 0
            || !bytes.is_multiple_of(size)
            || !address.is_multiple_of(align_of::<U>() as u64)
        {
            let name = std::any::type_name::<U>();
            return Err(Error::invalid(format!(
                "{bytes} bytes at {address:#x} do not start and end between values of {name}"
            )));
        }
        let (shape, stream) = (self.shape.clone(), self.stream.clone());
        Ok(Span { address, bytes, shape, stream, element: PhantomData })
    }
}

impl<T> DeviceSlice<T> for Span<T> {
    fn len(&self) -> usize {
        self.bytes as usize / size_of::<T>()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

// The stream already waits for the memory, and the use is recorded, so cudarc has nothing to track.
impl<T> DevicePtr<T> for Span<T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for Span<T> {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

// SAFETY: what is pushed is the address, which is borrowed for as long as the arguments live.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Span<T>> for LaunchArgs<'a> {
    fn arg(&mut self, span: &'b Span<T>) -> &mut Self {
        self.arg(&span.address)
    }
}
