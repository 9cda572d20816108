//! Which unfinished work reads and writes which bytes of one block.

use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Range;

use crate::stream::{Deps, Event, EventList};

pub(super) enum Tracker {
    /// Nothing writes the block, and these read all its members. They matter only to a donation.
    Whole(EventList),
    Ranges(Box<Ranges>),
}

#[derive(Default)]
pub(super) struct Ranges {
    /// Disjoint ranges by their starts. Bytes in none have no unfinished or failed use.
    uses: BTreeMap<u64, Uses>,
    /// The count of ranges at which the finished ones are next swept out.
    sweep_at: usize,
}

#[derive(Clone)]
struct Uses {
    end: u64,
    /// The last write. It stays when it has failed, until the bytes are written again.
    write: Event,
    /// The reads since.
    reads: EventList,
}

impl Default for Tracker {
    fn default() -> Self {
        Self::Whole(EventList::default())
    }
}

impl Tracker {
    /// Adds the writes of `range` to `deps`, as results that are needed.
    pub(super) fn writes(&mut self, range: Range<u64>, deps: &mut Deps) {
        if let Self::Ranges(ranges) = self {
            ranges.tidy(&range);
        }
        self.overlapping(range).for_each(|uses| deps.needs(&uses.write));
    }

    /// Adds all that an overwrite of `range` has to come after to `deps`.
    pub(super) fn uses(&self, range: Range<u64>, deps: &mut Deps) {
        self.overlapping(range).for_each(|uses| uses.precede(deps));
    }

    /// Records that `event` reads `range`, and adds what it must wait for to `deps`.
    pub(super) fn read(&mut self, range: Range<u64>, event: &Event, deps: &mut Deps) {
        let ranges = match self {
            Self::Whole(reads) => return reads.push(event),
            Self::Ranges(ranges) => ranges,
        };
        ranges.tidy(&range);
        ranges.visit(range, |uses| {
            deps.needs(&uses.write);
            uses.reads.push(event);
        });
    }

    /// Records that `event` overwrites `range`, and adds what it must wait for to `deps`.
    pub(super) fn write(&mut self, range: Range<u64>, event: &Event, deps: &mut Deps) {
        if range.is_empty() {
            return;
        }
        let ranges = self.track_ranges();
        ranges.isolate(&range);
        ranges.uses.extract_if(range.clone(), |_, _| true).for_each(|(_, uses)| uses.precede(deps));
        ranges.uses.insert(
            range.start,
            Uses { end: range.end, write: event.clone(), reads: EventList::default() },
        );
    }

    /// Tells uses apart by their bytes from now on.
    pub(super) fn track_ranges(&mut self) -> &mut Ranges {
        if let Self::Whole(reads) = self {
            let all = Uses { end: u64::MAX, write: Event::ready(), reads: take(reads) };
            let uses = BTreeMap::from_iter((!all.is_finished()).then_some((0, all)));
            *self = Self::Ranges(Box::new(Ranges { uses, sweep_at: 0 }));
        }
        let Self::Ranges(ranges) = self else { unreachable!("it was just made so") };
        ranges
    }

    /// Makes `defined` the last write of `range`, whose reads stay.
    pub(super) fn thaw(&mut self, range: Range<u64>, defined: &Event) {
        self.track_ranges().visit(range, |uses| uses.write = defined.clone());
    }

    /// Keeps only the reads, since nothing writes the block any more.
    pub(super) fn forget_ranges(&mut self) {
        if matches!(self, Self::Ranges(_)) {
            let mut reads = EventList::default();
            for uses in self.overlapping(0..u64::MAX) {
                uses.reads.pending().for_each(|read| reads.push(read));
            }
            *self = Self::Whole(reads);
        }
    }

    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = &Uses> {
        let ranges = match self {
            Self::Ranges(ranges) if !range.is_empty() => Some(ranges),
            _ => None,
        };
        let before_end =
            ranges.into_iter().flat_map(move |ranges| ranges.uses.range(..range.end).rev());
        before_end.map(|(_, uses)| uses).take_while(move |uses| uses.end > range.start)
    }
}

impl Uses {
    fn is_finished(&self) -> bool {
        self.write.succeeded() && self.reads.pending().next().is_none()
    }

