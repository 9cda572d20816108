//! Working beside the user's own wgpu code. Each module is named for the version whose types it uses.

pub mod wgpu31;
