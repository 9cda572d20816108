//! The choices, on tables shaped like those of real drivers.

use super::*;
use DeviceKind::{DiscreteGpu, IntegratedGpu, Other, SoftwareGpu};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Graphics, Compute, Transfer, Sparse, Protected, video Decode and Encode, Optical flow.
fn plan(table: &[(&str, u32)]) -> Option<[QueueId; 4]> {
    let flag = |letter| match letter {
        'G' => QueueFlags::GRAPHICS,
        'C' => QueueFlags::COMPUTE,
        'T' => QueueFlags::TRANSFER,
        'S' => QueueFlags::SPARSE_BINDING,
        'P' => QueueFlags::PROTECTED,
        'D' => QueueFlags::VIDEO_DECODE_KHR,
        'E' => QueueFlags::VIDEO_ENCODE_KHR,
        'O' => QueueFlags::OPTICAL_FLOW_NV,
        _ => panic!("no queue flag is written {letter}"),
    };
    let family = |&(letters, queues): &(&str, u32)| Family {
        flags: letters.chars().map(flag).fold(QueueFlags::empty(), |all, one| all | one),
        queues,
    };
    queues(&table.iter().map(family).collect::<Vec<_>>())
        .map(|plan| [plan.compute, plan.upload, plan.download, plan.peer])
}

/// Local, Visible, cOherent, Cached, laZy, Protected, and AMD's Uncached.
fn types(table: &[(&str, u64)]) -> Vec<MemoryType> {
    let flag = |letter| match letter {
        'L' => Memory::DEVICE_LOCAL,
        'V' => Memory::HOST_VISIBLE,
        'O' => Memory::HOST_COHERENT,
        'C' => Memory::HOST_CACHED,
        'Z' => Memory::LAZILY_ALLOCATED,
        'P' => Memory::PROTECTED,
        'U' => Memory::DEVICE_COHERENT_AMD | Memory::DEVICE_UNCACHED_AMD,
        _ => panic!("no memory flag is written {letter}"),
    };
    let each = |&(letters, heap_size): &(&str, u64)| MemoryType {
        flags: letters.chars().map(flag).fold(Memory::empty(), |all, one| all | one),
        heap_size,
    };
    table.iter().map(each).collect()
}

/// The types for device, host and readback memory, and how the host touches the first.
fn choices(kind: DeviceKind, table: &[(&str, u64)]) -> ([usize; 3], HostAccess) {
    let types = types(table);
    let chosen = [Purpose::Device, Purpose::Host, Purpose::Readback]
        .map(|purpose| memory_type(&types, !0, kind, purpose).unwrap());
    (chosen, host_access(types[chosen[0]].flags, kind, Purpose::Device))
}

#[test]
fn nvidia_gives_each_direction_a_dma_queue() {
    let table = [("GCTS", 16), ("TS", 2), ("CTS", 8), ("TSD", 7), ("TSE", 1), ("TSO", 1)];
    assert_eq!(plan(&table), Some([(0, 0), (1, 0), (1, 1), (2, 0)]));
}

#[test]
fn amd_uses_compute_queues_where_dma_queues_run_out() {
    let two = [("GCTS", 1), ("CTS", 4), ("TS", 2)];
    assert_eq!(plan(&two), Some([(0, 0), (2, 0), (2, 1), (1, 0)]));
    let one = [("GCTS", 1), ("CTS", 4), ("TS", 1)];
    assert_eq!(plan(&one), Some([(0, 0), (2, 0), (1, 0), (1, 1)]));
    let none = [("GCT", 1), ("CT", 4), ("D", 1), ("S", 1)];
    assert_eq!(plan(&none), Some([(0, 0), (1, 0), (1, 1), (1, 2)]));
}

#[test]
fn moltenvk_spreads_over_its_like_families() {
    assert_eq!(plan(&[("GCT", 1); 4]), Some([(0, 0), (1, 0), (2, 0), (3, 0)]));
}

