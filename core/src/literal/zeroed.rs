//! Allocates the host memory of results, without aborting when there is none.

use std::alloc::{Layout, alloc_zeroed};

use super::Element;
use crate::{Error, Result};

/// A vector of `len` zeros. A large one is fresh pages, which cost nothing until they are written.
pub(crate) fn zeroed_vec<T: Element>(len: u64) -> Result<Vec<T>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    let no_memory = || Error::out_of_memory("the host", len.saturating_mul(size_of::<T>() as u64));
    let len = usize::try_from(len).map_err(|_| no_memory())?;
    let layout = Layout::array::<T>(len).map_err(|_| no_memory())?;
    // SAFETY: the size is not zero, since no `Element` is empty.
    let start = unsafe { alloc_zeroed(layout) };
    if start.is_null() {
        return Err(no_memory());
    }
    #[cfg(all(target_os = "linux", not(miri)))]
    prefer_huge_pages(start, layout.size());
    // SAFETY: the global allocator gave room for exactly `len` values, and zero is a valid `T`.
    Ok(unsafe { Vec::from_raw_parts(start.cast(), len, len) })
}

/// Faulting in small pages costs more than the copy that fills them.
#[cfg(all(target_os = "linux", not(miri)))]
fn prefer_huge_pages(start: *mut u8, size: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if size >= 2 * HUGE_PAGE {
        let skip = start.addr().wrapping_neg() % HUGE_PAGE;
        let length = (size - skip) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is within the allocation, and the advice changes no byte. A kernel
        // without huge pages refuses it, which does no harm.
        unsafe { libc::madvise(start.add(skip).cast(), length, libc::MADV_HUGEPAGE) };
    }
}
