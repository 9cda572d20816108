//! Streams and events.

use std::collections::VecDeque;
use std::thread::{self, ThreadId};

use crate::code::{Code, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, NOT_SUPPORTED};
use crate::schedule::{HostFunction, Point, Work};
use crate::state::{
    Handle, NEXT_GATE, Out, Result, State, blocking_entry, entry, misuse, put, require,
};

const NON_BLOCKING: u32 = 1;
const BLOCKING_SYNC: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Created,
    /// Its handle is gone, but its work still runs.
    Destroyed,
    Legacy,
    PerThread(ThreadId),
}

pub(crate) struct Stream {
    pub(crate) context: Handle,
    pub(crate) queue: VecDeque<Work>,
    /// How many pieces of work have left the queue.
    pub(crate) done: u64,
    role: Role,
}

impl Stream {
    pub(crate) fn is_open_in(&self, context: Handle) -> bool {
        self.context == context && self.role == Role::Created
    }
}

pub(crate) struct Event {
    pub(crate) context: Handle,
    flags: u32,
    recorded: Option<Point>,
}

impl State {
    /// Resolves a handle, the special ones too, to a stream of the current context.
    fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let context = self.bound()?;
        let role = match handle {
            0 | 1 => Role::Legacy,
            2 => Role::PerThread(thread::current().id()),
            _ => {
                let Some(it) = self.streams.get(&handle).filter(|it| it.role == Role::Created)
                else {
                    return misuse(INVALID_HANDLE, "unknown or destroyed stream");
                };
                require(it.context == context, INVALID_CONTEXT, "stream of another context")?;
                return Ok(handle);
            }
        };
        let mut all = self.streams.iter();
        let found = all.find(|(_, it)| it.context == context && it.role == role).map(|it| *it.0);
        Ok(found.unwrap_or_else(|| self.add_stream(context, role)))
    }

    fn add_stream(&mut self, context: Handle, role: Role) -> Handle {
        self.streams.retain(|_, it| it.role != Role::Destroyed || !it.queue.is_empty());
        let handle = self.new_handle();
        self.streams.insert(handle, Stream { context, queue: VecDeque::new(), done: 0, role });
        handle
    }

    /// Adds work to a stream, and returns the stream's new end.
    pub(crate) fn enqueue(&mut self, stream: Handle, work: Option<Work>) -> Result<Point> {
        let (stream, context) = (self.stream(stream)?, self.current()?);
        let it = self.streams.get_mut(&stream).expect("it was just resolved");
        it.queue.extend(NEXT_GATE.take().map(Work::Gate).into_iter().chain(work));
        Ok(Point { context, stream, count: it.done + it.queue.len() as u64 })
    }

    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        let unknown = || misuse(INVALID_HANDLE, "unknown or destroyed event");
        self.events.get_mut(&handle).map_or_else(unknown, Ok)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<Handle>, flags: u32) -> Code {
    entry("cuStreamCreate", |state| {
        let context = state.current()?;
        require(flags == NON_BLOCKING, NOT_SUPPORTED, "it would wait for the default stream")?;
        put(out, state.add_stream(context, Role::Created))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Code {
    entry("cuStreamDestroy_v2", |state| {
        require(stream > 2, INVALID_HANDLE, "a default stream cannot be destroyed")?;
        let stream = state.stream(stream)?;
        state.streams.entry(stream).and_modify(|it| it.role = Role::Destroyed);
        state.current().map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Code {
    blocking_entry("cuStreamSynchronize", |state| state.enqueue(stream, None).map(Some))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    let mut last = 0;
    // Stream by stream, in the order of their handles.
    loop {
        let before = last;
        let code = blocking_entry("cuCtxSynchronize", |state| {
            let context = state.current()?;
            state.count("device-wide waits");
            let next = state.streams.range(last + 1..).find(|(_, it)| it.context == context);
            Ok(next.map(|(&stream, it)| {
                last = stream;
                Point { context, stream, count: it.done + it.queue.len() as u64 }
            }))
        });
        if code != 0 || last == before {
            return code;
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Code {
    entry("cuStreamWaitEvent", |state| {
        require(flags == 0, INVALID_VALUE, "flags must be 0 outside a capture")?;
        let Some(point) = state.event(event)?.recorded else {
            // The real call succeeds, and orders nothing.
            return misuse(0, "wait on an unrecorded event");
        };
        state.enqueue(stream, Some(Work::Wait(point))).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(stream: Handle, function: HostFunction, data: usize) -> Code {
    entry("cuLaunchHostFunc", |state| {
        state.enqueue(stream, Some(Work::Host(function, data))).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<Handle>, flags: u32) -> Code {
    entry("cuEventCreate", |state| {
        let (context, handle) = (state.current()?, state.new_handle());
        state.events.insert(handle, Event { context, flags, recorded: None });
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Code {
    entry("cuEventDestroy_v2", |state| {
        let context = state.bound()?;
        require(
            state.event(event)?.context == context,
            INVALID_HANDLE,
            "event of another context",
        )?;
        state.events.remove(&event);
        state.health(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    entry("cuEventRecord", |state| {
        let point = state.enqueue(stream, None)?;
        let event = state.event(event)?;
        require(event.context == point.context, INVALID_HANDLE, "event of another context")?;
        event.recorded = Some(point);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Code {
    entry("cuEventQuery", |state| {
        state.event(event)?.recorded.map_or(Ok(()), |point| state.query(point))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Code {
    blocking_entry("cuEventSynchronize", |state| {
        let &mut Event { flags, recorded, .. } = state.event(event)?;
        if flags & BLOCKING_SYNC == 0 {
            state.count("spinning waits");
        }
        Ok(recorded)
    })
}
