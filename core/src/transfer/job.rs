//! One operation's work with its event, and the decision when and where it runs.

use std::ops::Range;
use std::sync::Arc;

use super::execute::Lane;
use super::host::{self, Part, Producer};
use super::trace::Trace;
use super::work::{End, Work};
use super::{Engine, Route};
use crate::backend::StreamKind;
use crate::memory::Allocation;
use crate::relayout::Plan;
use crate::shape::Shape;
use crate::stream::{Busy, Cause, Deps, Event, Fence, Stage, Stream, StreamId, Ticket};
use crate::{Error, Result};

/// A device, and which of its streams a job may use.
#[derive(Clone)]
pub(super) struct Choice {
    pub(super) engine: Engine,
    pub(super) kind: StreamKind,
    pub(super) picked: Option<StreamId>,
}

impl Choice {
    pub(super) fn new(engine: &Engine, kind: StreamKind, picked: Option<StreamId>) -> Self {
        Self { engine: engine.local(), kind, picked }
    }

    pub(super) fn occupy(&self) -> Busy {
        self.engine.streams.occupy(self.kind, self.picked)
    }
}

/// Which of the caller's memory a job borrows, and so must be done with when the call returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Borrows {
    Nothing,
    Source,
    Destination,
}

pub(super) struct Job {
    pub(super) work: Work,
    pub(super) deps: Deps,
    pub(super) event: Event,
    pub(super) borrows: Borrows,
    /// Whether the user sees the destination even after a failure. The job then starts only on
    /// complete inputs: one that is merely submitted may yet fail, and leave stale bytes to copy.
    pub(super) is_exposed: bool,
    /// The stream that uploads, when it is on another device than the one that reads.
    pub(super) writer: Option<Choice>,
    stretch: Option<Stretch>,
    reader: Choice,
    ticket: Ticket,
    pub(super) trace: Option<Box<Trace>>,
}

/// Whole leaves that lie side by side at both ends, and are not yet among a job's work.
struct Stretch {
    /// The first of them at the source, and at the destination.
    ends: [(Engine, Allocation); 2],
    count: usize,
    /// Their bytes, and the slack that comes along.
    len: u64,
    slack: u64,
}

/// A job that has its streams. It is kept until the job's event completes.
struct Running {
    work: Work,
    reader: (Choice, Busy),
    writer: Option<(Choice, Busy)>,
    trace: Option<Box<Trace>>,
}

impl Job {
    pub(super) fn new(operation: &'static str, reader: Choice) -> Self {
        let ticket = Ticket::new(Cause::Transfer);
        Self {
            work: Work::default(),
            deps: Deps::default(),
            event: ticket.event(),
            borrows: Borrows::Nothing,
            is_exposed: false,
            writer: None,
            stretch: None,
            reader,
            ticket,
            trace: Trace::new(operation),
        }
    }

    pub(super) fn describe(&mut self, shape: &Shape, route: Option<Route>) {
        if let Some(trace) = &mut self.trace {
            (trace.shape, trace.route) = (shape.brief(), route);
        }
    }

    /// Orders the job after the writes of `range`, and later writes after the job.
    #[inline]
    pub(super) fn reads(&mut self, memory: &Allocation, range: Range<u64>) {
        memory.read(range, &self.event, &mut self.deps);
    }

    /// Orders the job after all uses of `range`, and later uses after the job.
    pub(super) fn writes(&mut self, memory: &Allocation, range: Range<u64>) {
        memory.write(range, &self.event, &mut self.deps);
    }

