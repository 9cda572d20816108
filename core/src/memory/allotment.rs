//! Allocates the leaves of one operation, all or none, with small neighbours in one block.

use std::sync::Arc;

use smallvec::SmallVec;

use super::allocation::{Group, Member};
use super::{Allocation, Pool};
use crate::Result;

/// Takes requests in order. Dropping it gives back what it has allocated.
pub(crate) struct Allotment<'a> {
    dedicated: bool,
    relief: &'a dyn Relief,
    /// The pool and the size so far of the block that `members` will share.
    open: Option<(&'a Pool, u64)>,
    members: SmallVec<[Member; 1]>,
    groups: SmallVec<[Arc<Group>; 1]>,
}

/// What has other caches that may be why a driver has no memory.
pub(crate) trait Relief {
    fn trim(&self);
}

impl<'a> Allotment<'a> {
    /// Requests that are `dedicated` share neither blocks nor slabs.
    pub(crate) fn new(dedicated: bool, relief: &'a dyn Relief) -> Self {
        let (members, groups) = Default::default();
        Self { dedicated, relief, open: None, members, groups }
    }

    /// Asks `pool` for `len` bytes, with room for `reserve`, which is no less. Neither is zero.
    #[inline(always)]
    pub(crate) fn add(&mut self, pool: &'a Pool, len: u64, reserve: u64) -> Result<()> {
        let room = pool.room_for(reserve)?;
        let size = match self.open {
            Some((own, size))
                if own == pool
                    && !self.dedicated
                    && size.saturating_add(room) <= pool.largest_small() =>
            {
                size
            }
            _ => self.close().map(|()| 0)?,
        };
        self.open = Some((pool, size + room));
        self.members.push(Member::new(size, len, room - len));
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let Some((pool, size)) = self.open.take() else { return Ok(()) };
        let block = pool.allocate(size, self.dedicated, self.relief)?;
        self.groups.push(Group::new(block, std::mem::take(&mut self.members)));
        Ok(())
    }

    /// The memory of each request, in order.
    pub(crate) fn finish(mut self) -> Result<Allocations> {
        self.close()?;
        self.groups.reverse();
        Ok(Allocations { groups: self.groups, next: 0 })
    }
}

/// What an [`Allotment`] has allocated.
pub(crate) struct Allocations {
    /// The next group is the last.
    groups: SmallVec<[Arc<Group>; 1]>,
    next: usize,
}

impl Iterator for Allocations {
    type Item = Allocation;

    #[inline]
    fn next(&mut self) -> Option<Allocation> {
        let (group, index) = (self.groups.last()?, self.next);
        self.next += 1;
        if self.next < group.len() {
            return Some(Allocation::of(group.clone(), index));
        }
        self.next = 0;
        Some(Allocation::of(self.groups.pop()?, index))
    }
}
