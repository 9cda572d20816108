//! Keeps worker threads out of the driver while the process exits.
//!
//! They may still be finishing work, or dropping a device, when `main` returns, and drivers crash if
//! they are called while their exit handlers run. So each of their calls holds a [`Pass`]. Our own
//! handler runs first: it refuses new passes, waits for the held ones, and lets the queues drain.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use tensorferry_core::{Error, Result};
use wgpu::{wgc, wgt};

/// The longest that an exit waits for calls and device work that do not end.
const PATIENCE: Duration = Duration::from_secs(3);

static PASSES: AtomicUsize = AtomicUsize::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
/// The process that opened a device last. A forked child has none of its threads to wait for.
static PROCESS: AtomicU32 = AtomicU32::new(0);
/// Guards the list of devices whose queues an exit drains. No other lock is taken under it.
static DEVICES: Mutex<Vec<Weak<wgc::device::Device>>> = Mutex::new(Vec::new());

/// Leave to call the driver.
pub(crate) struct Pass(());

impl Pass {
    pub(crate) fn new() -> Result<Self> {
        let pass = Self::regardless();
        if EXITING.load(SeqCst) {
            // Queued work touches only memory of ours, which is leaked from here on.
            return Err(Error::device_lost("wgpu", "the process is exiting"));
        }
        Ok(pass)
    }

    fn regardless() -> Self {
        PASSES.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        PASSES.fetch_sub(1, SeqCst);
    }
}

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
        if let Ok(_pass) = Pass::new() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// Has an exit wait for `device`, ahead of every handler that its driver has registered so far.
pub(crate) fn watch(device: &Arc<wgc::device::Device>) {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> c_int;
    }
    PROCESS.store(std::process::id(), SeqCst);
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    devices.retain(|device| device.strong_count() > 0);
    devices.push(Arc::downgrade(device));
    // SAFETY: the handler does not unwind, and may run more than once.
    unsafe { atexit(at_exit) };
}

extern "C" fn at_exit() {
    if PROCESS.load(SeqCst) != std::process::id() || EXITING.swap(true, SeqCst) {
        return;
    }
    let deadline = Instant::now() + PATIENCE;
    let wait_for_passes = || {
        while PASSES.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    };
    wait_for_passes();
    // On a new thread, since wgpu uses thread-locals and this thread's are gone.
    let pass = Pass::regardless();
    _ = std::thread::Builder::new().spawn(move || {
        let devices = std::mem::take(&mut *DEVICES.lock().unwrap_or_else(PoisonError::into_inner));
        for device in devices.iter().filter_map(Weak::upgrade).map(Guarded::new) {
            let timeout = Some(deadline.saturating_duration_since(Instant::now()));
            _ = device.poll(wgt::PollType::Wait { submission_index: None, timeout });
        }
        drop(pass);
    });
    wait_for_passes();
}
