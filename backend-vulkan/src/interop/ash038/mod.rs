//! Kernels, devices, buffers and events in the types of ash 0.38.
//!
//! | To | Use |
//! |---|---|
//! | Run a kernel in order with the transfers | [`launch`] |
//! | Make pipelines on our device | [`Handles`] |
//! | Work on your device and queue | [`Adoption`] |
//! | Wrap your buffer, or borrow ours | [`adopt_buffer`], [`lent_spans`], [`lent_table`] |
//! | Pass timeline semaphores in and out | [`adopt_event`], [`export_event`] |
//!
//! Every function fails if its device is not a Vulkan device.

mod adoption;
mod buffers;
mod events;
mod handles;
mod kernel;

pub use adoption::Adoption;
/// The version of ash that this module speaks.
pub use ash;
pub use buffers::{Span, adopt_buffer, lent_spans, lent_table};
pub use events::{TimelinePoint, adopt_event, export_event};
pub use handles::Handles;
pub use kernel::{Kernel, launch};
