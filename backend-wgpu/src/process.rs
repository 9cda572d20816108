//! Keeps worker threads out of the driver while the process exits.
//!
//! Each of their calls holds a pass from [`EXIT`]. Queued work touches only memory of ours, which is
//! leaked once passes are refused, so the queues can drain after that.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Instant;

use tensorferry_core::backend::ExitGuard;
use wgpu::{wgc, wgt};

pub(crate) static EXIT: ExitGuard = ExitGuard::new("wgpu").after_closing(drain);
/// Guards the list of devices whose queues an exit drains. No other lock is taken under it.
static DEVICES: Mutex<Vec<Weak<wgc::device::Device>>> = Mutex::new(Vec::new());

/// A value whose drop calls the driver. It is leaked once the process is exiting.
#[derive(Debug, Default)]
pub(crate) struct Guarded<T>(ManuallyDrop<T>);

impl<T> Guarded<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Ok(_pass) = EXIT.pass() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// Has an exit wait for `device`, ahead of every handler that its driver has registered so far.
pub(crate) fn watch(device: &Arc<wgc::device::Device>) {
    EXIT.install();
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    devices.retain(|device| device.strong_count() > 0);
    devices.push(Arc::downgrade(device));
}

fn drain(deadline: Instant) {
    let devices = std::mem::take(&mut *DEVICES.lock().unwrap_or_else(PoisonError::into_inner));
    for device in devices.iter().filter_map(Weak::upgrade).map(Guarded::new) {
        let timeout = Some(deadline.saturating_duration_since(Instant::now()));
        _ = device.poll(wgt::PollType::Wait { submission_index: None, timeout });
    }
}
