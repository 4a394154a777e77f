//! CUDA kernels and raw memory for weir.
//!
//! `lower` turns each kernel into commands: launches of code that `source` names, or calls of a
//! library. `functions` compiles and caches that code, `program` queues the commands, and `graph`
//! replays those that repeat. NVIDIA's libraries are loaded at run time, so this builds anywhere.
//!
//! `library_dirs` are the `nvidia` folders that NVIDIA's pip packages install.

mod api;
mod arguments;
mod blas;
mod command;
mod compiler;
mod context;
mod cudnn;
mod custom;
mod device;
mod disk_cache;
mod fourier;
mod functions;
mod graph;
mod library;
mod lower;
mod nccl;
mod pages;
mod program;
mod queue;
mod realign;
mod source;
mod stopwatch;
#[cfg(test)]
mod tests;

use context::Gpu;
use library::{CUBLAS_LT, CUDNN, CUFFT, DRIVER_FILE, MAJOR_VERSIONS, NCCL, NVRTC};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use weir_ir::Result;
use weir_ir::backend::Backend;

/// Whether a driver, a device and the needed libraries are there. It creates no context.
pub fn probe(library_dirs: &[PathBuf]) -> Result<()> {
    let newest = Gpu::get()?.major_version();
    [NVRTC, CUBLAS_LT].iter().try_for_each(|library| library.find(library_dirs, newest).map(drop))
}

/// Opens this process's GPU. Its streams and pinned memory last as long as the process.
pub fn open(library_dirs: &[PathBuf]) -> Result<Box<dyn Backend>> {
    Ok(Box::new(device::Device::open(library_dirs)?))
}

/// Each library that the back end needs, and where it was found.
pub fn libraries(library_dirs: &[PathBuf]) -> Vec<(&'static str, Option<PathBuf>)> {
    let newest = Gpu::get().map_or(MAJOR_VERSIONS[0], Gpu::major_version);
    let found = [NVRTC, CUBLAS_LT, CUDNN, CUFFT, NCCL]
        .map(|part| (part.label, part.find(library_dirs, newest).ok()));
    [("driver", library::on_system_path(DRIVER_FILE, "cuInit"))].into_iter().chain(found).collect()
}

/// How many kernels this process has compiled or read from the disk cache.
pub fn compiled_kernel_count() -> usize {
    functions::LOADED_COUNT.load(Ordering::Relaxed)
}
