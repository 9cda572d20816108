//! The Vulkan objects behind a device.

use std::fmt;
use std::sync::{Arc, Mutex};

use ash::vk;
use tensorferry_core::backend::StreamKind;
use tensorferry_core::{Device, Error, Result};

use crate::VulkanBackend;
use crate::context::Context;
use crate::queue::Queue;

/// The Vulkan objects behind a device, which stay valid while this lives.
///
/// Destroy what you make from them before you drop it.
#[derive(Clone)]
pub struct Handles(Arc<Context>);

impl Handles {
    /// The objects behind `backend`.
    pub fn new(backend: &VulkanBackend) -> Self {
        Self(backend.context.clone())
    }

    /// The objects behind `device`, if it is a Vulkan device.
    pub fn of(device: &Device) -> Result<Self> {
        context_of(device).cloned().map(Self)
    }

    /// The instance.
    pub fn instance(&self) -> &ash::Instance {
        &self.0.instance
    }

    /// The physical device.
    pub fn physical_device(&self) -> vk::PhysicalDevice {
        self.0.physical.handle
    }

    /// The logical device.
    ///
    /// One that we opened has Vulkan 1.2 and `timelineSemaphore`. Where offered, it also has
    /// `bufferDeviceAddress`, `scalarBlockLayout`, the 8-, 16- and 64-bit shader types, and 8- and
    /// 16-bit storage buffer access.
    pub fn device(&self) -> &ash::Device {
        &self.0.device
    }

    /// The queue that runs kernels. Hold the lock for one Vulkan call, and for no call of ours.
    pub fn queue(&self) -> &Arc<Mutex<vk::Queue>> {
        &self.compute().handle
    }

    /// The family of [`queue`](Self::queue).
    pub fn queue_family(&self) -> u32 {
        self.compute().family
    }

    /// The families of all queues in use. If there are several, our buffers are shared among them
    /// with `VK_SHARING_MODE_CONCURRENT`, and so must a buffer be that you have adopted.
    pub fn queue_families(&self) -> &[u32] {
        &self.0.families
    }

    fn compute(&self) -> &Queue {
        &self.0.queues[self.0.queue_for(StreamKind::Compute)]
    }
}

pub(super) fn context_of(device: &Device) -> Result<&Arc<Context>> {
    let backend = device.backend::<VulkanBackend>();
    backend.map(|it| &it.context).ok_or_else(|| Error::mismatch("a Vulkan device", device.id()))
}

impl fmt::Debug for Handles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handles").field(&self.0.id).finish()
    }
}
