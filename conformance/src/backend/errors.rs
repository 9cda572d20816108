//! A failure is reported as what it is, and the device goes on.

use tensorferry_core::Error;
use tensorferry_core::backend::{Backend, Place};
use tensorferry_core::shape::MemorySpace;

use super::rig::{KINDS, Rig, op};
use crate::verdict::{Step, Stop, ensure, skip_unless};

super::cases![
    B12 lack_of_memory_is_out_of_memory if can_ask_for_too_much,
    B12 failed_work_is_reported if has_fault,
];

/// More than any machine has, or can address.
const TOO_MUCH: u64 = 1 << 60;

fn can_ask_for_too_much<B: Backend>(rig: &Rig<B>) -> Step {
    let reason = "the largest allocation may fit, so none is sure to fail";
    skip_unless(rig.info.largest_allocation() >= TOO_MUCH, reason)
}

fn lack_of_memory_is_out_of_memory<B: Backend>(rig: &Rig<B>) -> Step {
    match rig.backend.allocate(TOO_MUCH, MemorySpace::DEVICE) {
        Err(Error::OutOfMemory { .. }) => {}
        Err(other) => {
            return Err(Stop::fail(format!(
                "allocating 2^60 bytes gave \"{other}\". Only `Error::out_of_memory` makes the \
                 pool trim and retry"
            )));
        }
        Ok(_) => {
            return Err(Stop::fail(
                "allocating 2^60 bytes succeeded. Likely cause: the size is cut to 32 bits, the \
                 error is swallowed, or `with_largest_allocation` is missing",
            ));
        }
    }
    let bytes = rig.pattern(0, 4096);
    let memory = rig.memory_with(&bytes)?;
    rig.expect("an upload after the failure", &memory, &bytes, "the error is sticky")
}

fn has_fault<B: Backend>(rig: &Rig<B>) -> Step {
    skip_unless(rig.slot.target.fault.is_some(), "needs a fault: see `Target::with_fault`")
}

fn failed_work_is_reported<B: Backend>(rig: &Rig<B>) -> Step {
    let bytes = rig.pattern(0, 4096);
    let (chunk, memory) = (rig.upload_chunk(&bytes)?, rig.memory_with(&rig.pattern(1, 4096))?);
    let upload = [op(Place::Staging(&*chunk, 0), Place::Memory(&*memory, 0), 4096)];
    let (mut stream, mut waiter) = (rig.stream(KINDS[0])?, rig.stream(KINDS[1])?);
    rig.slot.target.fault.iter().try_for_each(|inject| inject(rig.backend, &mut stream))?;

    let mut refused = rig.copy(&mut stream, &upload).is_err();
    let event = rig.record(&mut stream).or_else(|_| {
        refused = true;
        rig.record(&mut stream)
    })?;
    rig.wait(&mut waiter, &event)?;
    let after = rig.record(&mut waiter)?;
    let failed = rig.backend.synchronize(&event).is_err();
    let polled = rig.backend.poll(&event);
    // Whether the failure passes on to the waiter is the backend's choice; the wait must end.
    _ = rig.backend.synchronize(&after);
    ensure!(
        refused || failed,
        "a batch failed, but `copy`, `record` and `synchronize` all succeeded. Likely cause: the \
         driver's status is not checked"
    );
    ensure!(
        failed == polled.is_err(),
        "`poll` and `synchronize` disagree on a failure: {polled:?}"
    );

    rig.copy(&mut stream, &upload)?;
    rig.finish(&mut stream)?;
    rig.expect("an upload after the failure", &memory, &bytes, "a failed stream drops later work")
}
