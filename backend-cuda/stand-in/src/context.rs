//! Contexts: which is current, how they end, and peer access between them.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::c_int;

use crate::code::{Code, INVALID_CONTEXT, INVALID_VALUE, PEER_ACCESS_ALREADY_ENABLED};
use crate::device;
use crate::state::{Fault, Handle, Out, Result, State, entry, misuse, put, require};

pub(crate) struct Context {
    pub(crate) device: c_int,
    /// How often a primary context is retained; `None` for any other.
    pub(crate) retains: Option<usize>,
    pub(crate) sticky_error: Option<Code>,
    pub(crate) peers: BTreeSet<Handle>,
}

thread_local! {
    /// The top of the thread's stack. Nothing here pushes, so the rest is not kept.
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

impl State {
    /// The thread's context, even one that has failed.
    pub(crate) fn bound(&self) -> Result<Handle> {
        let context = CURRENT.get();
        require(context != 0, INVALID_CONTEXT, "no current context")?;
        self.context(context).map(|_| context)
    }

    /// The thread's context, if it can still work.
    pub(crate) fn current(&self) -> Result<Handle> {
        let context = self.bound()?;
        self.health(context).map(|()| context)
    }

    pub(crate) fn context(&self, handle: Handle) -> Result<&Context> {
        match self.contexts.get(&handle) {
            Some(context) if context.retains != Some(0) => Ok(context),
            _ => misuse(INVALID_CONTEXT, "unknown or destroyed context"),
        }
    }

    pub(crate) fn health(&self, context: Handle) -> Result {
        self.context(context)?.sticky_error.map_or(Ok(()), |code| Err(Fault::Error(code)))
    }

    /// Gives a context a sticky error. Its queued work never runs, host functions included.
    pub(crate) fn fail(&mut self, handle: Handle, code: Code) {
        if let Some(context) = self.contexts.get_mut(&handle) {
            context.sticky_error.get_or_insert(code);
        }
        for stream in self.streams.values_mut().filter(|stream| stream.context == handle) {
            stream.done += stream.queue.drain(..).len() as u64;
        }
    }

    /// What is alive in a context and should have been freed.
    pub(crate) fn leaks(&self, context: Handle) -> Vec<String> {
        let counts = [
            ("allocations", self.memory.values().filter(|it| it.context == context).count()),
            ("events", self.events.values().filter(|it| it.context == context).count()),
            ("modules", self.modules.values().filter(|it| it.context == context).count()),
            ("streams", self.streams.values().filter(|it| it.is_open_in(context)).count()),
        ];
        counts.iter().filter(|it| it.1 > 0).map(|(what, n)| format!("leaked {what}: {n}")).collect()
    }

    fn add_context(&mut self, device: c_int, retains: Option<usize>) -> Handle {
        let handle = self.new_handle();
        let context = Context { device, retains, sticky_error: None, peers: BTreeSet::new() };
        self.contexts.insert(handle, context);
        handle
    }

    fn primary(&mut self, device: c_int) -> Result<(Handle, &mut usize)> {
        device::check(device)?;
        let mut all = self.contexts.iter();
        let found = all.find(|(_, it)| it.device == device && it.retains.is_some()).map(|it| *it.0);
        let handle = found.unwrap_or_else(|| self.add_context(device, Some(0)));
        let context = self.contexts.get_mut(&handle).expect("it was just found or added");
        Ok((handle, context.retains.get_or_insert(0)))
    }

    fn check_empty(&self, context: Handle) -> Result {
        let leaks = self.leaks(context);
        require(leaks.is_empty(), INVALID_CONTEXT, &leaks.join(", "))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: c_int) -> Code {
    entry("cuDevicePrimaryCtxRetain", |state| {
        let (handle, retains) = state.primary(device)?;
        *retains += 1;
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Code {
    entry("cuDevicePrimaryCtxRelease_v2", |state| {
        let (handle, retains) = state.primary(device)?;
        require(*retains > 0, INVALID_CONTEXT, "the context is not retained")?;
        *retains -= 1;
        if *retains == 0 { state.check_empty(handle) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(out: Out<Handle>, _flags: u32, device: c_int) -> Code {
    entry("cuCtxCreate_v2", |state| {
        device::check(device)?;
        CURRENT.set(state.add_context(device, None));
        put(out, CURRENT.get())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> Code {
    entry("cuCtxDestroy_v2", |state| {
        let is_primary = state.context(context)?.retains.is_some();
        require(!is_primary, INVALID_CONTEXT, "a primary context is released, not destroyed")?;
        state.contexts.remove(&context);
        if CURRENT.get() == context {
            CURRENT.set(0);
        }
        state.check_empty(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<Handle>) -> Code {
    entry("cuCtxGetCurrent", |_| put(out, CURRENT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    entry("cuCtxSetCurrent", |state| {
        // A primary context keeps its handle when it is released, and may still be bound.
        let known = context == 0 || state.contexts.contains_key(&context);
        require(known, INVALID_CONTEXT, "unknown or destroyed context")?;
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) -> Code {
    entry("cuCtxEnablePeerAccess", |state| {
        let current = state.current()?;
        require(flags == 0, INVALID_VALUE, "flags must be 0")?;
        let distinct = state.context(peer)?.device != state.context(current)?.device;
        require(distinct && state.peers_linked, INVALID_CONTEXT, "the devices are not peers")?;
        let added = state.contexts.get_mut(&current).is_some_and(|it| it.peers.insert(peer));
        if added { Ok(()) } else { Err(Fault::Error(PEER_ACCESS_ALREADY_ENABLED)) }
    })
}
