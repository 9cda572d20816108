//! Host memory as large copies want it: aligned, and on huge pages where the system has them.

use std::alloc::Layout;
use std::ptr::NonNull;

use crate::{Error, Result};

const PAGE: usize = 4096;

/// An allocation of host memory that starts on a page boundary and reads as zero when new.
///
/// It hands out a raw pointer, so that several threads can work on different parts at once.
#[derive(Debug)]
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
}

#[derive(Debug)]
enum Origin {
    Heap(NonNull<u8>, Layout),
    #[cfg(target_os = "linux")]
    Mapping(*mut libc::c_void, usize),
}

// SAFETY: it owns plain bytes, and gives no access to them but by raw pointer.
unsafe impl Send for HostMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Allocates `bytes`, or returns [`Error::OutOfMemory`].
    pub fn new(bytes: u64) -> Result<Self> {
        let allocate = |len| {
            #[cfg(target_os = "linux")]
            if len >= Self::HUGE_PAGE {
                return Self::map(len);
            }
            Self::from_heap(len)
        };
        usize::try_from(bytes)
            .ok()
            .and_then(allocate)
            .ok_or_else(|| Error::out_of_memory("the host", bytes))
    }

    /// The first byte.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Copies between host addresses as fast as the machine allows, on several threads when large.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    pub unsafe fn copy(src: *const u8, dst: *mut u8, len: usize) {
        // SAFETY: the caller's guarantee is the one needed.
        unsafe { crate::relayout::copy(src, dst, len) }
    }

    fn from_heap(len: usize) -> Option<Self> {
        // Asking the allocator for the alignment would make it clear every page now.
        let layout = Layout::from_size_align(len.checked_add(PAGE)?, 1).ok()?;
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) })?;
        // SAFETY: the step is below a page, and a page was added.
        let start = unsafe { base.add(base.addr().get().wrapping_neg() % PAGE) };
        Some(Self { start, len, origin: Origin::Heap(base, layout) })
    }
}

#[cfg(target_os = "linux")]
impl HostMemory {
    const HUGE_PAGE: usize = 2 << 20;

    fn map(len: usize) -> Option<Self> {
        let size = len.checked_add(Self::HUGE_PAGE)?;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping, at an address that the system picks, affects nothing else.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), size, access, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return None;
        }
        let start = base.wrapping_byte_add(base.addr().wrapping_neg() % Self::HUGE_PAGE);
        // SAFETY: the range lies in the mapping. A refusal only costs speed.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        Some(Self { start: NonNull::new(start.cast())?, len, origin: Origin::Mapping(base, size) })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        match self.origin {
            // SAFETY: this is the allocation that `from_heap` made.
            Origin::Heap(base, layout) => unsafe { std::alloc::dealloc(base.as_ptr(), layout) },
            #[cfg(target_os = "linux")]
            // SAFETY: this is the mapping that `map` made.
            Origin::Mapping(base, size) => _ = unsafe { libc::munmap(base, size) },
        }
    }
}
