//! Allocations are apart from each other, and usable to their last byte.

use tensorferry_core::Error;
use tensorferry_core::backend::{Backend, Place};
use tensorferry_core::shape::MemorySpace;

use super::rig::{Kept, MIB, Rig, op};
use crate::bytes::expect_bytes;
use crate::verdict::{Step, Stop};

super::cases![
    B2 allocations_do_not_overlap,
    B2 freeing_leaves_other_allocations_alone,
    B6 offsets_past_31_bits if can_allocate::<B, 31>,
    B6 offsets_past_32_bits if can_allocate::<B, 32>,
    B6 lengths_past_32_bits if can_copy_gigabytes,
];

const OVERLAP: &str = "two allocations share memory, or one is smaller than was asked for";

fn allocations_do_not_overlap<B: Backend>(rig: &Rig<B>) -> Step {
    let mut all = Vec::new();
    for len in [256, 256, 1, 3, 255, 257, 4096, 4096, 65_537, MIB, 300] {
        for &space in rig.info.memory_spaces() {
            all.push((rig.memory_in(space, len)?, rig.pattern(all.len(), len), space));
        }
    }
    all.iter().try_for_each(|(memory, bytes, _)| rig.write(memory, 0, bytes))?;
    all.iter().try_for_each(|(memory, bytes, space)| {
        let what = format!("an allocation of {} bytes in {space:?}", bytes.len());
        rig.expect(&what, memory, bytes, OVERLAP)
    })
}

fn freeing_leaves_other_allocations_alone<B: Backend>(rig: &Rig<B>) -> Step {
    let mut live = Vec::new();
    for round in 0..12 {
        let freed = rig.backend.allocate(1000 << (round % 4), MemorySpace::DEVICE)?;
        let bytes = rig.pattern(round, 1500 << (round % 3));
        live.push((rig.memory_with(&bytes)?, bytes));
        drop(freed);
    }
    live.iter()
        .try_for_each(|(memory, bytes)| rig.expect("a live allocation", memory, bytes, OVERLAP))
}

const fn past(bits: u32) -> u64 {
    (1 << bits) + MIB as u64
}

/// Lack of memory is no fault here.
fn huge<'r, B: Backend>(rig: &'r Rig<B>, bytes: u64) -> Step<Kept<'r, B::Memory>> {
    match rig.backend.allocate(bytes, MemorySpace::DEVICE) {
        Err(error @ Error::OutOfMemory { .. }) => Err(Stop::skip(error)),
        other => Ok(rig.keep(other?)),
    }
}

fn can_allocate<B: Backend, const BITS: u32>(rig: &Rig<B>) -> Step {
    rig.need_allocation(past(BITS))?;
    if rig.slot.target.sparse { Ok(()) } else { rig.context.need_big() }
}

fn offsets_past_31_bits<B: Backend>(rig: &Rig<B>) -> Step {
    offsets_past(rig, 31)
}

fn offsets_past_32_bits<B: Backend>(rig: &Rig<B>) -> Step {
    offsets_past(rig, 32)
}

const NARROW: &str = "an offset or a length passes through a 32-bit integer";

/// A round trip alone passes if both directions wrap, so the low twin of each place is marked too.
fn offsets_past<B: Backend>(rig: &Rig<B>, bits: u32) -> Step {
    const LEN: usize = 1001;
    let (memory, edge) = (huge(rig, past(bits))?, 1 << bits);
    let places = [4096, 16_384, edge - 500, edge + 4096, past(bits) - LEN as u64];
    for (tag, &offset) in places.iter().enumerate() {
        rig.write(&memory, offset, &rig.pattern(tag, LEN))?;
    }
    let far = |offset| Place::Memory(&*memory, edge + offset);
    rig.copy_now(op(far(4096), far(16_384), LEN))?;
    for (tag, offset) in places.into_iter().enumerate().chain([(3, edge + 16_384)]) {
        let found = rig.read(&memory, offset, LEN)?;
        expect_bytes(&format!("at offset {offset}"), &rig.pattern(tag, LEN), &found, NARROW)?;
    }
    Ok(())
}

fn can_copy_gigabytes<B: Backend>(rig: &Rig<B>) -> Step {
    rig.need_allocation(past(32))?;
    rig.context.need_big()
}

fn lengths_past_32_bits<B: Backend>(rig: &Rig<B>) -> Step {
    const LEN: u64 = (1 << 32) + 4099;
    let (src, dst) = (huge(rig, LEN)?, huge(rig, LEN)?);
    let places = [0, (1 << 31) - 500, (1 << 32) - 500, LEN - 1000];
    for (index, &offset) in places.iter().enumerate() {
        rig.write(&src, offset, &rig.pattern(2 * index, 1000))?;
        rig.write(&dst, offset, &rig.pattern(1, 1000))?;
    }
    let mut copy = op(Place::Memory(&*src, 0), Place::Memory(&*dst, 0), 0);
    copy.len = LEN;
    rig.copy_now(copy)?;
    places.into_iter().enumerate().try_for_each(|(index, offset)| {
        let found = rig.read(&dst, offset, 1000)?;
        expect_bytes(&format!("at offset {offset}"), &rig.pattern(2 * index, 1000), &found, NARROW)
    })
}
