//! Values back to the host.

use std::sync::Arc;

use super::build::Batches;
use super::job::{Borrows, Choice, Job};
use super::upload::is_object;
use super::work::{End, plan_between};
use super::{Engine, TransferOptions};
use crate::backend::{Direction, StreamKind};
use crate::literal::{ArrayMut, Literal};
use crate::memory::{Allocation, Content, Node, ShapedBuffer, Share};
use crate::relayout::{Geometry, Plan};
use crate::shape::{ArrayShape, ElementType, Shape};
use crate::stream::{Deps, Event, Pending};
use crate::{Error, Result};

/// A download of many leaves starts on the first of them while it lists the others. Its jobs are long,
/// because only within one does the host's work overlap the device's.
const BATCH: u64 = 64 << 20;

/// A literal of `shape` in host `memory`, which is there unless the shape has no bytes.
///
/// # Safety
/// The memory has the shape's size. The literal is not read until it has been written, and it is not
/// written after that.
#[inline]
pub(super) unsafe fn literal_in(shape: &ArrayShape, memory: Option<Allocation>) -> Literal {
    #[repr(align(64))]
    struct Aligned;
    let start = memory.as_ref().map_or(std::ptr::dangling::<Aligned>().cast(), |memory| {
        memory.host_pointer().cast_const()
    });
    let owner: Arc<dyn Send + Sync> = match memory {
        Some(memory) => memory.into_owner(),
        None => Arc::new(()),
    };
    // SAFETY: the caller's guarantee, and the literal keeps the memory.
    unsafe { Literal::from_raw(shape.clone(), start, owner) }
}

/// Rebuilds the tree of `value` as a literal of `shape`, with `array` making each array.
#[inline(always)]
fn assemble(
    value: &Node,
    shape: &Shape,
    array: &mut impl FnMut(&Node, &ArrayShape) -> Literal,
) -> Literal {
    fn tuple(
        values: &[Node],
        shape: &Shape,
        array: &mut impl FnMut(&Node, &ArrayShape) -> Literal,
    ) -> Literal {
        let elements = values.iter().zip(shape.as_tuple().unwrap_or_default());
        let elements = elements.map(|(value, shape)| assemble(value, shape, array));
        Literal::tuple_with_shape(shape.clone(), elements.collect())
    }
    match (&value.content, shape) {
        (Content::Host(object), _) => Literal::clone(object),
        (_, Shape::Array(shape)) => array(value, shape),
        _ => value.elements().map_or_else(Literal::token, |values| tuple(values, shape, array)),
    }
}

impl Engine {
    pub(super) fn download_job(&self, value: &ShapedBuffer, options: &TransferOptions) -> Job {
        let mut job = Job::new("download", Choice::new(self, StreamKind::Download, options.stream));
        job.describe(&value.device_shape, None);
        job
    }

    pub(crate) fn download(
        &self,
        value: &ShapedBuffer,
        options: &TransferOptions,
    ) -> Result<Pending<Literal>> {
        self.admit(options)?;
        let _span = self.span("download", &value.device_shape, options.stream, None);
        let shape = match options.whole_shape(&value.shape)? {
            Some(shape) => shape.clone(),
            None if !options.names_a_shape() => value.shape.clone(),
            None => value.shape.map_arrays(|array| match options.layout_for(array, false) {
                Some(layout) if !is_object(&array.clone().into()) => array.with_layout(layout),
                _ => Ok(array.clone()),
            })?,
        };
        let sizes = shape.leaves().map(Shape::byte_size);
        let mut memory = self.host_memories(sizes)?;
        let mut plans = Vec::new();
        if shape != value.device_shape {
            // Planning can fail, so it comes before any read is recorded.
            for (from, to) in value.device_shape.leaves().zip(shape.leaves()) {
                if let Some((from, to)) = from.as_array().zip(to.as_array())
                    && from.byte_size() > 0
                {
                    plans.push(plan_between(from, to)?);
                }
            }
        }
        let (mut plans, new_job) = (plans.into_iter(), || self.download_job(value, options));
        let (mut batches, mut all) =
            (Batches::new(BATCH, shape.byte_size(), &new_job), Deps::default());
        let literal = assemble(value, &shape, &mut |leaf, shape| {
            let to = leaf.memory().and_then(|from| {
                let to = memory.next()?;
                let job = batches.job(&value.defined, to.len());
                job.move_leaf((self, from), plans.next().flatten(), (self, &to));
                all.needs(&job.event);
                Some(to)
            });
            // SAFETY: the memory was sized for the shape, and `Pending` hides it until the jobs are done.
            unsafe { literal_in(shape, to) }
        });
        batches.finish();
        let done = if all.len() == 0 { value.defined.clone() } else { all.join() };
        Ok(Pending::new(done, literal))
    }

