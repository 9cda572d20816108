//! Other crates' types, in modules that are named for their version.

pub mod libtest_mimic08;
