//! A copy between any two layouts or sets of strides equals a naive loop over the elements.
#![no_main]

use libfuzzer_sys::arbitrary::{Error, Result, Unstructured};
use libfuzzer_sys::{Corpus, fuzz_target};
use tensorferry_core::{ArrayMut, ArrayRef, ArrayShape, ElementType, Layout, Tile};

const MAX_ELEMENTS: u64 = 1 << 14;
const MAX_BYTES: u64 = 1 << 20;

/// Fills the destination, so that a write to a gap or beyond an end shows.
const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 64;

fuzz_target!(|data: &[u8]| -> Corpus {
    run(&mut Unstructured::new(data)).map_or(Corpus::Reject, |()| Corpus::Keep)
});

/// Where an array lies in a block of `length` bytes, with element 0 at byte `first`.
#[derive(Debug)]
struct Side {
    shape: ArrayShape,
    byte_strides: Option<Vec<i64>>,
    first: usize,
    length: usize,
}

impl Side {
    fn new(input: &mut Unstructured, base: &ArrayShape, writable: bool) -> Result<Self> {
        let skew = input.int_in_range(0..=63)?;
        if input.ratio(2, 3)? {
            let shape = base.with_layout(layout(input, base)?).unwrap();
            let length = bounded(skew as u64 + shape.byte_size())?;
            return Ok(Self { shape, byte_strides: None, first: skew, length });
        }
        let size = base.element_type().bytes() as i64;
        let mut strides = vec![0; base.rank()];
        let (mut span, mut first) = (size, skew);
        for dim in order(input, base.rank())? {
            // A source may have any strides; a destination's must step over the smaller ones.
            let stride = match input.int_in_range(0..=3)? {
                1 => span + input.int_in_range(0..=9)?,
                2 => span * 2,
                3 if !writable => input.int_in_range(0..=3 * size)?,
                _ => span,
            };
            let reach = stride * (base.dims()[dim] as i64 - 1).max(0);
            span += reach;
            strides[dim] = if input.ratio(1, 4)? { -stride } else { stride };
            first += if strides[dim] < 0 { reach as usize } else { 0 };
        }
        let length = bounded(skew as u64 + span as u64)?;
        Ok(Self { shape: base.clone(), byte_strides: Some(strides), first, length })
    }

    /// The place of each element in the block, in bits and in row-major order.
    fn places(&self) -> Vec<usize> {
        let (dims, mut index) = (self.shape.dims(), vec![0; self.shape.rank()]);
        let place = |_| {
            let place = self.place(&index);
            if let Some(dim) = (0..dims.len()).rfind(|&dim| index[dim] + 1 < dims[dim]) {
                index[dim] += 1;
                index[dim + 1..].fill(0);
            }
            place
        };
        (0..self.shape.element_count()).map(place).collect()
    }

    fn place(&self, index: &[u64]) -> usize {
        let Some(strides) = &self.byte_strides else {
            let offset = self.shape.element_offset(index).unwrap() as usize;
            return self.first * 8 + offset * self.shape.stored_bits() as usize;
        };
        let offset: i64 = index.iter().zip(strides).map(|(&at, stride)| at as i64 * stride).sum();
        (self.first as i64 + offset) as usize * 8
    }

