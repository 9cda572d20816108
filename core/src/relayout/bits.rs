//! Reads and writes single elements that are narrower than a byte.

use std::sync::atomic::{AtomicU8, Ordering};

/// How elements narrower than a byte are stored.
#[derive(Debug, Clone, Copy)]
pub(super) struct Packing {
    pub(super) bits: usize,
    pub(super) signed: bool,
    /// Whether every byte but zero packs as 1, as typed reads of `pred` take it.
    pub(super) truth: bool,
}

impl Packing {
    /// The element in the low bits of `value`, as a byte.
    #[inline(always)]
    pub(super) fn widen(self, value: u8) -> u8 {
        let spare = 8 - self.bits;
        if self.signed { ((value << spare) as i8 >> spare) as u8 } else { value << spare >> spare }
    }

    /// # Safety
    /// The bytes that hold element `slot` are readable.
    #[inline(always)]
    pub(super) unsafe fn read(self, packed: *const u8, slot: usize) -> u8 {
        let (at, shift) = (packed.wrapping_add(slot * self.bits / 8), slot * self.bits % 8);
        // SAFETY: the second byte is read only if the element reaches into it.
        self.widen(unsafe {
            let high = if shift + self.bits > 8 { at.add(1).read() << (8 - shift) } else { 0 };
            at.read() >> shift | high
        })
    }

    /// Sets an element that is zero.
    ///
    /// # Safety
    /// The bytes that hold element `slot` are writable, and others use them only through this call.
    #[inline(always)]
    pub(super) unsafe fn merge(self, packed: *mut u8, slot: usize, value: u8) {
        let (at, shift) = (packed.wrapping_add(slot * self.bits / 8), slot * self.bits % 8);
        let value = if self.truth { value.min(1) } else { value };
        let bits = u16::from(Self { signed: false, ..self }.widen(value)) << shift;
        for (index, byte) in bits.to_le_bytes().into_iter().enumerate() {
            if byte != 0 {
                // SAFETY: a byte with a bit to set holds a part of the element.
                unsafe { AtomicU8::from_ptr(at.add(index)).fetch_or(byte, Ordering::Relaxed) };
            }
        }
    }
}
