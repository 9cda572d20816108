//! Streams, ours and the user's.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, ptr};

use cudarc::driver::sys::{CUevent, CUstream, CUstream_flags};
use tensorferry_core::Result;

use crate::context::{Context, Owner};
use crate::driver::call;
use crate::event::Event;

/// How long a waiter polls before it sleeps. Staged chunks end about 80 µs apart on a fast link, and
/// waking from the driver's sleep can take as long again.
pub(crate) const POLL: Duration = Duration::from_micros(150);
/// Copies within a device are so fast that the wake-up would be a large part of even a gigabyte's
/// time. Their waiter polls for as long as they take at this rate, up to the limit.
const LOCAL_BYTES_PER_MICROSECOND: u64 = 750_000;
const LONGEST_POLL: Duration = Duration::from_millis(2);

/// A queue of work in one context.
pub struct Stream {
    raw: CUstream,
    /// Keeps the user's stream alive. With none, the stream is ours to destroy.
    owner: Option<Arc<Owner>>,
    /// Bytes copied within the device since the last event.
    local_bytes: u64,
    context: Arc<Context>,
}

// SAFETY: the driver API is thread-safe, and the per-thread stream is never wrapped.
unsafe impl Send for Stream {}
// SAFETY: as for `Send`.
unsafe impl Sync for Stream {}

impl Stream {
    /// Creates a stream that is not ordered against the default stream.
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        context.run(|driver| unsafe { call!(driver, cuStreamCreate(&mut raw, flags)) })?;
        Ok(Self { raw, owner: None, local_bytes: 0, context: context.clone() })
    }

    /// # Safety
    /// `raw` is a stream of `context`, the same on every thread, and lives as long as `owner`.
    pub(crate) unsafe fn adopt(context: &Arc<Context>, raw: CUstream, owner: Owner) -> Self {
        Self { raw, owner: Some(Arc::new(owner)), local_bytes: 0, context: context.clone() }
    }

    /// Another handle to an adopted stream; `None` for one of ours.
    pub(crate) fn share(&self) -> Option<Self> {
        let owner = Some(self.owner.clone()?);
        Some(Self { raw: self.raw, owner, local_bytes: 0, context: self.context.clone() })
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// Whether this is the default stream, under either of its handles.
    pub(crate) fn is_legacy(&self) -> bool {
        self.raw.addr() <= 1
    }

    pub(crate) fn count_local_copy(&mut self, bytes: u64) {
        self.local_bytes = self.local_bytes.saturating_add(bytes);
    }

    pub(crate) fn record(&mut self) -> Result<Event> {
        let copying = mem::take(&mut self.local_bytes) / LOCAL_BYTES_PER_MICROSECOND;
        let poll_for = LONGEST_POLL.min(POLL + Duration::from_micros(copying));
        // SAFETY: the stream is alive, and of this context.
        unsafe { Event::record(&self.context, self.raw, poll_for) }.or_else(|error| {
            // The work has started, and with no event the caller could never learn of its end.
            // SAFETY: the stream is alive.
            let drain = || unsafe { call!(self.context.driver, cuStreamSynchronize(self.raw)) };
            self.context.observe(drain).and(Err(error))
        })
    }

    /// # Safety
    /// `event` is alive.
    pub(crate) unsafe fn wait(&mut self, event: CUevent) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.run(|driver| unsafe { call!(driver, cuStreamWaitEvent(self.raw, event, 0)) })
    }

    /// # Safety
    /// The words are in live device memory, and aligned.
    pub(crate) unsafe fn fill(&mut self, address: u64, words: usize, word: u32) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.context.run(|driver| unsafe {
            call!(driver, cuMemsetD32Async(address, word, words, self.raw))
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: the stream is ours. Work that is still queued on it runs to its end.
            self.context.free(|driver| unsafe { call!(driver, cuStreamDestroy_v2(self.raw)) });
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {:p} of {}", self.raw, self.context.id)
    }
}
