//! What an `interop` module does, written once for any backend: its kernel is a copy.

use tensorferry_core::backend::{Backend, CopyOp, Place};
use tensorferry_core::native::{self, Scope};
use tensorferry_core::{ArrayShape, BufferMut, Device, Error, Event, Launch, Loan, Result};

/// Runs at the end of a launch, and is told the lengths of the tuple tables.
type Then<'a> = &'a dyn Fn(&[u64]) -> Result<()>;

/// Addresses, where there are any, and lengths.
type Extents = Vec<(Option<u64>, u64)>;

/// Calls of [`native`] with one backend's type filled in.
#[derive(Clone, Copy)]
pub(crate) struct Native {
    /// Launches a kernel that copies each input over the output in the same place.
    pub(super) copy_then: fn(Launch<'_>, Then<'_>) -> Result<Event>,
    /// Adopts new memory of the backend's, at an offset into it. It must be written before it is read.
    pub(super) adopt: fn(&Device, ArrayShape, Event) -> Result<BufferMut>,
    /// Where each array of a loan lies.
    pub(super) extents: fn(&Loan) -> Result<Extents>,
}

impl Native {
    pub(crate) fn of<B: Backend>() -> Self {
        Self { copy_then: copy_then::<B>, adopt: adopt::<B>, extents: extents::<B> }
    }

    pub(crate) fn copy(self, launch: Launch<'_>) -> Result<Event> {
        (self.copy_then)(launch, &|_| Ok(()))
    }
}

fn backend<B: Backend>(device: &Device) -> Result<&B> {
    device.backend().ok_or_else(|| Error::invalid(format!("{device} hides its backend")))
}

fn copy_then<B: Backend>(launch: Launch<'_>, then: Then<'_>) -> Result<Event> {
    let enqueue = |scope: Scope<'_, B>| {
        let copies = scope.inputs.iter().zip(&scope.outputs).filter_map(|(input, output)| {
            Some(CopyOp {
                src: Place::Memory(input.memory?, input.offset),
                dst: Place::Memory(output.memory?, output.offset),
                len: input.len.min(output.len),
            })
        });
        let batch: Vec<_> = copies.collect();
        if !batch.is_empty() {
            // SAFETY: the extents are in bounds, not empty, kept alive and ordered, and an output
            // overlaps no other operand.
            unsafe { scope.backend.copy(scope.stream, &batch) }?;
        }
        then(&scope.tables.iter().map(|table| table.len).collect::<Vec<_>>())
    };
    // SAFETY: the copies are on the launch's stream, read its inputs and write its outputs.
    unsafe { native::submit(launch, enqueue) }
}

fn adopt<B: Backend>(device: &Device, shape: ArrayShape, ready: Event) -> Result<BufferMut> {
    let offset = device.info().alignment().max(256);
    let size = (offset + shape.byte_size()).next_multiple_of(offset);
    let memory = backend::<B>(device)?.allocate(size, shape.layout().memory_space())?;
    // SAFETY: the memory is this device's, is large enough, and nothing else has it.
    unsafe { native::adopt_memory::<B>(device, memory, offset, shape, ready) }
}

fn extents<B: Backend>(loan: &Loan) -> Result<Extents> {
    let backend = backend::<B>(loan.device())?;
    native::with_extents::<B, _>(loan, |arrays, _| {
        let describe = |array: &native::Extent<'_, B>| {
            let base = array.memory.filter(|_| loan.device().info().has_addresses());
            (base.and_then(|memory| Some(backend.address(memory)? + array.offset)), array.len)
        };
        arrays.iter().map(describe).collect()
    })
}
