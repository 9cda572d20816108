//! The vector kernels, written once for any instruction set whose registers have 16-byte lanes.
//!
//! Everything here is inlined into functions that enable the instruction set. A closure would not
//! inherit it, so plain loops hold the operations. A last, partial tile steps back to overlap the
//! one before it; what is smaller than one tile goes to a narrower register or to `portable`.

use std::mem::MaybeUninit;

pub(super) use super::overlapping::permute;
use super::{
    Ahead, Axis, Ends, LINE, Matrix, Packing, Weave, overlapping, portable, with_constant,
};

pub(super) const LANE: usize = 16;

/// A register. Each operation needs a CPU that has it, and pointers that are valid for its bytes.
pub(super) trait Vector: Copy {
    const BYTES: usize = size_of::<Self>();
    const LANES: usize = Self::BYTES / LANE;

    unsafe fn load(src: *const u8) -> Self;
    unsafe fn store(self, dst: *mut u8);
    /// Stores past the cache, to an aligned place.
    unsafe fn stream(self, dst: *mut u8);
    /// Loads the same 16 bytes into every lane.
    unsafe fn splat(lane: &[u8; LANE]) -> Self;
    /// Loads each lane from its own place.
    unsafe fn load_lanes(src: impl Fn(usize) -> *const u8) -> Self;
    /// Stores the lanes `stride` bytes apart.
    unsafe fn store_lanes(self, dst: *mut u8, stride: usize);
    /// In each lane, interleaves the units of the low halves, and those of the high halves.
    unsafe fn zip<const E: usize>(self, other: Self) -> [Self; 2];
    /// In each lane, picks bytes by index. An index with its top bit set gives zero.
    unsafe fn pick(self, indices: Self) -> Self;
    /// In each lane, the 16-bit words of `self` and then of `other`, which are below 256, as bytes.
    unsafe fn narrow(self, other: Self) -> Self;
    /// Shifts each 16-bit word down.
    unsafe fn shift_down(self, bits: usize) -> Self;
    /// The lesser of each pair of bytes.
    unsafe fn min(self, other: Self) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
}

/// Makes the `KERNELS` of an instruction set. What is too small for its registers goes to the set
/// `$narrower`.
macro_rules! kernels {
    ($name:literal, $features:literal, $vector:ty, $narrower:expr) => {
        pub(super) static KERNELS: super::Kernels =
            super::Kernels { name: $name, stream, runs, transpose, zip, unzip, permute, pack, unpack };

        kernels!(@ $features, $vector, $narrower, stream(len: usize, ahead: &mut super::Ahead));
        kernels!(@ $features, $vector, $narrower, runs(unit: usize, axis: super::Axis, ahead: &mut super::Ahead));
        kernels!(@ $features, $vector, $narrower, transpose(matrix: super::Matrix, ahead: &mut super::Ahead));
        kernels!(@ $features, $vector, $narrower, zip(weave: super::Weave, ahead: &mut super::Ahead));
        kernels!(@ $features, $vector, $narrower, unzip(weave: super::Weave, ahead: &mut super::Ahead));
        kernels!(@ $features, $vector, $narrower, permute(pattern: super::Pattern, ahead: &mut super::Ahead));
        kernels!(@ $features, $vector, $narrower, pack(len: usize, packing: super::Packing));
        kernels!(@ $features, $vector, $narrower, unpack(len: usize, packing: super::Packing));
    };
    (@ $features:literal, $vector:ty, $narrower:expr, $kernel:ident($($name:ident: $type:ty),*)) => {
        #[target_feature(enable = $features)]
        unsafe fn $kernel(ends: super::Ends, $($name: $type),*) {
            // SAFETY: the caller's promise. A CPU with this set has the narrower one too.
            unsafe {
                if !super::vector::$kernel::<$vector>(ends, $($name),*) {
                    ($narrower.$kernel)(ends, $($name),*);
                }
            }
        }
    };
}
pub(super) use kernels;

/// The starts of tiles of `size` that cover `len`, which is at least `size`.
#[inline(always)]
pub(super) fn tiles(len: usize, size: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(size)).map(move |tile| (tile * size).min(len - size))
}

// Each kernel below does all of its work and returns `true`, or does nothing.

#[inline(always)]
pub(super) unsafe fn stream<V: Vector>(ends: Ends, len: usize, ahead: &mut Ahead) -> bool {
    let mut next = ahead.clone();
    for line in 0..len / LINE {
        next.advance(LINE);
        for part in 0..LINE / V::BYTES {
            let at = line * LINE + part * V::BYTES;
            // SAFETY: this is below `len`, and aligned as the destination is.
            unsafe { V::load(ends.src.add(at)).stream(ends.dst.add(at)) };
        }
    }
    *ahead = next;
    true
}

