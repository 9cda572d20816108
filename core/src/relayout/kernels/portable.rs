//! Kernels in plain Rust, for any CPU and for the edges that the vector kernels leave.

use super::{Ahead, Axis, Ends, Kernels, Matrix, Packing, Pattern, Weave, with_constant};

pub(super) static KERNELS: Kernels =
    Kernels { name: "portable", stream, runs, transpose, zip, unzip, permute, pack, unpack };

/// Moves `N` bytes.
#[inline(always)]
unsafe fn put<const N: usize>(ends: Ends) {
    // SAFETY: the caller's promise. An array of bytes needs no alignment.
    unsafe { ends.dst.cast::<[u8; N]>().write(ends.src.cast::<[u8; N]>().read()) }
}

unsafe fn stream(ends: Ends, len: usize, ahead: &mut Ahead) {
    ahead.advance(len);
    // SAFETY: the caller's promise.
    unsafe { ends.dst.copy_from_nonoverlapping(ends.src, len) }
}

pub(super) unsafe fn runs(ends: Ends, unit: usize, axis: Axis, ahead: &mut Ahead) {
    #[inline(always)]
    fn each(ends: Ends, unit: usize, axis: Axis, ahead: &mut Ahead, body: impl Fn(Ends)) {
        let batch = (512 / unit).max(1);
        for first in (0..axis.count).step_by(batch) {
            let end = axis.count.min(first + batch);
            ahead.advance((end - first) * unit);
            (first..end).for_each(|turn| body(ends.along(&axis, turn)));
        }
    }
    // SAFETY: each move lies within one run.
    unsafe {
        if unit >= 64 {
            let body = |at: Ends| at.dst.copy_from_nonoverlapping(at.src, unit);
            return each(ends, unit, axis, ahead, body);
        }
        with_constant!(N = 1usize << unit.ilog2(), [1, 2, 4, 8, 16, 32], {
            let reverses = Axis { src: -(N as isize), dst: N as isize, ..axis };
            if unit == N && axis == reverses {
                // With constant strides, a compiler makes vector code of it.
                each(ends, N, reverses, ahead, |at| put::<N>(at));
            } else if unit == N {
                each(ends, N, axis, ahead, |at| put::<N>(at));
            } else {
                // Two moves that overlap cover any size up to twice their own.
                each(ends, unit, axis, ahead, |at| {
                    put::<N>(at);
                    put::<N>(at.skip(unit - N, unit - N));
                });
            }
        });
    }
}

pub(super) unsafe fn transpose(ends: Ends, matrix: Matrix, ahead: &mut Ahead) {
    // SAFETY: the caller's promise.
    with_constant!(E = matrix.unit.next_power_of_two(), [1, 2, 4, 8, 16, 32], unsafe {
        match matrix.unit == E {
            true => transpose_as::<E>(ends, matrix, ahead),
            false => transpose_wider::<E>(ends, matrix, ahead),
        }
    });
}

/// Moves each unit as `E` bytes, which reach into the next unit of both rows. That one is written
/// later, and the last units of the rows are moved exactly.
unsafe fn transpose_wider<const E: usize>(ends: Ends, matrix: Matrix, ahead: &mut Ahead) {
    let Matrix { unit, src_rows, dst_rows } = matrix;
    let (last_i, last_j) = (dst_rows.len() - 1, src_rows.len() - 1);
    let at = |i: usize, j: usize| ends.offset(src_rows[j], dst_rows[i]).skip(i * unit, j * unit);
    let (groups, _) = src_rows[..last_j].as_chunks::<8>();
    // SAFETY: `E` is less than two units, and is used only where both rows have a next one.
    unsafe {
        for (group, rows) in groups.iter().enumerate() {
            for (i, &to) in dst_rows[..last_i].iter().enumerate() {
                ahead.advance(8 * unit);
                let at = ends.offset(0, to).skip(i * unit, 8 * group * unit);
                for (k, &from) in rows.iter().enumerate() {
                    put::<E>(at.offset(from, 0).skip(0, k * unit));
                }
            }
        }
        for j in 8 * groups.len()..last_j {
            ahead.advance(last_i * unit);
            (0..last_i).for_each(|i| put::<E>(at(i, j)));
        }
        let edges = (0..last_i).map(|i| at(i, last_j)).chain((0..=last_j).map(|j| at(last_i, j)));
        edges.for_each(|at| at.dst.copy_from_nonoverlapping(at.src, unit));
    }
}

pub(super) unsafe fn permute(ends: Ends, pattern: Pattern, ahead: &mut Ahead) {
    let (Pattern { unit, from, count }, record) = (pattern, pattern.record() as isize);
    for (to, &from) in from.iter().enumerate() {
        let ends = ends.offset(from, (to * unit) as isize);
        // SAFETY: this is one unit of each record.
        unsafe { runs(ends, unit, Axis { count, src: record, dst: record }, ahead) };
    }
}

