//! The memory of one leaf or one tuple table, and who has a claim on it.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::pool::Doom;
use super::tracker::Tracker;
use super::{Block, Pool};
use crate::Result;
use crate::backend::Direction;
use crate::backend::erased::Object;
use crate::shape::MemorySpace;
use crate::sync::atomic::{AtomicUsize, Ordering};
use crate::sync::{Mutex, MutexGuard};

/// Queued work keeps an `Arc` of this, which keeps the memory. Users' handles keep a [`Share`].
pub(crate) struct Allocation {
    block: Arc<Block>,
    /// Declared after the block, so that the memory is back in its pool when a waiter is told.
    doom: OnceLock<Option<Doom>>,
    /// Where it starts in the slab.
    offset: u64,
    len: u64,
    /// Bytes after the end that are its own and mean nothing. A transfer of the whole may include
    /// them, which lets the copies of neighbouring leaves merge into one.
    slack: u64,
    shares: AtomicUsize,
    /// Guards the uses. Only events' own locks are taken under it.
    tracker: Mutex<Tracker>,
}

impl Allocation {
    /// `len` bytes at `offset` in `block`, followed by `slack` more.
    pub(crate) fn new(block: Arc<Block>, offset: u64, len: u64, slack: u64) -> Arc<Self> {
        Arc::new(Self {
            offset: block.offset + offset,
            block,
            doom: OnceLock::new(),
            len,
            slack,
            shares: AtomicUsize::new(0),
            tracker: Mutex::default(),
        })
    }

    /// Allocates memory for each of `requests`, all or none. Small neighbours share one block,
    /// unless they are to be `dedicated`.
    pub(crate) fn many(
        requests: &[Request<'_>],
        shard: usize,
        dedicated: bool,
    ) -> Result<SmallVec<[Arc<Self>; 1]>> {
        let room = |request: &Request<'_>| request.pool.room_for(request.reserve);
        let rooms = requests.iter().map(room).collect::<Result<SmallVec<[u64; 4]>>>()?;
        let mut allocations = SmallVec::with_capacity(requests.len());
        while let Some(first) = requests.get(allocations.len()) {
            let (start, pool) = (allocations.len(), first.pool);
            let (mut end, mut size) = (start + 1, rooms[start]);
            while !dedicated
                && requests.get(end).is_some_and(|next| Arc::ptr_eq(next.pool, pool))
                && size.saturating_add(rooms[end]) <= pool.largest_small()
            {
                (end, size) = (end + 1, size + rooms[end]);
            }
            let block = Arc::new(pool.allocate(size, shard, dedicated)?);
            let mut offset = 0;
            for (request, room) in requests[start..end].iter().zip(&rooms[start..end]) {
                allocations.push(Self::new(block.clone(), offset, request.len, room - request.len));
                offset += room;
            }
        }
        Ok(allocations)
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn slack(&self) -> u64 {
        self.slack
    }

    pub(crate) fn space(&self) -> MemorySpace {
        self.block.slab().space
    }

    pub(crate) fn address(&self) -> Option<u64> {
        self.block.slab().address.map(|address| address.wrapping_add(self.offset))
    }

    pub(crate) fn shares_slab(&self) -> bool {
        self.block.shares_slab()
    }

    /// The handle and the offset by which the device with this key can copy it.
    pub(crate) fn memory_on(&self, device: u64) -> Option<(&Object, u64)> {
        Some((self.block.slab().memory_on(device)?, self.offset))
    }

    /// Where the host can write it (`Upload`) or read it (`Download`).
    pub(crate) fn pointer(&self, direction: Direction) -> Option<*mut u8> {
        Some(self.block.slab().pointer(direction)?.as_ptr().wrapping_add(self.offset as usize))
    }

    /// The address of memory that is known to be on the host.
    pub(crate) fn host_pointer(&self) -> *mut u8 {
        self.pointer(Direction::Upload)
            .expect("a slab on the host is refused unless it has a pointer")
    }

    pub(crate) fn tracker(&self) -> MutexGuard<'_, Tracker> {
        self.tracker.lock()
    }
}

/// Asks `pool` for `len` bytes, with room for `reserve`, which is no less. Neither is zero.
pub(crate) struct Request<'a> {
    pub(crate) pool: &'a Arc<Pool>,
    pub(crate) len: u64,
    pub(crate) reserve: u64,
}

/// A user's claim on an allocation: a buffer, a tuple, a loan or a view. Memory with one share alone
/// can be made writable.
pub(crate) struct Share(Arc<Allocation>);

impl Share {
    pub(crate) fn new(allocation: Arc<Allocation>) -> Self {
        allocation.shares.fetch_add(1, Ordering::Relaxed);
        Self(allocation)
    }

    pub(crate) fn is_unique(&self) -> bool {
        self.0.shares.load(Ordering::Acquire) == 1
    }
}

impl Deref for Share {
    type Target = Arc<Allocation>;

    fn deref(&self) -> &Arc<Allocation> {
        &self.0
    }
}

impl Clone for Share {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.0.shares.fetch_sub(1, Ordering::AcqRel) == 1 && Arc::strong_count(&self.0) > 1 {
            self.0.doom.get_or_init(|| self.0.block.doom());
        }
    }
}
