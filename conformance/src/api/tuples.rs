//! Tuples, their tables, and the leaves that have no device memory.

use std::sync::Arc;

use tensorferry_core::{Buffer, Literal, LiteralRef, StreamId, TransferOptions};

use super::cases;
use super::expect::{
    address, downloads, has_tables, holds, nothing_in_use, poisoned, refused, same, same_value,
    waits,
};
use super::rig::{Rig, Setup, addresses, is_host};
use super::values::{MIXED, failed, shape};
use crate::verdict::{Step, ensure};

cases! {
    V7 Each nested_tuples_round_trip,
    V7 Each a_tuple_shares_its_children,
    V7 Once users_wait_for_the_table_and_every_child if addresses,
    V7 Once wrong_children_are_named,
    V8 Once empty_values_need_no_backend,
    V9 Pair strings_and_opaque_objects_stay_on_the_host,
}

fn nested_tuples_round_trip(rig: &Rig) -> Step {
    let device = rig.open()?;
    let deep = format!("{}u8[3]{}", "(".repeat(40), ")".repeat(40));
    let shapes = ["(f32[], f32[2,3], f32[4])", "(c64[2], s32[4])", "((), (()))", MIXED, &deep];
    for (tag, text) in (0..).zip(shapes) {
        let (buffer, value) = rig.put(&device, tag, text)?;
        holds(&buffer, &value)?;
        has_tables(&buffer)?;
        same("the number of leaves", buffer.leaves()?.len(), value.leaves().count())?;
        for (leaf, value) in buffer.leaves()?.iter().zip(value.leaves()) {
            downloads(leaf, value)?;
        }
    }
    let (owned, borrowed) = (rig.value(1, "f32[3,3]")?, rig.value(2, "u16[5]")?);
    let both = LiteralRef::tuple([LiteralRef::from(&owned), borrowed.as_array()?.into()])?;
    let columns = device.upload_with(both, &TransferOptions::new().column_major())?;
    same("the device shape", columns.device_shape(), &shape("(f32[3,3]{0,1}, u16[5]{0})")?)?;
    holds(&columns, &Literal::tuple([owned, borrowed])?)
}

fn a_tuple_shares_its_children(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (big, big_value) = rig.put(&device, 0, "u8[100000]")?;
    let (inner, inner_value) = rig.put(&device, 1, "(f32[3], token[], u8[0])")?;
    device.synchronize()?;
    let before = device.stats();
    let tuple = device.tuple([&big, &inner, &big])?;
    tuple.ready().wait()?;
    let after = device.stats();
    let grown = after.memory.in_use - before.memory.in_use;
    ensure!(grown < 100_000, "a tuple of existing buffers took {grown} more bytes");
    let submitted = after.submissions - before.submissions;
    ensure!(submitted <= 1, "one table took {submitted} submissions");
    same("an element's address", address(&tuple.element(2)?)?, address(&big)?)?;
    same("an inner table's address", address(&tuple.element(1)?)?, address(&inner)?)?;
    drop((big, inner));
    let usurper = rig.put(&device, 3, "u8[100000]")?;
    has_tables(&tuple)?;
    downloads(&tuple, &Literal::tuple([big_value.clone(), inner_value, big_value])?)?;
    drop((tuple, usurper));
    nothing_in_use(&device)
}

fn users_wait_for_the_table_and_every_child(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (there, there_value) = rig.put(&device, 0, "f32[4]")?;
    let late_value = rig.value(1, "f32[5]")?;
    let (late, mut filler) = device.reserve(late_value.shape())?;
    let tuple = device.tuple([&there, &late])?;
    let download = tuple.download()?;
    downloads(&tuple.element(0)?, &there_value)?;
    waits("a tuple with an unfilled child", &tuple.ready())?;
    waits("its download", download.event())?;
    filler.write(0, &late_value)?;
    let value = Literal::tuple([there_value, late_value])?;
    same_value("the download", &download.wait()?, &value)?;

    let hold = device.hold([StreamId::upload(1)])?;
    let tuple =
        device.tuple_with([&there, &late], &TransferOptions::new().stream(StreamId::upload(1)))?;
    let table = tuple.read_bytes(..)?;
    there.download()?.wait()?;
    waits("a tuple whose table is held", &tuple.ready())?;
    waits("a read of that table", table.event())?;
    drop(hold);
    has_tables(&tuple)?;
    holds(&tuple, &value)
}

