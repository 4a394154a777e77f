//! Queues one command.

use crate::driver::context::{Current, Stream};
use crate::exec::{realign, tensor_map};
use crate::jit::functions::Function;
use crate::lower::arguments::Table;
use crate::lower::{self, Action, Grid};
use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue,
    CUlaunchConfig,
};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use weir_ir::Result;

pub type Command = lower::Command<Arc<Function>>;

/// A launch as a node of a graph. `arguments` points at the address of the kernel's one argument.
pub fn node(
    function: &Function,
    grid: Grid,
    arguments: *mut *mut c_void,
) -> CUDA_KERNEL_NODE_PARAMS {
    CUDA_KERNEL_NODE_PARAMS {
        func: function.handle.0,
        gridDimX: grid.blocks[0].try_into().unwrap_or(u32::MAX),
        gridDimY: grid.blocks[1] as u32,
        gridDimZ: 1,
        blockDimX: grid.threads[0] as u32,
        blockDimY: grid.threads[1] as u32,
        blockDimZ: 1,
        sharedMemBytes: function.shared_bytes,
        kernelParams: arguments,
        extra: null_mut(),
        kern: null_mut(),
        ctx: null_mut(),
    }
}

impl Command {
    /// The address of the kernel's one argument, which the driver only reads.
    pub fn argument_address(&self) -> *mut c_void {
        self.arguments.values().as_ptr().cast_mut().cast()
    }

    /// Takes a launch's arguments. Returns whether any differs from the last launch's.
    pub fn bind(&mut self, driver: &Current, table: Table) -> Result<bool> {
        Ok(self.arguments.bind(table) | tensor_map::bind(driver, &mut self.arguments, table)?)
    }

    /// Whether it runs on aligned copies of some arrays, as it is bound.
    pub fn makes_copies(&self) -> bool {
        match &self.action {
            Action::Launch(..) => self.arguments.maps().iter().any(|bound| bound.is_copied()),
            Action::Library(call) => !realign::is_aligned(&**call, self.arguments.values()),
        }
    }

    /// # Safety
    /// The arguments are bound, to addresses that are mapped.
    pub unsafe fn enqueue(&self, driver: &Current, stream: Stream) -> Result<()> {
        let (function, grid) = match &self.action {
            Action::Launch(function, grid) => (function, *grid),
            Action::Library(call) => {
                // SAFETY: the context is current, and the addresses are mapped.
                return unsafe {
                    realign::enqueue(driver, &**call, self.arguments.values(), stream)
                };
            }
        };
        let mut address = self.argument_address();
        let launch = node(function, grid, &mut address);
        let mut dependent_launch = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = CUlaunchConfig {
            gridDimX: launch.gridDimX,
            gridDimY: launch.gridDimY,
            gridDimZ: launch.gridDimZ,
            blockDimX: launch.blockDimX,
            blockDimY: launch.blockDimY,
            blockDimZ: launch.blockDimZ,
            sharedMemBytes: launch.sharedMemBytes,
            hStream: stream.0,
            attrs: &mut dependent_launch,
            numAttrs: function.context.gpu.has_dependent_launch().into(),
        };
        // SAFETY: the function was compiled for these arguments, which the driver copies. It waits
        // for the kernel before it by itself; see `dependent_launch.cuh`.
        unsafe {
            tensor_map::with_copies(driver, self.arguments.maps(), stream, || {
                Ok(driver.cuLaunchKernelEx(
                    &config,
                    launch.func,
                    launch.kernelParams,
                    launch.extra,
                )?)
            })
        }
    }
}
