//! Reads the text form of shapes and their parts (S2).

use std::fmt::Display;
use std::str::FromStr;

use smallvec::SmallVec;

use super::{
    ArrayShape, ElementType, Layout, MAX_SIZE, MemorySpace, Shape, ShapeIndex, Tile, TupleShape,
    check_depth, check_nodes, check_rank, check_tile_levels,
};
use crate::{Error, Result};

/// Layout attributes that XLA has or had, and this library has not.
const UNSUPPORTED_ATTRIBUTES: &[(&str, &str)] = &[
    ("SC", "a split configuration"),
    ("M", "a prefix of dynamic shape metadata"),
    ("d", "a dynamic-size attribute"),
    ("D", "a sparse dimension level type"),
    ("#", "a sparse index type"),
    ("*", "a sparse pointer type"),
    ("P", "a physical shape"),
];

struct Parser<'a> {
    text: &'a str,
    /// Always at the start of a token, or at the end: each step skips the blanks after it.
    position: usize,
    /// Counted here as well as by each tuple, so that unfinished tuples are within the limit too.
    nodes: usize,
}

impl<'a> Parser<'a> {
    fn whole<T>(text: &'a str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut parser = Self { text, position: 0, nodes: 0 };
        parser.advance(0)?;
        let value = read(&mut parser)?;
        if parser.rest().is_empty() { Ok(value) } else { Err(parser.expected("the end")) }
    }

    fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    fn error(&self, reason: impl Display) -> Error {
        Error::Parse { position: self.position, reason: reason.to_string() }
    }

    fn expected(&self, what: impl Display) -> Error {
        let word = self.word();
        match self.rest().chars().next() {
            None => self.error(format_args!("expected {what}, but the text ends")),
            Some(other) if word.is_empty() => {
                self.error(format_args!("expected {what}, but found `{}`", other.escape_debug()))
            }
            Some(_) => self.error(format_args!("expected {what}, but found `{word:.32}`")),
        }
    }

    /// Steps over `length` bytes, and over the blanks and comments after them.
    fn advance(&mut self, length: usize) -> Result<()> {
        self.position += length;
        loop {
            let rest = self.rest().trim_ascii_start();
            self.position = self.text.len() - rest.len();
            if let Some(comment) = rest.strip_prefix("/*") {
                let end =
                    comment.find("*/").ok_or_else(|| self.error("the comment has no `*/`"))?;
                self.position += end + 4;
            } else if rest.starts_with("//") {
                self.position += rest.find(['\n', '\r']).unwrap_or(rest.len());
            } else {
                return Ok(());
            }
        }
    }

