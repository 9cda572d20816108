//! Timeline semaphores as events, and events as timeline semaphores.

use std::any::Any;
use std::sync::Arc;

use ash::vk;
use tensorferry_core::{Device, Error, Event, Result, native};

use super::handles::context_of;
use crate::VulkanBackend;
use crate::event::{self, Point};
use crate::process::Owner;

/// A value of a timeline semaphore, to wait for and never to signal.
///
/// The semaphore is valid while this lives, or a [`Handles`](super::Handles) if it is one of ours.
#[derive(Debug)]
pub struct TimelinePoint(event::Event);

impl TimelinePoint {
    /// The semaphore.
    pub fn semaphore(&self) -> vk::Semaphore {
        self.0.point.semaphore
    }

    /// The value.
    pub fn value(&self) -> u64 {
        self.0.point.value
    }
}

/// Makes an event that completes when your timeline semaphore reaches `value`.
///
/// `owner` is dropped, on any thread, once nothing waits for the semaphore, or on an error.
///
/// # Safety
/// `semaphore` is a timeline semaphore of this device, and is valid until `owner` is dropped. The
/// signal has been submitted, or will come from the host without waiting for this library: a queue
/// that waits for it runs nothing else meanwhile.
pub unsafe fn adopt_event(
    device: &Device,
    semaphore: vk::Semaphore,
    value: u64,
    owner: impl Any + Send + Sync,
) -> Result<Event> {
    let point = Point { semaphore, value, owner: Some(Arc::new(Owner::new(owner))) };
    let context = context_of(device)?.clone();
    if semaphore == vk::Semaphore::null() {
        return Err(Error::invalid("the semaphore to adopt is null"));
    }
    let event = event::Event { point, queue: None, context };
    // SAFETY: the caller vouches for the semaphore and its signal.
    unsafe { native::adopt_event::<VulkanBackend>(device, event) }
}

/// The points that your own submission must wait for, to run after `event`.
///
/// It blocks until the work behind `event` has been submitted, and gives none if that has completed.
/// A failure that is already known is returned.
pub fn export_event(device: &Device, event: &Event) -> Result<Vec<TimelinePoint>> {
    context_of(device)?;
    native::with_events::<VulkanBackend, _>(device, event, |events| {
        events.iter().map(|&event| TimelinePoint(event.clone())).collect()
    })
}