/// Reads eight rows at a time, which any cache holds whatever their stride.
unsafe fn transpose_as<const E: usize>(ends: Ends, matrix: Matrix, ahead: &mut Ahead) {
    let (groups, rest) = matrix.src_rows.as_chunks::<8>();
    // SAFETY: only unit `i` of source row `j`, and unit `j` of destination row `i`, are touched.
    unsafe {
        for (group, rows) in groups.iter().enumerate() {
            let rows = rows.map(|row| ends.src.wrapping_offset(row).cast::<[u8; E]>());
            for (i, &row) in matrix.dst_rows.iter().enumerate() {
                ahead.advance(8 * E);
                let dst = ends.dst.wrapping_offset(row).cast::<[[u8; E]; 8]>();
                dst.add(group).write(std::array::from_fn(|j| rows[j].add(i).read()));
            }
        }
        for (j, &from) in (8 * groups.len()..).zip(rest) {
            ahead.advance(matrix.dst_rows.len() * E);
            for (i, &to) in matrix.dst_rows.iter().enumerate() {
                put::<E>(ends.offset(from, to).skip(i * E, j * E));
            }
        }
    }
}

pub(super) unsafe fn zip(ends: Ends, weave: Weave, ahead: &mut Ahead) {
    // SAFETY: the caller's promise.
    unsafe { weave_any::<true>(ends, weave, ahead) }
}

pub(super) unsafe fn unzip(ends: Ends, weave: Weave, ahead: &mut Ahead) {
    // SAFETY: the caller's promise.
    unsafe { weave_any::<false>(ends, weave, ahead) }
}

unsafe fn weave_any<const ZIP: bool>(ends: Ends, weave: Weave, ahead: &mut Ahead) {
    // A compiler can make vector code of the usual row counts, if they are constants.
    // SAFETY: the caller's promise.
    with_constant!(E = weave.unit, [1, 2, 4, 8], unsafe {
        match weave.rows {
            2 => weave_as::<ZIP, E>(ends, Weave { rows: 2, ..weave }, ahead),
            3 => weave_as::<ZIP, E>(ends, Weave { rows: 3, ..weave }, ahead),
            4 => weave_as::<ZIP, E>(ends, Weave { rows: 4, ..weave }, ahead),
            _ => weave_as::<ZIP, E>(ends, weave, ahead),
        }
    });
}

#[inline(always)]
unsafe fn weave_as<const ZIP: bool, const E: usize>(ends: Ends, weave: Weave, ahead: &mut Ahead) {
    for turn in 0..weave.repeat.count {
        let ends = ends.along(&weave.repeat, turn);
        ahead.advance(weave.len * weave.rows * E);
        for i in 0..weave.len {
            for row in 0..weave.rows {
                let apart = row as isize * weave.stride + (i * E) as isize;
                let woven = ((i * weave.rows + row) * E) as isize;
                // SAFETY: this is unit `i` of that row, on both sides.
                unsafe {
                    put::<E>(if ZIP {
                        ends.offset(apart, woven)
                    } else {
                        ends.offset(woven, apart)
                    })
                };
            }
        }
    }
}

/// The low `bits` of each field of `width` bits.
const fn low_bits(bits: usize, width: usize) -> u64 {
    (u64::MAX / (u64::MAX >> (64 - width))) * ((1 << bits) - 1)
}

pub(super) unsafe fn pack(ends: Ends, len: usize, packing: Packing) {
    // SAFETY: the caller's promise.
    with_constant!(BITS = packing.bits, [1, 2, 4, 6], unsafe {
        by_eights(ends, len, [8, BITS], |mut word| {
            if BITS == 1 && packing.truth {
                // Any of a byte's low seven bits carries into its top bit.
                word = (word | ((word & low_bits(7, 8)) + low_bits(7, 8))) >> 7;
            }
            // Each round closes the gap in every pair of fields.
            [1, 2, 4].into_iter().fold(word, |word, n| {
                let low = low_bits(n * BITS, n * 16);
                word & low | (word >> (n * 8) & low) << (n * BITS)
            })
        });
    });
}

pub(super) unsafe fn unpack(ends: Ends, len: usize, packing: Packing) {
    // SAFETY: the caller's promise.
    with_constant!(BITS = packing.bits, [1, 2, 4, 6], unsafe {
        let extension = if packing.signed { 0xff >> BITS << BITS } else { 0 };
        by_eights(ends, len, [BITS, 8], |word| {
            let word = [4, 2, 1].into_iter().fold(word, |word, n| {
                let low = low_bits(n * BITS, n * 16);
                word & low | (word >> (n * BITS) & low) << (n * 8)
            });
            word | ((word >> (BITS - 1) & low_bits(1, 8)) * extension)
        });
    });
}

/// Converts `len` elements, eight to a word, between two widths in bits.
#[inline(always)]
unsafe fn by_eights(ends: Ends, len: usize, [from, to]: [usize; 2], convert: impl Fn(u64) -> u64) {
    let group = |index: usize, count: usize| {
        let (at, mut word) = (ends.skip(index * from, index * to), [0; 8]);
        // SAFETY: these bytes hold `count` elements, all below `len`.
        unsafe {
            word.as_mut_ptr().copy_from_nonoverlapping(at.src, (count * from).div_ceil(8));
            word = convert(u64::from_le_bytes(word)).to_le_bytes();
            at.dst.copy_from_nonoverlapping(word.as_ptr(), (count * to).div_ceil(8));
        }
    };
    (0..len / 8).for_each(|index| group(index, 8));
    if !len.is_multiple_of(8) {
        group(len / 8, len % 8);
    }
}
