//! Meets other CUDA code, with one module for each version of the crate whose types it uses.

pub mod cudarc019;
