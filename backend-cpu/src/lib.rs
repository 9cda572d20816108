//! The CPU backend of tensorferry: device memory is host memory, and streams are threads.
//!
//! ```
//! use tensorferry_core::Device;
//! use tensorferry_cpu::CpuBackend;
//!
//! let cpu = Device::new(CpuBackend::new(0)?)?;
//! assert_eq!(cpu.upload(&[1_u8, 2, 3])?.to_vec::<u8>()?, [1, 2, 3]);
//! # Ok::<(), tensorferry_core::Error>(())
//! ```

mod device;
mod memory;
mod stream;

pub use device::{CpuBackend, devices};
