//! The window, allocator, queues and caches of weir.
//!
//! A [`Value`] is a handle on a node of the execution graph. The [`window`] decides when pending
//! nodes run, [`evaluate`] cuts them into runs, and each run becomes a [`launch`] of a cached plan.

mod allocator;
pub mod bounds;
mod device;
mod dot;
mod engine;
mod evaluate;
mod exchange;
mod holders;
mod launch;
mod memory;
mod node;
mod plan_cache;
pub mod profile;
mod queue;
mod run;
pub mod sites;
mod storage;
mod structure;
pub mod testing;
mod transfer;
mod value;
pub mod window;

pub use device::{
    Device, add_library_dirs, backend, device_info, gpu_is_cuda, gpu_libraries, has_usable_gpu,
    probe,
};
pub use dot::to_dot;
pub use engine::{HostHooks, set_host_hooks, shut_down};
pub use evaluate::{async_eval, eval, synchronize};
pub use exchange::{Export, HostView};
pub use holders::{Hold, Holder, memory_holders};
pub use memory::{
    MemoryStats, clear_cache, memory_stats, reset_peak_memory, set_cache_limit, set_memory_cap,
    set_memory_limit,
};
pub use node::HostOp;
pub use transfer::wait_until;
pub use value::{Value, Watch};
pub use weir_cpu::{set_thread_count, thread_count};
