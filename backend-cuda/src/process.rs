//! Keeps our threads out of the driver while the process exits.
//!
//! Every call into the driver holds a pass from [`EXIT`]. What is dropped without one is leaked.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Instant;

use tensorferry_core::backend::ExitGuard;

use crate::context::Context;

pub(crate) static EXIT: ExitGuard = ExitGuard::new("cuda").before_closing(drain);
static DRAINING: AtomicBool = AtomicBool::new(false);
/// Guards the list of contexts whose work an exit waits for. No other lock is taken under it.
static OPEN: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());

/// Whether an exit has begun, so that no more work may be enqueued.
pub(crate) fn is_draining() -> bool {
    DRAINING.load(SeqCst)
}

/// Has an exit wait for the work in `context`, which may touch host memory that is about to go.
pub(crate) fn watch(context: &Arc<Context>) {
    EXIT.install();
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|context| context.strong_count() > 0);
    open.push(Arc::downgrade(context));
}

/// The driver has no wait with a deadline, but the exit goes on without this hook when its own passes.
fn drain(_: Instant) {
    DRAINING.store(true, SeqCst);
    let open = std::mem::take(&mut *OPEN.lock().unwrap_or_else(PoisonError::into_inner));
    open.iter().filter_map(Weak::upgrade).for_each(|context| context.drain());
}
