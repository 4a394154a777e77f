//! CPU kernels and raw memory for weir.

#![warn(clippy::disallowed_methods)]

mod attention;
mod available;
mod backend;
mod background;
mod block;
mod convolution;
mod elementwise;
mod epilogue;
mod fused;
mod indexing;
mod launch;
mod layout;
mod linalg;
mod math;
mod matmul;
mod number;
mod pool;
mod prefetch;
mod reduce;
mod scan;
mod search;
mod simd;
mod sort;
mod system;
mod work;

pub use backend::open;
pub use background::{Attendance, Background};
pub use pool::{set_thread_count, thread_count};
pub use simd::prefetch_bytes;
pub use system::trim_heap;
