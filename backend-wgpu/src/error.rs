//! Turns wgpu's errors, and the loss of a device, into ours.

use tensorferry_core::{Error, Result};
use wgpu::{ErrorFilter, wgt};

use crate::context::Context;

impl Context {
    /// Runs wgpu calls inside error scopes, so that no error reaches the device's handler, which
    /// panics by default and may be the user's. `bytes` is what the calls allocate.
    pub(crate) fn checked<T>(
        &self,
        call: &str,
        bytes: u64,
        calls: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let result = calls();
        // Running out of memory comes first, since it makes later calls invalid.
        let errors = [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        // A lost device reports no errors: it just ignores calls.
        self.check_alive()?;
        let value = result?;
        match errors.into_iter().flatten().next() {
            None => Ok(value),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::out_of_memory(&self.id, bytes)),
            Some(error) => Err(Error::driver(format!("wgpu {call}"), one_line(&error))),
        }
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.core.is_valid() {
            return Ok(());
        }
        // A destroyed device still runs what is queued, and the error promises that nothing will.
        // Where the driver has failed, this wait fails at once.
        _ = self.core.poll(wgt::PollType::Wait { submission_index: None, timeout: None });
        let reason = self.loss.get().map_or("it was destroyed, or its driver failed", |text| text);
        Err(Error::device_lost(&self.id, reason))
    }
}

/// wgpu lays its causes out as a tree, under a heading that adds nothing.
fn one_line(error: &wgpu::Error) -> String {
    let text = error.to_string();
    let causes = text.split_once("Caused by:").map_or(text.as_str(), |(_, causes)| causes);
    let lines: Vec<_> = causes.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines.join(": ")
}
