//! A shape with a tree of device memory behind it.

use std::sync::Arc;

use super::Share;
use crate::Result;
use crate::literal::Literal;
use crate::shape::{ArrayShape, Shape};
use crate::stream::{Deps, Event};

/// A value on a device. Clones share the memory.
#[derive(Clone)]
pub(crate) struct ShapedBuffer {
    /// The shape as the host sees it: row-major, unpacked.
    pub(crate) shape: Shape,
    pub(crate) device_shape: Shape,
    /// Completes when all of the value is there. While the value is writable, the arrays' trackers
    /// stand for their bytes, and this for the rest.
    pub(crate) defined: Event,
    pub(crate) content: Content,
}

#[derive(Clone)]
pub(crate) enum Content {
    /// A token, or an array with no bytes.
    Nothing,
    Array(Share),
    /// Strings, or an opaque object.
    Host(Literal),
    Tuple(Arc<Tuple>),
}

pub(crate) struct Tuple {
    pub(crate) table: Option<Share>,
    pub(crate) table_written: Event,
    pub(crate) elements: Vec<ShapedBuffer>,
}

impl Tuple {
    pub(crate) fn defined(&self) -> Event {
        Event::all(
            self.elements.iter().map(|element| &element.defined).chain([&self.table_written]),
        )
    }
}

impl ShapedBuffer {
    /// The array's bytes, or the tuple's table.
    pub(crate) fn memory(&self) -> Option<&Share> {
        match &self.content {
            Content::Array(memory) => Some(memory),
            Content::Tuple(tuple) => tuple.table.as_ref(),
            Content::Nothing | Content::Host(_) => None,
        }
    }

    pub(crate) fn elements(&self) -> Option<&[ShapedBuffer]> {
        match &self.content {
            Content::Tuple(tuple) => Some(&tuple.elements),
            _ => None,
        }
    }

    /// The device shape, if this is an array of plain bytes.
    pub(crate) fn array_shape(&self) -> Result<&ArrayShape> {
        let plain =
            self.device_shape.as_array().filter(|_| !matches!(self.content, Content::Host(_)));
        plain.ok_or_else(|| self.shape.not_numbers())
    }

    /// Calls `visit` on every node, parents first.
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a ShapedBuffer)) {
        visit(self);
        self.elements().into_iter().flatten().for_each(|element| element.walk(visit));
    }

    /// The nodes that are not tuples, depth first.
    pub(crate) fn leaves(&self) -> smallvec::SmallVec<[&ShapedBuffer; 1]> {
        let mut leaves = smallvec::SmallVec::new();
        self.walk(&mut |node| leaves.extend(node.elements().is_none().then_some(node)));
        leaves
    }

    /// Whether nothing else has a claim on any of the memory.
    pub(crate) fn is_unique(&mut self) -> bool {
        match &mut self.content {
            Content::Array(memory) => memory.is_unique(),
            Content::Tuple(tuple) => Arc::get_mut(tuple)
                .is_some_and(|tuple| tuple.elements.iter_mut().all(Self::is_unique)),
            Content::Nothing | Content::Host(_) => true,
        }
    }

    /// Makes a unique value writable. Its pending reads and writes carry over.
    pub(crate) fn thaw(&mut self) {
        self.redefine(&|memory, defined| {
            memory.tracker().thaw(memory.len(), defined);
            Event::ready()
        });
    }

    /// Makes a writable value immutable.
    pub(crate) fn freeze(&mut self) {
        self.redefine(&|memory, _| {
            let writes = memory.tracker().freeze();
            writes.join()
        });
    }

    fn redefine(&mut self, array: &impl Fn(&Share, Event) -> Event) {
        match &mut self.content {
            Content::Array(memory) => self.defined = array(memory, self.defined.clone()),
            Content::Tuple(tuple) => {
                let tuple = Arc::get_mut(tuple).expect("a writable value is never shared");
                tuple.elements.iter_mut().for_each(|element| element.redefine(array));
                self.defined = tuple.defined();
            }
            Content::Nothing | Content::Host(_) => {}
        }
    }

    /// An event for every write so far to a writable value.
    pub(crate) fn written(&self) -> Event {
        let mut deps = Deps::default();
        deps.needs(&self.defined);
        self.walk(&mut |node| {
            if let Content::Array(memory) = &node.content {
                memory.tracker().writes(0..memory.len(), &mut deps);
            }
        });
        deps.join()
    }
}
