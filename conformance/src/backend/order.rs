//! Work runs after the earlier work of its stream, and after the events that it waits for.

use tensorferry_core::backend::{Backend, Direction, Place, StreamKind};

use super::rig::{KINDS, MIB, Op, Rig, op};
use crate::bytes::expect_bytes;
use crate::verdict::{Step, on_threads};

super::cases![
    B7 each_batch_sees_the_one_before,
    B7 later_writes_stay_behind_earlier_work,
    B9 a_read_waits_for_a_write,
    B9 a_write_waits_for_a_read,
    B9 waits_carry_through_an_idle_stream,
    B9 every_one_of_several_waits_holds,
    B9 a_wait_holds_for_all_later_batches,
    B9 waiting_for_a_past_event_is_harmless,
    B11 completed_work_is_visible_to_every_stream,
    B14 threads_work_side_by_side,
];

const LEN: usize = 64 << 10;
const NO_WAIT: &str = "`wait` does nothing, or does not make the earlier writes visible";
const OVERTOOK: &str = "a stream finished while the event that it waits for was still stalled. \
                        Likely cause: `wait` does nothing, or a later call forgets it";

fn between<'a, B: Backend>(src: &'a B::Memory, dst: &'a B::Memory) -> [Op<'a, B>; 1] {
    [op(Place::Memory(src, 0), Place::Memory(dst, 0), LEN)]
}

fn each_batch_sees_the_one_before<B: Backend>(rig: &Rig<B>) -> Step {
    const HOPS: usize = 12;
    // The odd stride takes a backend's path for unaligned copies, and the even one its usual path.
    for (kind, stride) in KINDS.into_iter().zip([LEN, LEN + 1, LEN + 1, LEN]) {
        let bytes = rig.pattern(0, LEN);
        let (up, mut down) = (rig.upload_chunk(&bytes)?, rig.chunk(Direction::Download, LEN)?);
        let background = rig.pattern(1, (HOPS + 1) * stride);
        let sides = [rig.memory_with(&background)?, rig.memory_with(&background)?];
        let stop = |hop: usize| Place::Memory(&*sides[hop / 2 % 2], (hop * stride) as u64);
        let mut stream = rig.stream(kind)?;
        let stall = rig.stall(&mut stream)?;
        rig.copy(&mut stream, &[op(Place::Staging(&*up, 0), stop(0), LEN)])?;
        for hop in 0..HOPS {
            rig.copy(&mut stream, &[op(stop(hop), stop(hop + 1), LEN)])?;
            if hop % 5 == 4 {
                rig.record(&mut stream)?;
            }
        }
        rig.copy(&mut stream, &[op(stop(HOPS), Place::Staging(&*down, 0), LEN)])?;
        drop(stall);
        rig.finish(&mut stream)?;
        let what = format!("a chain of copies on one {kind} stream");
        let cause = "batches are reordered, or run together with no barrier between them";
        expect_bytes(&what, &bytes, &rig.read_chunk(&mut down, LEN)?, cause)?;
    }
    Ok(())
}

fn later_writes_stay_behind_earlier_work<B: Backend>(rig: &Rig<B>) -> Step {
    const CAUSE: &str = "a small copy takes a short cut past the stream, or a barrier is missing";
    let (long, short) = (rig.pattern(0, MIB), rig.pattern(1, 16));
    let (long_chunk, short_chunk) = (rig.upload_chunk(&long)?, rig.upload_chunk(&short)?);
    let (memory, seen) = (rig.memory_with(&rig.pattern(3, MIB))?, rig.memory_with(&long)?);
    let mut stream = rig.stream(StreamKind::Upload)?;
    let (start, tail) = (Place::Memory(&*memory, 0), Place::Memory(&*memory, MIB as u64 - 16));
    let stall = rig.stall(&mut stream)?;
    rig.copy(&mut stream, &[op(Place::Staging(&*long_chunk, 0), start, MIB)])?;
    rig.copy(&mut stream, &[op(start, Place::Memory(&*seen, 0), MIB)])?;
    rig.copy(&mut stream, &[op(Place::Staging(&*short_chunk, 0), tail, 16)])?;
    drop(stall);
    rig.finish(&mut stream)?;
    rig.expect("a read before a write", &seen, &long, CAUSE)?;
    rig.expect("a write after a write", &memory, &[&long[..MIB - 16], &short].concat(), CAUSE)
}

