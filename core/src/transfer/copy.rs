//! Copies of whole values, within a device and between any two.

use std::fmt;

use super::build::{Arrays, Blueprint};
use super::job::{Choice, Job};
use super::work::plan_between;
use super::{Engine, PeerSide, TransferOptions};
use crate::backend::StreamKind;
use crate::memory::{Node, ShapedBuffer};
use crate::shape::{MemorySpace, Shape};
use crate::{Error, Result};

/// The way that a copy's bytes travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// They do not: the copy shares the source's memory.
    Shared,
    /// Within one device.
    Local,
    /// Directly from one device to another.
    Peer,
    /// Through the host, in chunks, with both legs overlapping. A change of layout takes it at present.
    Host,
}

impl Route {
    /// `shared`, `local`, `peer` or `host`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Shared => "shared",
            Self::Local => "local",
            Self::Peer => "peer",
            Self::Host => "host",
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a copy may assume of the value that it reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// It is immutable, and the copy need not have memory of its own.
    Shareable,
    Immutable,
    Writable,
}

/// What is known of a copy's two ends, for choosing its route.
pub(super) struct Ends {
    pub(super) may_share: bool,
    pub(super) same_bytes: bool,
    pub(super) has_bytes: bool,
    /// Whether any of the source, and any of the destination, is pinned host memory.
    pub(super) pinned: [bool; 2],
}

/// A copy from one device to another, or to itself, by a route that it can take.
pub(super) struct Trip<'a> {
    from: &'a Engine,
    to: &'a Engine,
    pub(super) route: Route,
    pinned: [bool; 2],
    options: &'a TransferOptions,
}

impl<'a> Trip<'a> {
    /// Takes the best route, or the one that `options` forces.
    pub(super) fn new(
        from: &'a Engine,
        to: &'a Engine,
        ends: Ends,
        options: &'a TransferOptions,
    ) -> Result<Self> {
        from.admit(options)?;
        to.admit(options)?;
        let same = from == to;
        let obstacle = |route| match route {
            Route::Host => None,
            _ if !ends.same_bytes => Some("the layouts differ"),
            Route::Shared if !ends.may_share => Some("the copy needs memory of its own"),
            Route::Shared => (!(same || from.is_host() && to.is_host()))
                .then_some("the devices cannot share memory"),
            Route::Local => (!same).then_some("they are different devices"),
            Route::Peer if same => Some("they are the same device"),
            Route::Peer if ends.pinned != [false; 2] => Some("one end is in host memory"),
            // Proving a link takes memory and time, which a copy of nothing must not.
            Route::Peer if !ends.has_bytes => {
                options.route.is_none().then_some("there is nothing to move")
            }
            Route::Peer => (!from.is_linked_to(to)).then_some("there is no working peer link"),
        };
        let route = match options.route {
            Some(route) => match obstacle(route) {
                None => route,
                Some(why) => {
                    let (from, to) = (from.id(), to.id());
                    return Err(Error::unsupported(format!(
                        "no {route} route from {from} to {to}: {why}"
                    )));
                }
            },
            None => [Route::Shared, Route::Local, Route::Peer]
                .into_iter()
                .find(|&route| obstacle(route).is_none())
                .unwrap_or(Route::Host),
        };
        Ok(Self { from, to, route, pinned: ends.pinned, options })
    }

    /// A new job on the streams of this route.
    pub(super) fn job(&self) -> Job {
        let (from, to, picked) = (self.from, self.to, self.options.stream);
        let on = |engine, kind, picked| Job::new("copy", Choice::new(engine, kind, picked));
        match self.route {
            Route::Shared | Route::Local => match self.pinned {
                [true, false] => on(to, StreamKind::Upload, picked),
                [false, true] => on(to, StreamKind::Download, picked),
                _ => on(to, StreamKind::Peer, picked),
            },
            Route::Peer => {
                let mut job = on(
                    if from.options.peer_side == PeerSide::Source { from } else { to },
                    StreamKind::Peer,
                    picked,
                );
                job.work.peers = Some([from.clone(), to.clone()]);
                job
            }
            Route::Host => {
                let uploads = picked.filter(|stream| stream.kind() == StreamKind::Upload);
                let mut job = on(from, StreamKind::Download, picked.filter(|_| uploads.is_none()));
                job.writer = Some(Choice::new(to, StreamKind::Upload, uploads));
                job.work.through_host = true;
                job
            }
        }
    }
}

impl Engine {
    /// Copies `value` from `from` to this device, in order to make it `writable` or not.
    pub(crate) fn copy(
        &self,
        (from, value): (&Engine, &ShapedBuffer),
        options: &TransferOptions,
        source: Source,
        writable: bool,
    ) -> Result<(ShapedBuffer, Route)> {
        let same = from == self;
        let device_shape = &if same {
            self.amended(&value.device_shape, options)?
        } else {
            self.device_shape(&value.shape, options)?
        };
        let equal = *device_shape == value.device_shape;
        let same_bytes = |(a, b): (&Shape, &Shape)| {
            a.as_array().zip(b.as_array()).is_none_or(|(a, b)| a.same_bytes(b))
        };
        let is_pinned = |leaf: &Shape| {
            leaf.as_array()
                .is_some_and(|array| array.layout().memory_space() == MemorySpace::PINNED_HOST)
        };
        let ends = Ends {
            may_share: source == Source::Shareable && equal,
            has_bytes: device_shape.leaves().any(|leaf| leaf.byte_size() > 0),
            same_bytes: equal
                || value.device_shape.leaves().zip(device_shape.leaves()).all(same_bytes),
            pinned: [&value.device_shape, device_shape]
                .map(|shape| !shape.has_default_layout() && shape.leaves().any(is_pinned)),
        };
        let trip = Trip::new(from, self, ends, options)?;
        let arrays = match trip.route {
            Route::Shared if same => return Ok((value.clone(), Route::Shared)),
            Route::Shared => Arrays::Shared,
            _ if writable => Arrays::Writable,
            _ => Arrays::Immutable,
        };
        let plan = Blueprint {
            operation: "copy",
            shape: &value.shape,
            device_shape,
            options,
            route: Some(trip.route),
            arrays,
        };
        let new_job = || {
            let mut job = trip.job();
            job.describe(device_shape, Some(trip.route));
            job
        };
        let mut leaves = value.leaves();
        let copy = self.build(&plan, Some(&new_job), |batches, shape, memory| {
            let leaf = leaves.next().expect("the two shapes have the same leaves");
            let (Some(src), Some(dst), Shape::Array(shape)) = (leaf.memory(), memory, shape) else {
                return Ok(leaf.node.clone());
            };
            let plan = plan_between(leaf.array_shape()?, shape)?;
            // A writable leaf is defined by its writes, and must not wait for its neighbours'.
            let written = (source == Source::Writable).then(|| leaf.node.written());
            let job = batches
                .job(written.as_ref().unwrap_or(&leaf.node.defined), dst.len() + dst.slack());
            job.move_leaf((from, src), plan, (self, &dst));
            Ok(Node::array(dst, &job.event))
        })?;
        Ok((copy, trip.route))
    }
}
