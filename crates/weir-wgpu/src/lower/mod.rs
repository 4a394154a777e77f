//! Turns each kernel into dispatches. Nothing here touches a device.

mod attention;
mod convolution;
mod depthwise;
mod fused;
mod gather_matmul;
mod gemm;
mod indexing;
mod matmul;
mod matrices;
mod merge;
mod phases;
mod rows;

use crate::abilities::Abilities;
use crate::shader::{Parameter, Region, Shader};
use crate::source::THREADS;
use weir_ir::kernel::{Access, Arg, Kernel, Op};
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{DType, Error, Result, ScatterOp, Shape, Strides};

/// Every binding starts at a multiple of this, which no adapter's alignment exceeds.
pub const ALIGNMENT: usize = 256;
/// The most bytes of parameters in a dispatch.
pub const PARAMETER_BYTES: usize = 16 << 10;
/// A kernel that takes more dispatches than this is too large for any device.
const MOST_PIECES: usize = 4096;
/// Beside a dispatch with more workgroups than this, a barrier costs little.
const MOST_MERGED_GROUPS: usize = 2048;
/// Arguments from here on are not in the launch's table, but [`Derived`].
pub const FIRST_DERIVED: Arg = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub enum Derived {
    Constant(u64),
    /// The address of this byte of the workspace.
    Workspace(usize),
    /// The address in an argument, plus bytes.
    Moved(Arg, isize),
}

pub struct Dispatch {
    pub shader: Shader,
    workgroups: usize,
    pub grid: [u32; 2],
}

/// The dispatches so far, and what they need.
pub struct Lowering {
    abilities: Abilities,
    pub dispatches: Vec<Dispatch>,
    pub derived: Vec<Derived>,
    pub workspace_bytes: usize,
    /// How much of the workspace the current kernel has taken.
    taken: usize,
    /// How many dispatches the current kernel has.
    pieces: usize,
}

impl Lowering {
    pub fn new(abilities: Abilities) -> Lowering {
        let (dispatches, derived) = Default::default();
        Lowering { abilities, dispatches, derived, workspace_bytes: 0, taken: 0, pieces: 0 }
    }

    /// Lowers kernels that may run side by side, and merges what it can.
    pub fn concurrent_kernels(&mut self, kernels: impl Iterator<Item = Kernel>) -> Result<()> {
        let mut first = self.dispatches.len();
        for kernel in kernels {
            let start = self.dispatches.len();
            self.kernel(kernel)?;
            // A kernel's own dispatches follow one another, and all kernels share the workspace.
            let own = &self.dispatches[start..];
            if self.taken > 0 || !matches!(own, [only] if only.workgroups <= MOST_MERGED_GROUPS) {
                let own = self.dispatches.split_off(start);
                self.merge_from(first)?;
                self.dispatches.extend(own);
                first = self.dispatches.len();
            }
        }
        self.merge_from(first)
    }

    fn kernel(&mut self, kernel: Kernel) -> Result<()> {
        check_dtypes(&kernel)?;
        self.start_kernel();
        match kernel {
            Kernel::Fused(fused) => self.fused(fused),
            Kernel::MatMul(matmul) => self.matmul(&matmul),
            Kernel::GatherMatMul(product) => self.gather_matmul(&product),
            Kernel::Convolve(convolve) => self.convolve(&convolve),
            Kernel::Gather(gather) => self.gather(&gather),
            Kernel::Scatter(scatter) => self.scatter(&scatter),
            Kernel::Attention(attention) => self.attention(&attention),
            Kernel::Scan(scan) => self.scan(&scan),
            Kernel::Sort(sort) => self.sort(&sort),
            Kernel::Search(search) => self.search(&search),
            Kernel::Custom(_) | Kernel::Linalg(_) | Kernel::WithEpilogue(_) => {
                Err(weir_ir::backend::needs_gpu())
            }
        }
    }

    fn start_kernel(&mut self) {
        (self.taken, self.pieces) = (0, 0);
    }

    fn derive(&mut self, arg: Derived) -> Arg {
        self.derived.push(arg);
        FIRST_DERIVED + self.derived.len() as Arg - 1
    }

    /// Memory that lasts until the current kernel ends.
    fn temporary(&mut self, bytes: usize) -> Arg {
        let arg = self.derive(Derived::Workspace(self.taken));
        self.taken += bytes.next_multiple_of(ALIGNMENT);
        self.workspace_bytes = self.workspace_bytes.max(self.taken);
        arg
    }

    fn workspace_offset(&self, arg: Arg) -> Option<isize> {
        match *self.derived.get(arg.checked_sub(FIRST_DERIVED)? as usize)? {
            Derived::Constant(_) => None,
            Derived::Workspace(offset) => Some(offset as isize),
            Derived::Moved(arg, bytes) => Some(self.workspace_offset(arg)? + bytes),
        }
    }

    fn advance(&mut self, access: &mut Access, elements: isize) {
        let bytes = elements * access.dtype.size() as isize;
        access.address = self.derive(Derived::Moved(access.address, bytes));
    }

