//! Pooled events, and waiting for them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, hint, mem, ptr};

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};
use tensorferry_core::Result;

use crate::context::Context;
use crate::driver::call;
use crate::error::{Failure, NOT_READY};

/// Without the blocking flag, `cuEventSynchronize` would spin for the whole of a long kernel.
const FLAGS: u32 =
    CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
/// Queries take a lock in the driver, which the threads that enqueue need too.
const BETWEEN_QUERIES: Duration = Duration::from_micros(2);
const MOST_IDLE_EVENTS: usize = 1024;

/// Events that nobody holds. The lock guards the list, and nothing is called under it.
///
/// One may be recorded again while a stream still waits for it: a wait keeps the state that the event
/// had when the wait was enqueued.
#[derive(Default)]
pub(crate) struct EventPool(Mutex<Vec<CUevent>>);

impl EventPool {
    fn lock(&self) -> MutexGuard<'_, Vec<CUevent>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn drain(&self) -> Vec<CUevent> {
        mem::take(&mut self.lock())
    }
}

/// A point in a stream. It has always been recorded.
pub struct Event {
    raw: CUevent,
    poll_for: Duration,
    context: Arc<Context>,
}

// SAFETY: the driver API is thread-safe, and its handles are not tied to a thread.
unsafe impl Send for Event {}
// SAFETY: as for `Send`.
unsafe impl Sync for Event {}

impl Event {
    /// Marks the present end of `stream`. A waiter polls for `poll_for`, and then sleeps.
    ///
    /// # Safety
    /// `stream` is a live stream of `context`.
    pub(crate) unsafe fn record(
        context: &Arc<Context>,
        stream: CUstream,
        poll_for: Duration,
    ) -> Result<Self> {
        context.run(|driver| {
            let mut raw = context.events.lock().pop().unwrap_or(ptr::null_mut());
            if raw.is_null() {
                // SAFETY: the pointer is to a local.
                unsafe { call!(driver, cuEventCreate(&mut raw, FLAGS)) }?;
            }
            let event = Self { raw, poll_for, context: context.clone() };
            // SAFETY: both handles are alive, and of the current context.
            unsafe { call!(driver, cuEventRecord(raw, stream)) }.map(|()| event)
        })
    }

    pub(crate) fn raw(&self) -> CUevent {
        self.raw
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        self.context.observe(|| self.query())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.context.observe(|| {
            let start = Instant::now();
            while !self.query()? {
                let asked = start.elapsed();
                if asked >= self.poll_for {
                    // SAFETY: the event is alive.
                    return unsafe { call!(self.context.driver, cuEventSynchronize(self.raw)) };
                }
                while start.elapsed() < asked + BETWEEN_QUERIES {
                    hint::spin_loop();
                }
            }
            Ok(())
        })
    }

    fn query(&self) -> Result<bool, Failure> {
        // SAFETY: the event is alive.
        match unsafe { call!(self.context.driver, cuEventQuery(self.raw)) } {
            Err(Failure { code: NOT_READY, .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let mut idle = self.context.events.lock();
        if idle.len() < MOST_IDLE_EVENTS {
            return idle.push(self.raw);
        }
        drop(idle);
        // SAFETY: the event is ours. Destroying a pending one is allowed, and does not wait.
        self.context.free(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.raw)) });
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {:p} of {}", self.raw, self.context.id)
    }
}
