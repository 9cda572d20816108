//! Overwriting the leaves of a writable value.

use std::ops::Range;
use std::sync::Arc;

use super::job::{Choice, Job};
use super::regions::check_ranges;
use super::upload::{HostLeaf, check_plain};
use super::work::End;
use super::{Engine, TransferOptions};
use crate::backend::StreamKind;
use crate::literal::{ArrayRef, LiteralRef};
use crate::memory::ShapedBuffer;
use crate::relayout::{Geometry, Plan};
use crate::stream::Event;
use crate::{Error, Result};

impl Engine {
    pub(super) fn write_job(
        &self,
        operation: &'static str,
        value: &ShapedBuffer,
        options: &TransferOptions,
    ) -> Job {
        let mut job = Job::new(operation, Choice::new(self, StreamKind::Upload, options.stream));
        job.describe(&value.device_shape, None);
        job
    }

    /// Uploads `source` over all of `value`.
    pub(crate) fn write(
        &self,
        value: &ShapedBuffer,
        source: &LiteralRef<'_>,
        options: &TransferOptions,
    ) -> Result<Event> {
        self.admit(options)?;
        let _span = self.span("upload", &value.device_shape, options.stream, None);
        check_plain(&value.shape)?;
        if !source.shape().same_elements(&value.shape) {
            return Err(Error::mismatch(value.shape.brief(), source.shape().brief()));
        }
        let mut moves = Vec::new();
        for (leaf, host) in value.leaves().zip(HostLeaf::all_of(source)) {
            if let Some(memory) = leaf.memory() {
                moves.push((memory, host, host.source_for(leaf.array_shape()?)?));
            }
        }
        let mut job = self.write_job("upload", value, options);
        for (memory, host, source) in moves {
            job.writes(memory, 0..memory.len());
            host.write(&mut job, source, self, memory);
            host.keep_in(&mut job);
        }
        Ok(job.start())
    }

    /// Sets every element of every array in `value` to `scalar`.
    pub(crate) fn fill(
        &self,
        value: &ShapedBuffer,
        scalar: &ArrayRef<'_>,
        options: &TransferOptions,
    ) -> Result<Event> {
        self.admit(options)?;
        let _span = self.span("fill", &value.device_shape, options.stream, None);
        let mut fills = Vec::new();
        for leaf in value.leaves() {
            let Some(memory) = leaf.memory() else { continue };
            let shape = leaf.array_shape()?;
            let scalar = scalar.clone().with_element_type(shape.element_type())?.to_literal()?;
            // Packing and padding rule out a plain pattern.
            let is_plain = !shape.element_type().is_sub_byte()
                && shape.stored_bits() >= 8
                && shape.byte_size() == shape.element_count() * shape.element_type().bytes();
            let broadcast =
                || Geometry::strided(shape.element_type(), shape.dims(), &vec![0; shape.rank()]);
            let plan =
                if is_plain { None } else { Some(Plan::new(&broadcast()?, &Geometry::of(shape))?) };
            let bytes = scalar.as_bytes()?;
            let pattern: [u8; 16] = std::array::from_fn(|index| bytes[index % bytes.len()]);
            fills.push((memory, Arc::new(pattern), plan));
        }
        let mut job = self.write_job("fill", value, options);
        for (memory, pattern, plan) in fills {
            job.writes(memory, 0..memory.len());
            let dst = End::Memory(self, memory, 0);
            if plan.is_none() {
                job.work.fill(*pattern, dst, memory.len());
            } else {
                job.work.convert(
                    End::Host(pattern.as_ptr().cast_mut()),
                    0,
                    plan,
                    dst,
                    memory.len(),
                );
                job.work.keep(pattern);
            }
        }
        Ok(job.start())
    }

    /// Sets `ranges` of the leaves' device bytes to `byte`.
    pub(crate) fn fill_ranges(
        &self,
        value: &ShapedBuffer,
        ranges: &[(usize, Range<u64>)],
        byte: u8,
        options: &TransferOptions,
    ) -> Result<Event> {
        self.admit(options)?;
        let _span = self.span("fill", &value.device_shape, options.stream, None);
        check_ranges(value, ranges, true)?;
        let mut job = self.write_job("fill", value, options);
        for (leaf, range) in ranges {
            if let Some(memory) = value.leaf("leaf", *leaf)?.memory().filter(|_| !range.is_empty())
            {
                job.writes(memory, range.clone());
                let start = End::Memory(self, memory, range.start);
                job.work.fill([byte; 16], start, range.end - range.start);
            }
        }
        Ok(job.start())
    }
}