#[test]
fn few_queues_are_shared() {
    assert_eq!(plan(&[("GCTSP", 1), ("D", 2)]), Some([(0, 0); 4]));
    assert_eq!(plan(&[("GC", 2)]), Some([(0, 0), (0, 1), (0, 1), (0, 0)]));
    assert_eq!(plan(&[("GCT", 1), ("TP", 1)]), Some([(0, 0), (1, 0), (1, 0), (0, 0)]));
}

#[test]
fn video_and_empty_families_are_passed_over() {
    let table = [("TSD", 2), ("TSO", 1), ("T", 0), ("CT", 1)];
    assert_eq!(plan(&table), Some([(3, 0); 4]));
    assert_eq!(plan(&[("GT", 1), ("T", 2)]), None);
}

#[test]
fn nvidia_stages_in_cached_system_memory() {
    for window in [246 * MIB, 80 * GIB] {
        let (card, host) = (80 * GIB, 96 * GIB);
        let table =
            [("", host), ("L", card), ("L", card), ("VO", host), ("VOC", host), ("LVO", window)];
        assert_eq!(choices(DiscreteGpu, &table), ([1, 4, 4], HostAccess::None));
    }
}

#[test]
fn amd_avoids_its_window_and_its_uncached_types() {
    let (card, host) = (16 * GIB, 32 * GIB);
    let table = [
        ("LU", card),
        ("VOCU", host),
        ("LVO", 256 * MIB),
        ("L", card),
        ("VO", host),
        ("VOC", host),
    ];
    assert_eq!(choices(DiscreteGpu, &table), ([3, 5, 5], HostAccess::None));
}

#[test]
fn integrated_gpus_are_written_directly_and_read_if_cached() {
    let all = 12 * GIB;
    let intel = [("L", all), ("LVO", all), ("LVOC", all), ("LP", all)];
    assert_eq!(choices(IntegratedGpu, &intel), ([2, 2, 2], HostAccess::ReadWrite));
    let no_snooping = [("L", all), ("LVO", all), ("LVC", all)];
    assert_eq!(choices(IntegratedGpu, &no_snooping), ([1, 1, 2], HostAccess::Write));
    let amd = [("L", all), ("VO", 6 * GIB), ("LVO", all), ("VOC", 6 * GIB)];
    assert_eq!(choices(IntegratedGpu, &amd), ([2, 3, 3], HostAccess::Write));
    let small_window = [("L", 2 * GIB), ("VO", all), ("LVO", 256 * MIB), ("VOC", all)];
    assert_eq!(choices(IntegratedGpu, &small_window), ([3, 3, 3], HostAccess::ReadWrite));
}

#[test]
fn moltenvk_uses_shared_storage_for_the_host() {
    let all = 16 * GIB;
    let apple = [("L", all), ("LVOC", all), ("LZ", all)];
    assert_eq!(choices(IntegratedGpu, &apple), ([1, 1, 1], HostAccess::ReadWrite));
    let card = [("L", 4 * GIB), ("VOC", all), ("LVC", 4 * GIB)];
    assert_eq!(choices(DiscreteGpu, &card), ([0, 1, 1], HostAccess::None));
}

#[test]
fn only_types_that_the_buffer_allows_are_chosen() {
    let types = types(&[("L", GIB), ("VO", GIB), ("VOC", GIB)]);
    assert_eq!(memory_type(&types, 0b011, DiscreteGpu, Purpose::Host), Some(1));
    assert_eq!(memory_type(&types, 0b001, DiscreteGpu, Purpose::Host), None);
}

#[test]
fn real_gpus_come_before_software() {
    let mut kinds = [SoftwareGpu, Other, IntegratedGpu, DiscreteGpu];
    kinds.sort_by_key(|&kind| device_rank(kind));
    assert_eq!(kinds, [DiscreteGpu, IntegratedGpu, Other, SoftwareGpu]);
}
