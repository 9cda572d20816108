//! Plans copies at any byte offsets as copies of whole words and one pass of a shader.
//!
//! The words around each source are gathered in one scratch buffer, and those around each
//! destination in another. The shader moves the bytes from the first to the second, whose words are
//! then put back. So the user's buffers need only allow copies, and no binding limit applies to them.

use std::ops::Range;

use crate::memory::{WORD, words};

/// The size of each scratch buffer.
pub(super) const SCRATCH: u64 = 4 << 20;
/// The most bytes that one workgroup moves.
const PIECE: u64 = 16 << 10;
/// The most workgroups in one pass. Every device allows 65,535.
const PIECES: usize = 32 << 10;
/// Carrying this many bytes between two ranges along is cheaper than another command.
const GAP: u64 = 256;

/// A copy between two buffers, each known by a `B`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Bytes<B> {
    pub(super) src: (B, u64),
    pub(super) dst: (B, u64),
    pub(super) len: u64,
}

/// Whole words of a buffer, and where they lie in scratch.
#[derive(Debug)]
pub(super) struct Window<B> {
    pub(super) buffer: B,
    pub(super) range: Range<u64>,
    pub(super) scratch: u64,
}

/// As much as the scratch buffers hold at once.
#[derive(Debug)]
pub(super) struct Round<B> {
    pub(super) sources: Vec<Window<B>>,
    /// No two of these share a word.
    pub(super) destinations: Vec<Window<B>>,
    /// For the shader: the byte offset in each scratch buffer, and the length.
    pub(super) pieces: Vec<[u32; 3]>,
}

/// Splits `copies`, whose destinations are disjoint, into rounds that run one after another.
pub(super) fn plan<B: Copy + Ord>(mut copies: Vec<Bytes<B>>) -> Vec<Round<B>> {
    // In this order, destinations that share a word follow each other, and so share a window.
    copies.sort_unstable_by_key(|copy| copy.dst);
    let new_round = || Round { sources: Vec::new(), destinations: Vec::new(), pieces: Vec::new() };
    let is_full = |windows: &[Window<B>]| used(windows) + GAP + PIECE + 2 * WORD > SCRATCH;
    let (mut rounds, mut round) = (Vec::new(), new_round());
    for Bytes { src, dst, len } in copies {
        for done in (0..len).step_by(PIECE as usize) {
            if is_full(&round.sources)
                || is_full(&round.destinations)
                || round.pieces.len() == PIECES
            {
                rounds.push(std::mem::replace(&mut round, new_round()));
            }
            let len = PIECE.min(len - done);
            let from = place(&mut round.sources, src.0, src.1 + done, len);
            let to = place(&mut round.destinations, dst.0, dst.1 + done, len);
            round.pieces.push([from, to, len].map(|value| value as u32));
        }
    }
    if !round.pieces.is_empty() {
        rounds.push(round);
    }
    rounds
}

fn used<B>(windows: &[Window<B>]) -> u64 {
    windows.last().map_or(0, |last| last.scratch + last.range.end - last.range.start)
}

/// Widens the last window, or adds one, to hold these bytes, and returns their offset in scratch.
fn place<B: Eq>(windows: &mut Vec<Window<B>>, buffer: B, at: u64, len: u64) -> u64 {
    let range = words(at, len);
    if let Some(last) = windows.last_mut()
        && last.buffer == buffer
        && (last.range.start..=last.range.end + GAP).contains(&range.start)
    {
        last.range.end = last.range.end.max(range.end);
        return last.scratch + at - last.range.start;
    }
    let scratch = used(windows);
    windows.push(Window { buffer, range, scratch });
    scratch + at % WORD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_in_a_word_share_a_window() {
        let byte = |from, to| Bytes { src: (0, from), dst: (1, to), len: 1 };
        let rounds = plan(vec![byte(9000, 7), byte(1, 5000), byte(2, 5)]);
        let ranges: Vec<_> = rounds[0].destinations.iter().map(|w| w.range.clone()).collect();
        assert_eq!(ranges, [4..8, 5000..5004]);
        assert_eq!(rounds[0].pieces, [[2, 1, 1], [4, 3, 1], [9, 4, 1]]);
    }

    #[test]
    fn rounds_fit_in_scratch_and_cover_every_byte() {
        let mut copies = vec![Bytes { src: (0, 1), dst: (1, 2), len: 3 * SCRATCH + 5 }];
        copies.extend((0..100_000).map(|i| Bytes { src: (0, i * 259), dst: (2, i * 3), len: 3 }));
        copies.extend((0..100_000).map(|i| Bytes { src: (0, i), dst: (3, i), len: 1 }));
        let total: u64 = copies.iter().map(|copy| copy.len).sum();
        let rounds = plan(copies);
        for round in &rounds {
            assert!(used(&round.sources) <= SCRATCH && used(&round.destinations) <= SCRATCH);
            assert!(round.pieces.len() <= PIECES);
        }
        let pieces = rounds.iter().flat_map(|round| &round.pieces);
        assert_eq!(pieces.map(|piece| u64::from(piece[2])).sum::<u64>(), total);
    }
}
