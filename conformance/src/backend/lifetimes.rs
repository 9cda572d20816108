//! Objects are dropped on any thread and in any order, and dropping frees them.

use std::any::Any;

use tensorferry_core::backend::{Backend, Direction, Place, StreamKind};
use tensorferry_core::shape::MemorySpace;

use super::order::read_after_write;
use super::rig::{Rig, op};
use crate::verdict::{Step, Stop, catch, skip_unless};

super::cases![
    B13 an_event_is_dropped_while_a_stream_waits_for_it,
    B13 an_event_outlives_its_stream,
    B13 objects_outlive_the_backend,
    B13 dropped_memory_is_freed if knows_its_size,
];

fn an_event_is_dropped_while_a_stream_waits_for_it<B: Backend>(rig: &Rig<B>) -> Step {
    let mut other = rig.stream(StreamKind::Peer)?;
    read_after_write(rig, |reader, written| {
        rig.wait(reader, &written)?;
        drop(written);
        // If the event went back to a pool, one of these takes it and signals it.
        (0..4).try_for_each(|_| rig.record(&mut other).map(drop))
    })
}

fn an_event_outlives_its_stream<B: Backend>(rig: &Rig<B>) -> Step {
    let mut stream = rig.backend.create_stream(StreamKind::Upload)?;
    let event = rig.record(&mut stream)?;
    rig.backend.synchronize(&event)?;
    drop(stream);
    let mut other = rig.stream(StreamKind::Upload)?;
    rig.wait(&mut other, &event)?;
    rig.finish(&mut other)?;
    rig.poll_to_end(&event)
}

/// This is the one case that opens the device a second time.
fn objects_outlive_the_backend<B: Backend>(rig: &Rig<B>) -> Step {
    let backend = rig.slot.open(rig.context)?;
    let mut objects: Vec<Box<dyn Any + Send>> = Vec::new();
    Rig::on(&backend, rig.slot, rig.context, |rig| {
        for round in 0..4 {
            let memory = backend.allocate(4096, MemorySpace::DEVICE)?;
            let mut chunk = backend.allocate_staging(4096, Direction::Upload)?;
            let mut stream = backend.create_stream(StreamKind::Upload)?;
            rig.write_chunk(&mut chunk, &[1; 4096])?;
            let upload = op(Place::Staging(&chunk, 0), Place::Memory(&memory, 0), 4096);
            let ran = rig.copy(&mut stream, &[upload]).and_then(|()| rig.finish(&mut stream));
            if ran.is_err() {
                std::mem::forget((memory, chunk, stream));
                return ran;
            }
            let event = rig.record(&mut stream)?;
            backend.synchronize(&event)?;
            if round == 0 {
                // SAFETY: the chunk is idle and unmapped. It is dropped while it is mapped.
                unsafe { backend.map_staging(&mut chunk, 4096) }?;
            }
            let mut set: [Box<dyn Any + Send>; 4] =
                [Box::new(memory), Box::new(chunk), Box::new(stream), Box::new(event)];
            set.rotate_left(round);
            objects.extend(set);
        }
        Ok(())
    })?;
    rig.slot.check(&backend)?;
    drop(backend);
    let drop_one = |object| {
        catch(|| {
            drop(object);
            Ok(())
        })
    };
    // One at a time, since a second panic in one drop would abort.
    let dropper = move || objects.into_iter().map(drop_one).fold(Ok(()), crate::verdict::worse);
    std::thread::spawn(dropper).join().unwrap_or_else(|_| Err(Stop::fail("a drop panicked")))
}

fn knows_its_size<B: Backend>(rig: &Rig<B>) -> Step {
    let total = rig.info.total_memory();
    skip_unless(total.is_some(), "the backend does not say how much memory it has")?;
    if rig.slot.target.sparse || total <= Some(1 << 30) { Ok(()) } else { rig.context.need_big() }
}

fn dropped_memory_is_freed<B: Backend>(rig: &Rig<B>) -> Step {
    let total = rig.info.total_memory().unwrap_or(0);
    let size = (total / 16).min(rig.info.largest_allocation()).max(1);
    for round in 0..total / size + 2 {
        rig.backend.allocate(size, MemorySpace::DEVICE).map_err(|error| {
            Stop::fail(format!(
                "after {round} allocations of {size} bytes, each dropped at once: {error}. Likely \
                 cause: dropping memory does not free it"
            ))
        })?;
    }
    Ok(())
}
