//! What a back end is asked to run.
//!
//! A kernel names no memory. Its addresses and scalars are *kernel arguments*: indices into a table
//! that each launch supplies. An address is aligned to its element and, in general, no further. No
//! kernel is empty: every length is at least 1. A result never overlaps an operand, except as stated.
//!
//! # The order of summation
//!
//! On one device, the order in which a result's terms are summed may follow from the op, the dtypes,
//! which axis of each operand has unit stride, the summed length, the length of the axes after a
//! reduced one, and the weights' shape. It never follows from the number of rows, the batch, other
//! rows' values or experts, or masked padding: the kernels are *batch invariant*. Nor does it follow
//! from timing, the thread count, addresses, alignment or what else is fused.
//!
//! A weight's gradient sums over the batch, so the first half cannot hold for it. That is a
//! convolution's weight gradient, a scatter, and a matmul whose left operand is column-major: their
//! order may follow from all of their sizes. So may any on Metal. On Vulkan, 16-bit floats have one
//! order for a few rows and another for many, where the adapter has matrix units.

mod epilogue;

use crate::convolution::Convolve;
pub use crate::fused::{Extent, Fused, Level, Op, Store, Value, ValueId};
pub use crate::operand::{Access, Arg, FAULTS_ARG, Index};
use crate::quantized::GatherMatMul;
use crate::shape::element_count;
use crate::{DType, ScanOp, ScatterOp, Shape};
pub use epilogue::{ResultMatrix, WithEpilogue};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Fused(Fused),
    MatMul(MatMul),
    GatherMatMul(GatherMatMul),
    Convolve(Box<Convolve>),
    WithEpilogue(Box<WithEpilogue>),
    Gather(Gather),
    Scatter(Scatter),
    Scan(Scan),
    Sort(Sort),
    Search(Search),
    Linalg(crate::linalg::LinalgCall),
    Custom(crate::custom::Custom),
    Attention(Box<crate::attention::Attention>),
}

/// `out = a @ b`, or `alpha * (a @ b) + beta * c`, summed in the dtype's accumulator.
///
/// Strides are for `batch`, then rows, then columns. In `a` and `b`, one of the last two strides
/// is 1 and the other is at least the length that it steps over. `b` is the weights.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MatMul {
    pub batch: Shape,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Access,
    /// It has the dtype of `a`, or 16 bits if [`crate::Target::widening_matmul_rows`] allows.
    pub b: Access,
    pub addend: Option<Addend>,
    /// Of `out` and `c`: that of `a`. If `a` is column-major and the target has a
    /// [`crate::RowTiling`], it may be its accumulator's. In that dtype `c` may be `out` itself,
    /// with both factors 1.
    pub dtype: DType,
    /// Contiguous.
    pub out: Arg,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Addend {
    /// Any strides; a bias has stride 0 on the batch and the rows. The bits do not depend on
    /// strides other than by which are 0.
    pub c: Access,
    /// The bits of an `f64`.
    pub alpha: u64,
    /// The bits of an `f64`.
    pub beta: u64,
}

/// `out[i, j] = source[i, j; indices[i]]`, for `i` in `index_shape` and `j` in `slice`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    pub index_shape: Shape,
    pub slice: Shape,
    /// Strides for `index_shape`, then `slice`. The indices add to the offset that these give.
    pub source: Access,
    pub indices: Vec<Index>,
    /// Contiguous over `index_shape`, then `slice`.
    pub out: Arg,
}

/// Combines `updates[batch, count, slice]` into a contiguous `target[batch, places, slice]`.
///
/// The order in which updates to one place combine follows from these four sizes and the
/// indices alone. They combine in the dtype's accumulator, and each place is rounded once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub op: ScatterOp,
    pub batch: usize,
    pub count: usize,
    pub places: usize,
    pub slice: usize,
    /// Their shape is `[batch, count]`, and their `stride` counts `places`.
    pub indices: Vec<Index>,
    /// Three strides. The target has the same dtype.
    pub updates: Access,
    pub target: Arg,
    /// A fused gather: contiguous `U32`s of `[batch, count]`. Each is the row of `updates` that
    /// stands in that position, counted from 1, or is 0 for a row of zeros. The rows then have
    /// stride 0 on the batch.
    pub picks: Option<Arg>,
    /// Only if [`Scatter::can_share_sort`]. It changes no bits.
    pub sort: Option<SharedSort>,
}

