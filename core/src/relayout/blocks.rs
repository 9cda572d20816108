//! Runs a nest in cache-sized blocks, on several threads.

use super::machine::Writer;
use super::nest::{Axis, Ends, Nest};
use crate::parallel;

impl Writer<'_> {
    /// # Safety
    /// The nest's bytes are readable from `ends.src`, and writable from `ends.dst`.
    pub(super) unsafe fn run_nest(self, ends: Ends, nest: &Nest) {
        let (ends, unit) = (ends.offset(nest.src, nest.dst), nest.unit);
        let mut outer = nest.axes.clone();
        if outer.is_empty() {
            // SAFETY: the caller's promise.
            return unsafe { self.copy(ends, unit) };
        }
        let written = outer.remove(0);
        let read = (0..outer.len()).min_by_key(|&axis| outer[axis].src.abs());
        let read = read.map_or(Axis { count: 1, src: 0, dst: 0 }, |axis| outer.remove(axis));
        let strip = |index: usize| {
            ends.along(&read, index * 32).for_each(&outer, |at| {
                for first in (0..written.count).step_by(32) {
                    for row in 0..32.min(read.count - index * 32) {
                        for column in first..written.count.min(first + 32) {
                            let at = at.along(&read, row).along(&written, column);
                            // SAFETY: this is a point of the nest.
                            unsafe { at.dst.copy_from_nonoverlapping(at.src, unit) };
                        }
                    }
                }
            })
        };
        if nest.bytes() < 2 * self.machine.task_bytes {
            (0..read.count.div_ceil(32)).for_each(strip);
        } else {
            parallel::for_each(read.count.div_ceil(32), &strip);
        }
    }

    /// # Safety
    /// The nest's bytes are writable from `dst`.
    pub(super) unsafe fn clear_nest(self, dst: *mut u8, nest: &Nest) {
        let ends = Ends { src: dst, dst }.offset(0, nest.dst);
        // SAFETY: each is a point of the nest.
        ends.for_each(&nest.axes, |at| unsafe { self.clear(at.dst, nest.unit) });
    }
}
