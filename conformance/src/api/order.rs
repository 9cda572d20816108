//! Work waits for what it must, and for nothing else.

use tensorferry_core::{DeviceOptions, Event, Literal, Region, StreamId, StreamKind};

use super::cases;
use super::expect::{
    downloads, has_bytes, holds, nothing_in_use, refused, same, same_bytes, same_value, waits,
};
use super::rig::{Rig, Setup};
use super::values::{MIXED, PLAIN, on, shape, writable};
use crate::verdict::{Step, ensure, on_threads};

cases! {
    O1 Once work_waits_for_its_own_bytes_alone,
    O1 Each a_chain_over_every_stream_keeps_its_order,
    O1 Once pages_move_while_compute_is_held,
    O2 Each freed_memory_waits_for_its_last_use,
    O3 Once work_ends_after_every_handle_is_gone,
    O4 Once streams_are_picked_or_avoided,
    O4 Each threads_share_a_device,
    O5 Once ready_work_overtakes_held_work,
}

const UP: StreamId = StreamId::upload(1);
const DOWN: StreamId = StreamId::download(1);
const PEER: StreamId = StreamId::peer(1);

fn work_waits_for_its_own_bytes_alone(rig: &Rig) -> Step {
    let device = rig.open()?;
    let [old, first, second] = [0, 1, 2].map(|tag| rig.bytes(tag, 300));
    let part = |start: u64, end: u64| [Region::new(start, start, end - start)];

    // Behind a held write of 101..202.
    let mut buffer = writable(&device, &old)?;
    let hold = device.hold([UP])?;
    buffer.write_regions(&first, &part(101, 202), &on(UP))?;
    let read = buffer.read_bytes(201..210)?;
    let copy = buffer.duplicate()?;
    let overwrite = buffer.write_regions(&second, &part(90, 102), &PLAIN)?;
    same_bytes(
        "bytes beside a held write",
        buffer.read_bytes(202..)?.wait()?.as_bytes()?,
        &old[202..],
    )?;
    for (what, event) in [
        ("a read", read.event()),
        ("a copy", &copy.ready()),
        ("a write", &overwrite),
        ("`ready`", &buffer.ready()),
    ] {
        waits(&format!("{what} behind a held write"), event)?;
    }
    let frozen = buffer.freeze();
    waits("a frozen buffer with a held write", &frozen.ready())?;
    drop(hold);
    same_bytes(
        "a read after a write",
        read.wait()?.as_bytes()?,
        &[&first[201..202], &old[202..210]].concat(),
    )?;
    has_bytes(&copy, &[&old[..101], &first[101..202], &old[202..]].concat())?;
    has_bytes(&frozen, &[&old[..90], &second[90..102], &first[102..202], &old[202..]].concat())?;

    // Behind a held read of 101..202.
    let mut buffer = writable(&device, &old)?;
    let hold = device.hold([DOWN])?;
    let read = buffer.read_pinned_regions(device.pinned(300)?, &part(101, 202), &on(DOWN));
    same_bytes("a second read", &buffer.to_vec()?, &old)?;
    buffer.write_regions(&first, &part(0, 101), &PLAIN)?.wait()?;
    buffer.fill_bytes(202.., 7)?.wait()?;
    let overwrites = [
        buffer.write_regions(&second, &part(100, 102), &PLAIN)?,
        buffer.fill_bytes(201..203, 9)?,
        buffer.copy_within(&[Region::new(0, 150, 10)], &on(PEER))?,
    ];
    buffer.read_bytes(..100)?.wait()?;
    overwrites.iter().try_for_each(|event| waits("a write behind a held read", event))?;
    drop(hold);
    let (pinned, outcome) = read.wait();
    outcome?;
    same_bytes("a read before a write", &pinned[101..202], &old[101..202])?;
    let after = [
        &first[..100],
        &second[100..102],
        &old[102..150],
        &first[..10],
        &old[160..201],
        &[9; 2],
        &[7; 97],
    ];
    has_bytes(&buffer, &after.concat())
}

