//! An event completes when its work has ended: no sooner, and with no further help.

use std::sync::Barrier;

use tensorferry_core::backend::{Backend, Direction, Place, StreamKind};
use tensorferry_core::shape::MemorySpace;

use super::rig::{KINDS, MIB, Rig, op};
use super::stall::{GRACE, has_gate};
use crate::bytes::expect_bytes;
use crate::verdict::{Step, ensure, on_threads};

super::cases![
    B8 poll_waits_for_the_work,
    B8 synchronize_waits_for_the_work,
    B8 an_event_covers_work_before_earlier_events,
    B8 a_completed_event_stays_complete,
    B10 polling_alone_makes_progress,
    B10 an_event_of_an_idle_stream_completes,
    B10 later_work_does_not_delay_an_event if has_gate,
    B10 calls_go_on_while_synchronize_blocks if has_gate,
    B14 threads_share_an_event,
];

const EARLY: &str = "an event completed while its work was still stalled. Likely cause: it is \
                     signalled on submission, or belongs to earlier work or to another stream";

/// Checks the data of a stalled download as soon as `complete` returns. That gets the stream.
fn stalled_download<B: Backend>(
    rig: &Rig<B>,
    gate_for: std::time::Duration,
    complete: impl FnOnce(&mut B::Stream, super::stall::Stall) -> Step,
) -> Step {
    let bytes = rig.pattern(0, MIB);
    let (memory, mut chunk) = (rig.memory_with(&bytes)?, rig.chunk(Direction::Download, MIB)?);
    let mut stream = rig.stream(StreamKind::Download)?;
    // A stream that has completed an event before shows a fence that is never reset.
    let guard = rig.memory_with(&rig.pattern(1, MIB))?;
    rig.copy(&mut stream, &[op(Place::Memory(&*guard, 0), Place::Staging(&*chunk, 0), MIB)])?;
    rig.finish(&mut stream)?;
    let stall = rig.stall_for(&mut stream, gate_for)?;
    rig.copy(&mut stream, &[op(Place::Memory(&*memory, 0), Place::Staging(&*chunk, 0), MIB)])?;
    complete(&mut stream, stall)?;
    let cause = "the event completes before its work has ended";
    expect_bytes("a download after its event", &bytes, &rig.read_chunk(&mut chunk, MIB)?, cause)
}

fn poll_waits_for_the_work<B: Backend>(rig: &Rig<B>) -> Step {
    stalled_download(rig, 50 * GRACE, |stream, stall| {
        let event = rig.record(stream)?;
        rig.expect_held_back(stall, &event, EARLY)?;
        rig.poll_to_end(&event)
    })
}

fn synchronize_waits_for_the_work<B: Backend>(rig: &Rig<B>) -> Step {
    [GRACE, 4 * GRACE].into_iter().try_for_each(|time| {
        stalled_download(rig, time, |stream, stall| {
            rig.finish(stream)?;
            ensure!(!stall.is_closed(), "in `synchronize`, {EARLY}");
            Ok(())
        })
    })
}

fn an_event_covers_work_before_earlier_events<B: Backend>(rig: &Rig<B>) -> Step {
    stalled_download(rig, 50 * GRACE, |stream, stall| {
        let (_earlier, event) = (rig.record(stream)?, rig.record(stream)?);
        let fault = "an event with no work since the last one completed at once, though the \
                     stream was stalled. Likely cause: a short cut for an empty submission";
        rig.expect_held_back(stall, &event, fault)?;
        Ok(rig.backend.synchronize(&event)?)
    })
}

fn a_completed_event_stays_complete<B: Backend>(rig: &Rig<B>) -> Step {
    let (chunk, memory) = (rig.upload_chunk(&[1; 256])?, rig.memory_with(&[2; 256])?);
    let upload = [op(Place::Staging(&*chunk, 0), Place::Memory(&*memory, 0), 256)];
    let mut stream = rig.stream(StreamKind::Upload)?;
    let mut events = Vec::new();
    // More than a ring of fences or command buffers is likely to hold.
    for _ in 0..100 {
        rig.copy(&mut stream, &upload)?;
        events.push(rig.record(&mut stream)?);
    }
    rig.finish(&mut stream)?;
    events.iter().try_for_each(|event| rig.backend.synchronize(event))?;
    let _stall = rig.stall(&mut stream)?;
    rig.copy(&mut stream, &upload)?;
    let _later = rig.record(&mut stream)?;
    for (index, event) in events.iter().enumerate() {
        ensure!(
            rig.backend.poll(event)?,
            "event {index} had completed, and now has not. Likely cause: its fence is reused, or \
             `poll` asks whether the whole stream is idle"
        );
    }
    Ok(())
}

