//! What each primitive becomes: a view, a fused op or a kernel of its own.

use crate::fuse::{Builder, FusedOp};
use crate::graph::{Node, NodeId, extent_of};
use crate::layout::{AccessPattern, Operand, View, permuted_strides};
use crate::plan::ArgSource;
use crate::program::BufferOrigin;
use smallvec::SmallVec;
use weir_ir::kernel::Extent;
use weir_ir::shape::element_count;
use weir_ir::{DType, Guard, Prim, ReduceOp, Scalar, Strides};

impl Builder {
    /// The view of each result of an op that has several.
    pub fn lower_tuple(
        &mut self,
        id: NodeId,
        prim: &Prim,
        inputs: &[&View],
        first_scalar: u32,
    ) -> Vec<View> {
        match prim {
            Prim::AttentionGradients(scoring) => self.attention(*scoring, inputs, first_scalar),
            Prim::Linalg(op) => self.linalg(id, **op, inputs),
            Prim::Custom(call) => self.custom(call, inputs),
            _ => unreachable!("{prim:?} has one result"),
        }
    }

    pub fn lower_op(
        &mut self,
        id: NodeId,
        node: &Node,
        prim: &Prim,
        inputs: &[&View],
        first_scalar: u32,
    ) -> View {
        let (shape, dtype) = (&node.shape[..], node.dtype);
        match *prim {
            _ if shape.contains(&0) => {
                View::whole(self.add_buffer(dtype, 0, BufferOrigin::Written), shape)
            }
            Prim::Full => self.filled(ArgSource::Scalar(first_scalar), shape, dtype),
            Prim::Iota => {
                View::whole(self.add_buffer(dtype, element_count(shape), BufferOrigin::Iota), shape)
            }
            Prim::Unary(op) => self.elementwise(FusedOp::Unary(op), inputs, shape, dtype),
            Prim::Binary(op) => self.elementwise(FusedOp::Binary(op), inputs, shape, dtype),
            Prim::Select => self.elementwise(FusedOp::Select, inputs, shape, dtype),
            Prim::RandomWord => self.elementwise(FusedOp::RandomWord, inputs, shape, dtype),
            Prim::Cast | Prim::Bitcast if self.dtype(inputs[0]) == dtype => {
                self.copy(&inputs[0].broadcast(shape))
            }
            Prim::Cast => self.elementwise(FusedOp::Cast, inputs, shape, dtype),
            Prim::Bitcast => self.elementwise(FusedOp::Bitcast, inputs, shape, dtype),
            Prim::Reshape => self.reshape(inputs[0], shape),
            Prim::Broadcast => inputs[0].broadcast(shape),
            Prim::Transpose { ref axes } => inputs[0].transposed(axes),
            Prim::Slice { ref steps } => inputs[0].sliced(shape, steps, first_scalar),
            Prim::AsStrided { ref strides } => {
                let mut view = self.contiguous(inputs[0]).with_layout(shape, strides.clone());
                view.offset.add_term(first_scalar, 1);
                view
            }
            Prim::Reduce { op, start, end } => {
                self.reduce(op, inputs[0], extent_of(&inputs[0].shape, start, end), shape)
            }
            Prim::Scan { op, axis, reverse, inclusive } => {
                self.scan(op, inputs[0], axis, reverse, inclusive)
            }
            Prim::Sort { indices } => self.sort(inputs[0], indices, dtype),
            Prim::Search { right } => self.search(inputs[0], inputs[1], right),
            Prim::Linalg(ref op) => self.linalg(id, **op, inputs).remove(0),
            Prim::MatMul => self.matmul(inputs[0], inputs[1], None, shape),
            Prim::AddMM { alpha, beta } => {
                self.matmul(inputs[0], inputs[1], Some((inputs[2], alpha, beta)), shape)
            }
            Prim::GatherMatMul { format, transposed } => {
                self.gather_matmul(id, (format, transposed), inputs, shape)
            }
            Prim::Attention(scoring) => self.attention(scoring, inputs, first_scalar).remove(0),
            Prim::Convolve(ref convolution) => self.convolve(**convolution, inputs),
            Prim::AttentionGradients(_) | Prim::Custom(_) | Prim::Result { .. } => {
                unreachable!("tuples are lowered apart")
            }
            Prim::Gather { batch, ref lookup } => {
                self.gather((id, lookup.as_ref()), inputs[0], &inputs[1..], batch.into(), shape)
            }
            Prim::Scatter { batch, op, ref lookup } => {
                self.scatter((id, lookup.as_ref()), op, inputs, batch.into())
            }
            Prim::SliceUpdate { ref steps } => self.slice_update(inputs, steps, first_scalar),
            Prim::After => inputs[0].clone(),
            Prim::Update { .. } => self.unless_flagged(inputs[2], inputs[0], inputs[1]),
            Prim::Guard(ref guard) => match **guard {
                Guard::Check { batch, ref lookup } => {
                    self.check_indices((id, lookup), inputs, batch.into(), shape)
                }
                Guard::Spoil => self.spoil_indices(inputs[0], inputs[1]),
                Guard::Log { ref steps } => self.log(&inputs[0].sliced(shape, steps, first_scalar)),
                Guard::Restore { ref steps } => self.slice_update(inputs, steps, first_scalar),
                Guard::Flag { .. } => unreachable!("a flag needs the slots of the nodes before it"),
            },
            Prim::Concatenate { axis } => self.concatenate(inputs, axis.into(), shape, dtype),
        }
    }

