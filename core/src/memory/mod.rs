//! Memory: pools, staging, who last used which bytes, and shapes with memory behind them.

mod allocation;
mod arena;
#[cfg(all(test, tensorferry_loom))]
mod models;
mod pool;
mod shaped;
mod slab;
mod staging;
mod tracker;

pub(crate) use allocation::{Allocation, Request, Share};
pub use pool::PoolStats;
pub(crate) use pool::{Block, Pool};
pub(crate) use shaped::{Content, ShapedBuffer, Tuple};
pub(crate) use slab::{Slab, Supplier};
pub(crate) use staging::{Chunk, Staging};
