//! Transfer managers and memory spaces decide where each byte lies.

use tensorferry_core::{
    ArrayShape, DeviceOptions, Hints, Layout, MemorySpace, Result, Route, Shape, TransferManager,
    TransferOptions,
};

use super::cases;
use super::expect::{address, has_bytes, has_tables, holds, nothing_in_use, refused, same};
use super::rig::{Rig, Setup};
use super::values::{MIXED, PLAIN, shape, to_shape};
use crate::verdict::{Step, ensure};

cases! {
    S3 Once the_manager_chooses_the_device_shape,
    V7 Once an_outside_manager_is_obeyed_and_checked,
    V2 Once a_hint_changes_the_memory_space_alone,
    V2 Each values_move_between_memory_spaces,
}

fn the_manager_chooses_the_device_shape(rig: &Rig) -> Step {
    let (generic, tiled) = rig.open_pair(Setup::DEFAULT, Setup::ONE_TILED)?;
    let choices = [
        ("f32[]", "f32[]", "f32[]"),
        ("f32[130]", "f32[130]", "f32[130]{0:T(128)}"),
        ("bf16[9,130]", "bf16[9,130]", "bf16[9,130]{1,0:T(8,128)(2,1)}"),
        ("u4[3,5]", "u4[3,5]{1,0:E(4)}", "u4[3,5]{1,0:T(8,128)(8,1)E(4)}"),
    ];
    for (host, on_generic, on_tiled) in choices {
        for (device, expected) in [(&generic, on_generic), (&tiled, on_tiled)] {
            let (buffer, value) = rig.put(device, 0, host)?;
            same("the device shape", buffer.device_shape(), &shape(expected)?)?;
            same("the forecast", device.device_shape(value.shape(), &PLAIN)?, shape(expected)?)?;
            same("that of zeros", device.zeros(value.shape())?.device_shape(), &shape(expected)?)?;
            holds(&buffer, &value)?;
        }
    }
    Ok(())
}

fn a_hint_changes_the_memory_space_alone(rig: &Rig) -> Step {
    let (device, _) = rig.open_pair(Setup::DEFAULT, Setup::DEFAULT)?;
    let (named, moved) = (shape("f32[2,3]{0,1}")?, shape("f32[2,3]{0,1:S(5)}")?);
    let pinned = TransferOptions::new().memory_space(MemorySpace::PINNED_HOST);
    same("the shape of zeros", device.zeros_with(&named, &pinned)?.device_shape(), &moved)?;
    same("a reserved shape", device.reserve_with(&named, &pinned)?.0.device_shape(), &moved)?;
    let other_rank = TransferOptions::new().layout(Layout::row_major(1));
    same("the shape of zeros", device.zeros_with(&named, &other_rank)?.device_shape(), &named)?;
    let (buffer, value) = rig.put(&device, 0, "f32[2,3]")?;
    let buffer = buffer.duplicate_with(&TransferOptions::new().column_major())?;
    let evicted = buffer.duplicate_with(&pinned)?;
    same("the evicted shape", evicted.device_shape(), &moved)?;
    let restored =
        evicted.duplicate_with(&TransferOptions::new().memory_space(MemorySpace::DEVICE))?;
    same("the restored shape", restored.device_shape(), &named)?;
    holds(&restored, &value)
}

/// Column-major arrays, and tables with a header and big-endian addresses. It answers wrongly for
/// rank 3 and rank 4.
struct Contrary;

impl TransferManager for Contrary {
    fn device_shape(&self, host: &ArrayShape, _: &Hints) -> Result<ArrayShape> {
        match host.rank() {
            3 => ArrayShape::new(host.element_type(), [1]),
            rank => host.with_layout(Layout::column_major(rank)),
        }
    }

    fn byte_size(&self, shape: &Shape) -> u64 {
        match (shape.as_tuple(), shape.as_array()) {
            (Some(elements), _) => 3 + 8 * elements.len() as u64,
            (_, Some(array)) if array.rank() == 4 => 1,
            _ => shape.byte_size() + 1000,
        }
    }

    fn encode_table(&self, addresses: &[u64], table: &mut [u8]) {
        let entries = addresses.iter().flat_map(|address| address.to_be_bytes());
        table
            .iter_mut()
            .zip((*b"tab").into_iter().chain(entries))
            .for_each(|(to, byte)| *to = byte);
    }
}

fn an_outside_manager_is_obeyed_and_checked(rig: &Rig) -> Step {
    let device = rig.open_with(DeviceOptions::new().transfer_manager(Contrary))?;
    let (buffer, value) = rig.put(&device, 0, "(f32[2,3], u8[5])")?;
    same("the device shape", buffer.device_shape(), &shape("(f32[2,3]{0,1}, u8[5])")?)?;
    holds(&buffer, &value)?;
    let in_use = device.stats().memory.in_use;
    ensure!(in_use >= 2000, "the manager asked for 2000 bytes more, but {in_use} are in use");
    if device.info().has_addresses() {
        let mut table = b"tab".to_vec();
        for element in buffer.elements()? {
            table.extend(address(&element)?.unwrap_or(0).to_be_bytes());
        }
        has_bytes(&buffer, &table)?;
    }
    drop(buffer);
    refused!(device.upload(rig.value(0, "(u8[9], u8[2,2,2])")?), Mismatch, "transfer manager");
    refused!(device.upload(rig.value(0, "(u8[9], u8[2,2,2,2])")?), Mismatch, "transfer manager");
    nothing_in_use(&device)
}

fn values_move_between_memory_spaces(rig: &Rig) -> Step {
    let device = rig.open()?;
    let hint = |space| TransferOptions::new().memory_space(space);
    let value = rig.value(0, MIXED)?;
    let mut buffer = device.upload(&value)?;
    let mut spaces = vec![MemorySpace::PINNED_HOST, MemorySpace::FAST, MemorySpace::new(77)];
    spaces.extend([MemorySpace::PINNED_HOST, MemorySpace::DEVICE]);
    for space in spaces {
        let exists =
            space == MemorySpace::PINNED_HOST || device.info().memory_spaces().contains(&space);
        let expected = if exists { space } else { MemorySpace::DEVICE };
        buffer = buffer.copy_to_with(&device, &hint(space))?;
        for buffer in [&buffer, &device.upload_with(&value, &hint(space))?] {
            for array in buffer.device_shape().leaves().filter_map(Shape::as_array) {
                same("the memory space", array.layout().memory_space(), expected)?;
            }
            holds(buffer, &value)?;
            has_tables(buffer)?;
        }
        let again = buffer.copy_to_with(&device, &hint(space))?;
        same("the route into a buffer's own space", again.route(), Some(Route::Shared))?;
    }
    let split = "(f32[4]{0:S(5)}, f32[3,2]{0,1})";
    let value = rig.value(1, split)?;
    let buffer = device.upload_with(&value, &to_shape(split)?)?;
    ensure!(device.stats().pinned.in_use >= 16, "a pinned leaf is not in the pinned pool");
    holds(&buffer, &value)?;
    holds(&buffer.duplicate()?, &value)
}
