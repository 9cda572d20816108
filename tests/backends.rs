//! Copies and random programs between every two backends.
//!
//! Each backend's own crate runs the cases for one device, and for two of its own.

use std::process::ExitCode;
use std::sync::{LazyLock, Mutex};

use tensorferry::Result;
use tensorferry::cpu::CpuBackend;
use tensorferry::cuda::CudaBackend;
use tensorferry::sim::SimBackend;
use tensorferry::vulkan::{ValidationLog, VulkanBackend};
use tensorferry::wgpu::WgpuBackend;
use tensorferry_conformance::interop::libtest_mimic08::libtest_mimic::{
    self, Arguments, Completion, Trial,
};
use tensorferry_conformance::{Suite, Target};

/// Why Vulkan cannot be validated here, if it cannot.
static NO_VALIDATION: LazyLock<Option<String>> = LazyLock::new(|| {
    VulkanBackend::builder(0).validation(true).open().err().map(|error| error.to_string())
});

/// The log of every Vulkan device so far, since a leak is reported only as its device goes.
static LOGS: Mutex<Vec<ValidationLog>> = Mutex::new(Vec::new());

fn main() -> ExitCode {
    let sim = Target::new("sim", SimBackend::new)
        .with_gate(|sim, stream| Ok(sim.controller().stall_stream(stream)))
        .with_check(|sim| sim.controller().take_reports().iter().map(|r| r.to_string()).collect());
    let vulkan = Target::new("vulkan", open_vulkan)
        .with_check(|_| LOGS.lock().unwrap().iter().flat_map(ValidationLog::take).collect());
    let suite = Suite::new()
        .with_backend("cpu", CpuBackend::new)
        .with_target(sim)
        .with_target(vulkan)
        .with_backend("wgpu", WgpuBackend::new)
        .with_backend("cuda", CudaBackend::new)
        .with_backend("wgpu-portable", |n| WgpuBackend::builder(n).portable(true).open());
    let mut trials = tensorferry_conformance::interop::libtest_mimic08::trials(suite);
    // The suite's one trial for a bad environment variable has no device in its name.
    trials.retain(|trial| !trial.name().contains("::") || crosses_backends(trial.name()));
    trials.push(vulkan_is_validated());
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A case for a pair is named `source::subject::case::to_destination`.
fn crosses_backends(name: &str) -> bool {
    let destination = name.rsplit_once("::to_").map(|(_, device)| device);
    name.contains("::random::")
        || destination.is_some_and(|device| device.ends_with(":0") && !name.starts_with(device))
}

fn open_vulkan(ordinal: usize) -> Result<VulkanBackend> {
    let backend = match *NO_VALIDATION {
        None => VulkanBackend::builder(ordinal).validation(true).open()?,
        Some(_) => VulkanBackend::new(ordinal)?,
    };
    LOGS.lock().unwrap().extend(backend.validation_log());
    Ok(backend)
}

/// Shows as a skip that the other cases ran without the layer.
fn vulkan_is_validated() -> Trial {
    // nextest takes any process that exits with 0 for a pass, so it must learn of skips from the list.
    let ignored = std::env::var_os("NEXTEST").is_some() && NO_VALIDATION.is_some();
    Trial::ignorable_test("vulkan:0::is_validated", || {
        if let Some(reason) = &*NO_VALIDATION {
            return Ok(Completion::ignored_with(reason));
        }
        assert!(open_vulkan(0)?.validation_log().is_some());
        Ok(Completion::Completed)
    })
    .with_ignored_flag(ignored)
}
