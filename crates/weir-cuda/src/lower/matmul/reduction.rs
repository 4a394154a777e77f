//! Products as a fused multiply and reduction, and the sum that ends split-K.

use super::{ONE, matrix_strides};
use crate::lower::Lowering;
use weir_ir::kernel::{Access, Addend, Arg, Level, MatMul, Op, ValueId};
use weir_ir::rewrite::Builder;
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{BinaryOp, DType, ReduceOp, Shape, Strides};

/// A side up to this length makes a GEMM nearly a GEMV.
const SKINNY: usize = 4;
/// The library spends longer on each GEMM of a batch than a reduction does on this many FMAs.
const TINY: usize = 2048;

/// Whether the weights are so small or so thin that a reduction suits any number of rows.
pub(super) fn suits_weights(&MatMul { n, k, .. }: &MatMul) -> bool {
    n.min(k) <= SKINNY || n * k <= 128
}

/// Whether a pass through memory, or the launch itself, costs more than the arithmetic.
pub(super) fn suits_whole(&MatMul { ref batch, m, n, k, .. }: &MatMul) -> bool {
    let work = (element_count(batch) * m * n).saturating_mul(k);
    m.min(n) == 1
        || (m * n).saturating_mul(k) <= TINY
        || work <= 1 << 22
        || m.min(n).min(k) <= SKINNY && work <= 1 << 24
        || k <= 2
}

const M: usize = 0;
const N: usize = 1;
const K: usize = 2;

/// A product's batch, and then its three axes in some order.
struct Axes<'a> {
    matmul: &'a MatMul,
    order: [usize; 3],
}

impl Axes<'_> {
    /// For a sum of `terms` terms.
    fn builder(&self, terms: usize) -> Builder {
        let &MatMul { ref batch, m, n, .. } = self.matmul;
        let dims = batch.iter().copied().chain(self.order.map(|axis| [m, n, terms][axis]));
        let reduced = batch.len() + if self.order[2] == K { 2 } else { 1 };
        Builder::new(dims.collect(), reduced..reduced + 1)
    }

    fn arrange(&self, strides: &[isize], of_axes: [isize; 3]) -> Strides {
        let of_batch = strides[..self.matmul.batch.len()].iter().copied();
        of_batch.chain(self.order.map(|axis| of_axes[axis])).collect()
    }

    fn load(
        &self,
        builder: &mut Builder,
        from: &Access,
        of_axes: [isize; 3],
        level: Level,
    ) -> ValueId {
        let strides = self.arrange(&from.strides, of_axes);
        let value = builder.load(Access { strides, ..*from }, level);
        builder.cast(value, from.dtype.accumulator())
    }
}

impl Lowering<'_> {
    /// With a row-major left operand, the order of its sums does not depend on the rows.
    pub(super) fn matmul_by_reduction(&mut self, matmul: &MatMul) {
        let &MatMul { m, n, k, .. } = matmul;
        let ([a_m, a_k], [b_k, b_n]) = (matrix_strides(&matmul.a), matrix_strides(&matmul.b));
        // The axis that the larger operand runs along goes last, so that loads coalesce.
        let leads = |length, other| length > SKINNY || a_k != 1 && length > 1 && length >= other;
        let order = if leads(n, m) && (b_n == 1 || k <= SKINNY) {
            [M, K, N]
        } else if a_k != 1 && leads(m, n) {
            [N, K, M]
        } else {
            [M, N, K]
        };
        let axes = Axes { matmul, order };
        let mut builder = axes.builder(k);
        let a = axes.load(&mut builder, &matmul.a, [a_m, 0, a_k], Level::Element);
        let b = axes.load(&mut builder, &matmul.b, [0, b_n, b_k], Level::Element);
        let wide = matmul.a.dtype.accumulator();
        let term = builder.push(Op::Binary(BinaryOp::Mul, a, b), wide, Level::Element);
        self.sum_terms(&axes, builder, term);
    }

    /// Finishes a product from its float32 `[batch, m, parts, n]` partial sums.
    pub(super) fn sum_parts(&mut self, matmul: &MatMul, address: Arg, parts: usize) {
        let &MatMul { ref batch, m, n, .. } = matmul;
        let mut builder = Axes { matmul, order: [M, K, N] }.builder(parts);
        let dims: Shape = batch.iter().copied().chain([m, parts, n]).collect();
        let from = Access { address, dtype: DType::F32, strides: contiguous_strides(&dims) };
        let term = builder.load(from, Level::Element);
        self.sum_terms(&Axes { matmul, order: [M, K, N] }, builder, term);
    }

    fn sum_terms(&mut self, axes: &Axes, mut builder: Builder, term: ValueId) {
        let &MatMul { ref batch, m, n, ref a, ref addend, out, .. } = axes.matmul;
        let wide = a.dtype.accumulator();
        let mut total = builder.push(Op::Reduce(ReduceOp::Sum, term), wide, Level::Row);
        if let Some(Addend { c, alpha, beta }) = addend {
            let [c_m, c_n] = matrix_strides(c);
            let c = axes.load(&mut builder, c, [c_m, c_n, 0], Level::Row);
            let [scaled, c] = [(total, *alpha), (c, *beta)].map(|(value, factor)| {
                if factor == ONE { value } else { self.scale(&mut builder, value, factor) }
            });
            total = builder.push(Op::Binary(BinaryOp::Add, scaled, c), wide, Level::Row);
        }
        let result = builder.cast(total, axes.matmul.dtype);
        let batches: Shape = batch.iter().copied().chain([m * n]).collect();
        let strides = axes.arrange(&contiguous_strides(&batches), [n as isize, 1, 0]);
        builder.store(result, out, strides, Level::Row);
        self.fused(builder.0);
    }

    /// Multiplies a row's value by the `f64` with these bits.
    fn scale(&mut self, builder: &mut Builder, value: ValueId, factor: u64) -> ValueId {
        let dtype = builder.0.values[value as usize].dtype;
        let factor = builder.push(Op::Scalar(self.constant(factor)), DType::F64, Level::Uniform);
        let factor = builder.cast(factor, dtype);
        builder.push(Op::Binary(BinaryOp::Mul, value, factor), dtype, Level::Row)
    }
}