    /// Room in the workspace for the distinct elements of an access, and the shape of those.
    fn stand_in(&mut self, access: &Access, dims: &[usize]) -> (Access, Shape) {
        let steps = || dims.iter().zip(&access.strides);
        let shape: Shape =
            steps().map(|(&length, &step)| if step == 0 { 1 } else { length }).collect();
        let mut strides: Strides = contiguous_strides(&shape);
        strides
            .iter_mut()
            .zip(&shape)
            .for_each(|(stride, &length)| *stride *= isize::from(length > 1));
        let address = self.temporary(element_count(&shape) * access.dtype.size());
        (Access { address, dtype: access.dtype, strides }, shape)
    }

    /// Moves an operand to the workspace, all of which can share one binding.
    fn spill(&mut self, access: &mut Access, dims: &[usize]) -> Result<()> {
        let (copy, shape) = self.stand_in(access, dims);
        self.copy(&shape, std::mem::replace(access, copy.clone()), copy)
    }

    fn fits(&self, region: &Region) -> bool {
        region.bytes() + 2 * ALIGNMENT <= self.abilities.binding_bytes
    }

    /// Dispatches one thread for each of `p.units`.
    fn dispatch_units(&mut self, op: &str, mut shader: Shader, units: usize) -> Result<()> {
        shader.number("units", units);
        self.dispatch(op, shader, units.div_ceil(THREADS))
    }

    fn dispatch(&mut self, op: &str, mut shader: Shader, workgroups: usize) -> Result<()> {
        let Abilities { bindings, binding_bytes, grid_width, approximates, .. } = self.abilities;
        self.pieces += 1;
        if self.pieces > MOST_PIECES {
            return Err(Error::OutOfMemory(format!(
                "Out of GPU memory: [{op}] does not fit in {MOST_PIECES} bindings of {binding_bytes} bytes."
            )));
        }
        let height = workgroups.div_ceil(grid_width);
        let width = workgroups.div_ceil(height);
        shader.drop_unread_parameters();
        shader.numbers([("workgroups", workgroups), ("grid_width", width)]);
        shader.constant("REFINES", approximates);

        let mut largest = shader.regions.iter().map(Region::bytes).max().unwrap_or(0);
        if shader.regions.len() > bindings {
            self.share_workspace_binding(&mut shader);
            largest = largest.max(self.taken);
        }
        let refuse = |what: String| {
            Err(Error::Unsupported(format!("[{op}] {what} Use smaller arrays, or mx.cpu.")))
        };
        if largest + 2 * ALIGNMENT > binding_bytes {
            return refuse(format!(
                "An operand spans {largest} bytes, and this GPU's max_storage_buffer_binding_size is {binding_bytes}."
            ));
        }
        let is_too_large = |parameter: &Parameter| matches!(*parameter, Parameter::Number(number) if i32::try_from(number).is_err());
        if height > grid_width || shader.parameters.iter().any(is_too_large) {
            return refuse("This GPU counts the elements of one step in 31 bits.".into());
        }
        let parameter_bytes = 4 * (shader.parameters.len() + shader.regions.len());
        shader.source.has_immediates = parameter_bytes <= self.abilities.immediate_bytes;
        if parameter_bytes > PARAMETER_BYTES {
            return refuse(format!(
                "Its sizes and strides take more than {PARAMETER_BYTES} bytes."
            ));
        }
        self.dispatches.push(Dispatch { shader, workgroups, grid: [width as u32, height as u32] });
        Ok(())
    }

    fn share_workspace_binding(&self, shader: &mut Shader) {
        let mut last = 0;
        for (view, region) in shader.source.views.iter_mut().zip(&shader.regions) {
            let is_shared = self.workspace_offset(region.address).is_some();
            last += usize::from(!is_shared);
            (view.binding, view.is_aligned) = if is_shared { (0, false) } else { (last, true) };
        }
    }
}

/// float64 can be moved and converted, and no more.
fn check_dtypes(kernel: &Kernel) -> Result<()> {
    let computes_in_float64 = match kernel {
        Kernel::Fused(fused) => fused.values.iter().any(|value| match value.op {
            Op::Unary(_, a) | Op::Binary(_, a, _) | Op::Reduce(_, a) => {
                fused.values[a as usize].dtype == DType::F64
            }
            _ => false,
        }),
        Kernel::MatMul(matmul) => matmul.a.dtype == DType::F64,
        Kernel::Convolve(convolve) => convolve.dtype == DType::F64,
        Kernel::Scatter(it) => it.updates.dtype == DType::F64 && it.op != ScatterOp::Assign,
        Kernel::Scan(scan) => scan.dtype == DType::F64,
        Kernel::Sort(sort) => sort.dtype == DType::F64,
        Kernel::Search(search) => search.dtype == DType::F64,
        _ => false,
    };
    if computes_in_float64 {
        return Err(Error::Unsupported(
            "[gpu] This GPU has no float64 arithmetic. Compute on the CPU with stream=mx.cpu, or \
             convert with astype(mx.float32)."
                .into(),
        ));
    }
    Ok(())
}
