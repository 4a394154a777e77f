//! Turns each kernel into commands. Nothing here touches a device.
//!
//! A new kind of kernel is a module with a method on [`Lowering`]. It launches a template from a
//! [`File`], lowers simpler kernels through the workspace, or makes a [`LibraryCall`].

pub mod arguments;
mod attention;
mod convolution;
mod custom;
mod epilogue;
mod factors;
mod fused;
mod indexing;
mod linalg;
mod matmul;
mod scan;
mod sort;
pub mod tensor_map;
mod wgmma;

pub use custom::KernelNode;
pub use epilogue::takes_epilogue;
pub use factors::{Routine, SolverBatch};
pub use linalg::FftBatch;
pub use matmul::{Choice, Gemm, MatrixLayout, WIDENING_ROWS};
pub use weir_gpu::Grid;

use crate::driver::abilities::Abilities;
use crate::driver::context::Stream;
use crate::kernels::{Body, File, Source};
use crate::lower::arguments::{Arguments, WORKSPACE_ALIGNMENT, constant_arg, workspace_arg};
use std::sync::Arc;
use weir_ir::convolution::Convolution;
use weir_ir::custom::Call;
use weir_ir::kernel::{Arg, Kernel};
use weir_ir::{DType, Error, Result};

/// The bounds on the threads in a block. Narrow teams are stacked up to the lower one.
const MIN_BLOCK: usize = 128;
const MAX_BLOCK: usize = 1024;

/// One entry in the queue.
pub struct Command<F> {
    pub action: Action<F>,
    pub arguments: Arguments,
}

impl<F> Command<F> {
    /// The grid, if this is one of weir's kernels.
    pub fn grid(&self) -> Option<Grid> {
        if let Action::Launch(_, grid) = self.action { Some(grid) } else { None }
    }
}

/// `F` is a [`Source`] at first, and then its compiled function.
pub enum Action<F> {
    Launch(F, Grid),
    Library(Arc<dyn LibraryCall>),
}

/// The size of an array that a library takes, and the alignment that its algorithm counts on.
#[derive(Clone, Copy)]
pub struct AlignedArray {
    pub bytes: usize,
    pub alignment: usize,
}

/// Work that one of NVIDIA's libraries queues.
pub trait LibraryCall: Send + Sync {
    fn workspace_bytes(&self) -> usize;

    /// What it needs of the arrays that are its first arguments. The last of those is its result.
    fn arrays(&self) -> &[AlignedArray] {
        &[]
    }

    /// Whether a CUDA graph may record it.
    fn can_capture(&self) -> bool {
        true
    }

    /// The launch, if the call is one kernel that a CUDA graph can give new arguments.
    fn kernel_node<'a>(&'a self, _arguments: &'a [u64]) -> Option<KernelNode<'a>> {
        None
    }

    /// # Safety
    /// The context is current, and the addresses among `arguments` are mapped, and aligned as
    /// [`LibraryCall::arrays`] says.
    unsafe fn enqueue(&self, arguments: &[u64], stream: Stream) -> Result<()>;
}

/// What lowering asks of NVIDIA's libraries.
pub trait Libraries {
    /// A call whose arguments are `a`, `b`, the addend, the result and a workspace, if the library
    /// can compute this GEMM.
    fn gemm(&self, gemm: &Gemm) -> Result<Option<Arc<dyn LibraryCall>>>;

    /// A call whose arguments are the two operands, the result and a workspace, if the library can
    /// compute this convolution, whose padding is the same on both sides.
    fn convolution(&self, _: &Convolution, _: DType) -> Result<Option<Arc<dyn LibraryCall>>> {
        Ok(None)
    }

    /// A call whose arguments are the signals or spectra, the result and a workspace.
    fn fft(&self, _: FftBatch) -> Result<Arc<dyn LibraryCall>> {
        Err(weir_ir::backend::needs_gpu())
    }

    /// A call whose arguments are a workspace, an `i32` of status for each matrix, the matrices, and
    /// what its routine lists.
    fn solver(&self, _: SolverBatch) -> Result<Arc<dyn LibraryCall>> {
        Err(weir_ir::backend::needs_gpu())
    }

    /// A call whose arguments are the inputs and the outputs of a user's kernel.
    fn custom(&self, _: &Arc<Call>) -> Result<Arc<dyn LibraryCall>> {
        Err(weir_ir::backend::needs_gpu())
    }
}

