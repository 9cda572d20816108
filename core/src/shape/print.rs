//! Prints shapes and their parts as XLA does (S2).

use std::fmt::{self, Debug, Display, Formatter, Write};

use super::{ArrayShape, ElementType, Layout, MemorySpace, Shape, ShapeIndex, Tile, TupleShape};

const BRIEF_LENGTH: usize = 100;
const DEBUG_LENGTH: usize = 1000;

/// XLA marks every fifth element of a tuple with its position.
const INDEX_COMMENT_INTERVAL: usize = 5;

impl Shape {
    /// The start of the text, for errors and traces. It takes bounded time whatever the tree.
    pub(crate) fn brief(&self) -> String {
        cut(self, BRIEF_LENGTH)
    }
}

fn cut(value: &impl Display, length: usize) -> String {
    /// Fails once it is full, which ends the walk of the tree.
    struct Bounded(String, usize);

    impl Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            if self.0.len() + text.len() > self.1 {
                self.0.push_str("...");
                return Err(fmt::Error);
            }
            self.0.write_str(text)
        }
    }

    let mut bounded = Bounded(String::new(), length);
    let _ = write!(bounded, "{value}");
    bounded.0
}

fn list(f: &mut Formatter<'_>, items: impl IntoIterator<Item: Display>) -> fmt::Result {
    items.into_iter().enumerate().try_for_each(|(position, item)| {
        write!(f, "{}{item}", if position == 0 { "" } else { "," })
    })
}

impl Display for ElementType {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Display for MemorySpace {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.id(), f)
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('(')?;
        let sizes = self.sizes().iter();
        list(f, sizes.map(|size| if *size == Self::MERGE { &'*' as &dyn Display } else { size }))?;
        f.write_char(')')
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('{')?;
        list(f, self.minor_to_major())?;
        if self.has_attributes() {
            f.write_char(':')?;
        }
        if !self.tiles().is_empty() {
            f.write_char('T')?;
            self.tiles().iter().try_for_each(|tile| write!(f, "{tile}"))?;
        }
        if self.tail_padding() != 1 {
            write!(f, "L({})", self.tail_padding())?;
        }
        if let Some(bits) = self.element_bits() {
            write!(f, "E({bits})")?;
        }
        if self.memory_space() != MemorySpace::DEVICE {
            write!(f, "S({})", self.memory_space())?;
        }
        f.write_char('}')
    }
}

impl Display for ArrayShape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}[", self.element_type())?;
        list(f, self.dims())?;
        f.write_char(']')?;
        if self.rank() > 0 || !self.has_default_layout() {
            write!(f, "{}", self.layout())?;
        }
        Ok(())
    }
}

impl Display for TupleShape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('(')?;
        for (position, element) in self.elements().iter().enumerate() {
            if position > 0 {
                f.write_str(", ")?;
                if position % INDEX_COMMENT_INTERVAL == 0 {
                    write!(f, "/*index={position}*/")?;
                }
            }
            Display::fmt(element, f)?;
        }
        f.write_char(')')
    }
}

impl Display for Shape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(array) => Display::fmt(array, f),
            Self::Tuple(tuple) => Display::fmt(tuple, f),
            Self::Token => f.write_str("token[]"),
            Self::Opaque => f.write_str("opaque[]"),
        }
    }
}

impl Display for ShapeIndex {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('{')?;
        list(f, self.path())?;
        f.write_char('}')
    }
}

macro_rules! debug_as_bounded_text {
    ($($type:ty),*) => {$(
        impl Debug for $type {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                f.write_str(&cut(self, DEBUG_LENGTH))
            }
        }
    )*};
}

debug_as_bounded_text!(Tile, Layout, ArrayShape, TupleShape, Shape, ShapeIndex);