    /// Reads all of one leaf and writes another that is new, through `plan` if there is one.
    /// Neighbours in a block become one move and one read.
    #[inline(always)]
    pub(super) fn move_leaf(
        &mut self,
        (from, src): (&Engine, &Allocation),
        plan: Option<Plan>,
        (to, dst): (&Engine, &Allocation),
    ) {
        let joins = plan.is_none() && src.slack() == dst.slack() && !dst.is_alone();
        if let Some(Stretch { ends: [(_, first_src), (_, first_dst)], count, len, slack }) =
            &mut self.stretch
            && joins
            && src.follows(first_src, *count)
            && dst.follows(first_dst, *count)
        {
            (*count, *len, *slack) = (*count + 1, *len + dst.len(), *slack + dst.slack());
            return;
        }
        self.end_stretch();
        if joins {
            let ends = [(from.local(), src.clone()), (to.local(), dst.clone())];
            self.stretch = Some(Stretch { ends, count: 1, len: dst.len(), slack: dst.slack() });
        } else {
            self.reads(src, 0..src.len());
            let (source, destination) = (End::Memory(from, src, 0), End::Memory(to, dst, 0));
            self.work.convert(source, src.len(), plan, destination, dst.len());
        }
    }

    fn end_stretch(&mut self) {
        if let Some(Stretch { ends: [(from, src), (to, dst)], len, slack, .. }) =
            self.stretch.take()
        {
            self.reads(&src, 0..len + slack);
            self.work.copy(End::Memory(&from, &src, 0), End::Memory(&to, &dst, 0), len + slack);
            self.work.bytes -= slack;
        }
    }

    /// Runs the job now, or has it run when its dependencies allow. When this returns, the job is
    /// done with whatever it borrows.
    pub(super) fn start(mut self) -> Event {
        self.end_stretch();
        let event = self.event.clone();
        self.deps.settle(&event);
        if self.work.is_empty() {
            self.deps.complete(self.ticket);
            return event;
        }
        let early = self.reader.picked.is_some()
            && !self.is_exposed
            && self.writer.is_none()
            && self.work.is_device_only();
        for Choice { engine, kind, picked } in
            [Some(&mut self.reader), self.writer.as_mut()].into_iter().flatten()
        {
            engine.streams.respect_holds(*kind, picked, &mut self.deps);
        }
        if self.borrows == Borrows::Source {
            self.wait_or_set_aside();
        }
        self.deps.bind(&self.ticket);
        if let Some(trace) = &mut self.trace {
            trace.waits = self.deps.len();
        }
        let (deps, borrows) = (std::mem::take(&mut self.deps), self.borrows);
        let runs_here = borrows != Borrows::Nothing || self.work.is_quick(&self.reader.engine);
        let after = self.fences(&deps, early).filter(|_| runs_here && !Stream::is_enqueueing());
        // Work on the host alone is over when it has run here, so there is nothing to track.
        if after.is_none() || deps.len() > 0 || !self.work.is_host_only() {
            let peers = self.work.peers.iter().flatten();
            let engines = peers
                .chain([&self.reader.engine])
                .chain(self.writer.as_ref().map(|writer| &writer.engine));
            engines.for_each(|engine| engine.track(&event));
        }
        match after {
            Some(after) => {
                let (running, ticket) = self.occupy();
                running.run(ticket, &deps, &after);
            }
            None if early => deps.when(Stage::Submitted, move |deps| self.dispatch(deps, true)),
            None => deps.when(Stage::Complete, move |deps| self.dispatch(deps, false)),
        }
        if borrows == Borrows::Destination {
            event.wait_for(Stage::Complete, None);
        }
        event
    }

    /// The fences that the job's stream must wait for, if that is all that keeps it from running.
    fn fences(&self, deps: &Deps, early: bool) -> Option<Vec<Arc<Fence>>> {
        if deps.reached(Stage::Complete) {
            return Some(Vec::new());
        }
        let own = |fences: &Vec<Arc<Fence>>| {
            fences.iter().all(|fence| fence.device == self.reader.engine.hardware.key)
        };
        (early && deps.reached(Stage::Submitted)).then(|| deps.fences()).filter(own)
    }

    fn dispatch(self, deps: Deps, early: bool) {
        let Some(after) = self.fences(&deps, early) else {
            return deps.when(Stage::Complete, move |deps| self.dispatch(deps, false));
        };
        let (running, ticket) = self.occupy();
        running.reader.1.feeder().push(Box::new(move || running.run(ticket, &deps, &after)));
    }

