//! Values in host memory, borrowed or owned.

mod array_mut;
mod array_ref;
mod compare;
mod element;
mod owned;
mod source;
mod view;
mod zeroed;

pub use array_mut::ArrayMut;
pub use array_ref::ArrayRef;
pub use element::Element;
pub(crate) use element::{check_element, is_normal, normalize};
pub use owned::Literal;
pub use source::LiteralRef;
pub(crate) use source::LiteralRefKind;
pub(crate) use zeroed::zeroed_vec;
