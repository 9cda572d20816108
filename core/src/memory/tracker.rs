//! Which unfinished work reads and writes which bytes of one allocation.

use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Range;

use crate::stream::{Deps, Event, EventList};

pub(crate) enum Tracker {
    /// Nothing writes it again, so only the reads matter, and only to a later donation.
    Frozen(EventList),
    Writable(Box<Ranges>),
}

#[derive(Default)]
pub(crate) struct Ranges {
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
        Self::Frozen(EventList::default())
    }
}

impl Tracker {
    /// Adds the writes of `range` to `deps`, as results that are needed.
    pub(crate) fn writes(&self, range: Range<u64>, deps: &mut Deps) {
        self.overlapping(range).for_each(|uses| deps.needs(&uses.write));
    }

    /// Adds all that an overwrite of `range` has to come after to `deps`.
    pub(crate) fn uses(&self, range: Range<u64>, deps: &mut Deps) {
        self.overlapping(range).for_each(|uses| uses.precede(deps));
    }

    /// Records that `event` reads `range`, and adds what it must wait for to `deps`.
    pub(crate) fn read(&mut self, range: Range<u64>, event: &Event, deps: &mut Deps) {
        let ranges = match self {
            Self::Frozen(reads) => return reads.push(event),
            Self::Writable(ranges) => ranges,
        };
        ranges.isolate(&range);
        let mut at = range.start;
        while at < range.end {
            let next =
                ranges.uses.range(at..range.end).next().map_or(range.end, |(&start, _)| start);
            let gap = || Uses { end: next, write: Event::ready(), reads: EventList::default() };
            let uses = ranges.uses.entry(at).or_insert_with(gap);
            deps.needs(&uses.write);
            uses.reads.push(event);
            at = uses.end;
        }
    }

    /// Records that `event` overwrites `range`, and adds what it must wait for to `deps`.
    pub(crate) fn write(&mut self, range: Range<u64>, event: &Event, deps: &mut Deps) {
        let Self::Writable(ranges) = self else { unreachable!("only a `BufferMut` is written") };
        if range.is_empty() {
            return;
        }
        ranges.isolate(&range);
        ranges.uses.extract_if(range.clone(), |_, _| true).for_each(|(_, uses)| uses.precede(deps));
        ranges.uses.insert(
            range.start,
            Uses { end: range.end, write: event.clone(), reads: EventList::default() },
        );
    }

    /// Starts tracking ranges, for `len` bytes that `defined` writes.
    pub(crate) fn thaw(&mut self, len: u64, defined: Event) {
        if let Self::Frozen(reads) = self {
            let uses = BTreeMap::from([(0, Uses { end: len, write: defined, reads: take(reads) })]);
            *self = Self::Writable(Box::new(Ranges { uses, sweep_at: 0 }));
        }
    }

    /// Stops tracking ranges, and returns the writes that define the bytes from now on.
    pub(crate) fn freeze(&mut self) -> Deps {
        let (mut writes, mut reads) = (Deps::default(), EventList::default());
        for uses in self.overlapping(0..u64::MAX) {
            writes.needs(&uses.write);
            uses.reads.pending().for_each(|read| reads.push(read));
        }
        *self = Self::Frozen(reads);
        writes
    }

    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = &Uses> {
        let ranges = match self {
            Self::Writable(ranges) if !range.is_empty() => Some(ranges),
            _ => None,
        };
        let before_end =
            ranges.into_iter().flat_map(move |ranges| ranges.uses.range(..range.end).rev());
        before_end.map(|(_, uses)| uses).take_while(move |uses| uses.end > range.start)
    }
}

impl Uses {
    fn precede(&self, deps: &mut Deps) {
        deps.after(&self.write);
        self.reads.pending().for_each(|read| deps.after(read));
    }
}

impl Ranges {
    /// Splits ranges so that each lies wholly inside `range` or wholly outside.
    fn isolate(&mut self, range: &Range<u64>) {
        if self.uses.len() >= self.sweep_at {
            self.uses
                .retain(|_, uses| !uses.write.succeeded() || uses.reads.pending().next().is_some());
            self.sweep_at = 2 * self.uses.len() + 16;
        }
        for cut in [range.start, range.end] {
            if let Some((_, uses)) = self.uses.range_mut(..cut).next_back()
                && uses.end > cut
            {
                let rest = uses.clone();
                uses.end = cut;
                self.uses.insert(cut, rest);
            }
        }
    }
}
