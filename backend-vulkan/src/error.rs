//! Vulkan's result codes as tensorferry errors.

use std::fmt::Display;

use ash::vk;
use tensorferry_core::Error;

/// The code's name in the specification, which is what a user can search for.
pub(crate) fn name(code: vk::Result) -> String {
    format!("VK_{code:?}")
}

pub(crate) fn is_out_of_memory(code: vk::Result) -> bool {
    matches!(
        code,
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_OUT_OF_HOST_MEMORY
            | vk::Result::ERROR_TOO_MANY_OBJECTS
    )
}

/// The backend as a whole cannot be used.
pub(crate) fn unavailable(reason: impl Display) -> Error {
    Error::unavailable("vulkan", reason)
}

/// For `map_err` on a call that is needed to find any device.
pub(crate) fn unavailable_after(call: &'static str) -> impl Fn(vk::Result) -> Error {
    move |code| unavailable(format_args!("{call} failed with {}", name(code)))
}
