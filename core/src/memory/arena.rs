//! Best-fit placement of small blocks in slabs of one size.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Slab;

/// Each slab has a stretch of one line of positions, with gaps between, so that free ranges of
/// different slabs never touch.
const STRETCH: u64 = 1 << 22;

#[derive(Default)]
pub(super) struct Arena {
    slabs: BTreeMap<u64, Arc<Slab>>,
    next_slab: u64,
    /// The free ranges twice: by start with their sizes, and by size and then start.
    by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    /// The start and size of the range freed last, not yet among those: a loop asks for it again.
    spare: Option<(u64, u64)>,
}

impl Arena {
    pub(super) fn offset(position: u64) -> u64 {
        position % STRETCH
    }

    pub(super) fn add(&mut self, slab: Arc<Slab>) {
        debug_assert!(slab.size < STRETCH);
        self.insert(self.next_slab * STRETCH, slab.size);
        self.slabs.insert(self.next_slab, slab);
        self.next_slab += 1;
    }

    /// Returns the slab and the position of `size` free bytes.
    pub(super) fn take(&mut self, size: u64) -> Option<(Arc<Slab>, u64)> {
        let spare = self.spare.take_if(|(_, own)| *own == size).map(|(start, _)| start);
        let start = spare.or_else(|| self.best_fit(size))?;
        Some((self.slabs[&(start / STRETCH)].clone(), start))
    }

    fn best_fit(&mut self, size: u64) -> Option<u64> {
        self.merge_spare();
        let &(found, start) = self.by_size.range((size, 0)..).next()?;
        self.remove(start, found);
        if found > size {
            self.insert(start + size, found - size);
        }
        Some(start)
    }

    pub(super) fn give_back(&mut self, start: u64, size: u64) {
        self.merge_spare();
        self.spare = Some((start, size));
    }

    fn merge_spare(&mut self) {
        let Some((mut start, mut size)) = self.spare.take() else { return };
        if let Some(&after) = self.by_start.get(&(start + size)) {
            self.remove(start + size, after);
            size += after;
        }
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
        {
            self.remove(before, length);
            (start, size) = (before, size + length);
        }
        self.insert(start, size);
    }

    /// Takes out a slab that holds no block, if there is one.
    pub(super) fn take_empty(&mut self, slab_size: u64) -> Option<Arc<Slab>> {
        self.merge_spare();
        let &(size, start) = self.by_size.last().filter(|(size, _)| *size == slab_size)?;
        self.remove(start, size);
        self.slabs.remove(&(start / STRETCH))
    }

    fn insert(&mut self, start: u64, size: u64) {
        self.by_start.insert(start, size);
        self.by_size.insert((size, start));
    }

    fn remove(&mut self, start: u64, size: u64) {
        self.by_start.remove(&start);
        self.by_size.remove(&(size, start));
    }
}
