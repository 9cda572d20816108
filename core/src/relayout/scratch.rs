//! Working memory that each thread keeps, so that it is warm and costs no allocation.

use std::cell::RefCell;
use std::mem::MaybeUninit;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "used through pointers")] MaybeUninit<[u8; 64]>);

thread_local!(static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) });

/// Lends `len` bytes that start on a cache line and hold anything. Calls may nest.
pub(super) fn with_scratch(len: usize, body: impl FnOnce(*mut u8)) {
    let mut lines =
        SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default();
    lines.reserve_exact(len.div_ceil(size_of::<Line>()));
    body(lines.as_mut_ptr().cast());
    _ = SPARE.try_with(|spare| spare.borrow_mut().push(lines));
}
