//! Vector kernels for records that do not fill whole lanes.
//!
//! A lane that is loaded or stored reaches on into the next record. Stores go in rising order, so
//! each puts right what the one before wrote too far, and `portable` moves the last records.

use super::vector::{LANE, Vector, interleave, pick_from, tiles};
use super::{Ahead, Axis, Ends, Pattern, Weave, portable, with_constant};

/// Zips or unzips 9 to 15 rows of bytes, as if there were 16.
#[inline(always)]
pub(super) unsafe fn weave<V: Vector, const ZIP: bool>(
    ends: Ends,
    weave @ Weave { rows, stride, len, repeat, .. }: Weave,
    ahead: &mut Ahead,
) -> bool {
    // Several lanes would not be stored in rising order.
    if len <= V::BYTES || (ZIP && V::LANES > 1) {
        return false;
    }
    let last = Weave { len: 1, repeat: Axis::ONCE, ..weave };
    for ends in (0..repeat.count).map(|turn| ends.along(&repeat, turn)) {
        // SAFETY: a lane spans less than two records of the woven row, and no tile has the last.
        unsafe {
            for first in tiles(len - 1, V::BYTES) {
                ahead.advance(rows * V::BYTES);
                let apart = |row: usize| row as isize * stride + first as isize;
                let woven = |record: usize| (first + record) * rows;
                let mut tile = [V::splat(&[0; LANE]); LANE];
                for (k, input) in tile.iter_mut().enumerate() {
                    *input = match ZIP {
                        true => V::load(ends.src.wrapping_offset(apart(k.min(rows - 1)))),
                        false => {
                            V::load_lanes(|lane| ends.src.wrapping_add(woven(lane * LANE + k)))
                        }
                    };
                }
                for (k, output) in interleave::<V, 1, LANE>(tile).iter().enumerate() {
                    if ZIP {
                        output.store(ends.dst.add(woven(k)));
                    } else if k < rows {
                        output.store(ends.dst.wrapping_offset(apart(k)));
                    }
                }
            }
            match ZIP {
                true => portable::zip(ends.skip(len - 1, (len - 1) * rows), last, ahead),
                false => portable::unzip(ends.skip((len - 1) * rows, len - 1), last, ahead),
            }
        }
    }
    true
}

#[inline(always)]
pub(super) unsafe fn permute<V: Vector>(ends: Ends, pattern: Pattern, ahead: &mut Ahead) -> bool {
    if V::LANES > 1 {
        return false;
    }
    // SAFETY: the caller's promise.
    with_constant!(K = pattern.record().div_ceil(LANE), [1, 2, 3, 4], unsafe {
        permute_as::<V, K>(ends, pattern, ahead)
    });
    true
}

/// Takes as many records at a time as fit in `K` lanes.
#[inline(always)]
unsafe fn permute_as<V: Vector, const K: usize>(ends: Ends, pattern: Pattern, ahead: &mut Ahead) {
    let (Pattern { unit, from, count }, record) = (pattern, pattern.record());
    let step = K * LANE / record * record;
    let mut picks = [[[0x80; LANE]; K]; K];
    for to in 0..step {
        let from = to - to % record + from[to % record / unit] as usize + to % unit;
        picks[to / LANE][from / LANE][to % LANE] = (from % LANE) as u8;
    }
    let (mut at, mut next) = (0, ahead.clone());
    // SAFETY: the loop keeps within the records, and the last call has those that are left.
    unsafe {
        while at + K * LANE <= count * record {
            next.advance(step);
            let mut inputs = [V::splat(&[0; LANE]); K];
            for (k, input) in inputs.iter_mut().enumerate() {
                *input = V::load(ends.src.add(at + k * LANE));
            }
            for (k, picks) in picks.iter().enumerate() {
                pick_from(&inputs, picks).store(ends.dst.add(at + k * LANE));
            }
            at += step;
        }
        *ahead = next;
        portable::permute(
            ends.skip(at, at),
            Pattern { count: count - at / record, ..pattern },
            ahead,
        );
    }
}