    fn leading(&self, belongs: impl Fn(&u8) -> bool) -> &'a str {
        &self.rest()[..self.rest().bytes().take_while(belongs).count()]
    }

    fn word(&self) -> &'a str {
        self.leading(u8::is_ascii_alphanumeric)
    }

    fn at(&self, token: &str) -> bool {
        self.rest().starts_with(token)
    }

    fn eat(&mut self, token: &str) -> Result<bool> {
        if self.at(token) { self.advance(token.len()).map(|()| true) } else { Ok(false) }
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token)? { Ok(()) } else { Err(self.expected(format_args!("`{token}`"))) }
    }

    fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let digits = self.leading(u8::is_ascii_digit);
        if digits.is_empty() {
            return Err(self.expected("a number that is not negative"));
        }
        let number = digits.parse().ok().filter(|&number: &u64| number <= MAX_SIZE);
        let number = number.and_then(|number| T::try_from(number).ok());
        let number = number.ok_or_else(|| self.error("the number is too large"))?;
        self.advance(digits.len())?;
        Ok(number)
    }

    /// Reads items with commas between them, up to but without one of the characters of `ends`.
    fn list<T>(
        &mut self,
        ends: &[char],
        check_length: fn(usize) -> Result<()>,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<SmallVec<[T; 4]>> {
        let mut items = SmallVec::new();
        while !self.rest().starts_with(ends) {
            if !items.is_empty() && !self.eat(",")? {
                return Err(self.expected(format_args!("`,` or `{}`", ends[0])));
            }
            items.push(item(self)?);
            check_length(items.len())?;
        }
        Ok(items)
    }

    fn shape(&mut self, depth: usize) -> Result<Shape> {
        self.nodes += 1;
        check_nodes(self.nodes)?;
        if self.eat("(")? {
            check_depth(depth + 1)?;
            let elements = self.list(&[')'], check_nodes, |parser| parser.shape(depth + 1))?;
            self.expect(")")?;
            return Shape::tuple(elements);
        }
        let word = self.word();
        let shape = match word {
            "token" => Shape::Token,
            "opaque" => Shape::Opaque,
            "b" if self.at("b(") => return Err(unsupported("a buffer shape", "b(...)")),
            _ => return self.array().map(Shape::Array),
        };
        self.advance(word.len())?;
        self.expect("[")?;
        self.expect("]")?;
        Ok(shape)
    }

    fn element_type(&mut self) -> Result<ElementType> {
        let word = self.word();
        let found = ElementType::ALL.iter().find(|element| element.name() == word);
        let found = found.ok_or_else(|| match ours_for(word) {
            Some(ours) => self.expected(format_args!("an element type such as `{ours}`")),
            None => self.expected("an element type such as `f32` or `s8`"),
        })?;
        self.advance(word.len())?;
        Ok(*found)
    }

    fn array(&mut self) -> Result<ArrayShape> {
        let element_type = self.element_type()?;
        self.expect("[")?;
        let dims = self.list(&[']'], check_rank, Self::dimension)?;
        self.expect("]")?;
        let shape = ArrayShape::new(element_type, dims)?;
        if !self.eat("{")? {
            return Ok(shape);
        }
        if self.at("}") {
            return Err(self.error("the layout is empty; leave out the braces"));
        }
        shape.with_layout(self.layout_after_brace()?)
    }

    fn dimension(&mut self) -> Result<u64> {
        if self.at("<=") {
            Err(unsupported("a bounded dynamic dimension", "<="))
        } else if self.at("?") {
            Err(unsupported("an unbounded dynamic dimension", "?"))
        } else {
            self.number()
        }
    }

    fn layout(&mut self) -> Result<Layout> {
        self.expect("{")?;
        self.layout_after_brace()
    }

    fn layout_after_brace(&mut self) -> Result<Layout> {
        let mut layout = Layout::new(self.list(&['}', ':'], check_rank, Self::number)?)?;
        if self.eat(":")? {
            layout = self.attributes(layout)?;
        }
        self.expect("}")?;
        Ok(layout)
    }

    fn attributes(&mut self, mut layout: Layout) -> Result<Layout> {
        if self.word() == "T" {
            self.advance(1)?;
            while layout.tiles().is_empty() || self.at("(") {
                layout = layout.with_tile(self.tile()?);
                check_tile_levels(layout.tiles().len())?;
            }
        }
        if let Some(elements) = self.attribute("L")? {
            layout = layout.with_tail_padding(elements);
        }
        if let Some(bits) = self.attribute("E")? {
            layout = layout.with_element_bits(bits);
        }
        if let Some(id) = self.attribute("S")? {
            layout = layout.with_memory_space(MemorySpace::new(id));
        }
        if self.at("}") {
            return Ok(layout);
        }
        let word = self.word();
        let named = |name: &str| word == name || (word.is_empty() && self.at(name));
        Err(match UNSUPPORTED_ATTRIBUTES.iter().find(|(name, _)| named(name)) {
            Some((name, what)) => unsupported(what, name),
            None => self.expected("`}`, or the attributes T, L, E and S in that order"),
        })
    }

    fn attribute<T: TryFrom<u64>>(&mut self, name: &str) -> Result<Option<T>> {
        if self.word() != name {
            return Ok(None);
        }
        self.advance(name.len())?;
        self.expect("(")?;
        let value = self.number()?;
        self.expect(")")?;
        Ok(Some(value))
    }

    fn tile(&mut self) -> Result<Tile> {
        self.expect("(")?;
        let sizes = self.list(&[')'], check_rank, |parser| {
            if parser.eat("*")? { Ok(Tile::MERGE) } else { parser.number() }
        })?;
        self.expect(")")?;
        Tile::new(sizes)
    }

    fn index(&mut self) -> Result<ShapeIndex> {
        self.expect("{")?;
        let path = self.list(&['}'], check_depth, Self::number)?;
        self.expect("}")?;
        Ok(ShapeIndex::new(path))
    }
}

fn unsupported(what: &str, text: &str) -> Error {
    Error::unsupported(format_args!("{what} (`{text}`) is not supported in a shape"))
}

macro_rules! from_str {
    ($($type:ty: $read:expr,)*) => {$(
        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Parser::whole(text, $read)
            }
        }
    )*};
}

from_str! {
    ElementType: Parser::element_type,
    MemorySpace: |parser| parser.number().map(MemorySpace::new),
    Tile: Parser::tile,
    Layout: Parser::layout,
    ShapeIndex: Parser::index,
    Shape: |parser| parser.shape(0),
    ArrayShape: |parser| parser.shape(0)?.try_into(),
    TupleShape: |parser| match parser.shape(0)? {
        Shape::Tuple(tuple) => Ok(tuple),
        other => Err(Error::mismatch("a tuple", other.brief())),
    },
}

/// The element type that Rust or NumPy calls `name`.
fn ours_for(name: &str) -> Option<ElementType> {
    if name == "bool" {
        return Some(ElementType::Pred);
    }
    let prefixes = [
        ("int", "s"),
        ("i", "s"),
        ("uint", "u"),
        ("float", "f"),
        ("bfloat", "bf"),
        ("complex", "c"),
    ];
    prefixes.into_iter().find_map(|(theirs, ours)| {
        let bits = name.strip_prefix(theirs)?;
        ElementType::ALL.iter().copied().find(|own| own.name().strip_prefix(ours) == Some(bits))
    })
}
