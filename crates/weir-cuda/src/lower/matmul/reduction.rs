//! Products as a fused multiply and reduction, and the sum that ends split-K.

use super::{ONE, matrix_strides};
use crate::lower::Lowering;
use weir_ir::kernel::{
    Access, Addend, Arg, Fused, Kernel, Level, MatMul, Op, ValueId, WithEpilogue,
};
use weir_ir::rewrite::{Builder, renumber};
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{BinaryOp, DType, ReduceOp, Shape, Strides};

/// A side up to this length makes a GEMM nearly a GEMV.
const SKINNY: usize = 4;
/// The library spends longer on each GEMM of a batch than a reduction does on this many FMAs.
const TINY: usize = 2048;
/// The planner's own limit on a fused kernel is of this order.
const MAX_EPILOGUE_VALUES: usize = 96;

/// Whether the weights are so small or so thin that a reduction suits any number of rows.
pub(super) fn suits_weights(&MatMul { n, k, .. }: &MatMul) -> bool {
    n.min(k) <= SKINNY || n * k <= 128
}

/// Whether its producer is a reduction in any case, which can then work on each sum that it has.
pub fn takes_epilogue(WithEpilogue { producer, epilogue }: &WithEpilogue) -> bool {
    let Kernel::MatMul(matmul) = producer else { return false };
    // Only elementwise kernels go by tiles where an operand is transposed.
    let is_along_rows = |access: &Access| matches!(access.strides[1], 0 | 1);
    let loads = epilogue.values.iter().filter_map(|value| match &value.op {
        Op::Load(from) => Some(from),
        _ => None,
    });
    matrix_strides(&matmul.a)[1] == 1
        && suits_weights(matmul)
        && epilogue.values.len() <= MAX_EPILOGUE_VALUES
        && loads.chain(epilogue.stores.iter().map(|store| &store.to)).all(is_along_rows)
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

    /// From strides for the result's rows, through the whole batch, and for its columns.
    fn of_result(&self, strides: &[isize]) -> Strides {
        let &MatMul { ref batch, m, .. } = self.matmul;
        let mut of_batch = contiguous_strides(batch);
        of_batch.iter_mut().for_each(|stride| *stride *= m as isize * strides[0]);
        self.arrange(&of_batch, [strides[0], strides[1], 0])
    }

    /// Adds an epilogue of `product`. What it does for an element is done for a row of terms.
    fn append(&self, builder: &mut Builder, product: ValueId, epilogue: &Fused) {
        let mut ids = vec![product];
        for value in &epilogue.values[1..] {
            let mut op = renumber(&value.op, &ids);
            if let Op::Load(Access { strides, .. }) | Op::Coordinate(strides) = &mut op {
                *strides = self.of_result(strides);
            }
            ids.push(builder.push(op, value.dtype, value.level.min(Level::Row)));
        }
        for store in &epilogue.stores {
            let strides = self.of_result(&store.to.strides);
            builder.store(ids[store.value as usize], store.to.address, strides, Level::Row);
        }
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
        self.reduce_products(matmul, None);
    }

    pub(in crate::lower) fn reduce_products(&mut self, matmul: &MatMul, epilogue: Option<&Fused>) {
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
        self.sum_terms(&axes, builder, term, epilogue);
    }

    /// Finishes a product from its float32 `[batch, m, parts, n]` partial sums.
    pub(super) fn sum_parts(&mut self, matmul: &MatMul, address: Arg, parts: usize) {
        let &MatMul { ref batch, m, n, .. } = matmul;
        let mut builder = Axes { matmul, order: [M, K, N] }.builder(parts);
        let dims: Shape = batch.iter().copied().chain([m, parts, n]).collect();
        let from = Access { address, dtype: DType::F32, strides: contiguous_strides(&dims) };
        let term = builder.load(from, Level::Element);
        self.sum_terms(&Axes { matmul, order: [M, K, N] }, builder, term, None);
    }

    fn sum_terms(
        &mut self,
        axes: &Axes,
        mut builder: Builder,
        term: ValueId,
        epilogue: Option<&Fused>,
    ) {
        let &MatMul { n, ref a, ref addend, out, .. } = axes.matmul;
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
        match epilogue {
            Some(epilogue) => axes.append(&mut builder, result, epilogue),
            None => builder.store(result, out, axes.of_result(&[n as isize, 1]), Level::Row),
        }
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
