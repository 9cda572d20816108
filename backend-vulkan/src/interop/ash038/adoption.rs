//! Opens a backend on the user's own device and queues.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ash::vk::{self, QueueFlags};
use tensorferry_core::{Error, Result};

use crate::VulkanBackend;
use crate::context::{Context, Origin, Queues};
use crate::physical::Physical;
use crate::process::{self, Owner};
use crate::queue::SharedQueue;

/// Describes your own Vulkan device, to [`open`](Self::open) a backend on it.
///
/// Vulkan lets one thread at a time use a queue, so each comes in a mutex. We hold that for one
/// submission. Hold it for your own Vulkan calls on the queue, and for no call of ours.
///
/// ```no_run
/// # use std::sync::{Arc, Mutex};
/// # use tensorferry_core::{Device, Result};
/// # use tensorferry_vulkan::interop::ash038::{Adoption, ash::{self, vk}};
/// struct Gpu {
///     instance: ash::Instance,
///     physical: vk::PhysicalDevice,
///     device: ash::Device,
///     family: u32,
///     queue: Arc<Mutex<vk::Queue>>,
/// }
///
/// fn adopt(gpu: &Arc<Gpu>) -> Result<Device> {
///     let queue = gpu.queue.clone();
///     let adoption = Adoption::new(&gpu.instance, gpu.physical, &gpu.device, gpu.family, queue);
///     // SAFETY: `Gpu` has Vulkan 1.2 with timeline semaphores, and is destroyed only when dropped.
///     Device::new(unsafe { adoption.open(gpu.clone()) }?)
/// }
/// ```
#[must_use]
pub struct Adoption {
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    device: ash::Device,
    compute: (u32, SharedQueue),
    upload: Option<(u32, SharedQueue)>,
    download: Option<(u32, SharedQueue)>,
    addresses: bool,
    host_import: bool,
}

impl Adoption {
    /// Runs everything on `queue`, whose `family` must be able to compute.
    pub fn new(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
        family: u32,
        queue: Arc<Mutex<vk::Queue>>,
    ) -> Self {
        Self {
            instance: instance.clone(),
            physical,
            device: device.clone(),
            compute: (family, queue),
            upload: None,
            download: None,
            addresses: false,
            host_import: false,
        }
    }

    /// Runs uploads on a queue of their own, so that they overlap your kernels.
    pub fn upload_queue(mut self, family: u32, queue: Arc<Mutex<vk::Queue>>) -> Self {
        self.upload = Some((family, queue));
        self
    }

    /// Runs downloads on a queue of their own, which may be the one for uploads.
    pub fn download_queue(mut self, family: u32, queue: Arc<Mutex<vk::Queue>>) -> Self {
        self.download = Some((family, queue));
        self
    }

    /// Says whether `bufferDeviceAddress` is enabled. Without it tuples have no tables.
    pub fn device_addresses(mut self, enabled: bool) -> Self {
        self.addresses = enabled;
        self
    }

    /// Says whether `VK_EXT_external_memory_host` is enabled. Without it, memory given to
    /// `Device::pin` is staged.
    pub fn host_import(mut self, enabled: bool) -> Self {
        self.host_import = enabled;
        self
    }

    /// Opens the backend, for `Device::new`. Its name is `vulkan-adopted:N`.
    ///
    /// `owner` is dropped, on any thread, once all that we made on the device has been destroyed.
    /// That can be after the last `Device` is dropped, and does not happen if the process exits first.
    ///
    /// # Safety
    /// The handles belong together, each queue is of its stated family and has this one mutex, and
    /// all stay valid until `owner` is dropped. The instance was made for Vulkan 1.2 or later. The
    /// device has `timelineSemaphore` enabled, and all that this description says is.
    pub unsafe fn open(self, owner: impl Any + Send + Sync) -> Result<VulkanBackend> {
        static ADOPTED: AtomicUsize = AtomicUsize::new(0);
        let origin = Origin::Adopted { _owner: Owner::new(owner) };
        let _pass = process::unforked()?;
        // SAFETY: the caller vouches for the handles and the version.
        let mut physical = unsafe { Physical::query(&self.instance, self.physical) }
            .map_err(Error::unsupported)?;
        let lacks = |what| Err(Error::invalid(format!("{} has no {what}", physical.name)));
        if self.addresses && !physical.addresses {
            return lacks("bufferDeviceAddress");
        }
        if self.host_import && physical.import_alignment.is_none() {
            return lacks("VK_EXT_external_memory_host");
        }
        physical.addresses = self.addresses;
        physical.import_alignment = physical.import_alignment.filter(|_| self.host_import);

        check_family(&physical, self.compute.0, QueueFlags::COMPUTE, "run kernels")?;
        let mut queues = Queues { all: vec![self.compute], roles: [0; 4] };
        for (role, queue) in [(1, self.upload), (2, self.download)] {
            let Some(queue) = queue else { continue };
            let copies = QueueFlags::TRANSFER | QueueFlags::COMPUTE | QueueFlags::GRAPHICS;
            check_family(&physical, queue.0, copies, "copy")?;
            queues.roles[role] = queues.all.len();
            queues.all.push(queue);
        }
        let id = format!("vulkan-adopted:{}", ADOPTED.fetch_add(1, Relaxed));
        let context = Context::new(id, self.instance, physical, self.device, queues, origin)?;
        Ok(VulkanBackend { context })
    }
}

fn check_family(physical: &Physical, index: u32, any_of: QueueFlags, job: &str) -> Result<()> {
    let name = &physical.name;
    match physical.families.get(index as usize) {
        Some(family) if family.flags.intersects(any_of) => Ok(()),
        Some(_) => Err(Error::invalid(format!("queue family {index} of {name} cannot {job}"))),
        None => Err(Error::invalid(format!("{name} has no queue family {index}"))),
    }
}

impl fmt::Debug for Adoption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adoption").field("device", &self.device.handle()).finish_non_exhaustive()
    }
}