fn polling_alone_makes_progress<B: Backend>(rig: &Rig<B>) -> Step {
    let bytes = rig.pattern(0, 16);
    let (up, mut down) = (rig.upload_chunk(&bytes)?, rig.chunk(Direction::Download, 16)?);
    let memory = rig.memory_in(MemorySpace::DEVICE, 16)?;
    let mut stream = rig.stream(StreamKind::Upload)?;
    rig.copy(&mut stream, &[op(Place::Staging(&*up, 0), Place::Memory(&*memory, 0), 16)])?;
    rig.copy(&mut stream, &[op(Place::Memory(&*memory, 0), Place::Staging(&*down, 0), 16)])?;
    rig.poll_to_end(&rig.record(&mut stream)?)?;
    let cause = "only `synchronize` makes a download visible to the host";
    expect_bytes("a download that was polled", &bytes, &rig.read_chunk(&mut down, 16)?, cause)
}

fn an_event_of_an_idle_stream_completes<B: Backend>(rig: &Rig<B>) -> Step {
    KINDS.into_iter().try_for_each(|kind| {
        let mut stream = rig.stream(kind)?;
        rig.poll_to_end(&rig.record(&mut stream)?)?;
        rig.finish(&mut stream)
    })
}

fn later_work_does_not_delay_an_event<B: Backend>(rig: &Rig<B>) -> Step {
    let (chunk, memory) = (rig.upload_chunk(&[1; 256])?, rig.memory_with(&[2; 256])?);
    let upload = [op(Place::Staging(&*chunk, 0), Place::Memory(&*memory, 0), 256)];
    let mut stream = rig.stream(StreamKind::Upload)?;
    rig.copy(&mut stream, &upload)?;
    let event = rig.record(&mut stream)?;
    let stall = rig.stall_firmly(&mut stream)?;
    if rig.info.has_nonblocking_streams() {
        rig.copy(&mut stream, &upload)?;
        rig.record(&mut stream)?;
    }
    rig.backend.synchronize(&event)?;
    ensure!(
        stall.is_closed(),
        "`synchronize` waited for work after its event. Likely cause: it waits for the whole \
         stream or device"
    );
    Ok(())
}

fn calls_go_on_while_synchronize_blocks<B: Backend>(rig: &Rig<B>) -> Step {
    let (chunk, memory) = (rig.upload_chunk(&[1; 256])?, rig.memory_with(&[2; 256])?);
    let (mut stream, mut other) = (rig.stream(KINDS[0])?, rig.stream(KINDS[1])?);
    let past = rig.record(&mut other)?;
    rig.backend.synchronize(&past)?;
    let stall = rig.stall_firmly(&mut stream)?;
    let stream = &mut *stream;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            let upload = op(Place::Staging(&*chunk, 0), Place::Memory(&*memory, 0), 256);
            rig.copy(stream, &[upload])?;
            rig.finish(stream)
        });
        for _ in 0..5 {
            std::thread::sleep(GRACE / 2);
            rig.backend.poll(&past)?;
            rig.backend.synchronize(&past)?;
            rig.memory_in(MemorySpace::DEVICE, 256)?;
        }
        ensure!(
            stall.is_closed(),
            "other calls stopped while one thread waited for a stalled stream. Likely cause: \
             `synchronize` holds a lock while it blocks"
        );
        drop(stall);
        waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn threads_share_an_event<B: Backend>(rig: &Rig<B>) -> Step {
    stalled_download(rig, GRACE, |stream, stall| {
        let (event, start) = (rig.record(stream)?, Barrier::new(4));
        on_threads(4, |thread| {
            start.wait();
            if thread == 0 {
                rig.poll_to_end(&event)?;
            } else {
                rig.backend.synchronize(&event)?;
            }
            ensure!(!stall.is_closed(), "with several waiters, {EARLY}");
            Ok(())
        })
    })
}
