//! Python bindings for weir. `weir.core` re-exports what this module registers.

#![allow(unexpected_cfgs, reason = "PyO3 expands to a target name that this compiler lacks")]

mod args;
mod array;
mod composite;
mod devices;
mod distributed;
mod dtype;
mod error;
mod files;
mod interpreter;
mod memory;
mod ops;
mod profiling;
mod random_state;
mod transforms;
mod tree;
mod update;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _native(core: &Bound<'_, PyModule>) -> PyResult<()> {
    interpreter::register(core)?;
    dtype::register(core)?;
    devices::register(core)?;
    memory::register(core)?;
    profiling::register(core)?;
    transforms::register(core)?;
    update::register(core)?;
    files::register(core)?;
    distributed::register(core)?;
    ops::register(core)?;
    array::register(core)?;
    core.getattr("random")?.cast::<PyModule>()?.add("state", random_state::RandomState)?;
    publish(core)
}

/// Makes the submodules importable, and leaves them and private names out of `import *`.
fn publish(core: &Bound<'_, PyModule>) -> PyResult<()> {
    let modules = core.py().import("sys")?.getattr("modules")?;
    let mut exported = Vec::new();
    for name in core.index()?.extract::<Vec<String>>()? {
        let member = core.getattr(&name)?;
        if member.is_instance_of::<PyModule>() {
            modules.set_item(format!("weir._native.{name}"), member)?;
        } else if !name.starts_with('_') {
            exported.push(name);
        }
    }
    core.setattr("__all__", exported)
}

/// Adds `#[pyfunction]`s to a module.
macro_rules! add_functions {
    ($module:expr, $($function:path),+ $(,)?) => {
        $($module.add_function(pyo3::wrap_pyfunction!($function, $module)?)?;)+
    };
}
pub(crate) use add_functions;

#[global_allocator]
static HEAP: weir::internal::Heap = weir::internal::Heap::empty();