/// The positions of a scatter's updates, sorted by place, for all scatters of the same indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedSort {
    /// Room for a `U32` and an `I64` for each position.
    pub positions: Arg,
    pub places: Arg,
    /// Whether an earlier scatter has filled them. If not, this one does.
    pub is_done: bool,
}

impl Scatter {
    /// Whether it has so many updates that a device with [`crate::Target::shared_scatter_sort`]
    /// sorts them, whatever its other sizes.
    pub fn can_share_sort(&self) -> bool {
        self.count > 1 << 16 && self.op != ScatterOp::Assign
    }

    /// Whether rounding to the target's dtype after each update would change the result.
    pub fn accumulates_wide(&self) -> bool {
        let dtype = self.updates.dtype;
        matches!(self.op, ScatterOp::Add | ScatterOp::Mul)
            && matches!(dtype, DType::F16 | DType::BF16)
            && self.count > 1
    }
}

/// A running reduction along the middle of contiguous `[outer, reduced, inner]`. Its order
/// follows from the extent alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub op: ScanOp,
    pub dtype: DType,
    pub extent: Extent,
    pub reverse: bool,
    /// If not, each row starts with the op's identity.
    pub inclusive: bool,
    pub source: Arg,
    pub out: Arg,
}

/// A stable ascending sort of contiguous rows, in any dtype. NaNs come last, and the two zeros
/// are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    pub dtype: DType,
    pub rows: usize,
    pub length: usize,
    /// Whether `out` takes `U32` positions in place of values.
    pub indices: bool,
    pub source: Arg,
    pub out: Arg,
}

/// For each of contiguous `values[rows, count]`, how many elements of its row of contiguous
/// `sorted[rows, length]` a [`Sort`] puts before it, as a `U32`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Search {
    pub dtype: DType,
    pub rows: usize,
    pub length: usize,
    pub count: usize,
    /// Whether equal elements come before it.
    pub right: bool,
    pub sorted: Arg,
    pub values: Arg,
    pub out: Arg,
}

impl Kernel {
    /// A rough cost, in units of the time that moving one byte takes.
    pub fn work(&self) -> u64 {
        let (elements, each) = match self {
            Kernel::Fused(fused) => (element_count(&fused.dims), 8 + fused.values.len()),
            Kernel::MatMul(MatMul { batch, m, n, k, a, .. }) => {
                let moved = (m * k + k * n + m * n) * a.dtype.size();
                let computed =
                    (m * n).saturating_mul(*k) / if a.dtype.size() == 2 { 64 } else { 8 };
                (element_count(batch), moved.saturating_add(computed))
            }
            Kernel::GatherMatMul(GatherMatMul { batch, m, n, k, .. }) => {
                (n * k, batch * m.div_ceil(16))
            }
            Kernel::Convolve(convolve) => (1, convolve.work()),
            Kernel::WithEpilogue(it) => {
                let ops = element_count(&it.epilogue.dims).saturating_mul(it.epilogue.values.len());
                return it.producer.work().saturating_add(ops as u64);
            }
            Kernel::Gather(gather) => {
                (element_count(&gather.index_shape), 32 + 8 * element_count(&gather.slice))
            }
            Kernel::Scatter(scatter) => (scatter.batch * scatter.count, 64 + 12 * scatter.slice),
            Kernel::Attention(attention) => (attention.work(), 1),
            Kernel::Scan(scan) => (scan.extent.elements(), 16),
            Kernel::Custom(custom) => (custom.call.outputs.iter().map(|o| o.elements).sum(), 64),
            Kernel::Sort(sort) => (sort.rows * sort.length, 256),
            Kernel::Search(it) => (it.rows * it.count, 8 + 4 * it.length.ilog2() as usize),
            Kernel::Linalg(batch) => (batch.count * batch.op.elements(), batch.op.work()),
        };
        (elements as u64).saturating_mul(each as u64)
    }
}
