//! Vector clocks, and the uses of an allocation that may still be in flight.
//!
//! Work is checked when it is enqueued, so the verdict does not depend on the order in which it
//! then happens to run. One batch precedes another if it is earlier in the same stream, if the
//! later one's stream has waited for it, or if the host has seen it complete.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tensorferry_core::backend::StreamKind;

/// One stream's axis of every clock. Its batches are numbered from 1.
#[derive(Debug)]
pub(crate) struct Timeline {
    pub(crate) number: u64,
    pub(crate) kind: StreamKind,
    /// The last batch that the host has seen complete.
    seen: AtomicU64,
    /// While `record` is failing, the first batch that it has kept from starting; else `u64::MAX`.
    pub(crate) dormant_from: AtomicU64,
    /// Loss of the device ends all its work.
    lost: Arc<AtomicBool>,
}

impl Timeline {
    pub(crate) fn new(number: u64, kind: StreamKind, lost: Arc<AtomicBool>) -> Arc<Self> {
        Arc::new(Self {
            number,
            kind,
            seen: AtomicU64::new(0),
            dormant_from: AtomicU64::new(u64::MAX),
            lost,
        })
    }
}

/// One batch.
#[derive(Debug, Clone)]
pub(crate) struct Epoch {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) batch: u64,
}

impl Epoch {
    pub(crate) fn is_seen(&self) -> bool {
        let Timeline { seen, dormant_from, lost, .. } = &*self.timeline;
        seen.load(SeqCst) >= self.batch
            || dormant_from.load(SeqCst) <= self.batch
            || lost.load(SeqCst)
    }

    fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline) && self.batch >= other.batch
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Timeline { number, kind, .. } = &*self.timeline;
        write!(f, "batch {} of stream {number} ({kind})", self.batch)
    }
}

/// The latest batch of each stream that precedes some point. What the host has seen is left out,
/// since that precedes everything to come.
#[derive(Debug, Clone, Default)]
pub(crate) struct Clock(Vec<Epoch>);

impl Clock {
    pub(crate) fn advance(&mut self, epoch: &Epoch) {
        if !self.covers(epoch) {
            self.0.retain(|known| !known.is_seen() && !epoch.covers(known));
            self.0.push(epoch.clone());
        }
    }

    pub(crate) fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|epoch| self.advance(epoch));
    }

    /// Notes that the host has seen this point complete.
    pub(crate) fn see(&self) {
        for epoch in &self.0 {
            epoch.timeline.seen.fetch_max(epoch.batch, SeqCst);
        }
    }

    fn covers(&self, epoch: &Epoch) -> bool {
        self.0.iter().any(|known| known.covers(epoch))
    }
}

/// The bytes of one allocation that one batch touches, as sorted ranges that do not overlap.
#[derive(Debug, Default)]
pub(crate) struct Footprint {
    reads: Vec<Range<u64>>,
    writes: Vec<Range<u64>>,
}

impl Footprint {
    /// Adds a range that starts no sooner than any before it. If it conflicts with one of them,
    /// gives the bytes that they share.
    pub(crate) fn add(&mut self, range: Range<u64>, write: bool) -> Option<Range<u64>> {
        let shared = |ranges: &[Range<u64>]| ranges.last().and_then(|last| common(last, &range));
        let conflict = shared(&self.writes).or_else(|| shared(&self.reads).filter(|_| write));
        let ranges = if write { &mut self.writes } else { &mut self.reads };
        match ranges.last_mut() {
            Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
            _ => ranges.push(range),
        }
        conflict
    }

    /// Bytes over which the two conflict, and what each does to them.
    fn conflict(&self, later: &Self) -> Option<(Range<u64>, &'static str, &'static str)> {
        [
            (&self.writes, "writes", &later.writes, "writes"),
            (&self.writes, "writes", &later.reads, "reads"),
            (&self.reads, "reads", &later.writes, "writes"),
        ]
        .into_iter()
        .find_map(|(first, did, second, does)| {
            Some((second.iter().find_map(|range| overlap(first, range))?, did, does))
        })
    }
}

fn common(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|range| !range.is_empty())
}

fn overlap(sorted: &[Range<u64>], range: &Range<u64>) -> Option<Range<u64>> {
    common(sorted.get(sorted.partition_point(|other| other.end <= range.start))?, range)
}

/// The batches that use one allocation, and that the host has not yet seen complete.
#[derive(Debug, Default)]
pub(crate) struct Uses(Vec<(Epoch, Footprint)>);

impl Uses {
    /// Adds the batch `epoch`, which `clock` precedes, and describes its first race.
    pub(crate) fn add(
        &mut self,
        epoch: &Epoch,
        clock: &Clock,
        touched: Footprint,
    ) -> Option<String> {
        self.forget_seen();
        let mut unordered = self.0.iter().filter(|(earlier, _)| !clock.covers(earlier));
        let race = unordered.find_map(|(earlier, footprint)| {
            let (bytes, did, does) = footprint.conflict(&touched)?;
            Some(format!("{earlier} {did} bytes {bytes:?} and {epoch} {does} them, in no order"))
        });
        self.0.push((epoch.clone(), touched));
        race
    }

    pub(crate) fn any_in_flight(&mut self) -> Option<&Epoch> {
        self.forget_seen();
        self.0.first().map(|(epoch, _)| epoch)
    }

    pub(crate) fn may_write(&self, range: &Range<u64>) -> bool {
        self.0.iter().any(|(_, footprint)| overlap(&footprint.writes, range).is_some())
    }

    fn forget_seen(&mut self) {
        self.0.retain(|(epoch, _)| !epoch.is_seen());
    }
}
