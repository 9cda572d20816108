//! Ordering a user's kernel among the transfers.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Engine;
use super::execute::Lane;
use super::fill_later::FILLERS;
use super::regions::check_ranges;
use super::trace::Trace;
use crate::backend::StreamKind;
use crate::backend::erased::RawStream;
use crate::memory::{Allocation, Leaf, ShapedBuffer};
use crate::shape::ArrayShape;
use crate::stream::{Busy, Cause, Deps, Event, Stage, Stream, StreamId, Ticket};
use crate::{Error, Result};

thread_local! {
    /// The key of the device whose kernel this thread is running or launching.
    static INSIDE: Cell<Option<u64>> = const { Cell::new(None) };
}

impl Engine {
    /// Refuses a wait for all of the device's work from inside a piece of it.
    pub(crate) fn check_outside_kernels(&self) -> Result<()> {
        if INSIDE.get() != Some(self.hardware.key) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a kernel on {} cannot synchronize that device: it would wait for itself",
            self.id()
        )))
    }
}

/// Bytes that a kernel reads or writes: all of an array, a range of one, or a tuple's table.
pub(crate) struct Operand {
    /// There unless the range is empty.
    pub(crate) memory: Option<Allocation>,
    pub(crate) range: Range<u64>,
    /// The device shape of the array, unless this is a table.
    pub(crate) shape: Option<ArrayShape>,
}

/// What a kernel uses. Nothing is recorded until it is started.
pub(crate) struct Kernel {
    pub(crate) engine: Engine,
    pub(crate) stream: Option<StreamId>,
    pub(crate) inputs: Vec<Operand>,
    pub(crate) outputs: Vec<Operand>,
    /// The root table of each tuple that was named.
    pub(crate) tables: Vec<Operand>,
    /// Inner tables, which the kernel may reach from a root.
    inner_tables: Vec<Allocation>,
    pub(crate) deps: Deps,
}

impl Operand {
    fn new(Leaf { device_shape, node }: Leaf<'_>, range: Option<Range<u64>>) -> Self {
        let range = range.unwrap_or(0..node.memory().map_or(0, |memory| memory.len()));
        let memory =
            node.memory().filter(|_| !range.is_empty()).map(|memory| Allocation::clone(memory));
        Self { memory, range, shape: device_shape.as_array().cloned() }
    }
}

impl Kernel {
    pub(crate) fn new(engine: &Engine) -> Self {
        let (inputs, outputs, tables, inner_tables) = Default::default();
        Self {
            engine: engine.local(),
            stream: None,
            inputs,
            outputs,
            tables,
            inner_tables,
            deps: Deps::default(),
        }
    }

    /// Adds each array of `value` as an operand.
    pub(crate) fn add(&mut self, value: &ShapedBuffer, written: bool) -> Result<()> {
        self.deps.needs(&value.defined);
        if value.elements().is_some() {
            let root = Leaf { device_shape: &value.device_shape, node: value };
            self.tables.push(Operand::new(root, None));
        }
        value.walk(&mut |node| {
            let table = node.elements().and(node.memory());
            self.inner_tables.extend(table.map(|table| Allocation::clone(table)));
        });
        let operands = if written { &mut self.outputs } else { &mut self.inputs };
        for leaf in value.leaves().filter(|leaf| leaf.device_shape.as_array().is_some()) {
            leaf.array_shape()?;
            operands.push(Operand::new(leaf, None));
        }
        Ok(())
    }

    /// Adds ranges of the leaves of `value`, each as an operand.
    pub(crate) fn add_ranges(
        &mut self,
        value: &ShapedBuffer,
        ranges: Vec<(usize, Range<u64>)>,
        written: bool,
    ) -> Result<()> {
        check_ranges(value, &ranges, written)?;
        for (leaf, range) in &ranges {
            let leaf = value.leaf("leaf", *leaf)?;
            self.deps.needs(&leaf.node.defined);
            let operands = if written { &mut self.outputs } else { &mut self.inputs };
            operands.push(Operand::new(leaf, Some(range.clone())));
        }
        Ok(())
    }

    fn used(operands: &[Operand]) -> impl Iterator<Item = (&Allocation, Range<u64>)> {
        operands
            .iter()
            .filter_map(|operand| Some((operand.memory.as_ref()?, operand.range.clone())))
    }

    /// Refuses a kernel whose caller would wait for data that the caller may be the one to supply.
    fn check_may_block(&self) -> Result<()> {
        if Stream::is_enqueueing() {
            return Err(Error::invalid("a kernel cannot be launched from inside another's launch"));
        }
        if FILLERS.load(Ordering::Acquire) == 0 {
            return Ok(());
        }
        let mut deps = self.deps.clone();
        Self::used(&self.inputs).for_each(|(memory, range)| memory.add_writes(range, &mut deps));
        Self::used(&self.outputs).for_each(|(memory, range)| memory.add_uses(range, &mut deps));
        deps.check_filled()
    }