fn wrong_children_are_named(rig: &Rig) -> Step {
    let (device, other) = rig.open_pair(Setup::DEFAULT, Setup::DEFAULT)?;
    let (here, there) = (device.upload(&[1u8])?, other.upload(&[2u8])?);
    refused!(
        device.tuple([&here, &here, &there]),
        WrongDevice,
        "element 2",
        device.id(),
        "copy_to"
    );
    let gone = here.duplicate()?;
    gone.delete();
    refused!(device.tuple([&here, &gone]), Deleted, "element 1");
    refused!(device.tuple([&here])?.element(1), OutOfBounds, "tuple element");
    let mut deep = here;
    for _ in 0..64 {
        deep = device.tuple([deep])?;
    }
    refused!(device.tuple([&deep]), LimitExceeded, "64");
    Ok(())
}

fn empty_values_need_no_backend(rig: &Rig) -> Step {
    let (device, other) = rig.open_pair(Setup::STAGED, Setup::STAGED_TILED)?;
    let holds_all = [device.hold(device.streams())?, other.hold(other.streams())?];
    for text in ["f32[0]", "u8[2,0,3]", "s4[0,5]", "()", "token[]"] {
        let (buffer, value) = rig.put(&device, 0, text)?;
        let zeros = device.zeros(value.shape())?.freeze();
        for buffer in [buffer.copy_to(&other)?, buffer.duplicate()?, zeros, buffer] {
            ensure!(buffer.ready().is_complete(), "{buffer:?} is not ready at once");
            same("the address of an empty value", address(&buffer)?, None)?;
            downloads(&buffer, &value)?;
        }
    }
    ensure!(device.tuple([] as [Buffer; 0])?.ready().is_complete(), "() is not ready at once");
    for stats in [device.stats(), other.stats()] {
        same(
            "submissions and allocations",
            (stats.submissions, stats.driver_allocations()),
            (0, 0),
        )?;
    }
    drop(holds_all);
    let (buffer, value) = rig.put(&device, 0, "(f32[0], (), u8[2,0,3], s32[])")?;
    holds(&buffer.copy_to(&other)?, &value)?;
    let spoiled = device.tuple([failed(&device, "u8[4]")?])?;
    poisoned("a tuple of a failed value", spoiled.copy_to(&other)?.ready().wait())
}

fn strings_and_opaque_objects_stay_on_the_host(rig: &Rig) -> Step {
    let (from, to) = rig.open_pair(Setup::DEFAULT, Setup::STAGED)?;
    let object = Arc::new(17u32);
    let numbers = rig.value(0, "f32[6]")?;
    let buffer =
        from.upload(Literal::tuple([Literal::opaque(object.clone()), numbers.clone()])?)?;
    let moved = buffer.copy_to(&to)?;
    has_tables(&moved)?;
    holds(&moved.element(1)?, &numbers)?;
    let back = moved.download()?.wait()?;
    let found = Arc::as_ptr(back.element(0)?.as_opaque()?).cast::<u32>();
    same("the address of the opaque object", found, Arc::as_ptr(&object))?;
    drop((buffer, moved, back));
    from.synchronize().and(to.synchronize())?;
    same("the owners of the object at the end", Arc::strong_count(&object), 1)?;

    let words = ["", "größe", "a\0b", "four"].map(String::from);
    let strings = Literal::tuple([numbers, Literal::strings(words.to_vec(), [2, 2])?])?;
    if !is_host(&from) {
        refused!(from.upload(&strings), Unsupported, "string", from.id());
        return same("the memory in use after a refusal", from.stats().memory.in_use, 0);
    }
    let buffer = from.upload(&strings)?;
    refused!(buffer.element(1)?.read_bytes(..).map(drop), Mismatch, "string");
    if !is_host(&to) {
        refused!(buffer.copy_to(&to), Unsupported, "string", to.id());
        return Ok(());
    }
    let back = buffer.copy_to(&to)?.duplicate()?.download()?.wait()?;
    same("the strings", back.element(1)?.as_strings()?, &words)
}
