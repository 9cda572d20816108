//! Modules and launches. No PTX runs: the entries of examples/kernel.ptx have twins here, in Rust.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::code::{Code, INVALID_HANDLE, INVALID_VALUE, NOT_FOUND, NOT_READY};
use crate::schedule::Work;
use crate::state::{Fault, Handle, Out, Result, State, entry, misuse, put, require};

/// A function's handle is its module's plus its place here.
const ENTRIES: [&str; 2] = ["add_leaves", "wait_for_flag"];

pub(crate) struct Module {
    pub(crate) context: Handle,
    text: String,
}

#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    AddLeaves { table: u64, sum: u64, count: usize },
    WaitForFlag { flag: u64 },
}

impl Kernel {
    pub(crate) fn pointers(self) -> [u64; 2] {
        match self {
            Self::AddLeaves { table, sum, .. } => [table, sum],
            Self::WaitForFlag { flag } => [flag; 2],
        }
    }

    /// Runs to the end, or says that it is not ready.
    pub(crate) fn run(self, state: &State, context: Handle) -> Result {
        let reach = |address: u64, len, alignment| {
            require(address.is_multiple_of(alignment), INVALID_VALUE, "misaligned address")?;
            state.reach(context, address, len)
        };
        // SAFETY: `reach` finds each range alive and aligned.
        unsafe {
            match self {
                Self::AddLeaves { table, sum, count } => {
                    let [a, b] = reach(table, 16, 8)?.cast::<[u64; 2]>().read();
                    let floats = |address| reach(address, 4 * count, 4).map(|it| it.cast::<f32>());
                    let (a, b, sum) = (floats(a)?, floats(b)?, floats(sum)?);
                    (0..count).for_each(|i| sum.add(i).write(*a.add(i) + *b.add(i)));
                    Ok(())
                }
                Self::WaitForFlag { flag } => {
                    let flag = AtomicU32::from_ptr(reach(flag, 4, 4)?.cast());
                    let is_set = flag.load(Ordering::Acquire) != 0;
                    if is_set { Ok(()) } else { Err(Fault::Error(NOT_READY)) }
                }
            }
        }
    }
}

impl State {
    fn module(&self, handle: Handle) -> Result<&Module> {
        match self.modules.get(&handle) {
            Some(module) if module.context == self.bound()? => Ok(module),
            _ => misuse(INVALID_HANDLE, "not a module of the current context"),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(out: Out<Handle>, image: *const c_char) -> Code {
    entry("cuModuleLoadData", |state| {
        let (context, handle) = (state.current()?, state.new_handle());
        // SAFETY: PTX is passed as a C string.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy().into_owned();
        state.modules.insert(handle, Module { context, text });
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Code {
    entry("cuModuleUnload", |state| {
        state.module(module)?;
        state.modules.remove(&module);
        state.current().map(drop)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    out: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Code {
    entry("cuModuleGetFunction", |state| {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let is_declared = state.module(module)?.text.contains(&format!(".entry {name}("));
        let place = ENTRIES.iter().position(|&entry| entry == name).filter(|_| is_declared);
        put(out, module + place.ok_or(Fault::Error(NOT_FOUND))?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    _grid_y: u32,
    _grid_z: u32,
    block_x: u32,
    _block_y: u32,
    _block_z: u32,
    _shared_bytes: u32,
    stream: Handle,
    parameters: *const *const u64,
    _extra: usize,
) -> Code {
    entry("cuLaunchKernel", |state| {
        let place = function % 16;
        state.module(function - place)?;
        require(grid_x > 0 && (1..=1024).contains(&block_x), INVALID_VALUE, "bad launch size")?;
        let threads = grid_x as usize * block_x as usize;
        // SAFETY: the caller passes a pointer to each of the entry's parameters.
        let kernel = unsafe {
            match ENTRIES[place] {
                "add_leaves" => Kernel::AddLeaves {
                    table: **parameters,
                    sum: **parameters.add(1),
                    count: threads.min(*(*parameters.add(2)).cast::<u32>() as usize),
                },
                _ => Kernel::WaitForFlag { flag: **parameters },
            }
        };
        state.enqueue(stream, Some(Work::Kernel(kernel))).map(drop)
    })
}
