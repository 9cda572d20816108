//! New values from the host: from literals, from a source of bytes, or zeroed.

use std::sync::Arc;

use super::build::{Arrays, Blueprint, job_for};
use super::job::{Borrows, Job};
use super::work::{End, plan_between};
use super::{ByteSource, Engine, TransferOptions};
use crate::literal::{ArrayRef, Literal, LiteralRef, LiteralRefKind};
use crate::memory::{Allocation, Content, Node, ShapedBuffer};
use crate::relayout::{Geometry, Plan};
use crate::shape::{ArrayShape, ElementType, Leaves, Shape};
use crate::stream::Event;
use crate::{Error, Result};

/// One leaf of a host value.
#[derive(Clone, Copy)]
pub(super) enum HostLeaf<'a> {
    Borrowed(&'a ArrayRef<'a>),
    Owned(&'a Literal),
}

impl<'a> HostLeaf<'a> {
    /// The leaves of `value`, depth first.
    #[inline]
    pub(super) fn all_of(value: &'a LiteralRef<'a>) -> impl Iterator<Item = Self> {
        let (mut parts, mut owned) = (Leaves::new(value, LiteralRef::elements), None);
        std::iter::from_fn(move || {
            loop {
                if let Some(leaf) = owned.as_mut().and_then(Iterator::next) {
                    return Some(Self::Owned(leaf));
                }
                match parts.next()?.kind() {
                    LiteralRefKind::Borrowed(array) => return Some(Self::Borrowed(array)),
                    LiteralRefKind::Owned(literal) => owned = Some(literal.leaves()),
                    LiteralRefKind::Tuple(..) => unreachable!("a leaf is no tuple"),
                }
            }
        })
    }

    /// Where the leaf's bytes are, and the plan that turns them into `shape`, if one is needed.
    #[inline(always)]
    pub(super) fn source_for(self, shape: &ArrayShape) -> Result<(*const u8, Option<Plan>)> {
        let source = |array: &ArrayRef<'_>| match array.is_laid_out() {
            true => Ok((array.as_ptr(), plan_between(array.shape(), shape)?)),
            false => {
                Ok((array.as_ptr(), Some(Plan::new(&array.geometry(), &Geometry::of(shape))?)))
            }
        };
        match self {
            Self::Borrowed(array) => source(array),
            Self::Owned(literal) if literal.shape().as_array() == Some(shape) => {
                Ok((literal.as_bytes()?.as_ptr(), None))
            }
            Self::Owned(literal) => source(&literal.as_array()?),
        }
    }

    /// Has `job` keep an owned leaf until it completes.
    pub(super) fn keep_in(self, job: &mut Job) {
        if let Self::Owned(literal) = self {
            job.work.keep(literal.clone());
        }
    }

    /// Has `job` write all of `memory` from `source`, which [`Self::source_for`] gave.
    #[inline(always)]
    pub(super) fn write(
        self,
        job: &mut Job,
        source: (*const u8, Option<Plan>),
        engine: &Engine,
        memory: &Allocation,
    ) {
        if matches!(self, Self::Borrowed(_)) {
            job.borrows = Borrows::Source;
        }
        job.work.convert(
            End::Host(source.0.cast_mut()),
            0,
            source.1,
            End::Memory(engine, memory, 0),
            memory.len(),
        );
    }
}

/// Whether a leaf's content is an object that stays on the host.
pub(super) fn is_object(leaf: &Shape) -> bool {
    matches!(leaf, Shape::Opaque)
        || leaf.as_array().is_some_and(|array| array.element_type() == ElementType::String)
}

/// Refuses a shape whose leaves cannot all be made from bytes.
pub(super) fn check_plain(shape: &Shape) -> Result<()> {
    match shape.leaves().find(|leaf| is_object(leaf)) {
        Some(leaf) => Err(Error::unsupported(format!(
            "{leaf} is not plain bytes, so only `upload` can make it"
        ))),
        None => Ok(()),
    }
}

impl Engine {
    pub(crate) fn upload(
        &self,
        value: &LiteralRef<'_>,
        options: &TransferOptions,
    ) -> Result<ShapedBuffer> {
        self.admit(options)?;
        let shape = &value.shape().with_default_layout();
        let device_shape = &self.device_shape(shape, options)?;
        let plan =
            Blueprint::from_host("upload", [shape, device_shape], options, Arrays::Immutable);
        let mut leaves = HostLeaf::all_of(value);
        let mut kept_by = Event::ready();
        self.build(&plan, None, |batches, shape, memory| match (leaves.next(), shape, memory) {
            (Some(leaf), Shape::Array(shape), Some(memory)) => {
                let source = leaf.source_for(shape)?;
                let job = job_for(batches, &memory);
                leaf.write(job, source, self, &memory);
                // One clone of an owned tuple keeps all its leaves, at no cost for each.
                match value.kind() {
                    LiteralRefKind::Owned(_) if kept_by.key() == job.event.key() => {}
                    LiteralRefKind::Owned(whole) => {
                        job.work.keep(whole.clone());
                        kept_by = job.event.clone();
                    }
                    _ => leaf.keep_in(job),
                }
                Ok(Node::array(memory, &job.event))
            }
            (Some(HostLeaf::Owned(object)), ..) if is_object(shape) => {
                Ok(Node { content: Content::Host(Arc::new(object.clone())), ..Node::NOTHING })
            }
            _ => Ok(Node::NOTHING),
        })
    }

    /// Uploads the bytes that `source` gives, which are laid out as `laid_out` says.
    pub(crate) fn upload_from(
        &self,
        laid_out: &Shape,
        source: &Arc<dyn ByteSource>,
        options: &TransferOptions,
    ) -> Result<ShapedBuffer> {
        self.admit(options)?;
        check_plain(laid_out)?;
        let shape = &laid_out.with_default_layout();
        let device_shape = &self.device_shape(shape, options)?;
        let plan =
            Blueprint::from_host("upload", [shape, device_shape], options, Arrays::Immutable);
        let mut leaves = laid_out.leaves().enumerate();
        self.build(&plan, None, |batches, shape, memory| match (leaves.next(), shape, memory) {
            (Some((leaf, Shape::Array(from))), Shape::Array(to), Some(memory)) => {
                let plan = plan_between(from, to)?;
                let job = job_for(batches, &memory);
                job.work.read(
                    (source, leaf, from.byte_size()),
                    plan,
                    End::Memory(self, &memory, 0),
                    memory.len(),
                );
                Ok(Node::array(memory, &job.event))
            }
            _ => Ok(Node::NOTHING),
        })
    }

    /// A new value that reads as zero, for making writable.
    pub(crate) fn zeros(&self, shape: &Shape, options: &TransferOptions) -> Result<ShapedBuffer> {
        let (shape, device_shape) = &self.shapes_for(shape, options)?;
        let plan = Blueprint::from_host("fill", [shape, device_shape], options, Arrays::Writable);
        self.build(&plan, None, |batches, _, memory| {
            let Some(memory) = memory else { return Ok(Node::NOTHING) };
            let job = job_for(batches, &memory);
            job.work.fill([0; 16], End::Memory(self, &memory, 0), memory.len());
            Ok(Node::array(memory, &job.event))
        })
    }
}
