//! What concerns the whole process: a graph capture on some thread, and the driver's end at exit.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::code::Code;
use crate::state::{Fault, Handle, Out, Result, entry, put, report};

const RELAXED: u32 = 2;
const STREAM_CAPTURE_UNSUPPORTED: Code = 900;
/// Calls that a capture in global mode forbids on every thread that is not relaxed.
const UNSAFE_IN_A_CAPTURE: [&str; 5] =
    ["cuEventQuery", "cuEventSynchronize", "cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostAlloc"];

static CAPTURING: AtomicBool = AtomicBool::new(false);
static ENDED: AtomicBool = AtomicBool::new(false);

thread_local!(static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) });

/// Refuses a call that may not be made now.
pub(crate) fn admit(name: &str) -> Result {
    if ENDED.load(SeqCst) {
        report(name, "call after the driver's exit handler");
        std::process::abort();
    }
    if CAPTURING.load(SeqCst)
        && CAPTURE_MODE.get() != RELAXED
        && UNSAFE_IN_A_CAPTURE.contains(&name)
    {
        return Err(Fault::Error(STREAM_CAPTURE_UNSUPPORTED));
    }
    Ok(())
}

pub(crate) fn end_at_exit() {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn end() {
        ENDED.store(true, SeqCst);
        // Time for a thread that is still at work to show itself.
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    // SAFETY: the handler takes no argument and does not unwind.
    unsafe { atexit(end) };
}

/// Starts or ends a capture in global mode. Every stream then says that it is being captured.
#[unsafe(no_mangle)]
extern "C" fn standInCapture(on: bool) {
    CAPTURING.store(on, SeqCst);
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Code {
    entry("cuThreadExchangeStreamCaptureMode", |_| {
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(_stream: Handle, status: Out<u32>) -> Code {
    entry("cuStreamIsCapturing", |_| put(status, CAPTURING.load(SeqCst).into()))
}
