//! JSON objects in which a repeated key cannot pass unnoticed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

/// An object whose values are still text. A key may be repeated only with the same text.
#[derive(Default)]
pub(super) struct Object<'a>(pub(super) BTreeMap<String, &'a RawValue>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            match self.0.entry(key) {
                Entry::Vacant(place) => _ = place.insert(value),
                Entry::Occupied(known) if known.get().get() == value.get() => {}
                Entry::Occupied(known) => {
                    let key = known.key();
                    return Err(A::Error::custom(format_args!(
                        "{key:?} has two different entries"
                    )));
                }
            }
        }
        Ok(self)
    }
}
