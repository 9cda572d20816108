//! Chooses devices, queues and memory types.
//!
//! These are pure functions, because a software driver has one of each and would hide any mistake.

use std::cmp::Reverse;

use ash::vk::{MemoryPropertyFlags as Memory, QueueFlags};
use tensorferry_core::backend::DeviceKind;

#[cfg(test)]
mod tests;

/// Devices are numbered by rising rank, and in the loader's order within one.
pub(crate) fn device_rank(kind: DeviceKind) -> u8 {
    match kind {
        DeviceKind::DiscreteGpu => 0,
        DeviceKind::IntegratedGpu => 1,
        DeviceKind::SoftwareGpu => 3,
        _ => 2,
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Family {
    pub(crate) flags: QueueFlags,
    pub(crate) queues: u32,
}

/// A family's index, and a queue's index within it.
pub(crate) type QueueId = (u32, u32);

/// The queue of each kind of stream. The queues used of a family are its first ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct QueuePlan {
    pub(crate) compute: QueueId,
    pub(crate) upload: QueueId,
    pub(crate) download: QueueId,
    pub(crate) peer: QueueId,
}

/// Gives each kind of stream a queue of its own, as far as there are queues.
pub(crate) fn queues(families: &[Family]) -> Option<QueuePlan> {
    let matching = |wanted: fn(QueueFlags) -> bool| {
        (0..)
            .zip(families)
            .filter(move |(_, family)| wanted(family.flags))
            .flat_map(|(index, family)| (0..family.queues.min(4)).map(move |queue| (index, queue)))
    };
    // Video and optical-flow families can copy too, but are not the DMA engines.
    let mut dma = matching(|flags| {
        flags & !(QueueFlags::SPARSE_BINDING | QueueFlags::PROTECTED) == QueueFlags::TRANSFER
    });
    // A compute family can copy whether or not it says so.
    let general = || matching(|flags| flags.contains(QueueFlags::COMPUTE));
    let compute = matching(|flags| flags.contains(QueueFlags::COMPUTE | QueueFlags::GRAPHICS))
        .chain(general())
        .next()?;
    // Queues of another family are likelier to run beside the kernels than those of the same one.
    let mut spare = (general().filter(|queue| queue.0 != compute.0))
        .chain(general().filter(|&queue| queue.0 == compute.0 && queue != compute));

    let upload = dma.next().or_else(|| spare.next()).unwrap_or(compute);
    let download = dma.next().or_else(|| spare.next()).unwrap_or(upload);
    // DMA engines are sized for the bus; a copy within the device is faster on its cores.
    let peer = spare.next().unwrap_or(compute);
    Some(QueuePlan { compute, upload, download, peer })
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct MemoryType {
    pub(crate) flags: Memory,
    pub(crate) heap_size: u64,
}

/// What an allocation is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The device's own fastest memory.
    Device,
    /// Pinned memory and upload staging, which the host touches with no flush.
    Host,
    /// Download staging, which is invalidated before each read and so need not be coherent.
    Readback,
}

const MAPPABLE: Memory =
    Memory::from_raw(Memory::HOST_VISIBLE.as_raw() | Memory::HOST_COHERENT.as_raw());

fn is_unified(kind: DeviceKind) -> bool {
    matches!(kind, DeviceKind::IntegratedGpu | DeviceKind::SoftwareGpu)
}

/// The best of the `types` whose bit is set in `allowed`.
pub(crate) fn memory_type(
    types: &[MemoryType],
    allowed: u32,
    kind: DeviceKind,
    purpose: Purpose,
) -> Option<usize> {
    // Any other property marks a type that needs a feature or is slow: protected, lazy, uncached.
    let ordinary = Memory::DEVICE_LOCAL | MAPPABLE | Memory::HOST_CACHED;
    let required = match purpose {
        Purpose::Device => Memory::empty(),
        Purpose::Host => MAPPABLE,
        Purpose::Readback => Memory::HOST_VISIBLE,
    };
    let merit = |&MemoryType { flags, heap_size }: &MemoryType| {
        let has = |wanted| u64::from(flags.contains(wanted));
        let (local, cached) = (has(Memory::DEVICE_LOCAL), has(Memory::HOST_CACHED));
        match (purpose, is_unified(kind)) {
            // It is all the same RAM, of which a driver may call only a small part local.
            (Purpose::Device, true) => [heap_size, local, has(MAPPABLE), cached],
            // The window through which the host sees a card's memory may be small.
            (Purpose::Device, false) => [local, heap_size, 1 - has(Memory::HOST_VISIBLE), 0],
            (_, true) => [cached, has(MAPPABLE), 1 - local, heap_size],
            // Staging in a card's memory would have the host's stores and loads cross the bus.
            (_, false) => [1 - local, cached, has(MAPPABLE), heap_size],
        }
    };
    (types.iter().enumerate())
        .filter(|(index, each)| {
            allowed >> index & 1 == 1
                && each.flags.contains(required)
                && ordinary.contains(each.flags)
        })
        .min_by_key(|(_, each)| Reverse(merit(each)))
        .map(|(index, _)| index)
}

/// How the host touches an allocation without staging.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum HostAccess {
    None,
    /// Reading uncached memory is far slower than a copy on the device.
    Write,
    ReadWrite,
}

pub(crate) fn host_access(flags: Memory, kind: DeviceKind, purpose: Purpose) -> HostAccess {
    match purpose {
        Purpose::Host | Purpose::Readback => HostAccess::ReadWrite,
        Purpose::Device if !is_unified(kind) || !flags.contains(MAPPABLE) => HostAccess::None,
        Purpose::Device if flags.contains(Memory::HOST_CACHED) => HostAccess::ReadWrite,
        Purpose::Device => HostAccess::Write,
    }
}
