//! Making a new value on a device: its memory, its tables, and jobs that define it in batches.

use std::sync::Arc;

use smallvec::SmallVec;

use super::job::{Choice, Job};
use super::work::End;
use super::{Engine, GenericTransferManager, Route, TransferManager, TransferOptions};
use crate::backend::StreamKind;
use crate::literal::zeroed_vec;
use crate::memory::{Allocation, Content, Request, ShapedBuffer, Share, Tuple};
use crate::shape::{ElementType, MemorySpace, Shape};
use crate::stream::Event;
use crate::{Error, Result};

/// Gathers the leaves of one operation into jobs of about one staging chunk. Small leaves then share
/// submissions and an event, and a leaf waits neither for a large neighbour nor for its inputs.
pub(super) struct Batches<'a> {
    new_job: &'a dyn Fn() -> Job,
    /// Open jobs with their inputs and sizes: one for leaves whose input is there, one for the others.
    open: [Option<(Job, Event, u64)>; 2],
    limit: u64,
}

impl<'a> Batches<'a> {
    pub(super) fn new(engine: &Engine, new_job: &'a dyn Fn() -> Job) -> Self {
        Self { new_job, open: [None, None], limit: engine.staging.chunk_size() as u64 }
    }

    /// The job for `bytes` more, whose source is defined by `input`.
    pub(super) fn job(&mut self, input: &Event, bytes: u64) -> &mut Job {
        let waits = !input.succeeded();
        let slot = &mut self.open[usize::from(waits)];
        let limit = self.limit;
        let closed = slot.take_if(|(_, own, size)| {
            size.saturating_add(bytes) > limit || waits && own.key() != input.key()
        });
        if let Some((job, ..)) = closed {
            job.start();
        }
        let (job, _, size) = slot.get_or_insert_with(|| {
            let mut job = (self.new_job)();
            job.deps.needs(input);
            (job, input.clone(), 0)
        });
        *size += bytes;
        job
    }

    pub(super) fn finish(&mut self) {
        self.open.iter_mut().filter_map(Option::take).for_each(|(job, ..)| _ = job.start());
    }
}

/// What a new value needs, before anything is written.
pub(super) struct Blueprint<'a> {
    pub(super) operation: &'static str,
    pub(super) shape: &'a Shape,
    pub(super) device_shape: &'a Shape,
    pub(super) options: &'a TransferOptions,
    pub(super) route: Option<Route>,
    pub(super) arrays: Arrays,
}

/// What memory a new value's arrays get.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrays {
    Immutable,
    Writable,
    /// None: they are shared with another value.
    Shared,
}

