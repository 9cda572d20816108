//! Rectangular slices of arrays.
//!
//! In an untiled, unpacked layout a slice is a list of runs of bytes, and only those move. In any
//! other layout the whole leaf passes through the host.

use std::ops::Range;

use super::download::literal_in;
use super::job::{Borrows, Job};
use super::regions::check_disjoint;
use super::upload::HostLeaf;
use super::work::{End, plan_between};
use super::{Engine, TransferOptions};
use crate::literal::{ArrayRef, Literal};
use crate::memory::{Allocation, Leaf, ShapedBuffer, Share};
use crate::relayout::{Geometry, Plan};
use crate::shape::{ArrayShape, Layout, Shape};
use crate::stream::{Event, Pending};
use crate::{Error, Result};

/// A rectangular part of an array: a range of indices in each dimension.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Slice {
    leaf: usize,
    ranges: Vec<Range<u64>>,
}

impl Slice {
    /// The elements in `ranges`, as in `Slice::new([0..2, 4..8])`.
    pub fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self { leaf: 0, ranges: ranges.into_iter().collect() }
    }

    /// Slices this leaf of a tuple, counted depth first. It is 0 unless set.
    #[must_use]
    pub fn leaf(mut self, leaf: usize) -> Self {
        self.leaf = leaf;
        self
    }
}

/// A slice that has been checked against its array.
struct Window<'a> {
    slice: &'a Slice,
    leaf: Leaf<'a>,
    array: &'a ArrayShape,
    /// The slice alone, row-major.
    shape: ArrayShape,
}

impl<'a> Window<'a> {
    fn new(value: &'a ShapedBuffer, slice: &'a Slice) -> Result<Self> {
        let leaf = value.leaf("leaf", slice.leaf)?;
        let array = leaf.array_shape()?;
        if slice.ranges.len() != array.rank() {
            return Err(Error::mismatch(
                format_args!("{} ranges for {array}", array.rank()),
                slice.ranges.len(),
            ));
        }
        let size = |(range, &dim)| Error::check_range("slice", range, dim);
        let sizes = slice.ranges.iter().zip(array.dims()).map(size).collect::<Result<Vec<_>>>()?;
        Ok(Self { slice, leaf, array, shape: ArrayShape::new(array.element_type(), sizes)? })
    }

    /// The leaf's memory, unless the slice is empty.
    fn memory(&self) -> Option<&'a Share> {
        self.leaf.memory().filter(|_| self.shape.element_count() > 0)
    }

    fn has_runs(&self) -> bool {
        self.array.layout().tiles().is_empty() && self.array.stored_bits() >= 8
    }

    /// The slice alone, with its dimensions in the array's order: its runs, end to end.
    fn packed(&self) -> Result<ArrayShape> {
        self.shape.with_layout(Layout::new(self.array.layout().minor_to_major())?)
    }

    /// The byte strides of the array when its dimensions lie in `order`, and the slice's offset.
    fn strides(&self, order: impl Iterator<Item = usize>) -> (Vec<i64>, u64) {
        let (mut strides, mut step) =
            (vec![0; self.array.rank()], self.array.element_type().bytes());
        for dim in order {
            strides[dim] = step as i64;
            step *= self.array.dims()[dim];
        }
        let offset = self
            .slice
            .ranges
            .iter()
            .zip(&strides)
            .map(|(range, &stride)| range.start * stride as u64)
            .sum();
        (strides, offset)
    }

    /// Where the slice lies in a row-major copy of the array.
    fn in_row_major(&self) -> Result<(Geometry, u64)> {
        let (strides, offset) = self.strides((0..self.array.rank()).rev());
        Ok((Geometry::strided(self.shape.element_type(), self.shape.dims(), &strides)?, offset))
    }

    /// The runs of a slice that is not empty, in rising order, each with its offset in [`Self::packed`].
    fn runs(&self) -> impl Iterator<Item = (Range<u64>, u64)> + use<> {
        let (order, sizes) = (self.array.layout().minor_to_major(), self.shape.dims());
        let (strides, first) = self.strides(order.iter().copied());
        let whole = order.iter().take_while(|&&dim| sizes[dim] == self.array.dims()[dim]).count();
        let (inner, outer) = order.split_at(order.len().min(whole + 1));
        let len = inner.iter().map(|&dim| sizes[dim]).product::<u64>()
            * self.array.element_type().bytes();
        let outer: Vec<_> = outer.iter().map(|&dim| (sizes[dim], strides[dim] as u64)).collect();
        (0..self.shape.byte_size() / len).map(move |run| {
            let step = |(rest, start), &(size, stride)| (rest / size, start + rest % size * stride);
            let (_, start) = outer.iter().fold((run, first), step);
            (start..start + len, run * len)
        })
    }
}

