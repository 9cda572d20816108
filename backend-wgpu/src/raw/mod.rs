//! Moves bytes with Vulkan commands inside wgpu's submissions, through wgpu-hal.
//!
//! Vulkan has none of the rules that make copies awkward in wgpu: it takes any byte range, both ends
//! in one buffer, and thousands of regions with no barrier between them. Its memory can also stay
//! mapped while the device uses it. wgpu still tracks each buffer, so users' commands mix with ours.

mod block;
mod commands;

pub(crate) use block::{Block, Location, allocate};
pub(crate) use commands::{copy, publish};
use platform::{Api, alias};

type RawBuffer = <Api as wgpu::hal::Api>::Buffer;

/// Whether devices of this adapter can be driven this way.
pub(crate) fn supports(adapter: &wgpu::AdapterInfo) -> bool {
    platform::HAS_VULKAN && adapter.backend == wgpu::Backend::Vulkan
}

#[cfg(any(target_os = "linux", target_os = "android", windows))]
mod platform {
    pub(super) use wgpu::hal::api::Vulkan as Api;

    use super::RawBuffer;

    pub(super) const HAS_VULKAN: bool = true;

    /// A second handle to `buffer` that never destroys it, and drops `keep` when it goes.
    ///
    /// # Safety
    /// The handle is used only while `buffer` lives, and is never mapped.
    pub(super) unsafe fn alias(buffer: &RawBuffer, keep: impl Send + Sync + 'static) -> RawBuffer {
        // SAFETY: the caller's guarantees are the ones that these calls ask for.
        unsafe {
            RawBuffer::from_raw_externally_owned(buffer.raw_handle(), Box::new(|| drop(keep)))
        }
    }
}

/// Where wgpu is built without Vulkan, this lets the module compile. `supports` keeps callers out.
#[cfg(not(any(target_os = "linux", target_os = "android", windows)))]
mod platform {
    pub(super) use wgpu::hal::api::Noop as Api;

    use super::RawBuffer;

    pub(super) const HAS_VULKAN: bool = false;

    pub(super) unsafe fn alias(buffer: &RawBuffer, _: impl Send + Sync + 'static) -> RawBuffer {
        buffer.clone()
    }
}
