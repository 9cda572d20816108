//! The backends by name, for the commands that work below `Device`.

use anyhow::{Context, Result, bail};
use tensorferry::backend::Backend;
use tensorferry_conformance::Target;

/// Work that is generic over the backend.
pub(crate) trait Task {
    type Output;

    /// `open` makes a new instance, and `hooks` adds what the conformance suite should know of it.
    fn run<B: Backend>(
        self,
        open: fn(usize) -> tensorferry::Result<B>,
        hooks: fn(Target<B>) -> Target<B>,
    ) -> Self::Output;
}

/// Runs `task` with the backend called `name`.
pub(crate) fn dispatch<T: Task>(name: &str, task: T) -> Result<T::Output> {
    match name {
        #[cfg(feature = "cpu")]
        "cpu" => Ok(task.run(tensorferry::cpu::CpuBackend::new, Target::with_sparse_memory)),
        #[cfg(feature = "cuda")]
        "cuda" => Ok(task.run(tensorferry::cuda::CudaBackend::new, |target| target)),
        #[cfg(feature = "vulkan")]
        "vulkan" => Ok(task.run(tensorferry::vulkan::VulkanBackend::new, |target| {
            target.with_check(|vulkan| {
                vulkan.validation_log().map(|log| log.take()).unwrap_or_default()
            })
        })),
        #[cfg(feature = "wgpu")]
        "wgpu" => Ok(task.run(tensorferry::wgpu::WgpuBackend::new, |target| target)),
        #[cfg(feature = "sim")]
        "sim" => Ok(task.run(tensorferry::sim::SimBackend::new, |target| {
            target
                .with_sparse_memory()
                .with_gate(|sim, stream| Ok(sim.controller().stall_stream(stream)))
                .with_fault(|sim, _| {
                    sim.controller().inject(tensorferry::sim::Fault::late_error());
                    Ok(())
                })
                .with_check(|sim| {
                    sim.controller().take_reports().iter().map(ToString::to_string).collect()
                })
        })),
        _ => bail!("this program was built without the backend {name}"),
    }
}

/// The backend and the ordinal in a device's id.
pub(crate) fn split_id(id: &str) -> Result<(&str, usize)> {
    id.split_once(':')
        .and_then(|(backend, ordinal)| Some((backend, ordinal.parse().ok()?)))
        .with_context(|| format!("{id} is not a device name such as cpu:0"))
}
