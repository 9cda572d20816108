//! Collects the messages of the Khronos validation layer.

use std::ffi::c_void;
use std::io::Write;
use std::sync::{Arc, Mutex};

use ash::vk;

use crate::process::lock;

const VARIABLE: &str = "TENSORFERRY_VULKAN_VALIDATION";
/// The most messages that are kept between two calls of `take`.
const KEPT: usize = 1000;

/// Whether the environment switches validation on.
pub(crate) fn requested_by_environment() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|value| !value.is_empty() && value != "0")
}

/// The validation layer's warnings and errors about one device.
///
/// Clones share the messages. A log outlives its device, so it also shows what leaked.
#[derive(Debug, Clone)]
pub struct ValidationLog(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Guards the messages alone. It is taken last, from within driver calls.
    messages: Mutex<Vec<String>>,
    print: bool,
}

impl ValidationLog {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Shared { messages: Mutex::default(), print: requested_by_environment() }))
    }

    /// Removes and returns the messages since the last call: the first 1,000, oldest first.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.0.messages))
    }

    /// Describes a messenger that writes to this log, which must outlive it.
    pub(crate) fn messenger(&self) -> vk::DebugUtilsMessengerCreateInfoEXT<'static> {
        use vk::{
            DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Type,
        };
        // General messages are the loader's remarks on other drivers of the machine.
        vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Type::VALIDATION | Type::PERFORMANCE)
            .pfn_user_callback(Some(receive))
            .user_data(Arc::as_ptr(&self.0).cast_mut().cast())
    }
}

unsafe extern "system" fn receive(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    log: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, and the pointer that `messenger` gave it.
    let (log, id, text) = unsafe {
        (&*log.cast::<Shared>(), (*data).message_id_name_as_c_str(), (*data).message_as_c_str())
    };
    let [id, text] = [id, text].map(|part| part.unwrap_or_default().to_string_lossy());
    let message = format!("{id}: {text}");
    if log.print {
        _ = writeln!(std::io::stderr(), "vulkan validation: {message}");
    }
    let mut messages = lock(&log.messages);
    if messages.len() < KEPT {
        messages.push(message);
    }
    vk::FALSE
}
