//! Kernels in plain Rust, for any CPU and for the edges that the vector kernels leave.

use super::{Ends, Kernels, Packing};

pub(super) static KERNELS: Kernels = Kernels { name: "portable", stream, pack, unpack };

unsafe fn stream(ends: Ends, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { ends.dst.copy_from_nonoverlapping(ends.src, len) }
}

pub(super) unsafe fn pack(ends: Ends, len: usize, packing: Packing, _streaming: bool) {
    let bits = packing.bits;
    for start in (0..len).step_by(8) {
        let (count, mut group) = (8.min(len - start), [0u8; 8]);
        // SAFETY: `count` elements are left, and they fill the bytes that are written.
        unsafe {
            group.as_mut_ptr().copy_from_nonoverlapping(ends.src.add(start), count);
            let word = group
                .iter()
                .rev()
                .fold(0, |word, &value| word << bits | u64::from(value) & ((1 << bits) - 1));
            ends.dst
                .add(start / 8 * bits)
                .copy_from_nonoverlapping(word.to_le_bytes().as_ptr(), (count * bits).div_ceil(8));
        }
    }
}

pub(super) unsafe fn unpack(ends: Ends, len: usize, packing: Packing, _streaming: bool) {
    // SAFETY: the caller's promise.
    (0..len).for_each(|slot| unsafe { ends.dst.add(slot).write(packing.read(ends.src, slot)) });
}
