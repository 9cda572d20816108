//! Runs the user's commands in order with the transfers.

use tensorferry_core::{Event, Launch, Result, native};

use super::Operand;
use crate::{WgpuBackend, raw};

/// What [`submit`] hands to a kernel.
#[derive(Debug)]
#[non_exhaustive]
pub struct Scope<'a> {
    /// The device, for making bind groups.
    pub device: &'a wgpu::Device,
    /// A new encoder, which is finished and submitted when the kernel returns.
    pub encoder: &'a mut wgpu::CommandEncoder,
    /// What is read, in the order of the [`Launch`], with a tuple's arrays depth first.
    pub inputs: &'a [Operand],
    /// What is written. Each array lies in another wgpu buffer than the launch's other arrays, unless
    /// the user adopted them from one.
    pub outputs: &'a [Operand],
}

/// Calls `encode` to record commands on the operands of `launch`, submits them, and returns their
/// event. It blocks until the work that they depend on has been submitted.
///
/// An error that wgpu raises meanwhile on this thread, such as a binding that does not match the
/// shader, is returned and does not reach the device's error handler. After any error or panic
/// nothing is submitted, and the outputs fail.
///
/// # Safety
/// Of this library's buffers the commands touch only the operands, and write only the outputs. An
/// operand that is a whole array and was not adopted includes the rest of its last 4-byte word. The
/// buffers are not destroyed, or used after the call. `encode` does not wait for other work of the
/// device.
pub unsafe fn submit(
    launch: Launch<'_>,
    encode: impl FnOnce(Scope<'_>) -> Result<()>,
) -> Result<Event> {
    let enqueue = |scope: native::Scope<'_, WgpuBackend>| {
        let context = &scope.backend.context;
        let (inputs, outputs) = (&Operand::all(&scope.inputs), &Operand::all(&scope.outputs));
        let device = &context.device;
        let commands =
            context.encode(|encoder| encode(Scope { device, encoder, inputs, outputs }))?;
        let publish = raw::publish(context, scope.outputs.iter().filter_map(|out| out.memory))?;
        context.submit([commands].into_iter().chain(publish)).map(drop)
    };
    // SAFETY: the caller vouches for the commands, which are in the queue before any later work.
    unsafe { native::submit(launch, enqueue) }
}