    fn filled(&mut self, arg: ArgSource<usize>, shape: &[usize], dtype: DType) -> View {
        let origin = BufferOrigin::Scalar(self.add_arg(arg));
        View::whole(self.add_buffer(dtype, element_count(shape), origin), shape)
    }

    pub fn constant(&mut self, value: f64, shape: &[usize], dtype: DType) -> View {
        self.filled(ArgSource::Constant(Scalar::Float(value).to_bits(dtype)), shape, dtype)
    }

    /// A fused op, whose result follows the layout of its inputs.
    pub fn elementwise(
        &mut self,
        op: FusedOp,
        inputs: &[&View],
        shape: &[usize],
        dtype: DType,
    ) -> View {
        let inputs: SmallVec<[View; 3]> =
            inputs.iter().map(|input| input.broadcast(shape)).collect();
        self.elementwise_in(permuted_strides(&inputs), op, &inputs, dtype)
    }

    /// A fused op of inputs of one shape. Its result has these dense strides, or else is row-major.
    pub fn elementwise_in(
        &mut self,
        strides: Option<Strides>,
        op: FusedOp,
        inputs: &[View],
        dtype: DType,
    ) -> View {
        let shape = &inputs[0].shape;
        let operands: SmallVec<[Operand; 3]> = inputs.iter().map(View::operand).collect();
        let dims = |strides: &Strides| shape.clone().into_iter().zip(strides.clone());
        let layout = strides.as_ref().map(dims).map(AccessPattern::new);
        let result =
            View::whole(self.fuse(op, dtype, &operands, element_count(shape), layout), shape);
        View { strides: strides.unwrap_or(result.strides), ..result }
    }

    fn reduce(&mut self, op: ReduceOp, input: &View, extent: Extent, shape: &[usize]) -> View {
        let dtype = self.dtype(input);
        match extent.reduced {
            0 => {
                self.constant(f64::from(matches!(op, ReduceOp::Prod | ReduceOp::Min)), shape, dtype)
            }
            1 => input.clone(),
            _ => {
                let op = FusedOp::Reduce(op, extent);
                View::whole(
                    self.fuse(op, dtype, &[input.operand()], extent.elements(), None),
                    shape,
                )
            }
        }
    }
}
