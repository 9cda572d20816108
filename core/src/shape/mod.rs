//! Element types, shapes, layouts and their text form.
