//! Walks the leaves of any tree of tuples.

use std::slice::Iter;

/// The nodes for which `elements` gives nothing, depth first.
pub(crate) struct Leaves<'a, T, E> {
    level: Iter<'a, T>,
    /// What is left of the enclosing tuples, where anything is.
    outer: Vec<Iter<'a, T>>,
    elements: E,
}

impl<'a, T, E: Fn(&T) -> Option<&[T]>> Leaves<'a, T, E> {
    #[inline]
    pub(crate) fn new(root: &'a T, elements: E) -> Self {
        Self { level: std::slice::from_ref(root).iter(), outer: Vec::new(), elements }
    }
}

impl<'a, T, E: Fn(&T) -> Option<&[T]>> Iterator for Leaves<'a, T, E> {
    type Item = &'a T;

    #[inline]
    fn next(&mut self) -> Option<&'a T> {
        loop {
            let Some(node) = self.level.next() else {
                self.level = self.outer.pop()?;
                continue;
            };
            let Some(elements) = (self.elements)(node) else { return Some(node) };
            let rest = std::mem::replace(&mut self.level, elements.iter());
            self.outer.extend((rest.len() > 0).then_some(rest));
        }
    }
}
