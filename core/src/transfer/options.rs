//! Options for opening a device, and for one transfer.

use std::fmt;
use std::sync::Arc;

use super::manager::packed;
use super::{GenericTransferManager, Route, TransferManager};
use crate::shape::{ArrayShape, Layout, MemorySpace, Shape};
use crate::stream::StreamId;
use crate::{Error, Result};

/// Whose stream runs a direct copy between two devices.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerSide {
    /// The device that is copied from.
    #[default]
    Source,
    /// The device that is copied to.
    Destination,
}

/// How to open a device.
#[derive(Clone)]
#[must_use]
pub struct DeviceOptions {
    pub(super) manager: Arc<dyn TransferManager>,
    pub(super) has_generic_manager: bool,
    pub(super) memory_limit: Option<u64>,
    pub(super) pinned_limit: Option<u64>,
    pub(super) staging_limit: u64,
    pub(super) streams_per_set: usize,
    pub(super) single_stream: bool,
    pub(super) force_staging: bool,
    pub(super) peer_side: PeerSide,
}

impl DeviceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            manager: Arc::new(GenericTransferManager),
            has_generic_manager: true,
            memory_limit: None,
            pinned_limit: None,
            staging_limit: 64 << 20,
            streams_per_set: 2,
            single_stream: false,
            force_staging: false,
            peer_side: PeerSide::Source,
        }
    }

    /// Chooses device shapes with `manager`, in place of [`GenericTransferManager`].
    pub fn transfer_manager(mut self, manager: impl TransferManager) -> Self {
        self.manager = Arc::new(manager);
        self.has_generic_manager = false;
        self
    }

    /// Limits the bytes reserved in device memory, cache included. By default the driver decides.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Limits the bytes of pinned host memory, staging aside. By default the driver decides.
    pub fn pinned_limit(mut self, bytes: u64) -> Self {
        self.pinned_limit = Some(bytes);
        self
    }

    /// Limits staging memory: 64 MiB by default, and at least 256 KiB. Transfers move in chunks of a
    /// sixteenth of it, up to 32 MiB.
    pub fn staging_limit(mut self, bytes: u64) -> Self {
        self.staging_limit = bytes;
        self
    }

    /// Sets how many upload, download and peer streams there are: 2 of each by default, 1 to 64.
    pub fn streams_per_set(mut self, count: usize) -> Self {
        self.streams_per_set = count;
        self
    }

    /// Runs everything on one stream, which every [`StreamId`] then names.
    pub fn single_stream(mut self, single: bool) -> Self {
        self.single_stream = single;
        self
    }

    /// Stages transfers even where the host could touch device memory directly.
    pub fn force_staging(mut self, force: bool) -> Self {
        self.force_staging = force;
        self
    }

    /// Chooses the stream for direct copies from this device to a peer.
    pub fn peer_side(mut self, side: PeerSide) -> Self {
        self.peer_side = side;
        self
    }
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for DeviceOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceOptions")
            .field("memory_limit", &self.memory_limit)
            .field("pinned_limit", &self.pinned_limit)
            .field("staging_limit", &self.staging_limit)
            .field("streams_per_set", &self.streams_per_set)
            .field("single_stream", &self.single_stream)
            .field("force_staging", &self.force_staging)
            .field("peer_side", &self.peer_side)
            .finish_non_exhaustive()
    }
}

/// Options for one transfer. A call ignores those that have no meaning for it.
///
/// The destination's layout is the first of these that applies: [`shape`](Self::shape),
/// [`layout`](Self::layout), [`column_major`](Self::column_major), and then the device's manager.
/// A download is row-major in place of that, and a copy within one device keeps the source's layout.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct TransferOptions {
    shape: Option<Shape>,
    layouts: Vec<Layout>,
    column_major: bool,
    pub(super) memory_space: Option<MemorySpace>,
    pub(crate) stream: Option<StreamId>,
    pub(super) route: Option<Route>,
    pub(crate) keep_literal: bool,
}

impl TransferOptions {
    /// The defaults.
    pub const fn new() -> Self {
        Self {
            shape: None,
            layouts: Vec::new(),
            column_major: false,
            memory_space: None,
            stream: None,
            route: None,
            keep_literal: false,
        }
    }

    /// Names the destination's whole shape, which is taken exactly. A memory space in it that the
    /// device lacks is an error.
    pub fn shape(mut self, shape: impl Into<Shape>) -> Self {
        self.shape = Some(shape.into());
        self
    }

    /// Gives `layout` to every array of its rank; call it once for each rank. On a device, sub-byte
    /// types are packed as well.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layouts.retain(|other| other.rank() != layout.rank());
        self.layouts.push(layout);
        self
    }

    /// Makes arrays of every rank column-major. On a device, sub-byte types are packed as well.
    pub fn column_major(mut self) -> Self {
        self.column_major = true;
        self
    }

    /// Hints at a memory space, such as [`MemorySpace::FAST`]. A device without it uses device memory.
    pub fn memory_space(mut self, space: MemorySpace) -> Self {
        self.memory_space = Some(space);
        self
    }

    /// Runs on this stream, in place of an idle one. A copy between devices takes an upload stream
    /// from the destination, and any other from the device that reads or copies directly.
    ///
    /// A copy that the device does by itself is then queued there as soon as its inputs are, without
    /// waiting on the host for them to complete. A read into pinned pages does wait.
    pub fn stream(mut self, stream: StreamId) -> Self {
        self.stream = Some(stream);
        self
    }

    /// Forces a copy's route. One that cannot be taken is an error.
    pub fn route(mut self, route: Route) -> Self {
        self.route = Some(route);
        self
    }

    /// Has an uploaded buffer keep its value on the host too, so that a download costs no transfer.
    pub fn keep_literal(mut self) -> Self {
        self.keep_literal = true;
        self
    }

    /// Whether anything is said about the destination's shape.
    pub(crate) fn names_a_shape(&self) -> bool {
        self.shape.is_some()
            || !self.layouts.is_empty()
            || self.column_major
            || self.memory_space.is_some()
    }

    /// The whole shape, if one is named and has the elements of `value`.
    pub(super) fn whole_shape(&self, value: &Shape) -> Result<Option<&Shape>> {
        match &self.shape {
            Some(shape) if !shape.same_elements(value) => Err(Error::mismatch(
                format_args!("a value with the elements of {}", shape.brief()),
                value.brief(),
            )),
            shape => Ok(shape.as_ref()),
        }
    }

    pub(super) fn layout_for(&self, array: &ArrayShape, pack: bool) -> Option<Layout> {
        let named = self.layouts.iter().find(|layout| layout.rank() == array.rank()).cloned();
        let layout =
            named.or_else(|| self.column_major.then(|| Layout::column_major(array.rank())))?;
        Some(if pack && layout.element_bits().is_none() {
            packed(layout, array.element_type())
        } else {
            layout
        })
    }
}
