//! Pinned memory that the user owns: pages, registered memory, and getting them back.

use std::sync::{Arc, mpsc};

use tensorferry_core::{Device, DeviceOptions, PinnedBuffer, Region, StreamId};

use super::cases;
use super::completion::{block_on, receive};
use super::expect::{has_bytes, holds, nothing_in_use, poisoned, refused, same, same_bytes, waits};
use super::rig::{Rig, Setup};
use super::values::{PLAIN, failed, on, writable};
use super::writes::{SPAN, moved, regions, scattered, two_leaves};
use crate::verdict::{Step, ensure};

cases! {
    V11 Each pages_carry_regions_both_ways,
    V11 Pair pages_serve_another_device,
    O3 Once pages_in_flight_are_not_reused,
    O6 Once pages_come_back_from_a_failure,
    M1 Once the_pinned_pool_has_a_limit_and_trims,
}

fn pinned_with(device: &Device, bytes: &[u8]) -> Step<PinnedBuffer> {
    let mut pinned = device.pinned(bytes.len())?;
    pinned.copy_from_slice(bytes);
    Ok(pinned)
}

/// Moves scattered regions to `device` and from it, with pooled and registered memory of `owner`.
fn both_ways(rig: &Rig, owner: &Device, device: &Device) -> Step {
    let (source, before) = (rig.bytes(0, 2 * SPAN), rig.bytes(1, 2 * SPAN));
    let moves = scattered(rig.seed());
    let (after, regions) = (moved(&moves, &source, &before), regions(&moves, [false; 2]));
    let on_device = device.upload(two_leaves(&source)?)?;
    let mut buffer = device.zeros(on_device.shape())?;
    let mut registered = owner.pin([&[0xAA; 3], &source[..]].concat())?;
    for memory in [pinned_with(owner, &source)?, registered.split_off(3)?] {
        buffer.write(two_leaves(&before)?)?;
        let (mut pages, outcome) =
            buffer.write_pinned_regions(memory.into_pages(SPAN)?, &regions, &PLAIN).wait();
        outcome?;
        for (page, bytes) in pages.iter_mut().zip(before.chunks(SPAN)) {
            page.copy_from_slice(bytes);
        }
        holds(&buffer, &two_leaves(&after)?)?;
        let (pages, outcome) = block_on(on_device.read_pinned_regions(pages, &regions, &PLAIN));
        outcome?;
        same_bytes("downloaded pages", &[&pages[0][..], &pages[1][..]].concat(), &after)?;
        // Whole leaves need no regions.
        let (pages, outcome) = on_device.read_pinned(pages).wait();
        outcome?;
        buffer.write_pinned(pages).wait().1?;
        holds(&buffer, &two_leaves(&source)?)?;
    }
    same_bytes("the bytes before the pages", &registered, &[0xAA; 3])
}

fn pages_carry_regions_both_ways(rig: &Rig) -> Step {
    let device = rig.open()?;
    both_ways(rig, &device, &device)
}

fn pages_serve_another_device(rig: &Rig) -> Step {
    let (owner, device) = rig.open_pair(Setup::DEFAULT, Setup::STAGED)?;
    both_ways(rig, &owner, &device)
}

