//! Working beside a program's own Vulkan code, with one module for each version of ash.

pub mod ash038;