/// Defines one leaf, given its device shape and its new memory, if it has any.
pub(super) type DefineLeaf<'a> =
    dyn FnMut(&mut Batches<'_>, &Shape, Option<Share>) -> Result<(Content, Event)> + 'a;

/// A job that writes `new` from nothing that it must wait for.
pub(super) fn job_for<'a>(batches: &'a mut Batches<'_>, new: &Allocation) -> &'a mut Job {
    batches.job(&Event::ready(), new.len() + new.slack())
}

impl Engine {
    /// Allocates a value, and calls `leaf` for each leaf in order. Its jobs come from `new_job`, or
    /// are uploads.
    pub(super) fn build(
        self: &Arc<Self>,
        plan: &Blueprint<'_>,
        new_job: Option<&dyn Fn() -> Job>,
        leaf: &mut DefineLeaf<'_>,
    ) -> Result<ShapedBuffer> {
        let _span = tracing::debug_span!(
            "transfer",
            operation = plan.operation,
            device = self.id(),
            shape = plan.device_shape.brief(),
            bytes = plan.device_shape.byte_size(),
            stream = plan.options.stream.map(tracing::field::display),
            route = plan.route.map(Route::name),
        )
        .entered();
        let mut requests = SmallVec::new();
        self.request(plan.device_shape, plan.arrays, &mut requests)?;
        let dedicated =
            plan.arrays == Arrays::Writable && self.hardware.info.has_dedicated_writable_memory();
        let shard = plan.options.stream.map_or(0, |stream| stream.index());
        let memory = Allocation::many(&requests, shard, dedicated)?;
        let upload = || {
            // A copy's stream may be another device's.
            let picked = plan
                .options
                .stream
                .filter(|stream| new_job.is_none() || stream.kind() == StreamKind::Upload);
            let mut job = Job::new(plan.operation, Choice::new(self, StreamKind::Upload, picked));
            job.describe(plan.device_shape, plan.route);
            job
        };
        let mut builder = Builder {
            engine: self,
            memory: memory.into_iter(),
            arrays: plan.arrays,
            leaves: Batches::new(self, new_job.unwrap_or(&upload)),
            tables: new_job.map(|_| Batches::new(self, &upload)),
        };
        let built = builder.node(plan.shape, plan.device_shape, leaf);
        builder.leaves.finish();
        builder.tables.iter_mut().for_each(Batches::finish);
        built
    }

    /// Lists the memory for a tree, children before their table, and refuses what cannot be here.
    fn request<'a>(
        &'a self,
        shape: &Shape,
        arrays: Arrays,
        requests: &mut SmallVec<[Request<'a>; 1]>,
    ) -> Result<()> {
        match shape {
            Shape::Array(array)
                if array.element_type() == ElementType::String && !self.is_host() =>
            {
                let device = self.id();
                return Err(Error::unsupported(format!(
                    "{device} cannot hold {array}: only host devices hold strings"
                )));
            }
            Shape::Array(array) => {
                let (pool, len) = (self.pool(array.layout().memory_space())?, array.byte_size());
                if len > 0 && arrays != Arrays::Shared {
                    let reserve = self.node_size(shape)?;
                    if reserve < len {
                        return Err(Error::mismatch(
                            format_args!("the transfer manager to give {array} {len} bytes"),
                            reserve,
                        ));
                    }
                    requests.push(Request { pool, len, reserve });
                }
            }
            Shape::Tuple(tuple) => {
                tuple
                    .elements()
                    .iter()
                    .try_for_each(|element| self.request(element, arrays, requests))?;
                requests.extend(self.table_request(shape)?);
            }
            Shape::Token | Shape::Opaque => {}
        }
        Ok(())
    }

    fn node_size(&self, device_shape: &Shape) -> Result<u64> {
        if self.options.has_generic_manager {
            return Ok(GenericTransferManager.byte_size(device_shape));
        }
        Error::catch(|| Ok(self.options.manager.byte_size(device_shape)))
    }

    pub(super) fn table_request(&self, tuple: &Shape) -> Result<Option<Request<'_>>> {
        let has_table = self.hardware.info.has_addresses() && tuple.node_count() > 1;
        let len = if has_table { self.node_size(tuple)? } else { 0 };
        let pool = self.pool(MemorySpace::DEVICE)?;
        Ok((len > 0).then_some(Request { pool, len, reserve: len }))
    }

    /// Has `job` write the table of `elements`.
    pub(super) fn write_table(
        &self,
        job: &mut Job,
        table: &Arc<Allocation>,
        elements: &[ShapedBuffer],
    ) -> Result<()> {
        let address = |element: &ShapedBuffer| {
            element.memory().and_then(|memory| memory.address()).unwrap_or(0)
        };
        let addresses: Vec<_> = elements.iter().map(address).collect();
        let mut bytes = zeroed_vec::<u8>(table.len())?;
        Error::catch(|| {
            self.options.manager.encode_table(&addresses, &mut bytes);
            Ok(())
        })?;
        job.work.copy(
            End::Host(bytes.as_ptr().cast_mut()),
            End::Memory(self, table, 0),
            table.len(),
        );
        job.work.keep(bytes);
        Ok(())
    }
}

struct Builder<'a> {
    engine: &'a Engine,
    memory: smallvec::IntoIter<[Arc<Allocation>; 1]>,
    arrays: Arrays,
    leaves: Batches<'a>,
    /// Jobs for the tables, when those of the leaves are not uploads.
    tables: Option<Batches<'a>>,
}

impl Builder<'_> {
    fn node(
        &mut self,
        shape: &Shape,
        device_shape: &Shape,
        leaf: &mut DefineLeaf<'_>,
    ) -> Result<ShapedBuffer> {
        let (content, defined) = match shape.as_tuple().zip(device_shape.as_tuple()) {
            Some((shapes, device_shapes)) => {
                let mut elements = Vec::with_capacity(shapes.len());
                for (shape, device_shape) in shapes.iter().zip(device_shapes) {
                    elements.push(self.node(shape, device_shape, leaf)?);
                }
                let table = self
                    .engine
                    .table_request(device_shape)?
                    .and_then(|_| self.memory.next())
                    .map(Share::new);
                let table_written = table.as_ref().map_or(Ok(Event::ready()), |table| {
                    let job = job_for(self.tables.as_mut().unwrap_or(&mut self.leaves), table);
                    self.engine.write_table(job, table, &elements).map(|()| job.event.clone())
                })?;
                let tuple = Tuple { table, table_written, elements };
                let defined = tuple.defined();
                (Content::Tuple(Arc::new(tuple)), defined)
            }
            None => {
                let memory = (device_shape.byte_size() > 0 && self.arrays != Arrays::Shared)
                    .then(|| self.memory.next());
                // A manager that changes its answers must not make anything write out of bounds.
                let memory = memory
                    .map(|memory| memory.filter(|memory| memory.len() == device_shape.byte_size()));
                let memory = memory.map(|memory| {
                    memory.ok_or_else(|| Error::invalid("the transfer manager is not pure"))
                });
                leaf(&mut self.leaves, device_shape, memory.transpose()?.map(Share::new))?
            }
        };
        Ok(ShapedBuffer {
            shape: shape.clone(),
            device_shape: device_shape.clone(),
            defined,
            content,
        })
    }
}
