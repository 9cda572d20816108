//! Keeps our threads out of the driver while the process exits, and after it has forked.
//!
//! Worker threads may still be finishing work, or destroying a device, when `main` returns. Drivers
//! free their global state in exit handlers, and crash if they are called meanwhile. So every call
//! into the driver holds a [`Pass`], and an exit handler of ours, which runs before theirs, stops
//! giving out passes and waits for those that are held. What is dropped later is leaked.

use std::any::Any;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use tensorferry_core::{Error, Result};

use crate::context::Context;
use crate::error::unavailable;

/// How long an exit is held up for calls and device work that do not end.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

static PASSES: AtomicUsize = AtomicUsize::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
/// The process that first used Vulkan through this crate.
static PROCESS: OnceLock<u32> = OnceLock::new();
/// Guards the making and destroying of instances and devices, in which loaders and drivers race.
static LIFECYCLE: Mutex<()> = Mutex::new(());
/// Guards the list of devices whose work an exit waits for. It is taken last.
static OPEN: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());

/// Locks `mutex`, poisoned or not: no lock here guards data that a panic can leave half made.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Leave to call the driver. It is held only briefly, since an exit waits for it.
pub(crate) struct Pass(());

impl Pass {
    pub(crate) fn new() -> Result<Self> {
        PASSES.fetch_add(1, SeqCst);
        let pass = Self(());
        if EXITING.load(SeqCst) {
            return Err(Error::device_lost("vulkan", "the process is exiting"));
        }
        Ok(pass)
    }

    /// A pass for opening and destroying, which a forked child does not get either. Other calls are
    /// spared this system call: a child has no worker threads to make them.
    pub(crate) fn unforked() -> Result<Self> {
        if forked() {
            return Err(unavailable(
                "Vulkan was used before this process forked; fork first, or start a new program",
            ));
        }
        Self::new()
    }

    /// Excludes other threads that make or destroy an instance or a device.
    pub(crate) fn lifecycle(&self) -> MutexGuard<'_, ()> {
        lock(&LIFECYCLE)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        PASSES.fetch_sub(1, SeqCst);
    }
}

fn forked() -> bool {
    *PROCESS.get_or_init(std::process::id) != std::process::id()
}

/// Puts our exit handler ahead of all that drivers and layers have registered so far.
pub(crate) fn guard_exit() {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> c_int;
    }
    // SAFETY: the handler takes no argument, does not unwind, and may run more than once.
    unsafe { atexit(at_exit) };
}

/// Has an exit wait for the work on `context`, which may touch host memory that is about to go.
pub(crate) fn watch(context: &Arc<Context>) {
    let mut open = lock(&OPEN);
    open.retain(|context| context.strong_count() > 0);
    open.push(Arc::downgrade(context));
    guard_exit();
}

extern "C" fn at_exit() {
    if forked() || EXITING.load(SeqCst) {
        return;
    }
    let deadline = Instant::now() + EXIT_PATIENCE;
    let open: Vec<_> = lock(&OPEN).iter().filter_map(Weak::upgrade).collect();
    // Waiters are told that the device is lost as soon as passes are refused, and then let go of
    // host memory. So submissions stop and the queues drain first.
    open.iter().for_each(|context| context.close(deadline));
    EXITING.store(true, SeqCst);
    while PASSES.load(SeqCst) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// A user's value that keeps their Vulkan objects alive, and may destroy them when dropped.
pub(crate) struct Owner(Option<Box<dyn Any + Send + Sync>>);

impl Owner {
    pub(crate) fn new(value: impl Any + Send + Sync) -> Self {
        Self(Some(Box::new(value)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let value = self.0.take();
        match Pass::unforked() {
            // The panic has been reported by the hook, and must not end a worker thread.
            Ok(_pass) => _ = catch_unwind(AssertUnwindSafe(|| drop(value))),
            Err(_) => std::mem::forget(value),
        }
    }
}
