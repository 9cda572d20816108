//! Writes into a `BufferMut`: whole values, fills and lists of byte ranges.

use tensorferry_core::{Complex, Literal, Region};

use super::cases;
use super::expect::{has_bytes, has_tables, holds, refused, same, same_bytes};
use super::rig::Rig;
use super::values::{MIXED, PLAIN, array, shape, to_shape, writable};
use crate::random::Random;
use crate::verdict::{Step, ensure};

cases! {
    V1 Each values_and_fills_land_at_a_stable_address,
    V11 Each byte_ranges_touch_nothing_else,
    V11 Each regions_move_in_every_direction,
    V11 Once wrong_writes_are_refused_and_change_nothing,
}

fn values_and_fills_land_at_a_stable_address(rig: &Rig) -> Step {
    let device = rig.open()?;
    let mut buffer = device.zeros(&shape(MIXED)?)?;
    let addresses = buffer.addresses()?;
    let values = [rig.value(0, MIXED)?, rig.value(1, MIXED)?];
    for value in &values {
        buffer.write(value)?;
    }
    holds(&buffer, &values[1])?;
    let buffer = buffer.freeze();
    ensure!(buffer.addresses()?.iter().eq(addresses.iter()), "a writable buffer has moved");
    has_tables(&buffer)?;

    let (mut matrix, flat) = (device.zeros(&shape("u16[2,3]{0,1}")?)?, [1u16, 2, 3, 4, 5, 6]);
    matrix.write(&flat)?;
    holds(&matrix, &Literal::from_vec(flat.to_vec(), [2, 3])?)?;

    macro_rules! fill {
        ($($text:literal $value:expr),+) => {$(
            let mut buffer = device.zeros(&shape($text)?)?;
            buffer.fill($value)?;
            let filled = array($text)?;
            let expected = Literal::from_vec(vec![$value; filled.element_count() as usize], filled.dims())?;
            holds(&buffer, &expected.with_element_type(filled.element_type())?)?;
        )+};
    }
    fill!(
        "u8[7]" 0xA7u8, "u16[3,3]" 0x1234u16, "f32[9001]" -1.5f32, "u64[4099]" 0x0102_0304_0506_0708u64,
        "c128[1100]" Complex::new(0.1f64, -0.3), "pred[11]" true, "pred[11]{0:E(1)}" true, "u4[3,3]" 9u8,
        "s32[3,5]{0,1:T(2,4)}" -2i32, "f32[]" 7f32, "f32[0]" 7f32
    );
    Ok(())
}

fn byte_ranges_touch_nothing_else(rig: &Rig) -> Step {
    let device = rig.open()?;
    // Named, so that a tiled device has these bytes and no padding.
    let plain = to_shape("u8[64]")?;
    let new = || device.zeros_with(&shape("u8[64]")?, &plain).map_err(Into::into);
    let mut buffers = [new(), new(), new()].into_iter().collect::<Step<Vec<_>>>()?;
    buffers.iter_mut().try_for_each(|buffer| buffer.fill(0xAAu8).map(drop))?;
    let (data, mut reads) = (rig.bytes(0, 9), Vec::new());
    let buffer = &mut buffers[1];
    for (offset, len) in (0..8).flat_map(|offset| (1..=9).map(move |len| (offset, len))) {
        let (mut expected, range) = (vec![0xAA; 64], offset as u64..(offset + len) as u64);
        buffer.write_bytes(range.start, &data[..len])?;
        expected[offset..][..len].copy_from_slice(&data[..len]);
        reads.push((buffer.read_bytes(..)?, expected));
        reads.push((buffer.read_bytes(range.clone())?, data[..len].to_vec()));
        // The next round shows a fill that was too short, and the last one a fill that was too long.
        buffer.fill_bytes(range, 0xAA)?;
    }
    for (read, expected) in reads {
        same_bytes("a short range and its guard bytes", read.wait()?.as_bytes()?, &expected)?;
    }
    let mut expected = [0xAA; 64];
    for (byte, range) in (1..).zip([1..2, 3..6, 7..17, 20..24, 29..63]) {
        buffer.fill_bytes(range.start as u64..range.end as u64, byte)?;
        expected[range].fill(byte);
    }
    has_bytes(buffer, &expected)?;
    let several = [40..57, 0..3, 3..4, 9..9, 12..28];
    buffer.fill_ranges(several.clone().map(|at| (0, at.start as u64..at.end as u64)), 9, &PLAIN)?;
    several.into_iter().for_each(|range| expected[range].fill(9));
    has_bytes(buffer, &expected)?;
    [0, 2].into_iter().try_for_each(|neighbour| has_bytes(&buffers[neighbour], &[0xAA; 64]))
}

/// The length of each leaf or page that [`scattered`] regions lie in.
pub(super) const SPAN: usize = 60_032;

