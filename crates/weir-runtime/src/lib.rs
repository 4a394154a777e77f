//! The execution graph, window, allocator, queues and caches of weir.
//!
//! ```text
//! record -> window -> plan -> allocate -> launch -> retire
//! ```
//!
//! Each module uses only those below it in this table.
//!
//! | Module | Job |
//! | --- | --- |
//! | `interop` | Memory that is shared with the host, other libraries and other processes |
//! | `record` | Adds nodes to the graph |
//! | `engine` | Takes pending nodes through the stages, under one lock |
//! | `window` | The pending nodes, and when they are due |
//! | `graph` | Nodes, and the handles on them |
//! | `launch` | Allocates, binds, queues and retires one run of a plan |
//! | `plan_cache` | Plans and their compiled kernels, by the structure of a graph |
//! | `profile` | Where time and memory go |
//! | `memory` | The caching allocator, and the storage that arrays are views of |
//! | `device` | Finds and opens the back ends |
//! | `config` | Bounds and switches |

mod config;
mod device;
mod engine;
mod graph;
mod interop;
mod launch;
mod memory;
mod plan_cache;
pub mod profile;
mod record;
mod window;

pub use config::{bounds, testing};
pub use device::{
    Device, add_library_dirs, backend, device_info, gpu_is_cuda, gpu_libraries, has_usable_gpu,
    probe,
};
pub use engine::{
    HostHooks, Stretch, async_eval, check_signals, clear_cache, eval, memory_stats,
    reset_peak_memory, set_cache_limit, set_host_hooks, set_memory_cap, set_memory_limit,
    shut_down, start_profile, stop_profile, synchronize,
};
pub use graph::{Loader, Value, Variable, memory_holders, to_dot};
pub use interop::{Export, HostView, Layouts, Member, wait_until};
pub use memory::MemoryStats;
pub use memory::heap::Heap;
pub use profile::{Hold, Holder, sites};
pub use record::{Composite, Subgraph};
pub use weir_cpu::{set_thread_count, thread_count};
