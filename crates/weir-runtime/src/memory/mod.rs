//! Device memory: the caching allocator, and the storage that arrays are views of.

mod allocator;
mod headroom;
pub mod heap;
mod stats;
mod storage;

pub(crate) use allocator::{Allocator, AllocatorState, Block, readable, readable_at_least};
pub use stats::MemoryStats;
pub(crate) use stats::byte_counts;
pub(crate) use storage::{Storage, UserRef, pending_bytes};
