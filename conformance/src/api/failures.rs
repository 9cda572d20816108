//! A failure reaches all that depends on it, and nothing else.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tensorferry_core::{Event, Region, Slice, StreamId};

use super::cases;
use super::expect::{downloads, has_bytes, holds, nothing_in_use, poisoned, same_bytes};
use super::handles::donate;
use super::rig::Rig;
use super::values::{MIXED, PLAIN, failed, on, planted, shape, writable};
use crate::verdict::{Step, ensure};

cases! {
    O6 Each a_failure_reaches_its_dependents_alone,
    O6 Once a_failed_write_spoils_its_own_bytes_until_they_are_written,
    O6 Once unwinding_drops_everything,
}

fn a_failure_reaches_its_dependents_alone(rig: &Rig) -> Step {
    let device = rig.open()?;
    for fails_first in [true, false] {
        let (good, value) = rig.put(&device, 0, "f32[4,6]")?;
        let (bad, filler) = device.reserve(value.shape())?;
        let mut filler = Some(filler);
        filler.take_if(|_| fails_first).into_iter().for_each(|filler| filler.fail(planted()));
        let tuple = device.tuple([&good, &bad])?;
        let (copy, converted) =
            (tuple.duplicate()?, tuple.duplicate_with(&PLAIN.clone().column_major())?);
        let dependents = [
            ("a download", bad.download()?.event().clone()),
            ("a byte range", bad.read_bytes(4..8)?.event().clone()),
            ("a slice", bad.read_slice(&Slice::new([0..1, 0..2]))?.event().clone()),
            ("a copy on a picked stream", bad.duplicate_with(&on(StreamId::peer(0)))?.ready()),
            ("a tuple", tuple.ready()),
            ("a tuple's download", tuple.download()?.event().clone()),
            ("a copy of a copy", copy.duplicate()?.ready()),
            ("a conversion", converted.element(1)?.ready()),
            ("a loan", bad.lend()?.ready()),
            ("a join", Event::all([&good.ready(), &bad.ready()])),
        ];
        filler.into_iter().for_each(|filler| filler.fail(planted()));
        dependents.iter().try_for_each(|(what, event)| poisoned(what, event.wait()))?;
        poisoned("a download into a slice", bad.to_vec::<f32>())?;
        for tuple in [tuple, copy, converted] {
            holds(&tuple.element(0)?, &value)?;
        }
    }
    nothing_in_use(&device)
}

fn a_failed_write_spoils_its_own_bytes_until_they_are_written(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (old, new) = (rig.bytes(0, 100), rig.bytes(1, 100));
    let (mut buffer, bad) = (writable(&device, &old)?, failed(&device, "u8[100]")?);
    let earlier = buffer.download()?;
    poisoned(
        "a copy of a failed buffer",
        buffer.copy_from(&bad, &[Region::new(0, 40, 20)], &PLAIN)?.wait(),
    )?;
    same_bytes("an earlier read", earlier.wait()?.as_bytes()?, &old)?;
    same_bytes("the bytes before", buffer.read_bytes(..40)?.wait()?.as_bytes()?, &old[..40])?;
    same_bytes("the bytes after", buffer.read_bytes(60..)?.wait()?.as_bytes()?, &old[60..])?;
    buffer.write_bytes(0, &new[..59])?.wait()?;
    poisoned("the last spoilt byte", buffer.read_bytes(59..60)?.wait())?;
    poisoned("the whole buffer", buffer.ready().wait())?;
    poisoned("its duplicate", buffer.duplicate()?.ready().wait())?;
    buffer.write_bytes(59, &new[59..])?;
    has_bytes(&buffer.freeze(), &new)?;

    // Donation keeps the failure, and a write mends it.
    let mut donated = donate(bad)?;
    poisoned("a donated failure", donated.to_vec::<u8>())?;
    donated.write(&new)?.wait()?;
    has_bytes(&donated, &new)?;
    has_bytes(&donated.freeze(), &new)?;

    let (nothing, filler) = device.reserve(&shape("(u8[4], u8[0])")?)?;
    filler.fail(planted());
    poisoned("a tuple with an empty leaf", nothing.duplicate()?.download()?.wait())
}

fn unwinding_drops_everything(rig: &Rig) -> Step {
    let device = rig.open()?;
    let unwound = catch_unwind(AssertUnwindSafe(|| -> Step {
        let _hold = device.hold(device.streams())?;
        let (buffer, value) = rig.put(&device, 0, MIXED)?;
        let (late, _filler) = device.reserve(value.shape())?;
        let _downloads = [buffer.download()?, late.download()?];
        let _loan = buffer.lend()?;
        let _pages = buffer.read_pinned_regions(device.pinned(4)?, &[Region::new(0, 0, 4)], &PLAIN);
        // Unlike `panic!`, this prints nothing.
        resume_unwind(Box::new(()))
    }));
    ensure!(unwound.is_err(), "a call failed before the panic: {unwound:?}");
    nothing_in_use(&device)?;
    let (buffer, value) = rig.put(&device, 1, MIXED)?;
    downloads(&buffer, &value)
}