/// Registered bytes that are counted while they live.
struct Owner(Vec<u8>, #[allow(dead_code, reason = "it counts the owners")] Arc<()>);

impl AsMut<[u8]> for Owner {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

fn pages_in_flight_are_not_reused(rig: &Rig) -> Step {
    const ROW: usize = 65_536;
    let device = rig.open()?;
    let (data, whole) = (rig.bytes(0, 4 * ROW), [Region::new(0, 0, ROW as u64)]);
    let (mut buffer, alive) = (writable(&device, &rig.bytes(1, 4 * ROW))?, Arc::new(()));
    let source = writable(&device, &data)?;
    let hold = device.hold([StreamId::upload(0), StreamId::download(0)])?;
    let mut rows = pinned_with(&device, &data)?.into_pages(ROW)?;
    rows[0] = device.pin(Owner(data[..ROW].to_vec(), alive.clone()))?;
    for (row, page) in (0..).zip(rows) {
        let region = Region::new(0, row * ROW as u64, ROW as u64);
        let upload = buffer.write_pinned_regions(page, &[region], &on(StreamId::upload(0)));
        waits("a held upload", upload.event())?;
    }
    drop(source.read_pinned_regions(device.pinned(ROW)?, &whole, &on(StreamId::download(0))));
    same("the registered owners behind a hold", Arc::strong_count(&alive) - 1, 1)?;
    let usurpers =
        [pinned_with(&device, &[0xFF; ROW])?, pinned_with(&device, &vec![0xFF; 4 * ROW])?];
    drop(hold);
    has_bytes(&buffer, &data)?;
    device.synchronize()?;
    for usurper in usurpers {
        same_bytes(
            "memory taken after a download was abandoned",
            &usurper,
            &vec![0xFF; usurper.len()],
        )?;
    }
    same("the registered owners at the end", Arc::strong_count(&alive) - 1, 0)?;
    drop((buffer, source));
    nothing_in_use(&device)
}

fn pages_come_back_from_a_failure(rig: &Rig) -> Step {
    let device = rig.open()?;
    let data = rig.bytes(0, 100);
    let mut buffer = writable(&device, &rig.bytes(1, 100))?;
    let too_far = [Region::new(1, 0, 100)];
    let (page, outcome) =
        buffer.write_pinned_regions(pinned_with(&device, &data)?, &too_far, &PLAIN).wait();
    refused!(outcome, OutOfBounds, "source", "100");
    refused!(buffer.read_pinned(device.pinned(99)?).wait().1, Mismatch, "99", "_regions");
    refused!(buffer.write_pinned(Vec::new()).wait().1, Mismatch, "each leaf", "_regions");
    let whole = [Region::new(0, 0, 100)];
    let (sender, receiver) = mpsc::channel();
    let read = failed(&device, "u8[100]")?.read_pinned_regions(page, &whole, &PLAIN);
    read.on_done(move |page, outcome| _ = sender.send((page, outcome)));
    let (page, outcome) = receive(&receiver)?;
    poisoned("a read of a failed buffer", outcome)?;
    let gone = device.upload(&data)?;
    gone.delete();
    let (mut page, outcome) = gone.read_pinned_regions(page, &whole, &PLAIN).wait();
    refused!(outcome, Deleted);
    same_bytes("a page after three failures", &page, &data)?;
    refused!(page.split_off(101), OutOfBounds, "100");
    buffer.write_pinned_regions(page, &whole, &PLAIN).wait().1?;
    has_bytes(&buffer, &data)?;

    refused!(device.pinned(8)?.into_pages(0), InvalidArgument, "page");
    let lengths: Vec<_> = device.pinned(10)?.into_pages(4)?.iter().map(|page| page.len()).collect();
    same("the lengths of pages", lengths, vec![4, 4, 2])?;
    for empty in [device.pinned(0)?, device.pin(Vec::new())?] {
        buffer.write_pinned_regions(empty, &[Region::new(0, 0, 0)], &PLAIN).wait().1?;
    }
    Ok(())
}

fn the_pinned_pool_has_a_limit_and_trims(rig: &Rig) -> Step {
    const LEN: u64 = (4 << 20) + 50_000;
    let device = rig.open_with(DeviceOptions::new().pinned_limit(8 << 20))?;
    let pinned = device.pinned(LEN as usize)?;
    let reserved = device.stats().pinned.reserved;
    ensure!((LEN..=LEN + LEN / 8).contains(&reserved), "{LEN} bytes reserved {reserved}");
    refused!(device.pinned(LEN as usize), OutOfMemory, "pinned", "8388608");
    drop(pinned);
    drop(device.pinned(LEN as usize)?);
    same("the allocations for a reused block", device.stats().pinned.driver_allocations, 1)?;
    device.trim();
    same("the pinned bytes after `trim`", device.stats().pinned.reserved, 0)
}