#[inline(always)]
pub(super) unsafe fn runs<V: Vector>(
    ends: Ends,
    unit: usize,
    axis: Axis,
    ahead: &mut Ahead,
) -> bool {
    if unit < LINE {
        return false;
    }
    let mut next = ahead.clone();
    for turn in 0..axis.count {
        for start in tiles(unit, LINE) {
            next.advance(LINE);
            let at = ends.along(&axis, turn).skip(start, start);
            for part in 0..LINE / V::BYTES {
                // SAFETY: the tile lies within the run.
                unsafe { V::load(at.src.add(part * V::BYTES)).store(at.dst.add(part * V::BYTES)) };
            }
        }
    }
    *ahead = next;
    true
}

#[inline(always)]
pub(super) unsafe fn transpose<V: Vector>(ends: Ends, matrix: Matrix, ahead: &mut Ahead) -> bool {
    let [height, width] = [matrix.src_rows, matrix.dst_rows].map(|rows| rows.len() * matrix.unit);
    if height < V::BYTES || width < LANE || !LANE.is_multiple_of(matrix.unit) {
        return false;
    }
    // More than eight rows with a stride of a power of two would push each other out of the cache.
    let by_lines = V::LANES > 1 && V::BYTES / matrix.unit > 8 && height.min(width) >= LINE;
    let mut next = ahead.clone();
    // SAFETY: the caller's promise, and the matrix has room for a tile.
    unsafe {
        match matrix.unit {
            1 if by_lines => transpose_lines::<V, 1, 8>(ends, matrix, &mut next),
            2 if by_lines => transpose_lines::<V, 2, 8>(ends, matrix, &mut next),
            4 if by_lines => transpose_lines::<V, 4, 4>(ends, matrix, &mut next),
            unit => with_constant!(E = unit, [1, 2, 4, 8, 16], {
                transpose_lanes::<V, E, { LANE / E }>(ends, matrix, &mut next);
            }),
        }
    }
    *ahead = next;
    true
}

/// In each lane, interleaves the units of `N` rows. That transposes them if they make a square.
#[inline(always)]
pub(super) unsafe fn interleave<V: Vector, const E: usize, const N: usize>(
    mut rows: [V; N],
) -> [V; N] {
    for _ in 0..N.ilog2() {
        let before = rows;
        for k in 0..N / 2 {
            // SAFETY: the caller's promise.
            [rows[2 * k], rows[2 * k + 1]] = unsafe { before[k].zip::<E>(before[k + N / 2]) };
        }
    }
    rows
}

/// Transposes tiles that are one lane (`N` units) wide and one register high.
#[inline(always)]
unsafe fn transpose_lanes<V: Vector, const E: usize, const N: usize>(
    ends: Ends,
    Matrix { src_rows, dst_rows, .. }: Matrix,
    ahead: &mut Ahead,
) {
    for j in tiles(src_rows.len(), N * V::LANES) {
        let mut from = [[0; N]; 4];
        from.as_flattened_mut()[..N * V::LANES].copy_from_slice(&src_rows[j..j + N * V::LANES]);
        for i in tiles(dst_rows.len(), N) {
            ahead.advance(N * V::BYTES);
            let at = ends.skip(i * E, j * E);
            // SAFETY: the tile lies within the matrix.
            unsafe {
                let mut rows = [V::splat(&[0; LANE]); N];
                for (k, row) in rows.iter_mut().enumerate() {
                    *row = V::load_lanes(|lane| at.src.wrapping_offset(from[lane][k]));
                }
                let rows = interleave::<V, E, N>(rows);
                for (k, row) in rows.iter().enumerate() {
                    row.store(at.dst.wrapping_offset(*dst_rows.get_unchecked(i + k)));
                }
            }
        }
    }
}

/// The most tiles that [`transpose_lines`] takes side by side.
const ABREAST: usize = 4;

#[repr(C, align(64))]
struct Halfway([u8; ABREAST * (LINE + 1) * LINE]);

