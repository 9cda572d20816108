//! Values past 32 bits. They need gigabytes, so they run only on request.

use tensorferry_core::{ArrayRef, BufferRef, ElementType, Region, Shape};

use super::cases;
use super::expect::{refused, same_bytes};
use super::handles::donate;
use super::rig::Rig;
use super::values::PLAIN;
use crate::verdict::Step;

cases! {
    V2 Once an_array_past_32_bits_keeps_every_byte if |rig: &Rig| rig.context.need_big(),
}

/// A prime, so that an offset that wraps lands on other bytes.
const ROW: u64 = 1_000_003;
const ROWS: u64 = (1 << 32) / ROW + 2;
const LEN: u64 = ROW * ROWS;

fn an_array_past_32_bits_keeps_every_byte(rig: &Rig) -> Step {
    let device = rig.open()?;
    // Each row starts one byte further on, so all differ and the host holds only one.
    let data = rig.bytes(0, (ROW + ROWS) as usize);
    let source = ArrayRef::strided(&data, [ROWS, ROW], [1, 1], 0)?;
    if device.info().largest_allocation() < LEN {
        refused!(device.upload(source), TooLarge, &LEN.to_string());
        return Ok(());
    }
    let byte = |at: u64| data[(at / ROW + at % ROW) as usize];
    let around = [4096, 1 << 31, 1 << 32, LEN - 4096].map(|at: u64| at - 4096..at + 4096);
    let probe = |buffer: &BufferRef| {
        around.iter().try_for_each(|range| {
            let expected: Vec<_> = range.clone().map(byte).collect();
            let found = buffer.read_bytes(range.clone())?.wait()?;
            same_bytes(&format!("bytes {range:?}"), found.as_bytes()?, &expected)
        })
    };
    let buffer = device.upload(source)?;
    probe(&buffer)?;
    let mut row = vec![0; ROW as usize];
    for index in 0..ROWS {
        buffer.read_regions(&mut row, &[Region::new(index * ROW, 0, ROW)], &PLAIN)?;
        same_bytes(&format!("row {index}"), &row, &data[index as usize..][..row.len()])?;
    }
    let mut buffer = donate(buffer)?;
    buffer.write_bytes((1 << 32) + 5000, &[0xFF; 8])?;
    buffer.copy_within(&[Region::new((1 << 32) + 5000, (1 << 31) + 5000, 8)], &PLAIN)?;
    let moved = buffer.read_bytes((1 << 31) + 5000..(1 << 31) + 5008)?.wait()?;
    same_bytes("bytes written past 32 bits", moved.as_bytes()?, &[0xFF; 8])?;
    probe(&buffer)?;
    drop(buffer);
    let zeros = device.zeros(&Shape::array(ElementType::U8, [LEN])?)?;
    around.iter().try_for_each(|range| {
        same_bytes(
            "a reused block",
            zeros.read_bytes(range.clone())?.wait()?.as_bytes()?,
            &[0; 8192],
        )
    })
}
