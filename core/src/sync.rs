//! Locks without poisoning, brief spinning, and telling a forked child from its parent.

use std::sync::PoisonError;
use std::time::{Duration, Instant};

pub(crate) use std::sync::{MutexGuard, atomic};

/// A mutex that ignores poisoning: code under our locks leaves the data whole at every step.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The condition variable for [`Mutex`].
#[derive(Debug, Default)]
pub(crate) struct Condvar(std::sync::Condvar);

impl Condvar {
    pub(crate) const fn new() -> Self {
        Self(std::sync::Condvar::new())
    }

    /// Sleeps until notified, or until `deadline` if there is one. It may also wake for no reason.
    pub(crate) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        deadline: Option<Instant>,
    ) -> MutexGuard<'a, T> {
        match deadline {
            None => self.0.wait(guard).unwrap_or_else(PoisonError::into_inner),
            Some(deadline) => {
                let left = deadline.saturating_duration_since(Instant::now());
                self.0.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0
            }
        }
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Whether `deadline` is there and has passed.
pub(crate) fn expired(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// Polls `ready` for about as long as a sleep and a wake-up would take, and says whether it held.
pub(crate) fn spin_until(mut ready: impl FnMut() -> bool) -> bool {
    const SPIN: Duration = Duration::from_micros(100);
    if ready() {
        return true;
    }
    let start = Instant::now();
    while start.elapsed() < SPIN {
        // Yielding lets the thread that we wait for run, where cores are few.
        std::thread::yield_now();
        if ready() {
            return true;
        }
    }
    false
}

/// A number that changes in the child of a `fork`, which has none of its parent's threads.
pub(crate) fn process_generation() -> u32 {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    static GENERATION: AtomicU32 = AtomicU32::new(0);
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static REGISTER: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only changes an atomic, which is async-signal-safe.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
    GENERATION.load(Relaxed)
}
