//! Streams and events, which on wgpu are only names for places in the one queue.

use crate::context::Submission;

/// A stream. It holds nothing, since every call submits its work at once.
#[derive(Debug)]
pub struct WgpuStream(pub(crate) ());

/// The end of a submission, or `None` if the queue was already idle.
#[derive(Debug)]
pub struct WgpuEvent(pub(crate) Option<Submission>);