    /// Downloads an array into the caller's memory, and waits.
    pub(crate) fn download_into(
        &self,
        value: &ShapedBuffer,
        mut to: ArrayMut<'_>,
        options: &TransferOptions,
    ) -> Result<()> {
        self.admit(options)?;
        let _span = self.span("download", &value.device_shape, options.stream, None);
        let shape = value.array_shape()?;
        if !to.shape().same_elements(shape) {
            return Err(Error::mismatch(
                format_args!("a destination for {}", value.shape),
                to.shape(),
            ));
        }
        let Some(from) = value.memory() else { return value.defined.wait() };
        let plan = match to.is_laid_out() {
            true => plan_between(shape, to.shape())?,
            false => Some(Plan::new(&Geometry::of(shape), &to.geometry())?),
        };
        let mut job = self.download_job(value, options);
        job.deps.needs(&value.defined);
        job.borrows = Borrows::Destination;
        job.reads(from, 0..from.len());
        job.work.convert(
            End::Memory(self, from, 0),
            from.len(),
            plan,
            End::Host(to.as_mut_ptr()),
            to.shape().byte_size(),
        );
        let result = job.start().wait();
        // SAFETY: the job has completed, so nothing else writes the destination.
        unsafe { to.finish() };
        result
    }

    /// Downloads `range` of an array's device bytes, or of a tuple's table.
    pub(crate) fn download_bytes(
        &self,
        value: &ShapedBuffer,
        range: std::ops::Range<u64>,
        options: &TransferOptions,
    ) -> Result<Pending<Literal>> {
        self.admit(options)?;
        let _span = self.span("download", &value.device_shape, options.stream, None);
        let len = range.end - range.start;
        let shape = ArrayShape::new(ElementType::U8, [len])?;
        let to = self.host_memories([len])?.next();
        let mut job = self.download_job(value, options);
        job.deps.needs(&value.defined);
        if let Some((from, to)) = value.memory().zip(to.as_ref()) {
            job.reads(from, range.clone());
            job.work.keep_memory(to);
            job.work.copy(End::Memory(self, from, range.start), End::Host(to.host_pointer()), len);
        }
        // SAFETY: the memory was sized for the shape, and `Pending` hides it until the job is done.
        Ok(Pending::new(job.start(), unsafe { literal_in(&shape, to) }))
    }

    /// An immutable value's own memory as a literal, in its device layout.
    pub(crate) fn view(&self, value: &ShapedBuffer) -> Result<Pending<Literal>> {
        let readable = |memory: &Share| memory.pointer(Direction::Download);
        if value.leaves().filter_map(|leaf| leaf.memory()).any(|memory| readable(memory).is_none())
        {
            return Err(Error::unsupported(format!(
                "the host cannot read this memory of {}; download it",
                self.id()
            )));
        }
        // SAFETY: the share keeps the memory alive and immutable, the shape is its own, and `Pending`
        // hides it until it is defined.
        let literal = assemble(value, &value.device_shape, &mut |leaf, shape| unsafe {
            match leaf.memory().and_then(|memory| Some((readable(memory)?, memory))) {
                Some((start, memory)) => {
                    Literal::from_raw(shape.clone(), start, Arc::new(memory.clone()))
                }
                None => literal_in(shape, None),
            }
        });
        Ok(Pending::new(Event::clone(&value.defined), literal))
    }
}
