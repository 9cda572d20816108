//! Working with other crates' types. Each module is named for the version that it speaks, so that a
//! newer one can be added beside it.

#[cfg(feature = "ndarray")]
pub mod ndarray017;

#[cfg(feature = "cuda")]
pub use tensorferry_cuda::interop::cudarc019;

#[cfg(feature = "vulkan")]
pub use tensorferry_vulkan::interop::ash038;

#[cfg(feature = "wgpu")]
pub use tensorferry_wgpu::interop::wgpu31;
