//! The conformance suite and this backend's own tests, on the machine's first Vulkan device.
//!
//! Where the validation layer is installed, any message from it fails the test that caused it.

mod interop;
#[path = "../../examples/kernel.rs"]
#[allow(dead_code, reason = "the example's `main` is not called")]
mod kernel;
mod process;
mod rig;
mod user;
mod validation;

use std::process::ExitCode;

use tensorferry_conformance::interop::libtest_mimic08::libtest_mimic::{self, Arguments};
use tensorferry_conformance::{Suite, Target};
use tensorferry_core::backend::DeviceKind;
use tensorferry_vulkan::VulkanBackend;
use tensorferry_vulkan::interop::ash038::Handles;

fn main() -> ExitCode {
    if let Some(status) = process::run_as_child() {
        return status;
    }
    let adopt = |ordinal| rig::with_three_timelines(rig::open_for_host_signals(ordinal)?);
    let suite = Suite::new()
        .with_target(hooked(Target::new("vulkan", rig::open), !rig::layer_fails_on_host_signals()))
        .with_target(hooked(Target::new("vulkan-adopted", adopt), true));
    let mut trials = tensorferry_conformance::interop::libtest_mimic08::trials(suite);
    // Several timelines change nothing for one stream, or for what the host writes directly.
    trials.retain(|trial| {
        let has = |part| trial.name().contains(part);
        !(has("vulkan-adopted:") && (has("::single_") || has("::multi_direct")))
    });
    trials
        .extend(interop::trials().into_iter().chain(process::trials()).chain(validation::trials()));
    let mut arguments = Arguments::from_args();
    // A validation message must belong to one test.
    arguments.test_threads = Some(1);
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn hooked(target: Target<VulkanBackend>, host_signals: bool) -> Target<VulkanBackend> {
    let target = target.with_check(|_| rig::messages());
    // The gate stalls the compute queue, which is every stream's only on a software driver.
    let first = tensorferry_vulkan::devices().ok().map(|devices| devices[0].kind());
    if host_signals && first == Some(DeviceKind::SoftwareGpu) {
        target.with_gate(|backend, _| Ok(user::Gate::close(&Handles::new(backend))))
    } else {
        target
    }
}