    fn occupy(self) -> (Running, Ticket) {
        let occupy = |choice: Choice| {
            let busy = choice.occupy();
            (choice, busy)
        };
        let (reader, writer) = (occupy(self.reader), self.writer.map(occupy));
        (Running { work: self.work, reader, writer, trace: self.trace }, self.ticket)
    }

    /// Frees the job from its borrowed source without waiting for anything that a user can delay.
    fn wait_or_set_aside(&mut self) {
        let blocker = self.deps.find(&[Cause::User, Cause::Unfilled], Stage::Complete);
        if blocker.is_none() && !Stream::is_enqueueing() {
            return self.deps.wait_for(Stage::Complete);
        }
        // Naming it here ends the next search at once, however long the chain grows.
        blocker.inspect(|blocker| self.deps.after(blocker));
        if let Err(error) = self.set_aside() {
            self.work = Work::default();
            self.ticket.report(Err(error));
        }
        self.borrows = Borrows::Nothing;
    }

    /// Copies every host source, already converted, to memory of the job's own.
    fn set_aside(&mut self) -> Result<()> {
        let work = &mut self.work;
        work.parts.extend(work.runs.drain(..).map(Part::from));
        let sizes =
            work.parts.iter().map(Part::len).chain(work.uploads.iter().map(|(_, to)| to.len));
        let copies: Vec<_> = self.reader.engine.host_memories(sizes)?.collect();
        let mut places = copies.iter().map(|copy| copy.host_pointer());
        let mut now = Vec::with_capacity(copies.len());
        for (part, copy) in work.parts.iter_mut().zip(&mut places) {
            let len = part.len();
            let (Part::Produce { out, .. }
            | Part::Gather { out, .. }
            | Part::Convert { dst: out, .. }
            | Part::Scatter { dst: out, .. }) = part;
            let out = std::mem::replace(out, copy);
            now.push(std::mem::replace(
                part,
                Part::Produce { from: Producer::Bytes(copy), range: 0..len, out },
            ));
        }
        for ((from, to), out) in work.uploads.iter_mut().zip(places) {
            now.push(Part::Produce {
                from: std::mem::replace(from, Producer::Bytes(out)),
                range: 0..to.len,
                out,
            });
        }
        copies.iter().for_each(|copy| work.keep_memory(copy));
        // SAFETY: a job that borrows its source reads only host memory that is valid during the call,
        // and writes whole device layouts, which have the sizes of the copies.
        unsafe { host::run(&now, false) }
    }
}

impl Running {
    fn run(mut self, ticket: Ticket, deps: &Deps, after: &[Arc<Fence>]) {
        let lane = |(choice, busy): &'_ (Choice, Busy)| (choice.engine.id().to_owned(), busy.id);
        if let Some(trace) = &mut self.trace {
            trace.begin(
                self.work.bytes,
                [Some(&self.reader), self.writer.as_ref()].into_iter().flatten().map(lane),
            );
        }
        let [reader, writer] = [&self.reader, self.writer.as_ref().unwrap_or(&self.reader)]
            .map(|(choice, busy)| Lane { engine: &choice.engine, stream: busy, ticket: &ticket });
        let outcome = Error::catch(|| {
            deps.check()?;
            let peers = self.work.peers.iter().flatten();
            peers
                .chain([reader.engine, writer.engine])
                .try_for_each(|engine| engine.hardware.check())?;
            // SAFETY: the work is kept until the ticket completes, and `start` does not return while
            // borrowed memory is in use. The job's uses were recorded, so `deps` has every conflict,
            // and each has completed or is covered by `after`.
            unsafe { self.work.execute(&reader, &writer, after) }
        });
        match outcome {
            Ok(fences) if fences.is_empty() => {}
            Ok(fences) => ticket.submit(fences),
            Err(error) => {
                ticket.report(Err(error.clone()));
                tracing::debug!(%error, "transfer failed");
            }
        }
        ticket.finish_keeping(self);
    }
}
