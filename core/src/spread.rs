//! Shared ownership that threads can take and drop without fighting over one cache line.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

const LANES: usize = 8;

/// A small number that differs between threads that began to ask at about the same time.
pub(crate) fn lane() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static LANE: usize = NEXT.fetch_add(1, Ordering::Relaxed) % LANES);
    LANE.try_with(|lane| *lane).unwrap_or(0)
}

/// An `Arc` with a count for each [`lane`]. Handles to one value are equal.
pub(crate) struct Spread<T>(Arc<Lease<T>>);

#[repr(align(128))]
struct Lease<T> {
    value: Arc<T>,
    /// A lease for each lane, or none if this is one of those.
    lanes: Box<[Spread<T>]>,
}

impl<T> Spread<T> {
    pub(crate) fn of(value: Arc<T>) -> Self {
        let lease = |value, lanes| Self(Arc::new(Lease { value, lanes }));
        let lanes = (0..LANES).map(|_| lease(value.clone(), Box::default())).collect();
        lease(value, lanes)
    }

    /// A clone that is counted in this thread's lane, for what is made and dropped at a high rate.
    #[inline]
    pub(crate) fn local(&self) -> Self {
        self.0.lanes.get(lane()).unwrap_or(self).clone()
    }

    pub(crate) fn downgrade(&self) -> Weak<T> {
        Arc::downgrade(&self.0.value)
    }
}

impl<T> Clone for Spread<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Spread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> PartialEq for Spread<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.value, &other.0.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_value_goes_with_the_last_handle_of_any_lane() {
        let root = Spread::of(Arc::new(7));
        let weak = root.downgrade();
        let other = std::thread::scope(|scope| scope.spawn(|| root.local()).join().unwrap());
        assert!(other == root && other != Spread::of(Arc::new(7)));
        drop(root);
        assert_eq!((*other.local(), weak.strong_count()), (7, 1));
        drop(other);
        assert_eq!(weak.strong_count(), 0);
    }
}
