//! What a node of the execution graph computes.

use crate::convolution::Convolution;
use crate::quantized::{Format, Mode};
use crate::{BinaryOp, Lookup, ReduceOp, ScanOp, ScatterOp, Shape, Strides, UnaryOp};
use std::sync::Arc;

/// A node's operation. The node also has a shape, a dtype, inputs and *scalars*: run-time
/// arguments that are no part of a plan's identity.
///
/// Whoever records a node has checked it. Inputs have the dtypes that the op needs. Any shape may
/// be empty unless said otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Prim {
    /// One value everywhere. Its scalar holds the element's bits.
    Full,
    /// 0, 1, 2, ... in row-major order, in an integer dtype.
    Iota,

    // Elementwise: the inputs broadcast to the node's shape.
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// Inputs: a bool condition, the value where it holds, the value elsewhere.
    Select,
    /// [`crate::random_word`] of a `U64` key, a `U32` index and a `U32` count.
    RandomWord,
    /// See [`crate::kernel::Op::Cast`].
    Cast,
    /// The same bits as another dtype of the same size.
    Bitcast,

    // Views: they move no data unless the planner must.
    Reshape,
    Broadcast,
    /// Axis `i` of the node is axis `axes[i]` of the input.
    Transpose {
        axes: Shape,
    },
    /// One step for each axis, never zero. The scalars are the first index on each axis.
    Slice {
        steps: Strides,
    },
    /// Strides over the input's row-major order. The scalar is the first element's place.
    AsStrided {
        strides: Strides,
    },

    /// Reduces the axes `start..end`, which the node keeps with length 1. Over no elements it
    /// gives 0 for `Sum`, 1 for `Prod`, false for `Max` and true for `Min`.
    Reduce {
        op: ReduceOp,
        start: u8,
        end: u8,
    },
    Scan {
        op: ScanOp,
        axis: u8,
        reverse: bool,
        inclusive: bool,
    },
    /// Sorts the last axis; see [`crate::kernel::Sort`].
    Sort {
        indices: bool,
    },
    /// Inputs: sorted rows `[B.., length]`, where the length is not 0, and values `[B.., N..]` of
    /// the same dtype. See [`crate::kernel::Search`].
    Search {
        right: bool,
    },
    /// The inputs have the same batch, and none is empty. An op with several results is a tuple.
    Linalg(Box<crate::linalg::LinalgOp>),

    /// `[..., m, k]` times `[..., k, n]`, in one inexact dtype. The batch axes broadcast.
    MatMul,
    /// `alpha * (a @ b) + beta * c` of inputs `a`, `b` and `c`, where `c` broadcasts. The factors
    /// are the bits of `f64`s.
    AddMM {
        alpha: u64,
        beta: u64,
    },
    /// See [`crate::quantized::GatherMatMul`]. Inputs: `x`, whose leading axes hold the picks and
    /// their rows; the weights, and the scales and biases that the format has, whose leading axes
    /// hold the matrices; and perhaps a vector of choices. The node has the leading axes of `x`.
    GatherMatMul {
        format: Option<Format>,
        transposed: bool,
    },

    /// Inputs: queries, keys and values, then a mask and sinks if it has them; see
    /// [`crate::attention::Attention`]. Its scalar is how many of the keys are in use.
    Attention(crate::attention::Scoring),
    /// Inputs: those of `Attention`, its result and a cotangent. It is a tuple of
    /// [`crate::attention::Lengths::gradients`]. Without sinks, the last one is unset. A mask's
    /// gradient comes before that one.
    AttentionGradients(crate::attention::Scoring),
    /// Inputs: the two arrays other than the result, in one real floating-point dtype.
    Convolve(Box<Convolution>),
    /// A user's kernel, of any inputs. It is a tuple of its outputs.
    Custom(Arc<crate::custom::Call>),

    /// Inputs: a source `[B.., I_1..I_k, S..]` with `batch` axes `B`, then `k >= 1` integer
    /// arrays that broadcast to `[B.., N..]`. The node is `[B.., N.., S..]`. Negative indices count
    /// from the end. No `I` is 0 unless the indices are empty.
    Gather {
        batch: u8,
        /// Without it, an index outside its axis is no fault.
        lookup: Option<Arc<Lookup>>,
    },
    /// Inputs: a target shaped like a gather's source, updates of exactly a gather's shape, then
    /// the indices. The node is the target, updated.
    Scatter {
        batch: u8,
        op: ScatterOp,
        lookup: Option<Arc<Lookup>>,
    },
    /// Inputs: a target, and an update of the same rank that replaces the [`Prim::Slice`] with
    /// these steps, these scalars and the update's shape.
    SliceUpdate {
        steps: Strides,
    },
    Concatenate {
        axis: u8,
    },

    /// Its first input. It fails if any input does, but uses the elements of no other.
    After,
    /// Inputs: an old value, a new one of the same shape and dtype, and perhaps a condition whose
    /// elements are not used. It is the new value, or the old one if either of the others has failed.
    /// So it fails only if the old value has.
    Update {
        /// Whether the new value is the old one with some part assigned, through views that cancel.
        is_partial: bool,
    },
    /// Only the planner makes these.
    Guard(Box<Guard>),

    /// One result of its input, which is a *tuple*: an op with several results. A tuple's own node
    /// has no value, only nodes of this kind read it, and it is never live-out.
    Result {
        index: u32,
    },
}

