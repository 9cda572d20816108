//! Opens devices under validation, and makes trials that skip visibly without one.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use tensorferry_conformance::RunOptions;
use tensorferry_conformance::interop::libtest_mimic08::libtest_mimic::{Completion, Trial};
use tensorferry_core::{Device, DeviceOptions, Result};
use tensorferry_vulkan::interop::ash038::ash::{self, vk};
use tensorferry_vulkan::interop::ash038::{Adoption, Handles};
use tensorferry_vulkan::{ValidationLog, VulkanBackend};

pub(crate) type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The log of every device opened so far, since a leak is reported only as its device goes.
static LOGS: Mutex<Vec<ValidationLog>> = Mutex::new(Vec::new());

/// Why devices cannot be validated here, if they cannot.
pub(crate) fn no_validation() -> Option<String> {
    static REASON: OnceLock<Option<String>> = OnceLock::new();
    let probe = || VulkanBackend::builder(0).validation(true).open().err().map(|e| e.to_string());
    REASON.get_or_init(probe).clone()
}

/// Without the layer this opens a plain device, unless the environment insists on validation.
pub(crate) fn open(ordinal: usize) -> Result<VulkanBackend> {
    let backend = match no_validation() {
        None => VulkanBackend::builder(ordinal).validation(true).open()?,
        Some(_) => VulkanBackend::new(ordinal)?,
    };
    LOGS.lock().unwrap().extend(backend.validation_log());
    Ok(backend)
}

/// Whether the layer is one that may stall for ten seconds, and report its own bug, when the host
/// signals a semaphore while another thread waits (Vulkan-ValidationLayers pull request 8519).
pub(crate) fn layer_fails_on_host_signals() -> bool {
    let is_old = |layer: &vk::LayerProperties| {
        layer.layer_name_as_c_str() == Ok(c"VK_LAYER_KHRONOS_validation")
            && layer.spec_version < vk::make_api_version(0, 1, 3, 296)
    };
    // SAFETY: the library has already loaded the loader, and the query has no preconditions.
    no_validation().is_none()
        && unsafe { ash::Entry::load().unwrap().enumerate_instance_layer_properties() }
            .is_ok_and(|layers| layers.iter().any(is_old))
}

/// Like `open`, but without a layer that cannot follow signals from the host.
pub(crate) fn open_for_host_signals(ordinal: usize) -> Result<VulkanBackend> {
    if layer_fails_on_host_signals() {
        return VulkanBackend::builder(ordinal).validation(false).open();
    }
    open(ordinal)
}

/// Adopts a device with its one queue given three times. Streams then wait for each other through
/// semaphores, as they do on a card with several queues.
pub(crate) fn with_three_timelines(backend: VulkanBackend) -> Result<VulkanBackend> {
    let handles = Handles::new(&backend);
    let (family, queue) = (handles.queue_family(), handles.queue());
    let adoption = adoption(&handles, family)
        .upload_queue(family, queue.clone())
        .download_queue(family, queue.clone());
    // SAFETY: the handles are those of one of our own devices, which they keep alive.
    unsafe { adoption.open(handles) }
}

pub(crate) fn adoption(of: &Handles, family: u32) -> Adoption {
    Adoption::new(of.instance(), of.physical_device(), of.device(), family, of.queue().clone())
}

/// A device whose transfers are real submissions, even on unified memory.
pub(crate) fn staged(backend: VulkanBackend) -> Result<Device> {
    Device::with_options(backend, DeviceOptions::new().force_staging(true))
}

pub(crate) fn messages() -> Vec<String> {
    LOGS.lock().unwrap().iter().flat_map(ValidationLog::take).collect()
}

/// Waits until the library has dropped its clones of `owner`, which it does on its own threads.
pub(crate) fn await_release<T>(owner: &Arc<T>) {
    let start = Instant::now();
    while Arc::strong_count(owner) > 1 {
        assert!(start.elapsed() < Duration::from_secs(60), "the owner was never dropped");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A test that needs a device.
pub(crate) fn trial(name: &str, test: fn() -> Outcome) -> Trial {
    trial_unless(name, || None, test)
}

/// A test that needs a device, and is also skipped if `obstacle` gives a reason.
pub(crate) fn trial_unless(
    name: &str,
    obstacle: fn() -> Option<String>,
    test: fn() -> Outcome,
) -> Trial {
    let skip = move || match tensorferry_vulkan::devices() {
        Ok(_) => obstacle(),
        Err(_) if RunOptions::from_env().is_ok_and(|options| options.requires("vulkan:0")) => None,
        Err(error) => Some(error.to_string()),
    };
    // nextest takes any process that exits with 0 for a pass, so it must learn of skips from the list.
    let listed_as_ignored = std::env::var_os("NEXTEST").is_some() && skip().is_some();
    Trial::ignorable_test(name, move || {
        if let Some(reason) = skip() {
            return Ok(Completion::Ignored { reason: Some(reason) });
        }
        test()?;
        match messages().as_slice() {
            [] => Ok(Completion::Completed),
            messages => Err(messages.join("\n").into()),
        }
    })
    .with_ignored_flag(listed_as_ignored)
}
