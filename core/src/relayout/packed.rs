//! Layout changes in which a side has several elements in a byte (S4).

use std::cell::Cell;
use std::ops::{ControlFlow, Range};

use super::kernels::{Packing, fence};
use super::machine::Writer;
use super::nest::{Ends, Nest};
use super::plan::{Change, for_each_window};
use super::walk::{Lead, Piece, walk};

thread_local!(static WINDOW: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

/// Lends `len` bytes of this thread's window.
fn with_window(len: usize, body: impl FnOnce(*mut u8)) {
    let mut window = WINDOW.try_with(Cell::take).unwrap_or_default();
    window.resize(window.len().max(len + 64), 0);
    let start = window.as_mut_ptr();
    body(start.wrapping_add(start.addr().wrapping_neg() % 64));
    _ = WINDOW.try_with(|slot| slot.set(window));
}

// As in `plan`, `ends` are where offset 0 of each side would be, and each function is unsafe on the
// terms of `Plan::run`. An element has one byte, so slots and unpacked offsets are the same.
impl Change {
    /// Moves the elements in a range of the leading side's slots, which starts on a granule.
    pub(super) unsafe fn convert_packed(
        &self,
        writer: Writer,
        ends: Ends,
        lead: Lead,
        slots: Range<u64>,
    ) {
        let signed = self.src.element.is_signed_integer();
        let [from, to] = [&self.src, &self.dst]
            .map(|side| side.packed.map(|bits| Packing { bits: bits as usize, signed }));
        let (kernels, window) = (writer.machine.kernels, writer.machine.window_bytes);
        let cached = Writer { streaming: false, ..writer };
        let place = |side: Option<Packing>, slot: u64| {
            side.map_or(slot as usize, |side| slot as usize / 8 * side.bits) as isize
        };
        let body = |slots: Range<u64>| {
            let len = (slots.end - slots.start) as usize;
            let here = ends.offset(place(from, slots.start), place(to, slots.start));
            // SAFETY: each arm reads and writes the elements of `slots` alone, and a window of
            // `len` bytes. Windows start on granules, so no two share a byte of the leading side.
            unsafe {
                match (from, to, lead) {
                    (None, Some(to), _) if self.same_order => {
                        (kernels.pack)(here, len, to, writer.streaming);
                    }
                    (Some(from), None, _) if self.same_order => {
                        (kernels.unpack)(here, len, from, writer.streaming);
                    }
                    (Some(from), Some(to), _) if self.same_order => with_window(len, |window| {
                        (kernels.unpack)(Ends { dst: window, ..here }, len, from, false);
                        (kernels.pack)(Ends { src: window, ..here }, len, to, writer.streaming);
                    }),
                    (_, Some(to), Lead::Dst) => with_window(len, |window| {
                        let dst = window.wrapping_sub(slots.start as usize);
                        self.gather(cached, Ends { dst, ..ends }, from, slots);
                        (kernels.pack)(Ends { src: window, ..here }, len, to, writer.streaming);
                    }),
                    (_, None, Lead::Dst) => self.gather(cached, ends, from, slots),
                    (Some(from), _, Lead::Src) => with_window(len, |window| {
                        (kernels.unpack)(Ends { dst: window, ..here }, len, from, false);
                        let src = window.wrapping_sub(slots.start as usize);
                        self.scatter(writer, Ends { src, ..ends }, to, slots);
                    }),
                    (None, _, Lead::Src) => self.scatter(writer, ends, to, slots),
                }
            }
            fence();
        };
        // A range of unpacked output may start inside a byte of the input.
        let mut start = slots.start;
        if from.is_some() && !start.is_multiple_of(8) {
            start = start.next_multiple_of(8).min(slots.end);
            // SAFETY: this is a part of `slots`.
            unsafe { self.gather(cached, ends, from, slots.start..start) };
        }
        for_each_window(start..slots.end, window, &body);
    }

    /// Fills a range of the unpacked destination's slots.
    unsafe fn gather(&self, writer: Writer, ends: Ends, from: Option<Packing>, slots: Range<u64>) {
        // SAFETY: the pieces lie within `slots`.
        unsafe {
            let Some(from) = from else { return self.convert(writer, ends, Lead::Dst, slots) };
            _ = walk(&self.src, &self.dst, Lead::Dst, slots, &mut |piece| {
                match piece {
                    Piece::Padding(nest) => writer.clear_nest(ends.dst, &nest),
                    Piece::Data(nest) => for_each_element(&nest, |src, dst| {
                        ends.dst.wrapping_add(dst).write(from.read(ends.src, src));
                    }),
                }
                ControlFlow::Continue(())
            });
        }
    }

    /// Spreads a range of the unpacked source's slots. A packed destination was zeroed before.
    unsafe fn scatter(&self, writer: Writer, ends: Ends, to: Option<Packing>, slots: Range<u64>) {
        // SAFETY: the pieces lie within `slots`. Threads meet in packed bytes only atomically.
        unsafe {
            let Some(to) = to else { return self.convert(writer, ends, Lead::Src, slots) };
            _ = walk(&self.src, &self.dst, Lead::Src, slots, &mut |piece| {
                if let Piece::Data(nest) = piece {
                    for_each_element(&nest, |src, dst| {
                        to.merge(ends.dst, dst, ends.src.wrapping_add(src).read());
                    });
                }
                ControlFlow::Continue(())
            });
        }
    }
}

/// Calls `body` with each element's two slots.
fn for_each_element(nest: &Nest, mut body: impl FnMut(usize, usize)) {
    let origin = Ends { src: std::ptr::null(), dst: std::ptr::null_mut() };
    origin.offset(nest.src, nest.dst).for_each(&nest.axes, |at| {
        (0..nest.unit).for_each(|index| body(at.src.addr() + index, at.dst.addr() + index));
    });
}