    /// Refuses operands in host memory that the backend does not know.
    pub(crate) fn check_reachable(&self) -> Result<()> {
        let mut operands = Self::used(&self.inputs)
            .chain(Self::used(&self.outputs))
            .chain(Self::used(&self.tables));
        if operands.all(|(memory, _)| memory.memory_on(self.engine.hardware.key).is_some()) {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "{} cannot reach this host memory; duplicate the buffer into device memory",
            self.engine.id()
        )))
    }

    /// Records the uses. From here on, a failure fails the outputs.
    fn begin(mut self, blocks: bool) -> Result<(Started, Ticket, Deps)> {
        self.engine.hardware.check()?;
        self.stream.map_or(Ok(()), |stream| self.engine.streams.check(stream))?;
        if blocks {
            self.check_may_block()?;
        }
        let ticket = Ticket::new(Cause::User);
        let (event, mut deps) = (ticket.event(), std::mem::take(&mut self.deps));
        Self::used(&self.inputs).for_each(|(memory, range)| memory.read(range, &event, &mut deps));
        for (memory, range) in Self::used(&self.outputs) {
            // A kernel can read its outputs, so it must not run on the remains of a failed write.
            memory.add_writes(range.clone(), &mut deps);
            memory.write(range, &event, &mut deps);
        }
        self.engine.streams.respect_holds(StreamKind::Compute, &mut self.stream, &mut deps);
        deps.settle(&event);
        deps.bind(&ticket);
        self.engine.track(&event);
        let mut trace = Trace::new("kernel");
        if let Some(trace) = &mut trace {
            trace.waits = deps.len();
        }
        let stream = self.engine.streams.occupy(StreamKind::Compute, self.stream);
        Ok((Started { kernel: self, stream, trace }, ticket, deps))
    }

    /// Runs `body` here, once the operands are complete.
    pub(crate) fn run<T>(self, body: impl FnOnce(&Kernel) -> Result<T>) -> Result<T> {
        let (mut started, ticket, deps) = self.begin(true)?;
        deps.wait_for(Stage::Complete);
        let result = started.call(&deps, |started| body(&started.kernel));
        ticket.report(result.as_ref().map(drop).map_err(Error::clone));
        ticket.finish_keeping(started);
        result
    }

    /// Runs `body` on the stream's thread, once the operands are complete.
    pub(crate) fn spawn(
        self,
        body: impl FnOnce(&Kernel) -> Result<()> + Send + 'static,
    ) -> Result<Event> {
        let (mut started, ticket, deps) = self.begin(false)?;
        let event = ticket.event();
        deps.when(Stage::Complete, move |deps| {
            started.stream.feeder().push(Box::new(move || {
                // Dropping a `body` that was never called is the user's code too.
                ticket
                    .report(Error::catch(|| started.call(&deps, |started| body(&started.kernel))));
                ticket.finish_keeping(started);
            }));
        });
        Ok(event)
    }

    /// Has `enqueue` put work on the backend's stream, behind waits for the operands.
    pub(crate) fn submit(
        self,
        enqueue: impl FnOnce(&Kernel, &mut RawStream) -> Result<()>,
    ) -> Result<Event> {
        let device = self.engine.hardware.key;
        self.check_reachable()?;
        let (mut started, ticket, deps) = self.begin(true)?;
        let event = ticket.event();
        deps.wait_for(Stage::Submitted);
        let after = deps.fences_on(device);
        let mut called = false;
        let result = started.call(&deps, |Started { kernel, stream, .. }| {
            called = true;
            Lane { engine: &kernel.engine, stream, ticket: &ticket }
                .submit(&after, |raw| enqueue(kernel, raw))
        });
        match &result {
            Ok(fence) => ticket.submit(fence.iter().cloned().collect()),
            Err(error) => ticket.report(Err(error.clone())),
        }
        ticket.finish_keeping(started);
        // An input's failure belongs to the outputs, as it would had it come a moment later.
        if called { result.map(|_| event) } else { Ok(event) }
    }
}

/// A kernel whose uses are recorded. It is kept until its event completes.
struct Started {
    kernel: Kernel,
    stream: Busy,
    trace: Option<Box<Trace>>,
}

impl Started {
    /// Calls `body`, unless an input or the device has failed.
    fn call<T>(&mut self, deps: &Deps, body: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        deps.check()?;
        self.kernel.engine.hardware.check()?;
        if let Some(trace) = &mut self.trace {
            let bytes =
                Kernel::used(&self.kernel.outputs).map(|(_, range)| range.end - range.start).sum();
            trace.begin(bytes, [(self.kernel.engine.id().to_owned(), self.stream.id)]);
        }
        let outer = INSIDE.replace(Some(self.kernel.engine.hardware.key));
        let result = Error::catch(|| body(self));
        INSIDE.set(outer);
        result
    }
}