fn a_chain_over_every_stream_keeps_its_order(rig: &Rig) -> Step {
    const LEN: usize = 40_960;
    let device = rig.open()?;
    let streams: Vec<_> = device.streams().collect();
    let whole = [Region::new(0, 0, LEN as u64)];
    let (mut a, mut b) = (writable(&device, &[0; LEN])?, writable(&device, &[0; LEN])?);
    let mut reads = Vec::new();
    // A copy on a picked stream is queued behind a wait on the device, not held on the host.
    for round in 0..2 * streams.len() {
        let pick = |step: usize| on(streams[(round + step) % streams.len()]);
        let data = rig.bytes(round as u64, LEN);
        let mut page = device.pinned(LEN)?;
        page.copy_from_slice(&data);
        drop(a.write_pinned_regions(page, &whole, &pick(0)));
        b.copy_from(&a, &whole, &pick(1))?;
        a.fill_with(0xFFu8, &pick(2))?;
        let copy = b.duplicate_with(&pick(3))?;
        b.write_with(data.iter().map(|byte| !byte).collect::<Vec<_>>(), &pick(4))?;
        reads.push((copy.download_with(&pick(5))?, data));
    }
    for (read, data) in reads {
        same_bytes("the end of a chain", read.wait()?.as_bytes()?, &data)?;
    }
    has_bytes(&a, &[0xFF; LEN])
}

fn pages_move_while_compute_is_held(rig: &Rig) -> Step {
    const PAGE: usize = 1024;
    let device = rig.open()?;
    let mut model: Vec<_> = (0..4).map(|layer| rig.bytes(layer, 32 * PAGE)).collect();
    let value = |model: &[Vec<u8>]| Literal::tuple(model.iter().cloned().map(Literal::from));
    let mut cache = device.zeros(value(&model)?.shape())?;
    cache.write(value(&model)?)?.wait()?;
    let hold = device.hold([StreamId::compute()])?;
    let busy = cache.fill_ranges([(0, 0..PAGE as u64)], 7, &on(StreamId::compute()))?;
    model[0][..PAGE].fill(7);

    let (mut evict, mut restore) = (Vec::new(), Vec::new());
    for page in 0..40 {
        let (layer, slot) = (page % 4, page / 4 * 3 + 1);
        let [from, to] = [slot, slot + 1].map(|slot| (slot * PAGE) as u64);
        evict.push(Region::new(from, 0, PAGE as u64).src_leaf(layer).dst_leaf(page));
        restore.push(Region::new(0, to, PAGE as u64).src_leaf(page).dst_leaf(layer));
        model[layer].copy_within(slot * PAGE..(slot + 1) * PAGE, to as usize);
    }
    let (pages, outcome) = cache
        .read_pinned_regions(device.pinned(40 * PAGE)?.into_pages(PAGE)?, &evict, &PLAIN)
        .wait();
    outcome?;
    cache.write_pinned_regions(pages, &restore, &PLAIN).wait().1?;
    // Nor does anything with a fresh destination wait for compute.
    let (fresh, fresh_value) = rig.put(&device, 0, MIXED)?;
    downloads(&device.tuple([fresh.duplicate()?])?.element(0)?, &fresh_value)?;
    device.zeros(fresh.shape())?.ready().wait()?;
    waits("work on the held compute stream", &busy)?;
    drop(hold);
    holds(&cache, &value(&model)?)
}

fn freed_memory_waits_for_its_last_use(rig: &Rig) -> Step {
    let device = rig.open()?;
    for text in ["(u8[7], f32[1024])", "(u8[7], f32[300000])"] {
        let (old, new) = (rig.value(0, text)?, rig.value(1, text)?);
        let (source, mut doomed) = (device.upload(&old)?, device.zeros(old.shape())?);
        device.synchronize()?;
        let hold = device.hold([UP, DOWN, PEER])?;
        let leaf = source.element(1)?;
        let (read, copy) = (leaf.download_with(&on(DOWN))?, leaf.duplicate_with(&on(PEER))?);
        doomed.write_with(&old, &on(UP))?;
        drop((source, leaf, doomed, device.upload_with(&old, &on(UP))?));
        let usurpers = [device.upload(&new)?, device.upload(&new)?, device.upload(&new)?];
        if !rig.setup.one_stream {
            usurpers.iter().try_for_each(|usurper| usurper.ready().wait())?;
        }
        drop(hold);
        same_value("a read of a dropped buffer", &read.wait()?, old.element(1)?)?;
        device.synchronize()?;
        downloads(&copy, old.element(1)?)?;
        usurpers.iter().try_for_each(|usurper| downloads(usurper, &new))?;
    }
    // Nor is the host memory of an abandoned download handed out again too soon.
    let [(a, _), (b, value)] = [rig.put(&device, 0, "u8[5000]")?, rig.put(&device, 1, "u8[5000]")?];
    let hold = device.hold([DOWN])?;
    drop(a.download_with(&on(DOWN))?);
    let read = b.download()?;
    if !rig.setup.one_stream {
        read.event().wait()?;
    }
    drop((hold, a, b));
    device.synchronize()?;
    same_value("a download beside an abandoned one", &read.wait()?, &value)?;
    nothing_in_use(&device)
}

