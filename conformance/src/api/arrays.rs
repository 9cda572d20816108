//! Arrays of every type, size, stride and layout arrive as the right device bytes, and come back.

use tensorferry_core::{
    ArrayMut, ArrayRef, Complex, ElementType, Layout, Literal, TransferOptions, bf16, f16,
};

use super::cases;
use super::expect::{downloads, has_bytes, holds, refused, same, same_bytes};
use super::rig::Rig;
use super::values::{array, laid_out, shape, to_shape};
use crate::verdict::Step;

cases! {
    V2 Each every_element_type_round_trips,
    V2 Each awkward_sizes_round_trip,
    V2 Each host_strides_and_alignment_are_obeyed,
    S3 Each named_layouts_place_every_element,
    S4 Once known_values_have_known_bytes,
    V2 Once mismatched_calls_are_refused,
}

fn every_element_type_round_trips(rig: &Rig) -> Step {
    let device = rig.open()?;
    let types = ElementType::ALL.iter().filter(|&&element| element != ElementType::String);
    for (tag, element) in (0..).zip(types) {
        for dims in ["", "3", "5,5"] {
            let (buffer, value) = rig.put(&device, tag, &format!("{element}[{dims}]"))?;
            holds(&buffer, &value)?;
        }
    }
    same("f32 values", device.upload(&[1.5f32, -2.0])?.to_vec()?, vec![1.5f32, -2.0])?;
    same("bool values", device.upload(&[true, false])?.to_vec()?, vec![true, false])?;
    let halves = vec![f16::ONE, f16::MIN, f16::EPSILON];
    same("f16 values", device.upload(&halves)?.to_vec()?, halves)?;
    let brains = vec![bf16::ONE, bf16::MAX];
    same("bf16 values", device.upload(brains.clone())?.to_vec()?, brains)?;
    let complex = vec![Complex::new(1.0f32, 2.0), Complex::new(-3.0, 4.0)];
    same("c64 values", device.upload(&complex)?.to_vec()?, complex)
}

fn awkward_sizes_round_trip(rig: &Rig) -> Step {
    let device = rig.open()?;
    let data = rig.bytes(0, (4 << 20) + 64);
    let mut lengths: Vec<usize> = (0..70).collect();
    let most = if rig.setup.staged { 18 } else { 22 };
    lengths.extend((7..=most).step_by(3).flat_map(|bits| [(1 << bits) - 1, (1 << bits) + 1]));
    lengths.extend([16 << 10, 64 << 10, 300_001]);
    // All are alive at once, so that one that writes past its end spoils a neighbour.
    let part = |len: usize| &data[len % 61..][..len];
    let buffers = lengths.iter().map(|&len| device.upload(part(len)));
    let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    let pending = buffers.iter().map(|buffer| buffer.download()).collect::<Result<Vec<_>, _>>()?;
    for ((len, buffer), pending) in lengths.into_iter().zip(buffers).zip(pending) {
        same_bytes(&format!("u8[{len}]"), pending.wait()?.as_bytes()?, part(len))?;
        let mut guarded = vec![0xAA; len + 6];
        buffer.download_into(&mut guarded[3..3 + len])?;
        let expected = [&[0xAA; 3], part(len), &[0xAA; 3]].concat();
        same_bytes(&format!("u8[{len}] between guard bytes"), &guarded, &expected)?;
    }
    Ok(())
}

fn host_strides_and_alignment_are_obeyed(rig: &Rig) -> Step {
    let device = rig.open()?;
    let data: Vec<u32> = (1..=24_000).collect();
    let views: [([u64; 2], [i64; 2], usize); 8] = [
        ([1, 4], [-9, -2], 8),
        ([2, 3], [12, 2], 0),
        ([4, 3], [1, 0], 5),
        ([4, 3], [0, 1], 5),
        ([3, 5], [1, 3], 1),
        ([7, 9], [-9, -1], 62),
        ([50, 101], [-450, 3], 23_000),
        ([101, 50], [2, 210], 1),
    ];
    for (dims, strides, first) in views {
        let positions: Vec<usize> = (0..dims[0] as i64)
            .flat_map(|i| (0..dims[1] as i64).map(move |j| i * strides[0] + j * strides[1]))
            .map(|offset| (first as i64 + offset) as usize)
            .collect();
        let dense = Literal::from_vec(positions.iter().map(|&at| data[at]).collect(), dims)?;
        let buffer = device.upload(ArrayRef::strided(&data, dims, strides, first)?)?;
        holds(&buffer, &dense)?;
        let mut parent = vec![0xAAAA_AAAA_u32; data.len()];
        let mut expected = parent.clone();
        if strides.contains(&0) {
            refused!(ArrayMut::strided(&mut parent, dims, strides, first), InvalidArgument);
            continue;
        }
        buffer.download_into(ArrayMut::strided(&mut parent, dims, strides, first)?)?;
        positions.iter().for_each(|&at| expected[at] = data[at]);
        let (found, expected) = (Literal::from(parent), Literal::from(expected));
        let what = format!("the parent of a destination with strides {strides:?}");
        same_bytes(&what, found.as_bytes()?, expected.as_bytes()?)?;
    }
    let (bytes, doubles) = (rig.bytes(0, 8 * 2500 + 8), array("f64[2500]")?);
    for start in [1, 4, 7] {
        let part = &bytes[start..][..8 * 2500];
        let buffer = device.upload(ArrayRef::from_bytes(part, doubles.clone())?)?;
        let mut back = vec![0; bytes.len()];
        buffer.download_into(ArrayMut::from_bytes(
            &mut back[start..][..part.len()],
            doubles.clone(),
        )?)?;
        same_bytes("an unaligned f64 vector", &back[start..][..part.len()], part)?;
    }
    Ok(())
}

