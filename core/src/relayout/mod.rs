//! Copies between two layouts in host memory.
