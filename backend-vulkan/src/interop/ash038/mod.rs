//! Kernels, devices, buffers and events in the types of ash 0.38.
//!
//! | To | Use |
//! |---|---|
//! | Run a kernel in order with the transfers | [`launch`] |
//! | Make pipelines on our device | [`Handles`] |
//! | Work on your device and queue | [`Adoption`] |
//! | Wrap your buffer, or borrow ours | [`adopt_memory`], [`lend`] |
//! | Pass timeline semaphores in and out | [`adopt_event`], [`export_event`] |
//!
//! Every function fails if its device is not a Vulkan device.

mod adoption;
mod events;
mod handles;
mod kernel;
mod memory;

pub use adoption::Adoption;
/// The version of ash that this module speaks.
pub use ash;
pub use events::{TimelinePoint, adopt_event, export_event};
pub use handles::Handles;
pub use kernel::{Scope, launch};
pub use memory::{Lent, Span, adopt_memory, lend};
