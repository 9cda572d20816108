//! Keeps frees out of the driver while the process exits.
//!
//! A device's threads free its objects after the last handle is dropped, which is often just as `main`
//! returns. A call made while the driver's own exit handlers run is undefined.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// A free can wait for a kernel that never ends, and that must not stop the exit.
const PATIENCE: Duration = Duration::from_secs(2);

static EXITING: AtomicBool = AtomicBool::new(false);
static FREEING: AtomicUsize = AtomicUsize::new(0);

/// Installs the handler. Call it once a context exists: handlers run last first, so ours then runs
/// before the driver's.
pub(crate) fn watch() {
    extern "C" fn at_exit() {
        EXITING.store(true, SeqCst);
        let start = Instant::now();
        while FREEING.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handler touches only atomics, and does not unwind.
        unsafe { libc::atexit(at_exit) };
    });
}

/// Runs `free`, which must not panic, unless the process is exiting and will free everything anyway.
pub(crate) fn unless_exiting(free: impl FnOnce()) {
    FREEING.fetch_add(1, SeqCst);
    if !EXITING.load(SeqCst) {
        free();
    }
    FREEING.fetch_sub(1, SeqCst);
}