    /// Whether one entry should stand for both. With many reads it should not: they would be compared
    /// now, and copied when it is next split.
    fn is_like(&self, other: &Self) -> bool {
        const FEW_READS: usize = 4;
        let write = |uses: &Self| if uses.write.succeeded() { 0 } else { uses.write.key() };
        write(self) == write(other)
            && self.reads.pending().nth(FEW_READS).is_none()
            && self.reads.pending().map(Event::key).eq(other.reads.pending().map(Event::key))
    }

    fn precede(&self, deps: &mut Deps) {
        deps.after(&self.write);
        self.reads.pending().for_each(|read| deps.after(read));
    }
}

impl Ranges {
    /// Drops the finished ranges that start in `range`, and joins neighbours that no longer differ.
    /// Otherwise every read of the whole would pay for a burst of small writes that is long over.
    fn tidy(&mut self, range: &Range<u64>) {
        let mut spent = Vec::new();
        let mut last: Option<&mut Uses> = None;
        for (&start, uses) in self.uses.range_mut(range.clone()) {
            match &mut last {
                Some(last) if last.end == start && last.is_like(uses) => last.end = uses.end,
                _ if uses.is_finished() => {}
                _ => {
                    last = Some(uses);
                    continue;
                }
            }
            spent.push(start);
        }
        spent.iter().for_each(|start| _ = self.uses.remove(start));
    }

    /// Calls `change` on entries that cover exactly `range`, which are made where there are none.
    fn visit(&mut self, range: Range<u64>, mut change: impl FnMut(&mut Uses)) {
        self.isolate(&range);
        let mut at = range.start;
        while at < range.end {
            let end = self.uses.range(at..range.end).next().map_or(range.end, |(&start, _)| start);
            let gap = || Uses { end, write: Event::ready(), reads: EventList::default() };
            let uses = self.uses.entry(at).or_insert_with(gap);
            change(uses);
            at = uses.end;
        }
    }

    /// Splits ranges so that each lies wholly inside `range` or wholly outside.
    fn isolate(&mut self, range: &Range<u64>) {
        if self.uses.len() >= self.sweep_at {
            self.uses.retain(|_, uses| !uses.is_finished());
            self.sweep_at = 2 * self.uses.len() + 16;
        }
        for cut in [range.start, range.end] {
            if let Some((_, uses)) = self.uses.range_mut(..cut).next_back()
                && uses.end > cut
            {
                uses.reads.prune();
                let rest = uses.clone();
                uses.end = cut;
                self.uses.insert(cut, rest);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::{Cause, Stage, Ticket};

    fn count(tracker: &Tracker) -> usize {
        tracker.overlapping(0..u64::MAX).count()
    }

    /// Every other byte of 2,000 has a write, which is pending while the ticket lives.
    fn after_a_burst() -> (Tracker, Ticket) {
        let (mut tracker, burst) = (Tracker::default(), Ticket::new(Cause::Transfer));
        tracker.thaw(0..2000, &Event::ready());
        for start in (0..2000).step_by(2) {
            tracker.write(start..start + 1, &burst.event(), &mut Deps::default());
        }
        (tracker, burst)
    }

    #[test]
    fn reads_that_overlap_in_time_do_not_keep_old_writes_apart() {
        let (mut tracker, burst) = after_a_burst();
        let [first, second] = [(); 2].map(|()| Ticket::new(Cause::Transfer));
        tracker.read(0..2000, &first.event(), &mut Deps::default());
        drop(burst);
        tracker.read(0..2000, &second.event(), &mut Deps::default());
        assert_eq!(count(&tracker), 1);
        let mut deps = Deps::default();
        tracker.write(1999..2000, &Event::ready(), &mut deps);
        drop(second);
        assert!(!deps.reached(Stage::Complete));
        drop(first);
        assert!(deps.reached(Stage::Complete));
    }

    #[test]
    fn asking_for_the_writes_forgets_the_good_ones_alone() {
        for (outcome, left) in [(Ok(()), 0), (Err(crate::Error::invalid("no")), 1000)] {
            let (mut tracker, burst) = after_a_burst();
            burst.report(outcome);
            drop(burst);
            tracker.writes(0..2000, &mut Deps::default());
            assert_eq!(count(&tracker), left);
        }
    }
}
