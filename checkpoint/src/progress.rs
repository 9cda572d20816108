//! Counting the bytes of a load or a save, for the caller's callback.

use std::sync::{Arc, Mutex, PoisonError};

/// How far a load or a save has come, in bytes of tensor data.
#[derive(Debug, Clone)]
pub struct Progress {
    done: u64,
    total: u64,
}

impl Progress {
    /// The bytes read or written so far.
    pub fn done(&self) -> u64 {
        self.done
    }

    /// The bytes to read or write in all.
    pub fn total(&self) -> u64 {
        self.total
    }
}

pub(crate) type Callback = Arc<dyn Fn(Progress) + Send + Sync>;

/// Reports a rising count from many threads, one call at a time, while the others carry on.
pub(crate) struct Meter {
    callback: Option<Callback>,
    total: u64,
    /// Guards the count, and whether a thread is reporting it. It is not held during a call.
    state: Mutex<(u64, bool)>,
}

impl Meter {
    /// Makes the first report, which tells the total.
    pub(crate) fn start(callback: Option<Callback>, total: u64) -> Self {
        callback.iter().for_each(|callback| callback(Progress { done: 0, total }));
        Self { callback, total, state: Mutex::new((0, false)) }
    }

    pub(crate) fn add(&self, bytes: u64) {
        let Some(callback) = self.callback.as_ref().filter(|_| bytes > 0) else { return };
        let lock = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = lock();
        state.0 += bytes;
        if std::mem::replace(&mut state.1, true) {
            return;
        }
        loop {
            let done = state.0;
            drop(state);
            callback(Progress { done, total: self.total });
            state = lock();
            if state.0 == done {
                state.1 = false;
                return;
            }
        }
    }
}
