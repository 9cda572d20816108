//! Events, which are values of timeline semaphores, and how the host waits for them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk;
use tensorferry_core::Result;
use tensorferry_core::backend::DeviceKind;

use crate::context::Context;
use crate::error::is_out_of_memory;
use crate::process::Owner;

/// How long a wait polls before it sleeps. It covers the next chunk of a staged transfer, for which
/// an interrupt and a wake-up would take about as long as the copy.
const SPIN: Duration = Duration::from_micros(250);
/// The longest sleep in the driver, and so the longest that a waiter holds up an exit.
const SLEEP: Duration = Duration::from_millis(50);

/// A value of a timeline semaphore.
#[derive(Clone)]
pub(crate) struct Point {
    pub(crate) semaphore: vk::Semaphore,
    pub(crate) value: u64,
    /// Keeps a user's semaphore alive. The context does that for ours.
    pub(crate) owner: Option<Arc<Owner>>,
}

/// The end of a submission, or a point on a user's semaphore.
#[derive(Clone)]
pub struct Event {
    pub(crate) point: Point,
    /// The index of the queue whose timeline it is; `None` for a user's semaphore.
    pub(crate) queue: Option<usize>,
    /// It is dropped after the point, whose owner may destroy a semaphore of the device.
    pub(crate) context: Arc<Context>,
}

impl Event {
    pub(crate) fn poll(&self) -> Result<bool> {
        let (context, value) = (&*self.context, self.point.value);
        let Some(queue) = self.queue.map(|index| &context.queues[index]) else {
            return Ok(counter(context, self.point.semaphore)?.is_some_and(|now| value <= now));
        };
        let done = queue.has_reached(context, value)?;
        if done {
            queue.release_owners();
        }
        Ok(done)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // A software driver needs the core that polling would take.
        let spins = self.context.physical.kind != DeviceKind::SoftwareGpu;
        let start = Instant::now();
        // A wait may succeed on a lost device, so the counter has the last word.
        while !self.poll()? {
            if spins && start.elapsed() < SPIN {
                std::thread::yield_now();
            } else {
                self.sleep()?;
            }
        }
        Ok(())
    }

    fn sleep(&self) -> Result<()> {
        let _pass = self.context.enter()?;
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(std::slice::from_ref(&self.point.semaphore))
            .values(std::slice::from_ref(&self.point.value));
        // SAFETY: the event keeps its timeline semaphore alive.
        match unsafe { self.context.device.wait_semaphores(&info, SLEEP.as_nanos() as u64) } {
            Ok(()) | Err(vk::Result::TIMEOUT) => {}
            // An error would say that the work has ended, which it has not.
            Err(code) if is_out_of_memory(code) => std::thread::sleep(Duration::from_millis(1)),
            Err(code) => return Err(self.context.lose("vkWaitSemaphores", code)),
        }
        Ok(())
    }
}

/// The value of a live timeline semaphore, or `None` if the driver lacks the memory to tell.
pub(crate) fn counter(context: &Context, semaphore: vk::Semaphore) -> Result<Option<u64>> {
    let _pass = context.enter()?;
    // SAFETY: both callers keep the semaphore alive.
    match unsafe { context.device.get_semaphore_counter_value(semaphore) } {
        Ok(value) => Ok(Some(value)),
        Err(code) if is_out_of_memory(code) => Ok(None),
        Err(code) => Err(context.lose("vkGetSemaphoreCounterValue", code)),
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.point.semaphore).field(&self.point.value).finish()
    }
}