    fn view<'a>(&self, block: &'a [u8]) -> ArrayRef<'a> {
        let (shape, first) = (&self.shape, block.as_ptr().wrapping_add(self.first));
        let view = match &self.byte_strides {
            None => ArrayRef::from_bytes(&block[self.first..self.length], shape.clone()),
            // SAFETY: `new` made the block long enough for the strides, and it is borrowed for `'a`.
            Some(strides) => unsafe {
                ArrayRef::from_raw_parts(first, shape.element_type(), shape.dims(), strides)
            },
        };
        view.unwrap()
    }

    fn view_mut<'a>(&self, block: &'a mut [u8]) -> ArrayMut<'a> {
        let (shape, first) = (&self.shape, block.as_mut_ptr().wrapping_add(self.first));
        let view = match &self.byte_strides {
            None => ArrayMut::from_bytes(&mut block[self.first..self.length], shape.clone()),
            // SAFETY: as in `view`, and the borrow is unique.
            Some(strides) => unsafe {
                ArrayMut::from_raw_parts(first, shape.element_type(), shape.dims(), strides)
            },
        };
        view.unwrap()
    }

    /// A block with a value for each element, zeros for padding, and [`GUARD`] everywhere else.
    fn filled(&self, places: &[usize]) -> Vec<u8> {
        let mut block = vec![GUARD; self.length + GUARD_BYTES];
        if self.byte_strides.is_none() {
            block[self.first..self.length].fill(0);
        }
        for (number, &place) in places.iter().enumerate() {
            let mixed =
                (number as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
            self.write(&mut block, place, mixed ^ mixed >> 67);
        }
        block
    }

    fn read(&self, block: &[u8], place: usize) -> u128 {
        let (bits, mut bytes) = (self.shape.stored_bits() as usize, [0; 16]);
        let span = &block[place / 8..(place + bits).div_ceil(8)];
        bytes[..span.len()].copy_from_slice(span);
        u128::from_le_bytes(bytes) >> (place % 8)
    }

    /// Writes the low bits of `value`, extended as a typed read would (S4).
    fn write(&self, block: &mut [u8], place: usize, value: u128) {
        let (element, bits) = (self.shape.element_type(), self.shape.stored_bits() as usize);
        let spare = 128 - if element == ElementType::Pred { 1 } else { element.bits() };
        let value = match value << spare {
            high if element.is_signed_integer() => (high as i128 >> spare) as u128,
            high => high >> spare,
        };
        if bits >= 8 {
            return block[place / 8..][..bits / 8]
                .copy_from_slice(&value.to_le_bytes()[..bits / 8]);
        }
        for bit in 0..bits {
            let (byte, shift) = (&mut block[(place + bit) / 8], (place + bit) % 8);
            *byte = *byte & !(1 << shift) | ((value >> bit) as u8 & 1) << shift;
        }
    }
}

fn run(input: &mut Unstructured) -> Result<()> {
    let element = *input.choose(ElementType::ALL)?;
    if element == ElementType::String {
        return Err(Error::IncorrectFormat);
    }
    let (mut dims, mut room) = (Vec::new(), MAX_ELEMENTS);
    for _ in 0..input.int_in_range(0..=6)? {
        let largest = room.min(*input.choose(&[3, 4, 9, 17, 70, 300, 3000])?);
        let dim = largest - input.int_in_range(0..=largest)?;
        room /= dim.max(1);
        dims.push(dim);
    }
    let base = ArrayShape::new(element, dims).unwrap();
    let (from, to) = (Side::new(input, &base, false)?, Side::new(input, &base, true)?);

    let (read, written) = (from.places(), to.places());
    let (source, mut expected) = (from.filled(&read), to.filled(&[]));
    for (&read, &written) in read.iter().zip(&written) {
        to.write(&mut expected, written, from.read(&source, read));
    }
    let mut found = vec![GUARD; expected.len()];
    from.view(&source).copy_to(to.view_mut(&mut found)).unwrap();
    let difference = || found.iter().zip(&expected).position(|(a, b)| a != b);
    assert!(found == expected, "byte {:?} differs after copying {from:?} to {to:?}", difference());
    Ok(())
}

fn bounded(bytes: u64) -> Result<usize> {
    if bytes <= MAX_BYTES { Ok(bytes as usize) } else { Err(Error::IncorrectFormat) }
}

fn order(input: &mut Unstructured, rank: usize) -> Result<Vec<usize>> {
    let mut left: Vec<usize> = (0..rank).rev().collect();
    (0..rank).map(|_| Ok(left.remove(input.choose_index(left.len())?))).collect()
}

fn layout(input: &mut Unstructured, base: &ArrayShape) -> Result<Layout> {
    const SIZES: [u64; 10] = [1, 2, 3, 4, 5, 8, 16, 32, 128, Tile::MERGE];
    let mut layout = Layout::new(order(input, base.rank())?).unwrap();
    // Three levels of at most 2^12 elements each keep every size far from the limit.
    for _ in 0..input.int_in_range(0..=3)? {
        let rank = input.int_in_range(1..=3)?;
        let sizes = (0..rank).map(|_| input.choose(&SIZES).copied()).collect::<Result<Vec<_>>>()?;
        if sizes.iter().filter(|&&size| size != Tile::MERGE).product::<u64>() > 1 << 12 {
            return Err(Error::IncorrectFormat);
        }
        layout = layout.with_tile(Tile::new(sizes).map_err(|_| Error::IncorrectFormat)?);
    }
    if input.arbitrary()? {
        let element = base.element_type();
        layout =
            layout.with_element_bits(if element == ElementType::Pred { 1 } else { element.bits() });
    }
    Ok(layout.with_tail_padding(*input.choose(&[1, 1, 7, 64])?))
}