fn host_end(job: &mut Job, memory: &Allocation, offset: u64) -> End<'static> {
    job.work.keep_memory(memory);
    End::Host(memory.host_pointer().wrapping_add(offset as usize))
}

/// A row-major copy of a whole leaf on the host, with the plans that fetch it and send it back.
struct Copy {
    memory: Allocation,
    fetch: Option<Plan>,
    send: Option<Plan>,
}

impl Engine {
    fn row_major_copy(&self, array: &ArrayShape) -> Result<Copy> {
        let plain = array.with_default_layout();
        let memory = self.host_memory(plain.byte_size())?;
        Ok(Copy { memory, fetch: plan_between(array, &plain)?, send: plan_between(&plain, array)? })
    }

    /// Downloads `slices` as a tuple of row-major arrays.
    pub(crate) fn read_slices(
        &self,
        value: &ShapedBuffer,
        slices: &[Slice],
        options: &TransferOptions,
    ) -> Result<Pending<Literal>> {
        self.admit(options)?;
        let _span = self.span("download", &value.device_shape, options.stream, None);
        let windows =
            slices.iter().map(|slice| Window::new(value, slice)).collect::<Result<Vec<_>>>()?;
        let shape = Shape::tuple(windows.iter().map(|window| window.shape.clone().into()))?;
        let job = || self.download_job(value, options);
        // The first job fetches bytes as they lie, and the second puts them in order on the host.
        let (mut fetch, mut arrange) = (job(), job());
        let mut copies = std::collections::HashMap::new();
        let mut results = Vec::new();
        for window in &windows {
            fetch.deps.needs(&window.leaf.node.defined);
            let (Some(from), len) = (window.memory(), window.shape.byte_size()) else {
                results.push(None);
                continue;
            };
            let result = self.host_memory(len)?;
            let dst = host_end(&mut arrange, &result, 0);
            if window.has_runs() {
                let plan = plan_between(&window.packed()?, &window.shape)?;
                let packed = if plan.is_some() { self.host_memory(len)? } else { result.clone() };
                for (run, at) in window.runs() {
                    fetch.reads(from, run.clone());
                    let to = host_end(&mut fetch, &packed, at);
                    fetch.work.copy(End::Memory(self, from, run.start), to, run.end - run.start);
                }
                if plan.is_some() {
                    let src = host_end(&mut arrange, &packed, 0);
                    arrange.work.convert(src, len, plan, dst, len);
                }
            } else {
                if let std::collections::hash_map::Entry::Vacant(entry) =
                    copies.entry(window.slice.leaf)
                {
                    let copy = self.row_major_copy(window.array)?;
                    self.fetch_leaf(&mut fetch, from, &copy.memory, copy.fetch);
                    entry.insert(copy.memory);
                }
                let (geometry, offset) = window.in_row_major()?;
                let src = host_end(&mut arrange, &copies[&window.slice.leaf], offset);
                arrange.work.convert(
                    src,
                    len,
                    Some(Plan::new(&geometry, &Geometry::of(&window.shape))?),
                    dst,
                    len,
                );
            }
            results.push(Some(result));
        }
        arrange.deps.needs(&fetch.start());
        // SAFETY: each result has its slice's size, and `Pending` hides it until both jobs are done.
        let literal =
            |(window, result): (&Window<'_>, _)| unsafe { literal_in(&window.shape, result) };
        let literals = windows.iter().zip(results).map(literal).collect();
        Ok(Pending::new(arrange.start(), Literal::tuple_with_shape(shape, literals)))
    }

    fn fetch_leaf(&self, job: &mut Job, from: &Share, to: &Allocation, plan: Option<Plan>) {
        job.reads(from, 0..from.len());
        let dst = host_end(job, to, 0);
        job.work.convert(End::Memory(self, from, 0), from.len(), plan, dst, to.len());
    }

    /// Uploads each array over its slice of the writable `value`.
    pub(crate) fn write_slices(
        &self,
        value: &ShapedBuffer,
        slices: &[(Slice, ArrayRef<'_>)],
        options: &TransferOptions,
    ) -> Result<Event> {
        self.admit(options)?;
        let _span = self.span("upload", &value.device_shape, options.stream, None);
        let (mut by_runs, mut by_copy, mut ranges) =
            (Vec::new(), std::collections::BTreeMap::new(), Vec::new());
        for (slice, array) in slices {
            let window = Window::new(value, slice)?;
            if !array.shape().same_elements(&window.shape) {
                return Err(Error::mismatch(&window.shape, array.shape()));
            }
            let Some(memory) = window.memory() else { continue };
            // A tiled or packed leaf has its bytes elsewhere, but its slices overlap where these do.
            ranges.extend(window.runs().map(|(run, _)| (slice.leaf, run, true)));
            if window.has_runs() {
                let (source, packed) = self.arranged(array, &window.packed()?, false)?;
                by_runs.push((window, memory, source, packed));
                continue;
            }
            let (_, _, patches): &mut (_, _, Vec<_>) = match by_copy.entry(slice.leaf) {
                std::collections::btree_map::Entry::Occupied(entry) => entry.into_mut(),
                std::collections::btree_map::Entry::Vacant(entry) => {
                    entry.insert((memory, self.row_major_copy(window.array)?, Vec::new()))
                }
            };
            let (geometry, offset) = window.in_row_major()?;
            let plan = Plan::new(&Geometry::of(&window.shape), &geometry)?;
            let (_, patch) = self.arranged(array, &window.shape, true)?;
            patches.push((patch, plan, offset));
        }
        check_disjoint(ranges).map_err(|_| Error::invalid("slices that are written overlap"))?;
        let job = || self.write_job("upload", value, options);
        let (mut direct, mut fetch, mut patch, mut send) = (job(), job(), job(), job());
        direct.borrows = Borrows::Source;
        for (window, memory, source, packed) in by_runs {
            packed.inspect(|packed| direct.work.keep_memory(packed));
            for (run, at) in window.runs() {
                direct.writes(memory, run.clone());
                let src = End::Host(source.wrapping_add(at as usize).cast_mut());
                direct.work.copy(src, End::Memory(self, memory, run.start), run.end - run.start);
            }
        }
        for (memory, copy, patches) in by_copy.into_values() {
            self.fetch_leaf(&mut fetch, memory, &copy.memory, copy.fetch);
            for (source, plan, offset) in patches
                .into_iter()
                .filter_map(|(source, plan, offset)| Some((source?, plan, offset)))
            {
                let (src, dst) =
                    (host_end(&mut patch, &source, 0), host_end(&mut patch, &copy.memory, offset));
                patch.work.convert(src, source.len(), Some(plan), dst, source.len());
            }
            send.writes(memory, 0..memory.len());
            let src = host_end(&mut send, &copy.memory, 0);
            send.work.convert(
                src,
                copy.memory.len(),
                copy.send,
                End::Memory(self, memory, 0),
                memory.len(),
            );
        }
        patch.deps.needs(&fetch.start());
        send.deps.needs(&patch.start());
        Ok(Event::all([&send.start(), &direct.start()]))
    }

    /// The bytes of `array` laid out as `shape`: its own if they are and need not be `owned`, or a copy.
    fn arranged(
        &self,
        array: &ArrayRef<'_>,
        shape: &ArrayShape,
        owned: bool,
    ) -> Result<(*const u8, Option<Allocation>)> {
        let (source, plan) = HostLeaf::Borrowed(array).source_for(shape)?;
        if plan.is_none() && !owned {
            return Ok((source, None));
        }
        let copy = self.host_memory(shape.byte_size())?;
        // SAFETY: the source is the borrowed array, and the copy is new memory of the shape's size.
        unsafe {
            match plan {
                Some(plan) => plan.run(source, copy.host_pointer()),
                None => crate::relayout::copy(source, copy.host_pointer(), copy.len() as usize),
            }
        }
        Ok((copy.host_pointer(), Some(copy)))
    }
}