/// A stalled stream writes, and another reads after `link` has tied it to the writer's event.
fn read_after<B: Backend>(
    rig: &Rig<B>,
    kinds: [StreamKind; 2],
    link: impl FnOnce(&mut B::Stream, B::Event) -> Step,
) -> Step {
    let (new, old) = (rig.pattern(0, LEN), rig.pattern(1, LEN));
    let (src, shared, seen) =
        (rig.memory_with(&new)?, rig.memory_with(&old)?, rig.memory_with(&old)?);
    let (mut writer, mut reader) = (rig.stream(kinds[0])?, rig.stream(kinds[1])?);
    let stall = rig.stall(&mut writer)?;
    rig.copy(&mut writer, &between::<B>(&src, &shared))?;
    link(&mut reader, rig.record(&mut writer)?)?;
    rig.copy(&mut reader, &between::<B>(&shared, &seen))?;
    let read = rig.record(&mut reader)?;
    rig.expect_held_back(stall, &read, OVERTOOK)?;
    rig.backend.synchronize(&read)?;
    rig.expect(&format!("a {} stream's read after a wait", kinds[1]), &seen, &new, NO_WAIT)
}

/// As [`read_after`] on two kinds of stream that hardware is likely to run apart.
pub(super) fn read_after_write<B: Backend>(
    rig: &Rig<B>,
    link: impl FnOnce(&mut B::Stream, B::Event) -> Step,
) -> Step {
    read_after(rig, [StreamKind::Upload, StreamKind::Compute], link)
}

fn a_read_waits_for_a_write<B: Backend>(rig: &Rig<B>) -> Step {
    [[0, 3], [3, 1], [0, 0], [2, 1]].into_iter().try_for_each(|pair| {
        let mut kept = None;
        read_after(rig, pair.map(|i| KINDS[i]), |reader, event| {
            rig.wait(reader, kept.insert(event))
        })
    })
}

fn a_write_waits_for_a_read<B: Backend>(rig: &Rig<B>) -> Step {
    let (old, new) = (rig.pattern(0, LEN), rig.pattern(1, LEN));
    let (shared, up) = (rig.memory_with(&old)?, rig.upload_chunk(&new)?);
    let mut down = rig.chunk(Direction::Download, LEN)?;
    let (mut reader, mut writer) = (rig.stream(KINDS[1])?, rig.stream(KINDS[0])?);
    let stall = rig.stall(&mut reader)?;
    rig.copy(&mut reader, &[op(Place::Memory(&*shared, 0), Place::Staging(&*down, 0), LEN)])?;
    let read = rig.record(&mut reader)?;
    rig.wait(&mut writer, &read)?;
    rig.copy(&mut writer, &[op(Place::Staging(&*up, 0), Place::Memory(&*shared, 0), LEN)])?;
    let written = rig.record(&mut writer)?;
    rig.expect_held_back(stall, &written, OVERTOOK)?;
    rig.backend.synchronize(&written)?;
    rig.backend.synchronize(&read)?;
    expect_bytes("a read before a waiting write", &old, &rig.read_chunk(&mut down, LEN)?, NO_WAIT)?;
    rig.expect("a write after a wait", &shared, &new, NO_WAIT)
}

fn waits_carry_through_an_idle_stream<B: Backend>(rig: &Rig<B>) -> Step {
    let (mut middle, mut kept) = (rig.stream(StreamKind::Peer)?, Vec::new());
    read_after_write(rig, |reader, written| {
        rig.wait(&mut middle, &written)?;
        kept.extend([written, rig.record(&mut middle)?]);
        rig.wait(reader, &kept[1])
    })
}

fn every_one_of_several_waits_holds<B: Backend>(rig: &Rig<B>) -> Step {
    let mut other = rig.stream(StreamKind::Peer)?;
    (0..3).try_for_each(|position| {
        let mut events = vec![rig.record(&mut other)?, rig.record(&mut other)?];
        read_after_write(rig, |reader, written| {
            events.insert(position, written);
            events.iter().try_for_each(|event| rig.wait(reader, event))
        })
    })
}

