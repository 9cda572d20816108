//! The CUDA backend of tensorferry: NVIDIA GPUs, through the driver API.
//!
//! It builds with no toolkit and looks for the driver on first use. One binary runs on 12.x and 13.x
//! drivers. Every call works from any thread, and leaves that thread's current context as it was.

mod context;
mod copy;
mod device;
mod driver;
mod error;
mod event;
mod exit;
mod memory;
mod stream;

pub use device::{CudaBackend, devices};
