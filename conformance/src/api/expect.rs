//! What the cases expect of buffers, events and errors.

use std::fmt::Debug;
use std::panic::Location;

use tensorferry_core::{Buffer, BufferRef, Device, Error, Event, Literal, Region, Result};

use super::values::{PLAIN, PLANTED, laid_out, mask};
use crate::bytes::expect_bytes;
use crate::verdict::{Step, Stop, ensure};

const CAUSE: &str = "if the cases for the Backend contract pass, a missing wait, memory that was \
                     reused too early, or a wrong layout";

/// Adds the caller's line to a failure, since a case checks many things alike.
#[track_caller]
fn placed<T>(step: Step<T>) -> Step<T> {
    let place = Location::caller();
    step.map_err(|stop| match stop {
        Stop::Fail { rule, message } => {
            Stop::Fail { rule, message: format!("{message} (at {place})") }
        }
        skip => skip,
    })
}

#[track_caller]
pub(crate) fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Step {
    if found == expected {
        return Ok(());
    }
    placed(Err(Stop::fail(format!("{what} is {found:?} instead of {expected:?}"))))
}

#[track_caller]
pub(crate) fn same_bytes(what: &str, found: &[u8], expected: &[u8]) -> Step {
    placed(expect_bytes(what, expected, found, CAUSE))
}

/// Compares two row-major values bit for bit, so that a NaN equals itself.
#[track_caller]
pub(crate) fn same_value(what: &str, found: &Literal, expected: &Literal) -> Step {
    same(&format!("the shape of {what}"), found.shape(), expected.shape())?;
    for (leaf, (found, expected)) in found.leaves().zip(expected.leaves()).enumerate() {
        let Some(array) = expected.shape().as_array() else { continue };
        let mut found = found.as_bytes()?.to_vec();
        if array.element_type().is_sub_byte() {
            found.iter_mut().for_each(|byte| *byte &= mask(array.element_type()));
        }
        same_bytes(&format!("leaf {leaf}, {array}, of {what}"), &found, expected.as_bytes()?)?;
    }
    Ok(())
}

/// `buffer` downloads as `expected`.
#[track_caller]
pub(crate) fn downloads(buffer: &BufferRef, expected: &Literal) -> Step {
    same_value(&format!("a download of {buffer:?}"), &buffer.download()?.wait()?, expected)
}

/// The device bytes of the array `buffer` are `expected`.
#[track_caller]
pub(crate) fn has_bytes(buffer: &BufferRef, expected: &[u8]) -> Step {
    same_bytes(&format!("{buffer:?}"), buffer.read_bytes(..)?.wait()?.as_bytes()?, expected)
}

/// `buffer` has `expected` in its device bytes, padding included, and downloads as it. A round trip
/// alone would pass with both directions wrong.
#[track_caller]
pub(crate) fn holds(buffer: &BufferRef, expected: &Literal) -> Step {
    same(&format!("the shape of {buffer:?}"), buffer.shape(), expected.shape())?;
    for (leaf, (shape, value)) in buffer.device_shape().leaves().zip(expected.leaves()).enumerate()
    {
        let Some(shape) = shape.as_array() else { continue };
        let wanted = laid_out(value.as_bytes()?, shape)?;
        let mut found = vec![0xEE; wanted.len()];
        if buffer.shape().as_array().is_some() {
            found = buffer.read_bytes(..)?.wait()?.to_vec()?;
        } else {
            let whole = Region::new(0, 0, shape.byte_size()).src_leaf(leaf);
            buffer.read_regions(&mut found, &[whole], &PLAIN)?;
        }
        // Only the low bits of an unpacked sub-byte element count.
        if shape.element_type().is_sub_byte() && shape.stored_bits() == 8 {
            found.iter_mut().for_each(|byte| *byte &= mask(shape.element_type()));
        }
        same_bytes(&format!("the device bytes of leaf {leaf}, {shape}"), &found, &wanted)?;
    }
    downloads(buffer, expected)
}

pub(crate) fn address(buffer: &BufferRef) -> Step<Option<u64>> {
    Ok(*buffer.addresses()?.root())
}

/// Every tuple in `buffer` has a table of its elements' addresses, or none on a device without (V7).
pub(crate) fn has_tables(buffer: &Buffer) -> Step {
    if buffer.shape().as_tuple().is_none() {
        return Ok(());
    }
    let mut table = Vec::new();
    for element in buffer.elements()? {
        has_tables(&element)?;
        if buffer.device().info().has_addresses() {
            table.extend(address(&element)?.unwrap_or(0).to_le_bytes());
        }
    }
    has_bytes(buffer, &table).map_err(|stop| stop.under("V7"))
}

/// Once all work has ended, no pool of `device` has anything in use.
#[track_caller]
pub(crate) fn nothing_in_use(device: &Device) -> Step {
    device.synchronize()?;
    let stats = device.stats();
    let in_use = [stats.memory, stats.pinned, stats.staging, stats.host].map(|pool| pool.in_use);
    same("the use of device, pinned, staging and host memory", in_use, [0; 4])
}

/// `event`, which stands for `what`, has not completed.
#[track_caller]
pub(crate) fn waits(what: &str, event: &Event) -> Step {
    let Some(result) = event.result() else { return Ok(()) };
    placed(Err(Stop::fail(format!("{what} ended with {result:?} before what it must wait for"))))
}

/// `result` is an error for which `is_right` holds, with all of `words` in its message.
#[track_caller]
pub(crate) fn fails<T>(
    call: &str,
    result: Result<T>,
    is_right: fn(&Error) -> bool,
    words: &[&str],
) -> Step {
    placed((|| {
        let Err(error) = result else { return Err(Stop::fail(format!("{call} did not fail"))) };
        ensure!(is_right(&error), "{call} gave the wrong sort of error: {error:?}");
        let message = error.to_string();
        let missing = words.iter().find(|word| !message.contains(**word));
        ensure!(missing.is_none(), "the error of {call} lacks {missing:?}: {message}");
        Ok(())
    })())
}

/// Stops the case unless the call gives this variant of `Error`, with these words in its message.
macro_rules! refused {
    ($call:expr, $variant:ident $(, $word:expr)* $(,)?) => {
        $crate::api::expect::fails(
            concat!("`", stringify!($call), "`"),
            $call,
            |error| matches!(error, tensorferry_core::Error::$variant { .. }),
            &[$($word),*],
        )?
    };
}
pub(crate) use refused;

/// `result` is the failure that the case planted upstream.
#[track_caller]
pub(crate) fn poisoned<T>(what: &str, result: Result<T>) -> Step {
    fails(what, result, |error| matches!(error, Error::Other(_)), &[PLANTED])
}
