//! Tuples of values that are already on a device.

use std::sync::Arc;

use super::job::{Choice, Job};
use super::{Engine, TransferOptions};
use crate::Result;
use crate::backend::StreamKind;
use crate::memory::{Allocation, Content, ShapedBuffer, Share, Tuple};
use crate::shape::Shape;
use crate::stream::Event;

impl Engine {
    /// Shares `elements`, which are immutable and on this device, and writes the root table alone.
    pub(crate) fn tuple(
        self: &Arc<Self>,
        elements: Vec<ShapedBuffer>,
        options: &TransferOptions,
    ) -> Result<ShapedBuffer> {
        self.admit(options)?;
        let shape = Shape::tuple(elements.iter().map(|element| element.shape.clone()))?;
        let device_shape =
            Shape::tuple(elements.iter().map(|element| element.device_shape.clone()))?;
        let table = Allocation::many(self.table_request(&device_shape)?.as_slice(), 0, false)?
            .pop()
            .map(Share::new);
        let table_written = table.as_ref().map_or(Ok(Event::ready()), |table| {
            let mut job = Job::new("tuple", Choice::new(self, StreamKind::Upload, options.stream));
            job.describe(&device_shape, None);
            self.write_table(&mut job, table, &elements).map(|()| job.start())
        })?;
        let tuple = Tuple { table, table_written, elements };
        Ok(ShapedBuffer {
            shape,
            device_shape,
            defined: tuple.defined(),
            content: Content::Tuple(Arc::new(tuple)),
        })
    }
}