fn work_ends_after_every_handle_is_gone(rig: &Rig) -> Step {
    let (device, other) = rig.open_pair(Setup::STAGED, Setup::STAGED_TILED)?;
    rig.close(true)?;
    let hold = device.hold(device.streams())?;
    let (buffer, value) = rig.put(&device, 0, MIXED)?;
    let download = device.tuple([buffer.duplicate()?])?.copy_to(&other)?.download()?;
    let (weak, all_work) = (device.downgrade(), device.barrier());
    same("an upgraded handle", weak.upgrade().as_ref(), Some(&device))?;
    drop((buffer, device, other));
    drop(hold);
    same_value(
        "a download that outlived its devices",
        &download.wait()?,
        &Literal::tuple([value])?,
    )?;
    all_work.wait()?;
    ensure!(weak.upgrade().is_none(), "a device with no handles and no work is still open");
    Ok(())
}

fn streams_are_picked_or_avoided(rig: &Rig) -> Step {
    let device = rig.open_with(DeviceOptions::new().streams_per_set(3))?;
    let count = |kind| device.streams().filter(|stream| stream.kind() == kind).count();
    let kinds = [StreamKind::Compute, StreamKind::Upload, StreamKind::Download, StreamKind::Peer];
    same("the sizes of the stream sets", kinds.map(count), [1, 3, 3, 3])?;
    let value = rig.value(0, "f32[100]")?;
    for free in 0..3 {
        let hold = device.hold(device.streams().filter(|stream| stream.index() != free))?;
        let picked = device.upload_with(&value, &on(StreamId::upload((free + 1) % 3)))?;
        downloads(&device.upload(&value)?.duplicate()?, &value)?;
        waits("an upload on a picked, held stream", &picked.ready())?;
        drop(hold);
        holds(&picked, &value)?;
    }
    refused!(device.upload_with(&value, &on(StreamId::upload(3))), InvalidArgument, "upload:3");
    refused!(device.hold([StreamId::peer(9)]), InvalidArgument, "peer:9");

    let single = rig.open_with(Setup::ONE_STAGED.options())?;
    let holds_on_one = [single.hold([StreamId::compute()])?, single.hold([DOWN])?];
    let buffer = single.upload_with(&value, &on(UP))?;
    for hold in holds_on_one {
        waits("an upload on a held single stream", &buffer.ready())?;
        same("the submissions behind a hold", single.stats().submissions, 0)?;
        drop(hold);
    }
    holds(&buffer, &value)
}

fn threads_share_a_device(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (shared, shared_value) = rig.put(&device, 99, "f32[3000]")?;
    on_threads(6, |thread| {
        let value = rig.value(thread as u64, "(u8[30001], (f32[3], s32[2,2]))")?;
        let expected = Literal::tuple([value.clone(), shared_value.clone()])?;
        let picked = [on(StreamId::upload(thread % 2)), on(StreamId::download(thread / 2 % 2))];
        for round in 0..12 {
            let [up, down] = if round % 2 == 0 { picked.each_ref() } else { [&PLAIN; 2] };
            let tuple = device.tuple([&device.upload_with(&value, up)?, &shared])?;
            let download = tuple.duplicate()?.download_with(down)?;
            same_value(&format!("thread {thread}'s value"), &download.wait()?, &expected)?;
        }
        Ok(())
    })?;
    drop(shared);
    nothing_in_use(&device)
}

fn ready_work_overtakes_held_work(rig: &Rig) -> Step {
    let device = rig.open_with(Setup::ONE_STAGED.options())?;
    let value = rig.value(0, "u8[400000]")?;
    let (late, mut filler) = device.reserve(value.shape())?;
    // More than staging could hold, all on the only stream.
    let picked = on(StreamId::compute());
    let copy = late.duplicate_with(&picked)?.duplicate_with(&picked)?;
    let mut target = device.zeros(&shape("u8[400000]")?)?;
    target.copy_from(&copy, &[Region::new(0, 0, 400_000)], &picked)?;
    let reads = [copy.download()?, target.download()?];
    let barrier = device.barrier();
    let (ready, ready_value) = rig.put(&device, 1, "u8[400000]")?;
    downloads(&ready.duplicate()?, &ready_value)?;
    same("the staging that waiting work holds", device.stats().staging.in_use, 0)?;
    waits("work on unfilled data", &Event::all(reads.iter().map(|read| read.event())))?;
    waits("a barrier behind it", &barrier)?;
    filler.write(0, &value)?;
    barrier.wait()?;
    ensure!(reads.iter().all(|read| read.event().is_complete()), "a barrier passed earlier work");
    reads
        .into_iter()
        .try_for_each(|read| same_value("work that was overtaken", &read.wait()?, &value))
}