fn a_wait_holds_for_all_later_batches<B: Backend>(rig: &Rig<B>) -> Step {
    let bytes = rig.pattern(0, LEN);
    let (first, second, mut kept) = (rig.memory_with(&bytes)?, rig.memory_with(&bytes)?, None);
    read_after_write(rig, |reader, written| {
        rig.wait(reader, kept.insert(written))?;
        rig.copy(reader, &between::<B>(&first, &second))?;
        rig.record(reader).map(drop)
    })
}

fn waiting_for_a_past_event_is_harmless<B: Backend>(rig: &Rig<B>) -> Step {
    let bytes = rig.pattern(0, LEN);
    let (src, dst) = (rig.memory_with(&bytes)?, rig.memory_with(&rig.pattern(1, LEN))?);
    let (mut first, mut second) = (rig.stream(KINDS[0])?, rig.stream(KINDS[1])?);
    let event = rig.record(&mut first)?;
    rig.wait(&mut first, &event)?;
    rig.finish(&mut first)?;
    // A binary semaphore would serve only one of these.
    for _ in 0..3 {
        rig.wait(&mut second, &event)?;
        rig.copy(&mut second, &between::<B>(&src, &dst))?;
        rig.finish(&mut second)?;
    }
    rig.expect("a copy after a wait for a completed event", &dst, &bytes, "the wait drops work")
}

fn completed_work_is_visible_to_every_stream<B: Backend>(rig: &Rig<B>) -> Step {
    let shared = rig.memory_with(&rig.pattern(1, LEN))?;
    let mut down = rig.chunk(Direction::Download, LEN)?;
    let mut streams = KINDS.into_iter().map(|kind| rig.stream(kind)).collect::<Step<Vec<_>>>()?;
    for round in 0..16 {
        let (bytes, writer, reader) = (rig.pattern(round, LEN), round % 4, round / 4);
        let up = rig.upload_chunk(&bytes)?;
        let place = Place::Memory(&*shared, 0);
        rig.copy(&mut streams[writer], &[op(Place::Staging(&*up, 0), place, LEN)])?;
        let written = rig.record(&mut streams[writer])?;
        if round % 3 == 0 {
            rig.poll_to_end(&written)?;
        } else {
            rig.backend.synchronize(&written)?;
        }
        rig.copy(&mut streams[reader], &[op(place, Place::Staging(&*down, 0), LEN)])?;
        rig.finish(&mut streams[reader])?;
        let what = format!("written on {}, then read on {}", KINDS[writer], KINDS[reader]);
        let cause = "a stream keeps stale bytes: a barrier or a queue transfer is missing";
        expect_bytes(&what, &bytes, &rig.read_chunk(&mut down, LEN)?, cause)?;
    }
    Ok(())
}

fn threads_work_side_by_side<B: Backend>(rig: &Rig<B>) -> Step {
    const LEN: usize = 8 << 10;
    on_threads(8, |thread| {
        let mut stream = rig.stream(KINDS[thread % 4])?;
        let (mut up, mut down) =
            (rig.chunk(Direction::Upload, LEN)?, rig.chunk(Direction::Download, LEN)?);
        for round in 0..16 {
            let bytes = rig.pattern(thread * 100 + round, LEN);
            let memory = rig.memory_in(tensorferry_core::shape::MemorySpace::DEVICE, LEN)?;
            let place = Place::Memory(&*memory, 0);
            rig.write_chunk(&mut up, &bytes)?;
            rig.copy(&mut stream, &[op(Place::Staging(&*up, 0), place, LEN)])?;
            rig.copy(&mut stream, &[op(place, Place::Staging(&*down, 0), LEN)])?;
            rig.finish(&mut stream)?;
            let cause = "streams share a queue, a command pool or scratch memory without a lock";
            let what = format!("round {round} on thread {thread}");
            expect_bytes(&what, &bytes, &rig.read_chunk(&mut down, LEN)?, cause)?;
        }
        Ok(())
    })
}