/// Transposes tiles that are one line wide and high, so that no line is visited twice.
///
/// A first pass interleaves groups of `N` rows into pieces of 8 or 16 bytes, each a part of one
/// output row. A second pass gathers the pieces.
#[inline(always)]
unsafe fn transpose_lines<V: Vector, const E: usize, const N: usize>(
    ends: Ends,
    Matrix { src_rows, dst_rows, .. }: Matrix,
    ahead: &mut Ahead,
) {
    let (side, pieces) = (LINE / E, LANE / (N * E));
    let mut halfway = MaybeUninit::<Halfway>::uninit();
    let halfway = halfway.as_mut_ptr().cast::<u8>();
    for j in tiles(src_rows.len(), side) {
        for first in (0..dst_rows.len()).step_by(ABREAST * side) {
            let count = (dst_rows.len() - first).div_ceil(side).min(ABREAST);
            let abreast = (0..count).map(|tile| {
                let i = (first + tile * side).min(dst_rows.len() - side);
                (i, halfway.wrapping_add(tile * (side + 1) * LINE))
            });
            // SAFETY: the tiles lie within the matrix. For each, the first pass writes `side` lines
            // of `halfway`, and the second reads those.
            unsafe {
                for (group, from) in src_rows[j..j + side].chunks_exact(N).enumerate() {
                    let from: [_; N] = std::array::from_fn(|k| ends.src.wrapping_offset(from[k]));
                    for (i, halfway) in abreast.clone() {
                        ahead.advance(N * LINE / 2);
                        for part in 0..LINE / V::BYTES {
                            let mut rows = [V::splat(&[0; LANE]); N];
                            for (row, from) in rows.iter_mut().zip(from) {
                                *row = V::load(from.add(i * E + part * V::BYTES));
                            }
                            for (k, row) in interleave::<V, E, N>(rows).iter().enumerate() {
                                row.store(halfway.add((group * N + k) * LINE + part * V::BYTES));
                            }
                        }
                    }
                }
                let dst = ends.dst.wrapping_add(j * E);
                for (i, halfway) in abreast {
                    for (column, to) in dst_rows[i..i + side].chunks_exact(LANE / E).enumerate() {
                        ahead.advance(LANE / E * LINE / 2);
                        for (k, to) in to.chunks_exact(pieces).enumerate() {
                            let to = [to[0], to[pieces - 1]];
                            let first = halfway.add(k * LINE + column * LANE).cast_const();
                            for part in 0..LINE / V::BYTES {
                                let group = |lane: usize| (part * V::LANES + lane) * pieces;
                                let lanes =
                                    |lane: usize| first.wrapping_add(group(lane) * N * LINE);
                                let mut rows = [V::load_lanes(lanes); 2];
                                if pieces == 2 {
                                    let next =
                                        V::load_lanes(|lane| lanes(lane).wrapping_add(N * LINE));
                                    rows = rows[0].zip::<8>(next);
                                }
                                for (row, offset) in rows[..pieces].iter().zip(to) {
                                    row.store(dst.wrapping_offset(offset).add(part * V::BYTES));
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn zip<V: Vector>(ends: Ends, weave: Weave, ahead: &mut Ahead) -> bool {
    // SAFETY: the caller's promise.
    unsafe { weave_any::<V, true>(ends, weave, ahead) }
}

#[inline(always)]
pub(super) unsafe fn unzip<V: Vector>(ends: Ends, weave: Weave, ahead: &mut Ahead) -> bool {
    // SAFETY: the caller's promise.
    unsafe { weave_any::<V, false>(ends, weave, ahead) }
}

#[inline(always)]
unsafe fn weave_any<V: Vector, const ZIP: bool>(
    ends: Ends,
    weave: Weave,
    ahead: &mut Ahead,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        match weave.rows {
            9.. => overlapping::weave::<V, ZIP>(ends, weave, ahead),
            rows => with_constant!(K = rows, [2, 3, 4, 5, 6, 7, 8], {
                shuffle::<V, ZIP, K>(ends, weave, ahead)
            }),
        }
    }
}

/// For units of 1, 2, 4 and 8 bytes: what each of `K` output lanes picks from each input lane.
const fn picks<const K: usize>(zips: bool) -> [[[[u8; LANE]; K]; K]; 4] {
    let mut picks = [[[[0x80; LANE]; K]; K]; 4];
    let mut case = 0;
    while case < 4 * K * LANE {
        let (size, woven) = (case / (K * LANE), case % (K * LANE));
        let unit = 1 << size;
        let (row, byte) = (woven / unit % K, woven / unit / K * unit + woven % unit);
        if zips {
            picks[size][woven / LANE][row][woven % LANE] = byte as u8;
        } else {
            picks[size][row][woven / LANE][byte] = (woven % LANE) as u8;
        }
        case += 1;
    }
    picks
}

/// One vector of the bytes that `picks` takes from each of `inputs`.
#[inline(always)]
pub(super) unsafe fn pick_from<V: Vector, const K: usize>(
    inputs: &[V; K],
    picks: &[[u8; LANE]; K],
) -> V {
    // SAFETY: the caller's promise that the processor has `V`; no pointer is used.
    unsafe {
        let mut output = V::splat(&[0; LANE]);
        for (input, indices) in inputs.iter().zip(picks) {
            output = output.or(input.pick(V::splat(indices)));
        }
        output
    }
}

/// Zips or unzips `K` rows: one lane of each row makes `K` lanes of the woven one.
#[inline(always)]
unsafe fn shuffle<V: Vector, const ZIP: bool, const K: usize>(
    ends: Ends,
    Weave { unit, stride, len, repeat, .. }: Weave,
    ahead: &mut Ahead,
) -> bool {
    if len * unit < V::BYTES {
        return false;
    }
    let table: &[_; 4] = &const { picks::<K>(ZIP) };
    let (picks, mut next) = (&table[unit.ilog2() as usize], ahead.clone());
    for turn in 0..repeat.count {
        let ends = ends.along(&repeat, turn);
        for start in tiles(len * unit, V::BYTES) {
            next.advance(K * V::BYTES);
            let at = if ZIP { ends.skip(start, K * start) } else { ends.skip(K * start, start) };
            // SAFETY: the tile lies within each row, and `K` times as much within the woven one.
            unsafe {
                let mut inputs = [V::splat(&[0; LANE]); K];
                for (k, input) in inputs.iter_mut().enumerate() {
                    *input = match ZIP {
                        true => V::load(at.src.wrapping_offset(k as isize * stride)),
                        false => V::load_lanes(|lane| at.src.wrapping_add((lane * K + k) * LANE)),
                    };
                }
                for (k, picks) in picks.iter().enumerate() {
                    let output = pick_from(&inputs, picks);
                    match ZIP {
                        true => output.store_lanes(at.dst.add(k * LANE), K * LANE),
                        false => output.store(at.dst.wrapping_offset(k as isize * stride)),
                    }
                }
            }
        }
    }
    *ahead = next;
    true
}

#[inline(always)]
pub(super) unsafe fn pack<V: Vector>(ends: Ends, len: usize, packing: Packing) -> bool {
    if packing.bits == 6 {
        return false;
    }
    // SAFETY: the caller's promise.
    with_constant!(BITS = packing.bits, [1, 2, 4], unsafe {
        pack_as::<V, { 8 / BITS }>(ends, len, packing)
    })
}

/// Packs `N` elements to a byte, by joining neighbours until one register is left.
#[inline(always)]
unsafe fn pack_as<V: Vector, const N: usize>(ends: Ends, len: usize, packing: Packing) -> bool {
    let done = len / (N * V::BYTES) * V::BYTES;
    // SAFETY: the loop packs the first `done * N` elements, and the last call the others.
    unsafe {
        for start in (0..done).step_by(V::BYTES) {
            let at = ends.skip(N * start, start);
            let mut parts = [V::splat(&[0; LANE]); N];
            for (k, part) in parts.iter_mut().enumerate() {
                *part = V::load_lanes(|lane| at.src.wrapping_add((lane * N + k) * LANE));
                if N == 8 && packing.truth {
                    *part = part.min(V::splat(&[1; LANE]));
                }
            }
            for round in 0..N.ilog2() {
                let (bits, count) = ((8 / N) << round, N >> round);
                let low = V::splat(&[(1 << bits) - 1; LANE]);
                let byte = V::splat(&bytemuck::cast([0xffu16.to_le(); 8]));
                for part in &mut parts[..count] {
                    let fields = part.and(low);
                    *part = fields.or(fields.shift_down(8 - bits)).and(byte);
                }
                for k in 0..count / 2 {
                    parts[k] = parts[2 * k].narrow(parts[2 * k + 1]);
                }
            }
            parts[0].store(at.dst);
        }
        portable::pack(ends.skip(N * done, done), len - N * done, packing);
    }
    true
}

#[inline(always)]
pub(super) unsafe fn unpack<V: Vector>(ends: Ends, len: usize, packing: Packing) -> bool {
    if packing.bits == 6 {
        return false;
    }
    // SAFETY: the caller's promise.
    with_constant!(BITS = packing.bits, [1, 2, 4], unsafe {
        unpack_as::<V, { 8 / BITS }>(ends, len, packing)
    })
}

/// Unpacks `N` elements from a byte: each position makes a row, and the rows are interleaved.
#[inline(always)]
unsafe fn unpack_as<V: Vector, const N: usize>(ends: Ends, len: usize, packing: Packing) -> bool {
    let done = len / (N * V::BYTES) * V::BYTES;
    if done == 0 {
        return false;
    }
    let packing = Packing { bits: 8 / N, ..packing };
    // SAFETY: the loop unpacks the first `done * N` elements, and the last call the others.
    unsafe {
        let widened = V::splat(&std::array::from_fn(|value| packing.widen(value as u8)));
        let nibble = V::splat(&[0x0f; LANE]);
        for start in (0..done).step_by(V::BYTES) {
            let at = ends.skip(start, N * start);
            let mut rows = [V::load(at.src); N];
            for (k, row) in rows.iter_mut().enumerate() {
                *row = widened.pick(row.shift_down(k * packing.bits).and(nibble));
            }
            for (k, row) in interleave::<V, 1, N>(rows).iter().enumerate() {
                row.store_lanes(at.dst.add(k * LANE), N * LANE);
            }
        }
        portable::unpack(ends.skip(done, N * done), len - N * done, packing);
    }
    true
}
