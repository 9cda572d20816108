//! How values are represented on a device, and the operations that move them.
//!
//! Every operation has the same form. It checks its arguments and allocates, which may fail and
//! changes nothing. Then it describes the bytes to move as [`work::Work`], records its uses, and starts
//! a [`job::Job`], which cannot fail except through its event.

mod build;
mod copy;
mod device_shape;
mod download;
mod engine;
mod execute;
mod fill_later;
mod host;
mod job;
mod kernel;
mod manager;
mod options;
mod peer;
mod regions;
mod slices;
mod staged;
mod trace;
mod tuple;
mod upload;
mod work;
mod write;

pub use copy::Route;
pub(crate) use copy::Source;
pub use engine::DeviceStats;
pub(crate) use engine::{Engine, EngineState};
pub use fill_later::Filler;
pub use host::ByteSource;
pub(crate) use kernel::{Kernel, Operand};
pub use manager::{GenericTransferManager, Hints, TiledTransferManager, TransferManager};
pub use options::{DeviceOptions, PeerSide, TransferOptions};
pub use regions::Region;
pub(crate) use regions::{PageList, Side, copy_regions};
pub use slices::Slice;