/// The parts of the guard on a [`Prim::Update`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    /// A bool: whether any of these earlier nodes has reported a fault, the launches that make some
    /// inputs have, or the flag that is its input is set. A slice update or an update that has a
    /// flag as its last input keeps the old elements if that is set.
    Flag { nodes: Vec<u32>, import: Option<u32> },
    /// Inputs: those of a gather. It only reports their faults.
    Check { batch: u8, lookup: Arc<Lookup> },
    /// Inputs: indices and a flag. If that is set, all are out of range.
    Spoil,
    /// The entry of an undo log: a copy of the part of its input that the next node, a
    /// [`Prim::SliceUpdate`] with these steps, overwrites. It shares that node's scalars.
    Log { steps: Strides },
    /// Inputs: a target, a log, and a flag. Unless that is set, the log goes back to its place.
    Restore { steps: Strides },
}

impl Prim {
    /// Its result is seldom fused with what comes next, so a cut after it costs little.
    pub fn is_matmul(&self) -> bool {
        matches!(self, Prim::MatMul | Prim::AddMM { .. } | Prim::GatherMatMul { .. })
    }

    /// A bound on the fault slots that a node with this many inputs takes.
    pub fn most_fault_slots(&self, inputs: usize) -> usize {
        use Prim::*;
        match self {
            Gather { .. } | Scatter { .. } => inputs,
            GatherMatMul { .. } => 1,
            Linalg(_) => 2,
            _ => 0,
        }
    }

    /// Whether a node of this many inputs can fail by itself.
    pub fn reports_faults(&self, inputs: usize) -> bool {
        match self {
            Prim::Gather { lookup, .. } | Prim::Scatter { lookup, .. } => lookup.is_some(),
            Prim::GatherMatMul { format, .. } => {
                inputs > 2 + format.map_or(0, |format| 1 + usize::from(format.mode == Mode::Affine))
            }
            Prim::Linalg(op) => op.fault().is_some(),
            Prim::Guard(guard) => matches!(**guard, Guard::Check { .. }),
            _ => false,
        }
    }

    /// See [`Prim::Result`].
    pub fn is_tuple(&self) -> bool {
        match self {
            Prim::Linalg(op) => op.result_shapes().len() > 1,
            _ => matches!(self, Prim::AttentionGradients(_) | Prim::Custom(_)),
        }
    }

    pub fn is_elementwise(&self) -> bool {
        use Prim::*;
        matches!(self, Unary(_) | Binary(_) | Select | RandomWord | Cast | Bitcast)
    }

    pub fn is_view(&self) -> bool {
        use Prim::*;
        matches!(
            self,
            Reshape | Broadcast | Transpose { .. } | Slice { .. } | AsStrided { .. } | After
        )
    }

    /// Whether its readers can compute it for less than loading it would cost.
    pub fn is_generator(&self) -> bool {
        matches!(self, Prim::Full | Prim::Iota)
    }
}
