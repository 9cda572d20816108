//! Devices, kernels, buffers and events in the types of wgpu 31.
//!
//! | To | Call |
//! |---|---|
//! | Use your own device | [`from_device`], or [`builder`] for options |
//! | Reach the device behind `wgpu:N` | [`device_and_queue`] |
//! | Run a shader on buffers | [`launch`] |
//! | Wrap your buffer | [`adopt_memory`] |
//! | Borrow ours | [`lend`] |
//! | Order our work after yours | [`record_event`] |
//! | Order your work after ours | [`export_event`] |
//!
//! Each fails if the [`Device`] has another backend. `wgpu:N` stays on this version of wgpu: a
//! later one will be a backend with another name.

mod kernel;
mod memory;

pub use kernel::{Scope, launch};
pub use memory::{Lent, Span, adopt_memory, lend};
use tensorferry_core::{Device, Error, Event, Result, native};
pub use wgpu;

use crate::builder::Source;
use crate::stream::WgpuEvent;
use crate::{WgpuBackend, WgpuBuilder};

/// Opens a backend on your device and its queue, for [`Device::new`]. Its name is `wgpu-adopted:N`.
///
/// The device's error handler and its device-lost callback are left alone, and its limits apply. It
/// is polled from this library's threads, so the callbacks of `map_async` and
/// `on_submitted_work_done` may run there: they must not wait for a transfer.
pub fn from_device(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<WgpuBackend> {
    builder(device, queue).open()
}

/// Like [`from_device`], with options.
pub fn builder(device: &wgpu::Device, queue: &wgpu::Queue) -> WgpuBuilder {
    WgpuBuilder::new(Source::Adopted(device.clone(), queue.clone()))
}

/// The wgpu device and queue behind `device`, for making pipelines and other resources.
pub fn device_and_queue(device: &Device) -> Result<(&wgpu::Device, &wgpu::Queue)> {
    let context = &backend(device)?.context;
    Ok((&context.device, &context.queue))
}

/// An event for all that has been submitted to the device's queue so far, the writes of
/// `Queue::write_buffer` included.
pub fn record_event(device: &Device) -> Result<Event> {
    let event = WgpuEvent::record(&backend(device)?.context)?;
    // SAFETY: the work is in this device's queue already.
    unsafe { native::adopt_event::<WgpuBackend>(device, event) }
}

/// Blocks until the work behind `event` is in the device's queue, so that whatever is submitted
/// afterwards runs after it. Returns a submission that completes no sooner, for `Device::poll`.
///
/// The event of another device is waited for on the host. A failure that is already known is
/// returned.
pub fn export_event(device: &Device, event: &Event) -> Result<wgpu::SubmissionIndex> {
    let context = &backend(device)?.context;
    native::with_events::<WgpuBackend, _>(device, event, |_| ())?;
    context.submit([])
}

fn backend(device: &Device) -> Result<&WgpuBackend> {
    device.backend().ok_or_else(|| Error::mismatch("a wgpu device", device.id()))
}
