//! WGSL kernels and raw memory for weir, on Vulkan and Metal.
//!
//! `lower` turns each kernel into dispatches of shaders, whose text `source` writes. `pipelines`
//! compiles and caches those, for Vulkan by way of `spirv`. `program` encodes the dispatches, and `queue`
//! submits them. `blocks` gives buffers the flat addresses that the runtime expects, and `mirror` copies
//! small results to the host. A *quad* is four neighbouring elements, which move as one vector, and an
//! *octet* is eight.

mod abilities;
mod adapter;
mod blocks;
mod context;
mod device;
mod lower;
mod mirror;
mod ops;
mod pipelines;
mod program;
mod queue;
mod shader;
mod source;
mod spirv;
#[cfg(test)]
mod tests;

pub use adapter::Adapter;