/// The commands so far, and the workspace that they need.
pub struct Lowering<'a> {
    abilities: Abilities,
    libraries: &'a dyn Libraries,
    pub commands: Vec<Command<Source>>,
    pub workspace_bytes: usize,
    /// How much of the workspace the current kernel has taken.
    pub taken: usize,
    /// Numbers that the current kernel passes as if they were in the table.
    constants: Vec<u64>,
    siblings: Option<matmul::Siblings>,
    /// Whether the last large kernel went from the end of its arrays to their start.
    went_backwards: bool,
}

impl<'a> Lowering<'a> {
    pub fn new(abilities: Abilities, libraries: &'a dyn Libraries) -> Self {
        let (commands, constants, siblings) = Default::default();
        Lowering {
            abilities,
            libraries,
            commands,
            workspace_bytes: 0,
            taken: 0,
            constants,
            siblings,
            went_backwards: false,
        }
    }

    pub fn kernel(&mut self, kernel: Kernel) -> Result<()> {
        self.siblings = None;
        self.concurrent_kernel(kernel)
    }

    /// For a kernel that may run beside the one before it. It may join that one's commands, and have
    /// none of its own.
    pub fn concurrent_kernel(&mut self, kernel: Kernel) -> Result<()> {
        self.taken = 0;
        self.constants.clear();
        self.went_backwards &= matches!(kernel, Kernel::Fused(_));
        match kernel {
            Kernel::Fused(fused) => self.fused(fused),
            Kernel::MatMul(matmul) => self.matmul(matmul)?,
            Kernel::GatherMatMul(gemm) => self.gather_matmul(&gemm)?,
            Kernel::Convolve(convolve) => self.convolve(&convolve)?,
            Kernel::WithEpilogue(kernel) => self.with_epilogue(*kernel)?,
            Kernel::Gather(gather) => self.gather(&gather),
            Kernel::Scatter(scatter) => self.scatter(&scatter)?,
            Kernel::Attention(attention) => self.attention(&attention),
            Kernel::Custom(custom) => self.custom(&custom)?,
            Kernel::Scan(scan) => self.scan(&scan),
            Kernel::Sort(sort) => self.sort(&sort, 8 * sort.dtype.size())?,
            Kernel::Search(search) => self.search(&search),
            Kernel::Linalg(batch) => self.linalg(&batch)?,
        }
        Ok(())
    }

    /// The source of each launch.
    pub fn sources(&self) -> Vec<&Source> {
        let sources = self.commands.iter().filter_map(|command| match &command.action {
            Action::Launch(source, _) => Some(source),
            Action::Library(_) => None,
        });
        sources.collect()
    }

    /// Memory that lasts until the current kernel ends.
    fn temporary(&mut self, bytes: usize) -> Arg {
        let arg = workspace_arg(self.taken);
        self.taken += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        self.workspace_bytes = self.workspace_bytes.max(self.taken);
        arg
    }

    fn constant(&mut self, bits: u64) -> Arg {
        self.constants.push(bits);
        constant_arg(self.constants.len() - 1)
    }

    fn launch(&mut self, body: Body, grid: Grid, arguments: Arguments) {
        self.launch_with_shared_memory(body, grid, 0, arguments);
    }

    /// Each block has an `extern __shared__` array of this many bytes.
    fn launch_with_shared_memory(
        &mut self,
        body: Body,
        grid: Grid,
        bytes: usize,
        mut arguments: Arguments,
    ) {
        arguments.fix_constants(&self.constants);
        let threads = match body.without_epilogue() {
            Body::Persistent { .. } => grid.threads[0] as u32,
            _ => launch_bound(grid),
        };
        let alignment = arguments.pad();
        let args = arguments.values().len();
        let source = Source { body, args, alignment, threads, shared_bytes: bytes as u32 };
        self.commands.push(Command { action: Action::Launch(source, grid), arguments });
    }

    fn template(&mut self, file: File, instance: String, grid: Grid, arguments: Arguments) {
        self.launch(Body::Template(file, instance), grid, arguments);
    }
}

/// The `__launch_bounds__` to compile for. There are only two, so that few sizes need new code.
fn launch_bound(Grid { threads: [x, y], .. }: Grid) -> u32 {
    (if x * y <= Grid::BLOCK { Grid::BLOCK } else { MAX_BLOCK }) as u32
}

/// Sorts hold positions as 32-bit numbers.
fn check_positions(op: &str, length: usize) -> Result<()> {
    if u32::try_from(length).is_err() {
        return Err(Error::Unsupported(format!(
            "[{op}] The GPU takes fewer than 2^32 elements along the axis, but got {length}."
        )));
    }
    Ok(())
}
