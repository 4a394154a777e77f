//! The kernel that elementwise ops and reductions are fused into.

use crate::operand::{Access, Arg};
use crate::shape::element_count;
use crate::{BinaryOp, DType, ReduceOp, Shape, Strides, UnaryOp};

/// Elementwise ops and reductions over one index space, in one pass. Copies are of this kind too.
///
/// `dims` is the outer dimensions, then the reduced ones, then the inner ones. A *row* is the
/// elements that differ only in reduced coordinates. Without a `Reduce`, all are outer. Any of
/// the three groups may have no dimensions, so `dims` is empty for a single element.
///
/// The order in which a row is combined must follow from the op, the dtype and
/// [`Fused::extent`] alone: not from `dims`, strides, addresses, threads or what else is fused.
/// Sums are as accurate as pairwise summation.
///
/// An `Element` value depends on a `Reduce` only if [`Extent::allows_stages`].
///
/// An `Element` store may have the address and strides of an `Element` load of the same size. So
/// an element is stored only after its last load.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fused {
    pub dims: Shape,
    /// Which of `dims` are reduced.
    pub reduced: std::ops::Range<usize>,
    /// In dependency order. Each is used.
    pub values: Vec<Value>,
    pub stores: Vec<Store>,
}

/// The sizes of a kernel's three groups of dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    pub outer: usize,
    pub reduced: usize,
    pub inner: usize,
}

impl Extent {
    /// Whether one thread block takes each row whole, so that elements can use their row's
    /// reductions in the same kernel, as softmax does. Other rows are long and few, or are columns,
    /// and a back end may split them across blocks.
    pub fn allows_stages(self) -> bool {
        self.inner == 1 && (self.reduced <= 1 << 14 || self.outer >= 128 && self.reduced <= 1 << 18)
    }

    pub fn rows(self) -> usize {
        self.outer * self.inner
    }

    pub fn elements(self) -> usize {
        self.rows() * self.reduced
    }
}

/// An index into [`Fused::values`].
pub type ValueId = u16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub op: Op,
    pub dtype: DType,
    pub level: Level,
}

/// What a value varies with. An op's level is the highest among its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// Nothing: a scalar, or a load whose strides are all 0.
    Uniform,
    /// The row: a `Reduce`, or a load with stride 0 on every reduced dimension. Only kernels with
    /// a `Reduce` have this level.
    Row,
    Element,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The element in this argument's low bytes.
    Scalar(Arg),
    /// One stride for each of `dims`.
    Load(Access),
    /// The sum of coordinate times stride, as an integer dtype.
    Coordinate(Strides),
    Unary(UnaryOp, ValueId),
    Binary(BinaryOp, ValueId, ValueId),
    Select(ValueId, ValueId, ValueId),
    /// [`crate::random_word`] of key, index and count.
    RandomWord(ValueId, ValueId, ValueId),
    /// Integers wrap. Float to integer truncates; it saturates at 32 and 64 bits, with 0 for NaN,
    /// and reaches narrower integers by way of `I32`. The 16-bit floats are reached by way of
    /// `F32`. Bool is "not zero". Complex to real keeps the real part.
    Cast(ValueId),
    Bitcast(ValueId),
    /// Over the row. The operand may have any level.
    Reduce(ReduceOp, ValueId),
}

impl Op {
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + use<> {
        let (ids, count) = match *self {
            Op::Scalar(_) | Op::Load(_) | Op::Coordinate(_) => ([0; 3], 0),
            Op::Unary(_, a) | Op::Cast(a) | Op::Bitcast(a) | Op::Reduce(_, a) => ([a, 0, 0], 1),
            Op::Binary(_, a, b) => ([a, b, 0], 2),
            Op::Select(a, b, c) | Op::RandomWord(a, b, c) => ([a, b, c], 3),
        };
        ids.into_iter().take(count)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub value: ValueId,
    /// One stride for each of `dims`.
    pub to: Access,
    /// `Row` or `Element`: how often it is written. The value's own level may be lower.
    pub level: Level,
}

impl Fused {
    pub fn extent(&self) -> Extent {
        Extent {
            outer: element_count(&self.dims[..self.reduced.start]),
            reduced: element_count(&self.dims[self.reduced.clone()]),
            inner: element_count(&self.dims[self.reduced.end..]),
        }
    }

    /// For each value, how many passes over its row must end before it is known.
    pub fn stages(&self) -> Vec<usize> {
        let mut stages: Vec<usize> = Vec::with_capacity(self.values.len());
        for value in &self.values {
            let latest = value.op.operands().map(|id| stages[id as usize]).max().unwrap_or(0);
            stages.push(latest + usize::from(matches!(value.op, Op::Reduce(..))));
        }
        stages
    }
}
