//! The scheduler for fused GPU kernels, which the CUDA and wgpu back ends share.
//!
//! | Module | Job |
//! | --- | --- |
//! | `schedule` | Splits a [`weir_ir::kernel::Fused`] into [`FusedLaunch`]es, and picks each one's loops |
//! | `threads` | Chooses how many threads and blocks share a reduction |
//! | `nest` | The result: a [`LoopNest`], and the sizes and [`Grid`] that it is launched with |
//! | `render` | Prints a loop nest, through a language's [`Renderer`] |
//! | [`compiling`] | Shares a plan's new kernels among the host's threads |
//!
//! The words are CUDA's: a block is WGSL's workgroup.

pub mod compiling;
mod nest;
mod render;
mod schedule;
#[cfg(test)]
mod tests;
mod threads;

pub use nest::{FusedLaunch, Grid, LoopNest, Size, Traversal};
pub use render::{Binding, KernelParam, Renderer, VectorAccess, render};
pub use schedule::{Launcher, copy_kernel, normalize, schedule};
pub use threads::Limits;
