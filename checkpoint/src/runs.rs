//! Where a rectangular part of a dense array lies: runs of one length, at regular strides.

use std::ops::Range;

/// The runs of a block, in rising order. Positions count whatever unit the block was made in.
#[derive(Debug, Clone)]
pub(crate) struct Runs {
    first: u64,
    len: u64,
    /// The count and the stride of each level of repetition, the fastest first.
    repeats: Vec<(u64, u64)>,
}

impl Runs {
    /// One run of `len` units from the start.
    pub(crate) fn whole(len: u64) -> Self {
        Self { first: 0, len, repeats: Vec::new() }
    }

    /// A block that is not empty. `axes` has each dimension's size and the block's range in it, from
    /// minor to major. An element takes `width` units.
    pub(crate) fn new(axes: impl IntoIterator<Item = (u64, Range<u64>)>, width: u64) -> Self {
        let (mut runs, mut stride) = (Self::whole(width), width);
        for (size, range) in axes {
            let count = range.end - range.start;
            runs.first += range.start * stride;
            if runs.len == stride {
                runs.len *= count;
            } else if count > 1 {
                runs.repeats.push((count, stride));
            }
            stride *= size;
        }
        runs
    }

    /// The same runs in bytes, where a unit has `bits` bits, if each starts and ends with a byte.
    pub(crate) fn in_bytes(&self, bits: u32) -> Option<Self> {
        let bytes = |units: u64| {
            let bits = u128::from(units) * u128::from(bits);
            (bits % 8 == 0).then_some((bits / 8) as u64)
        };
        let repeats = self.repeats.iter().map(|&(count, stride)| Some((count, bytes(stride)?)));
        Some(Self {
            first: bytes(self.first)?,
            len: bytes(self.len)?,
            repeats: repeats.collect::<Option<_>>()?,
        })
    }

    /// The length of each run.
    pub(crate) fn run_len(&self) -> u64 {
        self.len
    }

    /// Where the units `part` of the block lie, when its runs are counted end to end.
    pub(crate) fn locate(&self, part: Range<u64>) -> impl Iterator<Item = Range<u64>> + Clone {
        let (count, stride) = self.repeats.first().copied().unwrap_or((1, 0));
        // The next run's start, and how many runs follow at the fastest stride. Keeping them saves
        // the divisions for all but the first run of a row.
        let (mut start, mut left) = (0, 0);
        let mut at = part.start;
        std::iter::from_fn(move || {
            if at >= part.end {
                return None;
            }
            let mut skipped = 0;
            if left == 0 {
                let run = at / self.len;
                let step =
                    |(rest, start), &(count, stride)| (rest / count, start + rest % count * stride);
                start = self.repeats.iter().fold((run, self.first), step).1;
                (left, skipped) = (count - run % count, at % self.len);
            }
            let (from, len) = (start + skipped, (self.len - skipped).min(part.end - at));
            (at, start, left) = (at + len, start + stride, left - 1);
            Some(from..from + len)
        })
    }

    /// Every run.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.locate(0..self.repeats.iter().fold(self.len, |total, (count, _)| total * count))
    }
}
