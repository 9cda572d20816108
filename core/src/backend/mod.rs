//! The trait for hardware.
