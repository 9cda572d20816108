//! Streams and events, which on wgpu are only names for places in the one queue.

use tensorferry_core::Result;

use crate::context::{Context, Submission};

/// A stream. It holds nothing, since every call submits its work at once.
#[derive(Debug)]
pub struct WgpuStream(pub(crate) ());

/// The end of a submission, or `None` if the queue was already idle.
#[derive(Debug)]
pub struct WgpuEvent(pub(crate) Option<Submission>);

impl WgpuEvent {
    /// The end of all that is in the queue now.
    pub(crate) fn record(context: &Context) -> Result<Self> {
        let event = Self(context.last_submission());
        context.check_alive().map(|()| event)
    }
}