fn named_layouts_place_every_element(rig: &Rig) -> Step {
    let device = rig.open()?;
    let layouts = [
        "f32[2,3]{0,1}",
        "f64[67,45]{0,1}",
        "u8[5,7,9,3]{2,1,3,0}",
        "c128[3,4,5]{1,0,2}",
        "f32[3,5]{1,0:T(2,2)}",
        "bf16[19,130]{1,0:T(8,128)(2,1)}",
        "u16[9,11]{0,1:T(4,3)}",
        "s32[3,4,5]{2,1,0:T(*,2,4)}",
        "f32[5]{0:L(16)}",
        "s4[3,3]{0,1:E(4)}",
        "u4[9,7]{1,0}",
        "u2[13,11]{0,1:T(4,8)E(2)}",
        "pred[5,7]{0,1:E(1)}",
        "f6e2m3fn[5,3]{0,1:E(6)}",
    ];
    for (tag, text) in (0..).zip(layouts) {
        let (value, named) = (rig.value(tag, text)?, array(text)?);
        let buffer = device.upload_with(&value, &to_shape(text)?)?;
        same("the device shape", buffer.device_shape(), &shape(text)?)?;
        holds(&buffer, &value)?;
        // The same layout on the host, in both directions.
        let bytes = laid_out(value.as_bytes()?, &named)?;
        let from_host = device.upload(ArrayRef::from_bytes(&bytes, named)?)?;
        holds(&from_host, &value)?;
        for buffer in [buffer, from_host] {
            let raw = buffer.download_with(&to_shape(text)?)?.wait()?;
            same_bytes(&format!("{buffer:?} downloaded as {text}"), raw.as_bytes()?, &bytes)?;
        }
    }
    Ok(())
}

fn known_values_have_known_bytes(rig: &Rig) -> Step {
    let device = rig.open()?;
    let matrix = ArrayRef::new(&[1u8, 2, 3, 4, 5, 6], [2, 3])?;
    let by_rank = TransferOptions::new().layout(Layout::new([0, 1])?);
    for options in [TransferOptions::new().column_major(), by_rank] {
        let buffer = device.upload_with(matrix.clone(), &options)?;
        has_bytes(&buffer, &[1, 4, 2, 5, 3, 6])?;
        same("a row-major download", buffer.to_vec()?, vec![1u8, 2, 3, 4, 5, 6])?;
    }
    let tiled = device.upload_with(matrix, &to_shape("u8[2,3]{1,0:T(2,2)}")?)?;
    has_bytes(&tiled, &[1, 2, 4, 5, 3, 0, 6, 0])?;
    let nibbles = Literal::from_bytes(Vec::from_iter(0..=8u8), array("u4[9]")?)?;
    has_bytes(&device.upload(&nibbles)?, &[0x10, 0x32, 0x54, 0x76, 0x08])?;
    let signed = Vec::from_iter(-4..=4i8);
    let s4 = ArrayRef::new(&signed, [3, 3])?.with_element_type(ElementType::S4)?;
    let buffer = device.upload(s4)?;
    has_bytes(&buffer, &[0xDC, 0xFE, 0x10, 0x32, 0x04])?;
    same("s4 values", buffer.to_vec()?, signed)?;
    has_bytes(&device.upload(&[0x0403_0201_u32])?, &0x0403_0201_u32.to_ne_bytes())
}

fn mismatched_calls_are_refused(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (buffer, value) = rig.put(&device, 0, "f32[2,3]")?;
    refused!(device.upload_with(&value, &to_shape("f32[3,2]")?), Mismatch, "[3,2]", "[2,3]");
    refused!(buffer.download_with(&to_shape("s32[2,3]")?), Mismatch, "s32", "f32");
    refused!(buffer.to_vec::<i32>(), Mismatch, "f32");
    refused!(buffer.download_into(&mut [0f32; 5]), Mismatch, "f32[5]");
    refused!(buffer.element(0), Mismatch, "tuple");
    refused!(buffer.read_bytes(20..25), OutOfBounds, "24");
    refused!(buffer.read_bytes(u64::MAX..), OutOfBounds);
    refused!(device.upload_with(&value, &to_shape("f32[2,3]{1,0:S(77)}")?), Unsupported, "77");
    refused!(device.tuple([&buffer])?.to_vec::<f32>(), Mismatch, "array");
    same_bytes(
        "one element",
        buffer.read_bytes(4..8)?.wait()?.as_bytes()?,
        &value.as_bytes()?[4..8],
    )?;
    downloads(&buffer, &value)
}
