//! One copy, as a backend is handed it.
//!
//! These types are exhaustive on purpose: a backend must understand all of a copy. A new kind of
//! copy would be a new optional method of the trait.

use std::fmt;

/// Which way bytes cross between the host and a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the host to the device.
    Upload,
    /// From the device to the host.
    Download,
}

/// One end of a copy: a backend's memory `M` or staging `S`, and a byte offset in it.
pub enum Place<'a, M, S> {
    /// In an allocation.
    Memory(&'a M, u64),
    /// In a staging chunk.
    Staging(&'a S, u64),
}

/// A copy of `len` bytes.
pub struct CopyOp<'a, M, S> {
    /// Where the bytes are read.
    pub src: Place<'a, M, S>,
    /// Where the bytes are written.
    pub dst: Place<'a, M, S>,
    /// How many bytes; never zero.
    pub len: u64,
}

// Deriving these would ask `M` and `S` for the same traits.
impl<M, S> Copy for Place<'_, M, S> {}
impl<M, S> Copy for CopyOp<'_, M, S> {}

impl<M, S> Clone for Place<'_, M, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M, S> Clone for CopyOp<'_, M, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M, S> fmt::Debug for Place<'_, M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory(_, offset) => write!(f, "memory+{offset}"),
            Self::Staging(_, offset) => write!(f, "staging+{offset}"),
        }
    }
}

impl<M, S> fmt::Debug for CopyOp<'_, M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {:?} to {:?}", self.len, self.src, self.dst)
    }
}