/// Moves between two sets of two [`SPAN`]s, as `(source, destination, len)` with the spans end to end.
/// Some touch, some are longer than a small staging chunk, and none overlap.
pub(super) fn scattered(seed: u64) -> Vec<(usize, usize, usize)> {
    let mut random = Random::new(seed);
    let mut moves = Vec::new();
    for span in [0, SPAN] {
        let mut at = random.below(3);
        for len in (0..60).map(|i| if i == 20 { 40_001 } else { i * 7 % 300 }) {
            moves.push((random.below(2) * SPAN + random.below(SPAN - len), span + at, len));
            at += len + random.below(2) * random.below(90);
        }
        moves.push((0, span + SPAN - 5, 2));
        moves.push((2, span + SPAN - 3, 3));
    }
    moves.reverse();
    moves
}

/// `moves` as regions. A side is either two leaves, or one `flat` run of bytes.
pub(super) fn regions(moves: &[(usize, usize, usize)], flat: [bool; 2]) -> Vec<Region> {
    let split = |at, flat| if flat { (0, at as u64) } else { (at / SPAN, (at % SPAN) as u64) };
    let region = |&(src, dst, len): &(usize, usize, usize)| {
        let (src, dst) = (split(src, flat[0]), split(dst, flat[1]));
        Region::new(src.1, dst.1, len as u64).src_leaf(src.0).dst_leaf(dst.0)
    };
    moves.iter().map(region).collect()
}

/// What `moves` make of `destination`.
pub(super) fn moved(moves: &[(usize, usize, usize)], source: &[u8], destination: &[u8]) -> Vec<u8> {
    let mut result = destination.to_vec();
    moves
        .iter()
        .for_each(|&(src, dst, len)| result[dst..][..len].copy_from_slice(&source[src..][..len]));
    result
}

/// A tuple of two [`SPAN`]s, which fill their tiles.
pub(super) fn two_leaves(bytes: &[u8]) -> Step<Literal> {
    Ok(Literal::tuple(bytes.chunks(SPAN).map(|span| Literal::from(span.to_vec())))?)
}

fn regions_move_in_every_direction(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (source, before) = (rig.bytes(0, 2 * SPAN), rig.bytes(1, 2 * SPAN));
    let moves = scattered(rig.seed());
    let after = moved(&moves, &source, &before);
    let on_device = device.upload(two_leaves(&source)?)?;
    let mut buffer = device.zeros(on_device.shape())?;

    buffer.write(two_leaves(&before)?)?;
    buffer.write_regions(&source, &regions(&moves, [true, false]), &PLAIN)?;
    holds(&buffer, &two_leaves(&after)?)?;

    let mut host = before.clone();
    on_device.read_regions(&mut host, &regions(&moves, [false, true]), &PLAIN)?;
    same_bytes("downloaded regions and the bytes between them", &host, &after)?;

    buffer.write(two_leaves(&before)?)?.wait()?;
    let submitted = device.stats().submissions;
    buffer.copy_from(&on_device, &regions(&moves, [false; 2]), &PLAIN)?.wait()?;
    let submitted = device.stats().submissions - submitted;
    ensure!(submitted <= 1, "regions within a device took {submitted} submissions");
    holds(&buffer, &two_leaves(&after)?)?;

    let within = [(1, 30_001, 20_000), (7, SPAN + 3, 11), (SPAN + 100, 55_000, 999), (0, 0, 0)];
    buffer.copy_within(&regions(&within, [false; 2]), &PLAIN)?;
    buffer.write_regions(&[], &[], &PLAIN)?.wait()?;
    holds(&buffer, &two_leaves(&moved(&within, &after, &after))?)
}

fn wrong_writes_are_refused_and_change_nothing(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (before, data) = (rig.bytes(0, 64), rig.bytes(1, 32));
    let mut buffer = writable(&device, &before)?;
    let good = Region::new(0, 0, 8);
    let mut write = |wrong| buffer.write_regions(&data, &[good, wrong], &PLAIN);
    refused!(write(Region::new(0, 60, 5)), OutOfBounds, "destination", "60", "64");
    refused!(write(Region::new(30, 8, 3)), OutOfBounds, "source", "30", "32");
    refused!(write(Region::new(0, u64::MAX, 2)), OutOfBounds);
    refused!(write(Region::new(0, 8, 1).dst_leaf(1)), OutOfBounds, "leaf");
    refused!(write(Region::new(8, 7, 2)), InvalidArgument, "byte 7");
    refused!(buffer.copy_within(&[Region::new(0, 4, 8)], &PLAIN), InvalidArgument, "byte 4");
    refused!(buffer.write(&data), Mismatch, "u8[64]", "u8[32]");
    refused!(buffer.write(&[0i8; 64]), Mismatch, "s8");
    refused!(buffer.fill(1f32), Mismatch, "f32");
    refused!(buffer.fill_bytes(1..65, 0), OutOfBounds, "64");
    refused!(buffer.fill_ranges([(1, 0..1)], 0, &PLAIN), OutOfBounds, "leaf");
    refused!(buffer.fill_ranges([(0, 0..2), (0, 1..3)], 0, &PLAIN), InvalidArgument, "byte 1");
    let mut host = data.clone();
    refused!(buffer.read_regions(&mut host, &[good, Region::new(0, 31, 2)], &PLAIN), OutOfBounds);
    same("the destination of a refused read", host, data)?;
    refused!(device.zeros(&shape("string[2]")?), Unsupported, "string");
    has_bytes(&buffer, &before)
}
